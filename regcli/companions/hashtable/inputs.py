"""A table's dimensions, and the checks on callers' one-dimensional arrays and tensors."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from regcli.backends.tensors import is_tensor
from regcli.core.arrays import Array
from regcli.core.errors import InputError

MAX_BUCKETS = 1 << 31
_MAX_INT64 = (1 << 63) - 1

# What a column may hold, as NumPy's letters for the kinds of dtype.
INTEGERS, BOOLEANS, REALS = "iu", "b", "iuf"
_KIND_NAMES = {INTEGERS: "integers", BOOLEANS: "booleans", REALS: "real numbers"}


class Geometry(NamedTuple):
    capacity: int  # buckets
    bucket_size: int  # slots in each
    max_probes: int  # buckets that a search may visit
    salt: int = 0  # added to each key before hashing

    @classmethod
    def checked(cls, capacity: Any, bucket_size: Any, max_probes: Any, seed: Any = 0) -> Geometry:
        capacity = _whole_number(capacity, "capacity", 1, MAX_BUCKETS)
        if capacity & (capacity - 1):
            raise InputError(
                f"capacity counts buckets and must be a power of two, not {capacity}; "
                f"use {1 << capacity.bit_length()}"
            )
        if max_probes is None:
            max_probes = capacity
        max_probes = min(_whole_number(max_probes, "max_probes", 1, _MAX_INT64), capacity)
        seed = _whole_number(seed, "seed", 0, _MAX_INT64)
        salt = (seed + 1) * 0x9E3779B97F4A7C15 % (1 << 63)
        return cls(capacity, _whole_number(bucket_size, "bucket_size", 1, 32), max_probes, salt)

    @property
    def slots(self) -> int:
        return self.capacity * self.bucket_size

    def sequences(self, keys: Array) -> tuple[Array, Array]:
        """The first bucket and the odd step of each unsigned key's probe sequence.

        They are the two halves of SplitMix64's finaliser.
        """
        bits = keys.astype(np.uint64) + np.uint64(self.salt)
        bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> 31
        start = bits.view(np.int64) & (self.capacity - 1)
        step = ((bits >> 32) | 1).view(np.int64)
        return start, step


def capacity_for(entries: Any, bucket_size: Any) -> int:
    """The least number of buckets, a power of two, that `entries` keys fill at most half of."""
    bucket_size = _whole_number(bucket_size, "bucket_size", 1, 32)
    entries = _whole_number(entries, "entries", 0, MAX_BUCKETS * bucket_size // 2)
    buckets = -(-2 * entries // bucket_size)
    return 1 << max(buckets - 1, 0).bit_length()


def _whole_number(value: Any, name: str, low: int, high: int) -> int:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or not low <= int(value) <= high:
        raise InputError(f"{name} cannot be {value!r}; give a whole number from {low} to {high:,}")
    return int(value)


def key_type(dtype: Any) -> np.dtype[Any]:
    """The table's type of key, from a name or from a NumPy or torch type."""
    name = str(dtype)
    try:
        chosen = np.dtype(name.removeprefix("torch.") if name.startswith("torch.") else dtype)
    except TypeError:
        chosen = None
    if chosen is None or chosen.kind not in INTEGERS or chosen.itemsize < 4:
        raise InputError(f"dtype cannot be {dtype}; choose from int32, uint32, int64, uint64")
    return chosen.newbyteorder("=")


def dtype_of(values: Any) -> np.dtype[Any]:
    if is_tensor(values):
        return np.dtype(str(values.dtype).removeprefix("torch."))
    return values.dtype


def column(value: Any, name: str, kinds: str, rows: int | None = None) -> Any:
    """`value` as a tensor or an array, with its type and shape checked."""
    if is_tensor(value):
        value = value.detach()
        kind = _tensor_kind(value)
    else:
        value = _as_array(value, name, kinds)
        kind = value.dtype.kind
    if kind not in kinds:
        raise InputError(
            f"{name}: expected {_KIND_NAMES[kinds]}, and got {value.dtype}; convert the array first"
        )
    if value.ndim != 1 or rows not in (None, len(value)):
        expected = f"({rows},); give one value for each row"
        if rows is None:
            expected = "(N,); flatten the array"
        raise InputError(f"{name}: the shape is {tuple(value.shape)}, and should be {expected}")
    return value


def _tensor_kind(tensor: Any) -> str:
    """NumPy's letter for the type, also for the floating-point types that NumPy lacks."""
    if tensor.is_floating_point():
        return "f"
    if tensor.is_complex():
        return "c"
    return dtype_of(tensor).kind


def _as_array(value: Any, name: str, kinds: str) -> Array:
    if np.ma.is_masked(value):
        raise InputError(
            f"{name}: masked arrays are not supported; pass the data, and the mask as `active`"
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name}: not an array of numbers ({error})") from None
    if array.size == 0 and array.dtype.kind == "f":  # NumPy makes float64 of an empty list
        return array.astype(bool if kinds == BOOLEANS else int)
    return array


def check_requests(geometry: Geometry, start: Array, step: Array, active: Array) -> None:
    """Every active request must start inside the table and have an odd step."""
    outside = active & ((start < 0) | (start >= geometry.capacity))
    if outside.any():
        row = outside.argmax()
        raise InputError(
            f"start: row {row} is {start[row]}, outside the {geometry.capacity} buckets; "
            "reduce it modulo that"
        )
    even = active & ((step & 1) == 0)
    if even.any():
        row = even.argmax()
        raise InputError(
            f"step: row {row} is {step[row]}, and an even step misses buckets; "
            "make it odd with `step | 1`"
        )


def on_host(values: Any) -> Array:
    """A column as a NumPy array. Integers keep their type."""
    if not is_tensor(values):
        return values
    if values.is_floating_point():
        values = values.double()
    return values.cpu().numpy()


def like(model: Any, values: Any) -> Any:
    """`values` as the same kind of array as `model`, on the same device."""
    if is_tensor(model):
        return sys.modules["torch"].as_tensor(values, device=model.device)
    return on_host(values)


def representable(values: Array, dtype: DTypeLike) -> Array:
    limits = np.iinfo(np.dtype(dtype).name)
    return (values >= limits.min) & (values <= limits.max)


def converted(values: Array, name: str, dtype: DTypeLike) -> Array:
    """The same values, contiguous and of `dtype`."""
    if not np.can_cast(values.dtype, dtype):
        fits = representable(values, dtype)
        if not fits.all():
            row = int(fits.argmin())
            raise InputError(
                f"{name}: row {row} is {values[row]}, which {np.dtype(dtype)} cannot hold; "
                "check the type"
            )
    return np.require(values, dtype, ["C", "A", "E"])
