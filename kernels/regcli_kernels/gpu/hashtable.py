"""A bucketed hash table with double hashing, and slot reservation on occupancy bits.

Each lane handles one row of the batch. A slot of the table is two int64s, a tag and a key. The tag
is 0 while the slot is empty, and otherwise

    serial (39 bits) | fresh (1 bit) | fingerprint (23 bits)

The serial names a row that holds the key. It is higher for later batches and, within one batch,
for earlier rows. `fresh` tells whether that row's batch brought the key. So one compare-and-swap
both claims a slot and says where in the batch its key can be read, and no lane waits for another's
store.

In every kernel, `last` is the index of the last bucket (a power of two less one, so also a mask),
`width` the number of slots in a bucket, and `limit` the index of the last probe allowed.
"""

import triton
import triton.language as tl

from regcli_kernels.gpu.vec3 import Tuple, own_rows

SERIAL = tl.constexpr(24)  # the serial's lowest bit in a tag
FRESH = tl.constexpr(1 << 23)
FINGERPRINT = tl.constexpr((1 << 23) - 1)
FIRST_SERIAL = tl.constexpr(1 << 24)  # the serial 1, at its place in a tag
_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_MASKED_SWAP = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p atom.relaxed.gpu.global.cas.b64 $0, [$1], 0, $2; }"
)


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _add_count(total_ptr: tl.tensor, mask: tl.tensor) -> None:
    count = tl.sum(mask.to(tl.int32))
    tl.atomic_add(total_ptr, count.to(tl.int64), count > 0, sem="relaxed")


