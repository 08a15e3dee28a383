"""Slot reservation and the table, on every backend.

Who gets a slot on a GPU is a race, so invariants are checked.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT
from regcli.backends.device import Device
from regcli.companions.hashtable import HashTable, cpu, reserve_on, reserve_slots
from regcli.companions.hashtable import gpu as hashtable_gpu
from regcli.companions.hashtable.inputs import Geometry
from regcli.core.errors import InputError

GOLDEN = np.load(ROOT / "tests" / "golden" / "hash_reserve.npz")
INPUTS, OUTPUTS = ("occ", "start", "step", "active"), ("occ_out", "bucket", "slot", "inserted")


@pytest.fixture(
    params=["numpy", "numba", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def place(request):
    if request.param in ("numpy", "numba"):
        return Device(compiled=request.param == "numba")
    return Device(request.getfixturevalue(request.param))


def launch_every_kernel(device, monkeypatch):
    monkeypatch.setattr(hashtable_gpu, "SERIALS", 0)
    table = HashTable(2, device=Device(device))
    one = np.ones(1, "u4")
    table.insert(one)
    table.lookup(one)
    reserve_on(Device(device), Geometry(2, 2, 2), np.zeros(2, "u4"), one, one, one > 0)


def golden(case):
    inputs, outputs = ([GOLDEN[f"{case}__{name}"] for name in names] for names in (INPUTS, OUTPUTS))
    shape = Geometry.checked(
        len(inputs[0]), *(int(GOLDEN[f"{case}__{n}"]) for n in ("bucket_size", "max_probes"))
    )
    return shape, inputs, outputs


def requests(seed, shape, count, starts=None):
    """Random holes, stray bits above the bucket size, and a tenth of the requests inactive."""
    rng = np.random.default_rng(seed)
    occ = np.bitwise_and.reduce(rng.integers(0, 1 << 32, (2, shape.capacity), "u4"))
    start, step = (
        rng.integers(0, starts or shape.capacity, count, "u4"),
        rng.integers(0, 1 << 32, count, "u4") | 1,
    )
    return occ, start, step, rng.random(count) < 0.9


def check_reservation(shape, occ, start, step, active, result):
    """Invariants 1 to 4."""
    after, bucket, slot, inserted = result
    slots, last = np.uint32((1 << shape.bucket_size) - 1), shape.capacity - 1
    at, bit = bucket[inserted], np.uint32(1) << slot[inserted].astype("u4")
    assert active[inserted].all() and (slot < shape.bucket_size).all() and not (occ[at] & bit).any()
    assert np.bincount(at.astype("i8") * 32 + slot[inserted], minlength=1).max() <= 1
    due = occ.copy()
    np.bitwise_or.at(due, at, bit)
    assert (after == due).all() and not (~after[at] & (bit - 1)).any()
    assert not slot[~inserted].any() and (bucket[~active] == start[~active]).all()
    failed = active & ~inserted
    assert (bucket == (start + shape.max_probes * step.astype("i8")) & last)[failed].all()
    rows = np.flatnonzero(active)
    if shape.max_probes == shape.capacity:
        assert inserted.sum() == min(active.sum(), np.unpackbits((~occ & slots).view("u1")).sum())
        # a failure means that all buckets are full, as the count has shown
        rows = np.flatnonzero(inserted)
    for probe in range(shape.max_probes):
        here = (start[rows] + probe * step[rows].astype("i8")) & last
        passing = ~inserted[rows] | (here != bucket[rows])
        assert (after[here[passing]] & slots == slots).all()
        rows = rows[passing]
        if not len(rows):
            break
    assert not inserted[rows].any()


def check_insert(table, keys, active=None, cost=None):
    """Invariant 5, and the choice of representatives."""
    before, size = table.lookup(keys), len(table)
    done = table.insert(keys, active, cost)
    rows = np.arange(len(keys)) if cost is None else np.argsort(cost, kind="stable")
    rows = rows if active is None else rows[active[rows]]
    _, firsts, group = np.unique(keys[rows], return_index=True, return_inverse=True)
    firsts = rows[firsts]
    indices = done.indices[rows]
    assert (indices == done.indices[firsts][group]).all()
    assert (np.delete(done.indices, rows) == -1).all()
    assert (table.lookup(keys[rows]) == indices).all()
    assert done.failed == (indices < 0).sum()
    assert (indices == before[rows])[before[rows] >= 0].all()
    assert (done.indices < table.slots).all()
    firsts = np.sort(firsts[done.indices[firsts] >= 0])
    assert np.bincount(done.indices[firsts], minlength=1).max() <= 1
    assert np.array_equal(np.flatnonzero(done.unique), firsts)
    assert np.array_equal(np.flatnonzero(done.inserted), firsts[before[firsts] < 0])
    assert len(table) == size + done.inserted.sum()
    return done


@pytest.mark.parametrize("case", GOLDEN["cases"])
def test_the_reference_is_reproduced(place, case):
    """A GPU gets the requests in runs where none visits a bucket that an earlier one won."""
    shape, (occ, start, step, active), (occ_out, *due) = golden(case)
    cuts, won = [0], set()
    for row in np.flatnonzero(active) if place.gpu else ():
        path = (
            (int(start[row]) + np.arange(shape.max_probes) * int(step[row])) % shape.capacity
        ).tolist()
        if won.intersection(path[: path.index(due[0][row]) + 1] if due[2][row] else path):
            cuts, won = [*cuts, row], set()
        won |= {due[0][row]} if due[2][row] else set()
    for rows in map(slice, cuts, [*cuts[1:], None]):
        occ, *found = reserve_on(place, shape, occ, start[rows], step[rows], active[rows])
        assert all(
            np.array_equal(ours, theirs[rows]) for ours, theirs in zip(found, due, strict=True)
        )
    assert np.array_equal(occ, occ_out)


@pytest.mark.parametrize(
    ("shape", "count"),
    [(Geometry(8, 1, 8), 20), (Geometry(4, 32, 4), 128), (Geometry(32, 5, 2), 200)],
    ids=str,
)
def test_competing_requests_keep_the_invariants(place, shape, count):
    inputs = requests(1, shape, count)
    check_reservation(shape, *inputs, reserve_on(place, shape, *inputs))


@given(
    st.integers(0, 6),
    st.integers(1, 32),
    st.integers(1, 70),
    st.integers(0, 300),
    st.integers(0, 99),
)
def test_numpy_and_numba_reserve_alike(power, width, limit, count, seed):
    shape = Geometry.checked(1 << power, width, limit)
    inputs = requests(seed, shape, count)
    ours, theirs = (
        reserve_slots(*inputs, bucket_size=width, max_probes=limit, device=d)
        for d in ("numpy", "numba")
    )
    check_reservation(shape, *inputs, ours)
    assert all(map(np.array_equal, ours, theirs))


@pytest.mark.parametrize("limit", [1, 4])
def test_many_more_requests_than_slots(limit):
    shape = Geometry(1024, 2, limit)
    inputs = requests(4, shape, 9000)
    ours, theirs = (
        reserve_on(Device(compiled=compiled), shape, *inputs) for compiled in (False, True)
    )
    check_reservation(shape, *inputs, ours)
    assert all(map(np.array_equal, ours, theirs))


@pytest.mark.parametrize("dtype", ["u8", "i4"])
def test_batches_with_duplicates_and_extreme_keys(place, dtype):
    rng, limits = np.random.default_rng(2), np.iinfo(dtype)
    pool = rng.integers(limits.min, limits.max, 120, dtype)
    pool[:5] = np.array([0, limits.max, limits.min + 1, 1 << 30, limits.max - 1], dtype)
    pool[5] = ~pool[0] if limits.min else 1 << 32
    table = HashTable(dtype=dtype, bucket_size=3, capacity=64, seed=5, device=place)
    assert (table.lookup(pool) == -1).all()
    check_insert(table, np.append(rng.choice(pool[:50], 240), pool[:50]))
    check_insert(table, rng.choice(pool[:100], 128), rng.random(128) < 0.7, rng.integers(0, 3, 128))
    check_insert(table, pool[:100])
    assert not check_insert(table, pool[99::-1]).inserted.any()
    assert len(table) == 100 and (table.lookup(pool[100:]) == -1).all()
    start, step = Geometry.checked(64, 3, None, 5).sequences(pool[:100].view(f"u{pool.itemsize}"))
    assert (
        (start + (table.probe_lengths(pool[:100]) - 1) * step) % 64 == table.lookup(pool[:100]) // 3
    ).all()


def test_a_full_table_tells_failed_rows_from_present_ones(place):
    table, keys = HashTable(capacity=4, device=place), np.arange(24) % 12
    for _ in range(2):
        assert check_insert(table, keys).failed == 8 and table.load == 1


def test_an_empty_batch(place):
    table = HashTable(0, device=place)
    assert table.insert([]).indices.shape == table.lookup([]).shape == (0,) and len(table) == 0


def test_keys_with_one_fingerprint_stay_apart(device):
    keys, shape = np.arange(20_000, dtype="u8"), Geometry.checked(1 << 31, 1, None)
    bits = keys + np.uint64(shape.salt)
    for shift, factor in (
        (30, 0xBF58476D1CE4E5B9),
        (27, 0x94D049BB133111EB),
        (31, 0x9E3779B97F4A7C15),
    ):
        bits = (bits ^ bits >> shift) * np.uint64(factor)
    order = np.argsort(bits >> 41)
    twins = keys[order[np.flatnonzero(np.diff(bits[order] >> 41) == 0)[0] :][:2]]
    together, in_turn = (HashTable(dtype="u8", capacity=1, device=Device(device)) for _ in range(2))
    assert check_insert(together, twins).inserted.all()
    assert all(check_insert(in_turn, twins[at : at + 1]).inserted.all() for at in range(2))


def test_serials_are_used_again(device, monkeypatch):
    monkeypatch.setattr(hashtable_gpu, "SERIALS", 30)
    table = HashTable(64, device=Device(device))
    for first in (0, 5, 10):
        check_insert(table, first + np.arange(20) % 10)
    assert len(table) == 20


@given(
    st.lists(st.lists(st.integers(-20, 20)), max_size=3),
    st.integers(0, 4),
    st.integers(1, 5),
    st.integers(1, 20),
)
def test_numpy_and_numba_build_one_table(batches, power, width, limit):
    tables = [
        HashTable(capacity=1 << power, bucket_size=width, max_probes=limit, device=d)
        for d in ("numpy", "numba")
    ]
    for batch in batches:
        assert all(
            map(np.array_equal, *(check_insert(table, np.array(batch, int)) for table in tables))
        )


def test_bits_are_counted_without_numpy_2():
    words = np.array([0, 1, 0b1011, 1 << 31, (1 << 32) - 1], "u4")
    assert cpu._count_bits_by_unpacking(words).tolist() == [0, 1, 3, 1, 32]
    assert cpu._count_bits_by_unpacking(words[:0]).tolist() == []


def test_keys_are_compared_by_value_across_types():
    table = HashTable(4, np.uint32)
    table.insert([5, (1 << 32) - 1])
    assert (table.lookup(np.array([5, -1, (1 << 32) + 5], ">i8")) >= 0).tolist() == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"start": [0, 4]}, "start: row 1 is 4"),  # xtructure writes out of bounds
        ({"start": [-1, 0]}, "start: row 0 is -1"),
        ({"step": [1, 2]}, "step: row 1 is 2"),  # xtructure fails with room left
        ({"step": [1]}, r"step: the shape is \(1,\)"),
        ({"active": [1, 0]}, "active: expected booleans"),
        ({"occ": np.zeros(3, "u4")}, "power of two"),
        ({"occ": np.zeros(4, "u8")}, "occ: expected uint32"),
        ({"capacity": 8}, "occ: it has 4 words"),
        ({"bucket_size": 33}, "bucket_size cannot be 33"),
        ({"max_probes": 0}, "max_probes cannot be 0"),
    ],
)
def test_bad_requests_are_named(change, words):
    with pytest.raises(InputError, match=words):
        reserve_slots(
            **{"occ": np.zeros(4, "u4"), "start": [0, 1], "step": [1, 3], "bucket_size": 2} | change
        )


def test_bad_tables_and_keys_are_named():
    table = HashTable(4, "i4")
    for words, attempt in {
        "either entries": HashTable,
        "dtype cannot be": lambda: HashTable(4, float),
        "keys: expected integers": lambda: table.insert([1.5]),
        "keys: the shape": lambda: table.lookup([[1]]),
        "keys: row 1 is 4294967296": lambda: table.insert([1, 1 << 32]),
        "cost: it holds NaN": lambda: table.insert([1], cost=[np.nan]),
    }.items():
        with pytest.raises(InputError, match=words):
            attempt()
    assert len(table) == 0


@pytest.mark.parametrize(("start", "step"), [(4, 1), (-1, 1), (1 << 32, 1), (0, 2)])
def test_the_kernel_refuses_bad_requests_itself(device, start, step):
    occ, out = device.zeros(4, "u4"), [device.empty(1, dtype) for dtype in ("i4", "i4", "u1")]
    request = (device.upload(np.array([value])) for value in (start, step))
    assert not hashtable_gpu.reserve(device, Geometry(4, 2, 4), occ, *request, None, *out)
    assert not device.download(occ).any()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_are_answered_with_tensors(where):
    torch = pytest.importorskip("torch")
    shape = Geometry(64, 8, 64)
    inputs = requests(3, shape, 300)
    tensors = [torch.from_numpy(array).to(where) for array in inputs]
    result = reserve_slots(*tensors, bucket_size=8)
    assert {part.device.type for part in result} == {where} and np.array_equal(
        tensors[0].cpu(), inputs[0]
    )
    check_reservation(shape, *inputs, [part.cpu().numpy() for part in result])
    with pytest.raises(InputError, match="step: row 0 is 2"):
        reserve_slots(tensors[0], *torch.tensor([[0], [2]], device=where), bucket_size=8)
    table, keys = (
        HashTable(8, torch.int64, device=where),
        torch.tensor([7, 0, -1, 0, 7, 0, 9, 0], device=where)[::2],
    )
    done = table.insert(keys, keys != 9, torch.tensor([2.0, 1, 1, 0], device=where).bfloat16())
    assert (
        done.inserted.tolist() == [False, True, True, False] and done.indices.device == keys.device
    )
    assert torch.equal(table.lookup(keys), done.indices) and torch.equal(
        table.lookup(keys.int()), done.indices
    )
    assert table.insert(keys[:0]).failed == 0 and len(table.lookup(keys[:0])) == 0


@pytest.mark.gpu
def test_a_table_follows_torch_from_stream_to_stream():
    torch = pytest.importorskip("torch")
    table = HashTable(1 << 21, device="cuda")
    for last in (1 << 20, 1 << 21):
        with torch.cuda.stream(torch.cuda.Stream()):
            keys = torch.randperm(last, device="cuda")
            done = table.insert(keys)
            assert torch.equal(done.inserted, keys >= last - (1 << 20))
            assert np.array_equal(table.lookup(keys.cpu().numpy()), done.indices.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 2, 3, 8, 31, 32])
@pytest.mark.parametrize(
    ("capacity", "limit", "count", "starts"),
    [
        (1 << 17, None, 1 << 16, 4),
        (1 << 10, None, 1 << 21, None),
        (1 << 16, 3, 1 << 21, None),
        (1, None, 1 << 20, 1),
    ],
)
def test_reservation_under_contention(gpu, width, capacity, limit, count, starts):
    shape = Geometry.checked(capacity, width, limit)
    inputs = requests(width, shape, count, starts)
    check_reservation(shape, *inputs, reserve_on(Device(gpu), shape, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "width"), [("u8", 2), ("u4", 1), ("i8", 32)])
@pytest.mark.parametrize(
    ("distinct", "slots"), [(1, 64), (1000, 1 << 10), (3000, 1 << 10), (600_000, 1 << 20)], ids=str
)
def test_the_table_under_contention(gpu, dtype, width, distinct, slots):
    rng = np.random.default_rng(distinct)
    pool = (np.arange(2 * distinct, dtype="u8") * np.uint64(0xD1342543DE82EF95)).astype(dtype)
    table = HashTable(dtype=dtype, bucket_size=width, capacity=slots // width, device=Device(gpu))
    batches = rng.choice(pool[: -(-distinct // 2)], 1 << 20), rng.choice(pool[:distinct], 1 << 20)
    for keys in batches:
        check_insert(table, keys)
    assert not check_insert(table, keys, rng.random(len(keys)) < 0.5).inserted.any()
    assert (
        len(table) == min(slots, len(np.unique(batches)))
        and (table.lookup(pool[distinct:]) == -1).all()
    )
