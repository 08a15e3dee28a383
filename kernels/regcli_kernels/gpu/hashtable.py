"""A bucketed hash table with double hashing, and slot reservation on occupancy bits. A lane has a row to itself.

A slot of the table is two int64s, a tag and a key. The tag is 0 while the slot is empty, and otherwise

    serial (39 bits) | fresh (1 bit) | fingerprint (23 bits)

The serial names a row that holds the key. It is higher for later batches and, within one, for earlier rows; `fresh`
tells whether that row's batch brought the key. So one swap both claims a slot and says where its key can be read, in
the batch itself, and no lane waits for another's store.
"""

import triton
import triton.language as tl

from regcli_kernels.gpu.vec3 import Tuple, own_rows

SERIAL, FRESH, FINGERPRINT = tl.constexpr(24), tl.constexpr(1 << 23), tl.constexpr((1 << 23) - 1)
FIRST_SERIAL = tl.constexpr(1 << 24)
_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _count(total_ptr: tl.tensor, mask: tl.tensor) -> None:
    count = tl.sum(mask.to(tl.int32))
    tl.atomic_add(total_ptr, count.to(tl.int64), count > 0, sem="relaxed")


@triton.jit
def _wanted(
    active_ptr: tl.tensor, rows: tl.tensor, count: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    wanted = rows < count
    if MASKED:
        wanted = tl.load(active_ptr + rows, wanted, other=0) != 0
    return wanted


@triton.jit
def reserve_kernel(
    occ_ptr: tl.tensor, start_ptr: tl.tensor, step_ptr: tl.tensor, active_ptr: tl.tensor, count: tl.tensor,
    last: tl.tensor, width: tl.tensor, limit: tl.tensor, bucket_ptr: tl.tensor, slot_ptr: tl.tensor,
    inserted_ptr: tl.tensor, flags_ptr: tl.tensor, MASKED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`last` is the last bucket and `limit` the last probe. Flags: a request is invalid; every slot is taken."""
    rows = own_rows(BLOCK)
    searching = _wanted(active_ptr, rows, count, MASKED)
    start = tl.load(start_ptr + rows, rows < count, other=0).to(tl.int64)
    step = tl.load(step_ptr + rows, rows < count, other=1).to(tl.int32)
    invalid = searching & ((start < 0) | (start > last) | (step & 1 == 0))
    tl.store(flags_ptr + 0 * rows, 1, invalid)
    searching &= ~invalid
    bucket, slots = start.to(tl.int32), ((1 << width.to(tl.int64)) - 1).to(tl.uint32)
    probe, won, rounds = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.uint32), 0
    word = tl.load(occ_ptr + bucket, searching, other=0, volatile=True)
    while _any(searching):
        free = (word & slots) ^ slots
        bit = free ^ (free & (free - 1))
        trying, moving = searching & (free != 0), searching & (free == 0)
        before = tl.atomic_or(occ_ptr + bucket, bit, trying, sem="relaxed")
        won = tl.where(trying & (before & bit == 0), bit, won)
        bucket = tl.where(moving, (bucket + step) & last, bucket)
        spent = moving & (probe == limit)
        probe += moving.to(tl.int32)
        searching &= (won == 0) & ~spent
        word = tl.where(
            trying, before, tl.load(occ_ptr + bucket, moving & ~spent, other=0, volatile=True)
        )
        rounds += 1
        if (
            limit == last
        ):  # one failure proves that every slot is taken, which spares the others the whole circuit
            tl.store(flags_ptr + 1 + 0 * rows, 1, spent)
            if rounds & 63 == 0:
                hopeless = tl.load(flags_ptr + 1 + 0 * rows, searching, other=0, volatile=True) != 0
                bucket = tl.where(hopeless, start.to(tl.int32), bucket)
                searching &= ~hopeless
    exponent = (won.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    tl.store(bucket_ptr + rows, bucket, rows < count)
    tl.store(slot_ptr + rows, tl.maximum(exponent, 0), rows < count)
    tl.store(inserted_ptr + rows, (won != 0).to(tl.uint8), rows < count)


@triton.jit
def _claim(tag_ptr: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Swap `tag` for 0 where `mask` is set, and return what was there. Triton's own swap takes no mask."""
    if _INTERPRETED:
        held = tl.atomic_cas(tag_ptr, tl.where(mask, 0, -1).to(tl.int64), tag, sem="relaxed")
    else:
        held = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p atom.relaxed.gpu.global.cas.b64 $0, [$1], 0, $2; }",
            "=l,l,l,r", [tag_ptr.to(tl.int64), tag, mask.to(tl.int32)], tl.int64, is_pure=False, pack=1,
        )  # fmt: skip
    return held


