"""Sharing the CPU's cores between jobs, their loops and BLAS."""

import threading

from threadpoolctl import threadpool_info, threadpool_limits

from regcli.backends import blas, threads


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


def test_a_job_uses_the_pool_only_while_a_core_is_free(monkeypatch):
    monkeypatch.setenv("REGCLI_THREADS", "2")
    checked, begun = threading.Event(), threading.Event()

    def loops_run_here():
        runners = threads.in_parallel(lambda _: threading.get_ident(), range(4))
        return set(runners) == {threading.get_ident()}

    assert not threads.as_one_of_many(loops_run_here)
    other = threading.Thread(
        target=threads.as_one_of_many, args=[lambda: begun.set() or checked.wait(30)]
    )
    other.start()
    assert begun.wait(30) and threads.as_one_of_many(loops_run_here)
    checked.set()
    other.join()
