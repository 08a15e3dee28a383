"""The launcher against the CUDA header that Triton ships, and its graphs and uploads."""

import ctypes
import importlib.util
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regcli_kernels.runtime import driver, graphs, staging, upload
from regcli_kernels.runtime.device import DeviceArray


@pytest.fixture(scope="module")
def header():
    if (triton := importlib.util.find_spec("triton")) is None:
        pytest.skip("Triton, which ships cuda.h, is not installed")
    text = (Path(triton.origin).parent / "backends/nvidia/include/cuda.h").read_text("utf-8")
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def test_enumerations_have_the_headers_values(header):
    ours = {name: value for name, value in vars(driver.Enum).items() if name.isupper()}
    theirs = dict(re.findall(r"\bCU(?:DA)?_(\w+)\s*=\s*(\w+)", header))
    pool = re.findall(
        r"CU_(\w+)", re.search(r"enum CUmemPool_attribute_enum {(.*?)}", header, re.DOTALL)[1]
    )
    theirs |= {
        name: str(number) for number, name in enumerate(pool, 1)
    }  # only the first is spelled out
    assert ours == {name: int(theirs[name], 0) for name in ours}


def test_prototypes_have_the_headers_widths(header):
    widths = {"int": 4, "unsigned int": 4, "unsigned char": 1, "CUdevice": 4, "CUresult": 4}
    for name, ours in driver.PROTOTYPES.items():
        declared = re.search(rf"#define (\w+)\s+(?:__CUDA_API_\w+\()?{name}\b", header)
        parameters = re.search(rf"CUDAAPI {declared[1] if declared else name}\((.*?)\);", header)[
            1
        ].split(",")
        kinds = [
            "*" if "*" in each else each.strip().rpartition(" ")[0]
            for each in parameters
            if each != "void"
        ]
        due = [4 if kind.endswith("attribute") else widths.get(kind, 8) for kind in kinds]
        assert [ctypes.sizeof(kind) for kind in ours] == due, name


@given(
    st.lists(st.tuples(st.integers(0, 3_000_000), st.sampled_from([1, 3])), max_size=3),
    st.integers(1, 16),
)
def test_chunks_cover_every_row_once_and_fit_a_buffer(shapes, lanes):
    copies = [
        (DeviceArray(k << 40, shape, "f8", None), range(shape[0])) for k, shape in enumerate(shapes)
    ]
    ends = [0] * len(copies)
    for whole, host, some in staging.chunks(copies, lanes):
        array, rows = whole[some], host[some]
        k, offset = divmod(array.address, 1 << 40)
        assert (rows.start, offset, len(rows)) == (ends[k], 8 * shapes[k][1] * ends[k], len(array))
        assert 0 < array.nbytes <= staging.CHUNK_BYTES
        ends[k] = rows.stop
    assert ends == [rows for rows, _ in shapes]