@triton.jit
def search(
    table: Tuple, keys_ptr: tl.tensor, count: tl.tensor, first_serial: tl.tensor, rows: tl.tensor,
    wanted: tl.tensor, CLAIM: tl.constexpr,
) -> Tuple:  # fmt: skip
    """Each key's slot or -1, the tag that it held (0 if just claimed), the row's own tag, and the buckets visited."""
    table_ptr, last, width, limit, salt = table
    key = tl.load(keys_ptr + rows, wanted, other=0).to(tl.int64)
    bits = (key + salt).to(tl.uint64)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits ^= bits >> 31
    bucket, step = bits.to(tl.int32) & last, (bits >> 32).to(tl.int32) | 1
    top = first_serial + count - 1
    tag = ((top - rows) << SERIAL) | ((bits * 0x9E3779B97F4A7C15) >> 41).to(tl.int64)
    slot, probe, held = tl.zeros_like(bucket), tl.zeros_like(bucket), tl.zeros_like(tag)
    searching, found = wanted, rows < 0
    while _any(searching):
        tag_ptr = table_ptr + 2 * (bucket.to(tl.int64) * width + slot)
        held = tl.where(searching, tl.load(tag_ptr, searching, other=0, volatile=CLAIM), held)
        if CLAIM:
            empty = searching & (held == 0)
            held = tl.where(empty, _claim(tag_ptr, tag | FRESH, empty), held)
            claimed = empty & (held == 0)
            tl.store(tag_ptr + 1, key, claimed)
            found |= claimed
        searching &= held != 0
        alike = searching & ((held ^ tag) & FINGERPRINT == 0)
        in_batch = alike & (held >> SERIAL >= first_serial)
        other = tl.load(tag_ptr + 1, alike & ~in_batch, other=0)
        if CLAIM:
            other |= tl.load(keys_ptr + (top - (held >> SERIAL)), in_batch, other=0).to(tl.int64)
        found |= alike & (other == key)
        searching &= ~found
        searching &= (slot < width - 1) | (probe < limit)
        slot += searching.to(tl.int32)
        moving = searching & (slot == width)
        bucket, slot = tl.where(moving, (bucket + step) & last, bucket), tl.where(moving, 0, slot)
        probe += moving.to(tl.int32)
    return tl.where(found, bucket.to(tl.int64) * width + slot, -1), held, tag, probe + 1


@triton.jit
def insert_kernel(
    table_ptr: tl.tensor, last: tl.tensor, width: tl.tensor, limit: tl.tensor, salt: tl.tensor,
    first_serial: tl.tensor, keys_ptr: tl.tensor, count: tl.tensor, active_ptr: tl.tensor, index_ptr: tl.tensor,
    inserted_ptr: tl.tensor, unique_ptr: tl.tensor, totals_ptr: tl.tensor, MASKED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`inserted` and `unique` start as ones and are only ever cleared. The totals are new keys and failed rows.

    Equal keys compete for their slot's tag. Each exchange has one loser, whose flags are cleared by the lane that made
    the exchange; the first row never loses.
    """
    rows = own_rows(BLOCK)
    wanted = _wanted(active_ptr, rows, count, MASKED)
    table = (table_ptr, last, width, limit, salt)
    index, held, tag, _ = search(table, keys_ptr, count, first_serial, rows, wanted, True)
    tl.store(index_ptr + rows, index, rows < count)
    met = (index >= 0) & (held != 0)
    fresh = (held >> SERIAL >= first_serial) & (held & FRESH != 0)
    tag = tl.where(fresh, tag | FRESH, tag)
    bidding = met & (tag > held)
    held = tl.where(
        bidding, tl.atomic_max(table_ptr + 2 * index, tag, bidding, sem="relaxed"), held
    )
    loser = tl.where(met, first_serial + count - 1 - (tl.minimum(tag, held) >> SERIAL), rows)
    lost = (met | (index < 0)) & (
        loser < count
    )  # the tag of an earlier batch names no row of this one
    tl.store(unique_ptr + loser, 0, lost)
    tl.store(inserted_ptr + loser, 0, lost)
    tl.store(inserted_ptr + rows, 0, met & ~fresh)
    _count(totals_ptr, (index >= 0) & ~met)
    _count(totals_ptr + 1, wanted & (index < 0))


@triton.jit
def find_kernel(
    table_ptr: tl.tensor, last: tl.tensor, width: tl.tensor, limit: tl.tensor, salt: tl.tensor,
    first_serial: tl.tensor, keys_ptr: tl.tensor, count: tl.tensor, out_ptr: tl.tensor, probes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each key's index, or with `probes` the number of buckets that its search visits."""
    rows, table = own_rows(BLOCK), (table_ptr, last, width, limit, salt)
    index, _, _, visited = search(table, keys_ptr, count, first_serial, rows, rows < count, False)
    if probes != 0:
        index = visited.to(tl.int64)
    tl.store(out_ptr + rows, index, rows < count)


@triton.jit
def renumber_kernel(table_ptr: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Give every key the serial 1, so that the others can be used again."""
    rows = own_rows(BLOCK)
    tag = tl.load(table_ptr + 2 * rows, rows < slots, other=0)
    tl.store(table_ptr + 2 * rows, (tag & FINGERPRINT) | FIRST_SERIAL, tag != 0)
