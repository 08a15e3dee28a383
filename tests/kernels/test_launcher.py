"""The launcher against the CUDA header that Triton ships, and its graphs and transfers."""

import ctypes
import importlib.util
import re
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regcli_kernels.runtime import driver, launch, staging
from regcli_kernels.runtime.device import DeviceArray


@pytest.fixture(scope="module")
def header():
    triton = importlib.util.find_spec("triton")
    if triton is None:
        pytest.skip("Triton, which ships cuda.h, is not installed")
    text = (Path(triton.origin).parent / "backends/nvidia/include/cuda.h").read_text("utf-8")
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def test_enumerations_have_the_headers_values(header):
    ours = {name: value for name, value in vars(driver.Enum).items() if name.isupper()}
    theirs = dict(re.findall(r"\bCU(?:DA)?_(\w+)\s*=\s*(\w+)", header))
    # Of the pool's attributes, only the first has its value spelled out.
    pool_enum = re.search(r"enum CUmemPool_attribute_enum {(.*?)}", header, re.DOTALL)[1]
    for number, name in enumerate(re.findall(r"CU_(\w+)", pool_enum), 1):
        theirs[name] = str(number)
    assert ours == {name: int(theirs[name], 0) for name in ours}


def test_prototypes_have_the_headers_widths(header):
    widths = {"int": 4, "unsigned int": 4, "unsigned char": 1, "CUdevice": 4, "CUresult": 4}
    for name, ours in driver.PROTOTYPES.items():
        alias = re.search(rf"#define (\w+)\s+(?:__CUDA_API_\w+\()?{name}\b", header)
        declaration = re.search(rf"CUDAAPI {alias[1] if alias else name}\((.*?)\);", header)
        parameters = declaration[1].split(",")
        kinds = [
            "*" if "*" in each else each.strip().rpartition(" ")[0]
            for each in parameters
            if each != "void"
        ]
        expected = [4 if kind.endswith("attribute") else widths.get(kind, 8) for kind in kinds]
        assert [ctypes.sizeof(kind) for kind in ours] == expected, name


@given(
    st.lists(st.tuples(st.integers(0, 3_000_000), st.sampled_from([1, 3])), max_size=3),
    st.integers(1, 16),
)
def test_chunks_cover_every_row_once_and_fit_a_buffer(shapes, workers):
    copies = [
        (DeviceArray(k << 40, shape, "f8", None), range(shape[0])) for k, shape in enumerate(shapes)
    ]
    ends = [0] * len(copies)
    for whole, host, some in staging.split_into_chunks(copies, workers):
        array, rows = whole[some], host[some]
        k, offset = divmod(array.address, 1 << 40)
        assert (rows.start, offset, len(rows)) == (ends[k], 8 * shapes[k][1] * ends[k], len(array))
        assert 0 < array.nbytes <= staging.CHUNK_BYTES
        ends[k] = rows.stop
    assert ends == [rows for rows, _ in shapes]


def shuffled_by(gpu, values, order):
    """Four launches, each of which reads what the one before it wrote."""
    arrays = [values, *(gpu.empty(values.shape, values.dtype) for _ in range(4))]
    steps = [(arrays[k], order, arrays[k + 1], len(values), 1) for k in range(4)]
    launches = [gpu.bind("pairs.gather", len(values) // 256, *step, BLOCK=256) for step in steps]
    return launches, arrays[-1]


@pytest.mark.gpu
def test_a_sequence_that_recurs_runs_as_a_graph_on_the_data_of_the_moment(gpu, monkeypatch):
    instantiate = Mock(wraps=launch._instantiate)
    monkeypatch.setattr(launch, "_instantiate", instantiate)
    monkeypatch.setattr(launch, "_MAX_SEQUENCES", 2)
    monkeypatch.setattr(gpu.card, "graphs", launch.Graphs())
    rng = np.random.default_rng(0)
    values = gpu.empty(1 << 16, "f4")
    orders = [rng.permutation(len(values)) for _ in range(3)]
    sequences = [shuffled_by(gpu, values, gpu.upload(order)) for order in orders]
    for k in (0, 0, 0, 1, 1, 0, 2, 2, 1, 1):  # the third pushes the second out
        host = rng.random(len(values), "f4")
        launches, out = sequences[k]
        gpu.write([(values, host)]).result()
        gpu.run(launches)
        np.testing.assert_array_equal(
            gpu.download(out), host[orders[k]][orders[k]][orders[k]][orders[k]]
        )
    assert instantiate.call_count == 4


@pytest.mark.gpu
def test_threads_share_the_gpu_without_mixing_their_data(gpu):
    wrong = []

    def work(number):
        with gpu:
            for turn in range(300):
                host = np.full(50 + number, 1000 * number + turn)
                wrong.append((gpu.download(gpu.upload(host)) != host).any())

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 1200


@pytest.mark.gpu
def test_large_transfers_convert_any_layout_with_workers_and_without(gpu, monkeypatch):
    host = np.random.default_rng(0).random((4_000_001, 5)).astype(">f4")[:, 1:4]
    for threshold in (1 << 60, 1):
        monkeypatch.setattr(staging, "_BYTES_PER_NEW_WORKER", threshold)
        host += 1
        np.testing.assert_array_equal(gpu.download(gpu.upload(host, "f4")), host)


@pytest.mark.gpu
def test_a_busy_process_uploads_several_arrays_at_once(gpu, monkeypatch):
    monkeypatch.setattr(staging, "_BYTES_PER_NEW_WORKER", 1)
    rng = np.random.default_rng(0)
    for rows in (400_003, 9_000_001):
        hosts = rng.random((rows, 3), "f4")[1:], rng.random(0), rng.random(rows)
        arrays = [gpu.empty(host.shape, host.dtype) for host in hosts]
        gpu.write(list(zip(arrays, hosts, strict=True))).result()
        for array, host in zip(arrays, hosts, strict=True):
            np.testing.assert_array_equal(gpu.download(array), host)
    for other in (hosts[2][::2], hosts[2].astype(">f8"), hosts[2].astype("f4")):
        np.testing.assert_array_equal(gpu.download(gpu.upload(other, "f8")), other)