class PretendBus:
    """A driver whose transfers happen as late as they may: when their event, or the end, is waited for."""

    def __init__(self, failing_after=None):
        self.queued, self.waiting, self.left = {}, {}, failing_after
        word = ctypes.c_int64
        calls = (self.wait, 1), (self.transfer, 4), (self.record, 2)
        self.kept = [
            ctypes.memmove,
            *(ctypes.CFUNCTYPE(ctypes.c_int, *[word] * n)(call) for call, n in calls),
        ]
        self.functions = np.array([ctypes.cast(call, ctypes.c_void_p).value for call in self.kept])

    def wait(self, event):
        ctypes.memmove(*self.waiting.pop(event))
        return 0

    def transfer(self, device, buffer, size, stream):
        self.queued[stream] = device, buffer, size
        if self.left is not None:
            self.left -= 1
        return 700 if self.left == -1 else 0

    def record(self, event, stream):
        self.waiting[event] = self.queued.pop(stream)
        return 0

    def upload(self, copies, lanes):
        pieces, shared = staging.pieces(copies, lanes), np.zeros(2, np.int64)
        room = -(-pieces[:, 2].max() // upload.LINE) * upload.LINE
        pinned = np.empty(2 * lanes * room + upload.LINE, np.uint8)
        buffers = (
            (pinned.ctypes.data | upload.LINE - 1)
            + 1
            + room * np.arange(2 * lanes).reshape(lanes, 2)
        )
        with ThreadPoolExecutor(lanes) as pool:
            list(
                pool.map(
                    lambda k: upload.send(
                        pieces, shared, buffers[k], buffers[k], k, self.functions
                    ),
                    range(lanes),
                )
            )
        for event in list(self.waiting):
            self.wait(event)
        return shared[upload.STATUS]


@settings(max_examples=30, deadline=None)
@given(
    st.lists(st.integers(0, 300_000), min_size=1, max_size=3).filter(any),
    st.integers(1, 4),
    st.integers(0, 70),
)
def test_the_compiled_lane_delivers_every_byte_and_no_more(sizes, lanes, offset):
    rng = np.random.default_rng(0)
    hosts = [rng.integers(1, 256, offset + size, np.uint8)[offset:] for size in sizes]
    there = [np.zeros(size + 100, np.uint8) for size in sizes]
    copies = [
        (DeviceArray(to.ctypes.data, h.shape, "u1", None), h)
        for to, h in zip(there, hosts, strict=True)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "PIECE_BYTES", 8192)
        assert PretendBus().upload(copies, lanes) == 0
    for to, host in zip(there, hosts, strict=True):
        np.testing.assert_array_equal(to, np.r_[host, np.zeros(100)])


def test_the_compiled_lane_stops_at_the_drivers_error():
    host, to = np.ones(1 << 16, np.uint8), np.zeros(1 << 16, np.uint8)
    assert (
        PretendBus(failing_after=1).upload(
            [(DeviceArray(to.ctypes.data, host.shape, "u1", None), host)], 1
        )
        == 700
    )
    assert 0 < to.sum() < len(to)


def test_without_a_working_compiler_there_is_no_compiled_lane(monkeypatch):
    assert staging.has_compiled_lane.__wrapped__()
    monkeypatch.setattr(
        upload, "send", lambda *_: importlib.import_module("a_numba_that_is_broken")
    )
    assert not staging.has_compiled_lane.__wrapped__()


def shuffled_by(gpu, values, order):
    """Four launches, each of which reads what the one before it wrote."""
    arrays = [values, *(gpu.empty(values.shape, values.dtype) for _ in range(4))]
    steps = [(arrays[k], order, arrays[k + 1], len(values), 1) for k in range(4)]
    return [
        gpu.bind("pairs.gather", len(values) // 256, *step, BLOCK=256) for step in steps
    ], arrays[-1]


@pytest.mark.gpu
def test_a_sequence_that_recurs_runs_as_a_graph_on_the_data_of_the_moment(gpu, monkeypatch):
    made, instantiate = [], graphs._instantiate
    monkeypatch.setattr(
        graphs, "_instantiate", lambda launches: made.append(1) or instantiate(launches)
    )
    monkeypatch.setattr(graphs, "_REMEMBERED", 2)
    monkeypatch.setattr(gpu.card, "graphs", graphs.Graphs())
    rng, values = np.random.default_rng(0), gpu.empty(1 << 16, "f4")
    orders = [rng.permutation(len(values)) for _ in range(3)]
    sequences = [shuffled_by(gpu, values, gpu.upload(order)) for order in orders]
    for k in (0, 0, 0, 1, 1, 0, 2, 2, 1, 1):  # the third pushes the second out
        host, (launches, out) = rng.random(len(values), "f4"), sequences[k]
        gpu.write([(values, host)]).result()
        gpu.run(launches)
        np.testing.assert_array_equal(
            gpu.download(out), host[orders[k]][orders[k]][orders[k]][orders[k]]
        )
    assert len(made) == 4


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
def test_large_transfers_convert_any_layout_with_lanes_and_without(gpu, monkeypatch):
    host = np.random.default_rng(0).random((4_000_001, 5)).astype(">f4")[:, 1:4]
    for earning in (1 << 60, 1):
        monkeypatch.setattr(staging, "_BYTES_TO_EARN_A_LANE", earning)
        host += 1
        np.testing.assert_array_equal(gpu.download(gpu.upload(host, "f4")), host)


@pytest.mark.gpu
def test_a_busy_process_uploads_through_the_compiled_lane(gpu, monkeypatch):
    used, send = [], upload.send
    monkeypatch.setattr(upload, "send", lambda *arguments: used.append(send(*arguments)))
    monkeypatch.setattr(staging, "_BYTES_TO_EARN_A_LANE", 1)
    monkeypatch.setattr(staging, "_BYTES_TO_EARN_MACHINE_CODE", 0)
    rng = np.random.default_rng(0)
    for rows in (400_003, 9_000_001):
        hosts = rng.random((rows, 3), "f4")[1:], rng.random(0), rng.random(rows)
        arrays = [gpu.empty(host.shape, host.dtype) for host in hosts]
        gpu.write(list(zip(arrays, hosts, strict=True))).result()
        for array, host in zip(arrays, hosts, strict=True):
            np.testing.assert_array_equal(gpu.download(array), host)
    assert used
    used.clear()
    for other in (hosts[2][::2], hosts[2].astype(">f8"), hosts[2].astype("f4")):
        np.testing.assert_array_equal(gpu.download(gpu.upload(other, "f8")), other)
    assert not used
