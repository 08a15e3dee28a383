"""Sharing the CPU's cores between the loops and BLAS."""

from threadpoolctl import threadpool_info, threadpool_limits

from regcli.backends import blas


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_gets_its_threads_back_after_the_last_of_overlapping_jobs(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    blas._controller.cache_clear()
    first, second = blas.single_threaded(), blas.single_threaded()
    with threadpool_limits(2, "blas"):
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert blas_threads() == {1}
        assert blas_threads() == {2}