@triton.jit
def _active_rows(
    active_ptr: tl.tensor, rows: tl.tensor, count: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    active = rows < count
    if MASKED:
        active = tl.load(active_ptr + rows, active, other=0) != 0
    return active


@triton.jit
def reserve_kernel(
    occ_ptr: tl.tensor,
    start_ptr: tl.tensor,
    step_ptr: tl.tensor,
    active_ptr: tl.tensor,
    count: tl.tensor,
    last: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    bucket_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    inserted_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row sets the lowest clear bit of the first bucket on its probe sequence that has one.

    `flags[0]` is set if a request is invalid, and `flags[1]` if every slot is taken.
    """
    rows = own_rows(BLOCK)
    searching = _active_rows(active_ptr, rows, count, MASKED)
    start = tl.load(start_ptr + rows, rows < count, other=0).to(tl.int64)
    step = tl.load(step_ptr + rows, rows < count, other=1).to(tl.int32)
    invalid = searching & ((start < 0) | (start > last) | (step & 1 == 0))
    tl.store(flags_ptr + 0 * rows, 1, invalid)  # `0 * rows` gives each lane the same address
    searching &= ~invalid

    bucket = start.to(tl.int32)
    slot_bits = ((1 << width.to(tl.int64)) - 1).to(tl.uint32)
    probe = tl.zeros((BLOCK,), tl.int32)
    won_bit = tl.zeros((BLOCK,), tl.uint32)
    rounds = 0
    occupied = tl.load(occ_ptr + bucket, searching, other=0, volatile=True)
    while _any(searching):
        free = (occupied & slot_bits) ^ slot_bits
        lowest_free = free ^ (free & (free - 1))
        trying = searching & (free != 0)
        moving = searching & (free == 0)
        before = tl.atomic_or(occ_ptr + bucket, lowest_free, trying, sem="relaxed")
        won_bit = tl.where(trying & (before & lowest_free == 0), lowest_free, won_bit)
        bucket = tl.where(moving, (bucket + step) & last, bucket)
        exhausted = moving & (probe == limit)
        probe += moving.to(tl.int32)
        searching &= (won_bit == 0) & ~exhausted
        next_bucket = tl.load(occ_ptr + bucket, moving & ~exhausted, other=0, volatile=True)
        occupied = tl.where(trying, before, next_bucket)
        rounds += 1
        # A row that has probed every bucket proves the table full, so the others can stop early.
        # They end at their first bucket, as they would after the whole cycle.
        if limit == last:
            tl.store(flags_ptr + 1 + 0 * rows, 1, exhausted)
            if rounds & 63 == 0:
                full = tl.load(flags_ptr + 1 + 0 * rows, searching, other=0, volatile=True) != 0
                bucket = tl.where(full, start.to(tl.int32), bucket)
                searching &= ~full

    # The position of a single bit is its exponent as a float.
    exponent = (won_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    tl.store(bucket_ptr + rows, bucket, rows < count)
    tl.store(slot_ptr + rows, tl.maximum(exponent, 0), rows < count)
    tl.store(inserted_ptr + rows, (won_bit != 0).to(tl.uint8), rows < count)


@triton.jit
def _claim(tag_ptr: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Where `mask` is set, store `tag` if the slot is empty. Returns the tag that was there.

    `tl.atomic_cas` takes no mask, hence the assembly. The interpreter has no assembly, so there
    the masked lanes compare with -1, which no slot holds.
    """
    if _INTERPRETED:
        held = tl.atomic_cas(tag_ptr, tl.where(mask, 0, -1).to(tl.int64), tag, sem="relaxed")
    else:
        held = tl.inline_asm_elementwise(
            _MASKED_SWAP,
            "=l,l,l,r",
            [tag_ptr.to(tl.int64), tag, mask.to(tl.int32)],
            tl.int64,
            is_pure=False,
            pack=1,
        )
    return held


@triton.jit
def search(
    table: Tuple,
    keys_ptr: tl.tensor,
    count: tl.tensor,
    first_serial: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    CLAIM: tl.constexpr,
) -> Tuple:
    """Find each wanted row's key. With CLAIM, a key that is missing takes the first empty slot.

    Returns the slot's index or -1, the tag that the slot held (0 if just claimed), the row's own
    tag, and the number of buckets visited.
    """
    table_ptr, last, width, limit, salt = table
    key = tl.load(keys_ptr + rows, wanted, other=0).to(tl.int64)
    bits = (key + salt).to(tl.uint64)  # mixed by SplitMix64's finaliser
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits ^= bits >> 31
    bucket = bits.to(tl.int32) & last
    step = (bits >> 32).to(tl.int32) | 1
    top_serial = first_serial + count - 1  # that of row 0
    serial_bits = (top_serial - rows) << SERIAL
    fingerprint = ((bits * 0x9E3779B97F4A7C15) >> 41).to(tl.int64)
    tag = serial_bits | fingerprint

    slot = tl.zeros_like(bucket)
    probe = tl.zeros_like(bucket)
    held = tl.zeros_like(tag)
    searching = wanted
    found = rows < 0  # false in every lane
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

        # A key of this batch may not be stored in its slot yet, so it is read from its row.
        same_fingerprint = searching & ((held ^ tag) & FINGERPRINT == 0)
        in_batch = same_fingerprint & (held >> SERIAL >= first_serial)
        held_key = tl.load(tag_ptr + 1, same_fingerprint & ~in_batch, other=0)
        if CLAIM:
            held_row = top_serial - (held >> SERIAL)
            held_key |= tl.load(keys_ptr + held_row, in_batch, other=0).to(tl.int64)
        found |= same_fingerprint & (held_key == key)

        searching &= ~found
        searching &= (slot < width - 1) | (probe < limit)
        slot += searching.to(tl.int32)
        moving = searching & (slot == width)
        bucket = tl.where(moving, (bucket + step) & last, bucket)
        slot = tl.where(moving, 0, slot)
        probe += moving.to(tl.int32)
    index = tl.where(found, bucket.to(tl.int64) * width + slot, -1)
    return index, held, tag, probe + 1


@triton.jit
def insert_kernel(
    table_ptr: tl.tensor,
    last: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    salt: tl.tensor,
    first_serial: tl.tensor,
    keys_ptr: tl.tensor,
    count: tl.tensor,
    active_ptr: tl.tensor,
    index_ptr: tl.tensor,
    inserted_ptr: tl.tensor,
    unique_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Insert a batch of keys. `totals` counts the new keys, then the rows that found no room.

    `inserted` and `unique` start as ones and are only ever cleared. Equal keys compete for their
    slot's tag with an atomic maximum. Each exchange has one loser, whose flags are cleared by the
    lane that made the exchange. The first row of a key has the highest serial, and never loses.
    """
    rows = own_rows(BLOCK)
    active = _active_rows(active_ptr, rows, count, MASKED)
    table = (table_ptr, last, width, limit, salt)
    index, held, tag, _ = search(table, keys_ptr, count, first_serial, rows, active, True)
    tl.store(index_ptr + rows, index, rows < count)

    present = (index >= 0) & (held != 0)  # another row, of any batch, claimed the key's slot
    fresh = (held >> SERIAL >= first_serial) & (held & FRESH != 0)
    tag = tl.where(fresh, tag | FRESH, tag)
    competing = present & (tag > held)
    before = tl.atomic_max(table_ptr + 2 * index, tag, competing, sem="relaxed")
    held = tl.where(competing, before, held)
    top_serial = first_serial + count - 1
    loser = tl.where(present, top_serial - (tl.minimum(tag, held) >> SERIAL), rows)
    # A tag from an earlier batch gives a row beyond this batch, which has no flags to clear.
    lost = (present | (index < 0)) & (loser < count)
    tl.store(unique_ptr + loser, 0, lost)
    tl.store(inserted_ptr + loser, 0, lost)
    tl.store(inserted_ptr + rows, 0, present & ~fresh)
    _add_count(totals_ptr, (index >= 0) & ~present)
    _add_count(totals_ptr + 1, active & (index < 0))


@triton.jit
def find_kernel(
    table_ptr: tl.tensor,
    last: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    salt: tl.tensor,
    first_serial: tl.tensor,
    keys_ptr: tl.tensor,
    count: tl.tensor,
    out_ptr: tl.tensor,
    probes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each key's index, or with `probes` the number of buckets that its search visits."""
    rows = own_rows(BLOCK)
    table = (table_ptr, last, width, limit, salt)
    index, _, _, visited = search(table, keys_ptr, count, first_serial, rows, rows < count, False)
    if probes != 0:
        index = visited.to(tl.int64)
    tl.store(out_ptr + rows, index, rows < count)


@triton.jit
def renumber_kernel(table_ptr: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Give every key the serial 1, so that the higher serials can be used again."""
    rows = own_rows(BLOCK)
    tag = tl.load(table_ptr + 2 * rows, rows < slots, other=0)
    tl.store(table_ptr + 2 * rows, (tag & FINGERPRINT) | FIRST_SERIAL, tag != 0)
