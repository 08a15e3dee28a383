"""Callers' one-dimensional arrays and tensors: checking them, and answering in kind."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from regcli.backends import tensors
from regcli.backends.tensors import is_tensor
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli_kernels.runtime.device import DeviceArray, KernelDevice

_KINDS = {"iu": "integers", "b": "booleans", "iuf": "real numbers"}


def dtype_of(values: Any) -> np.dtype[Any]:
    return np.dtype(str(values.dtype)[6:]) if is_tensor(values) else values.dtype


def column(value: Any, name: str, kinds: str, rows: int | None = None) -> Any:
    """`value` as a tensor or an array, once its type and shape are known to be right."""
    if is_tensor(value):
        value = value.detach()
        kind = (
            "f"
            if value.is_floating_point()
            else "c"
            if value.is_complex()
            else dtype_of(value).kind
        )
    elif np.ma.is_masked(value):
        raise InputError(
            f"{name}: masked arrays are not supported; pass the data, and the mask as `active`"
        )
    else:
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise InputError(f"{name}: not an array of numbers ({error})") from None
        value = (
            value.astype(bool if kinds == "b" else int)
            if value.size == 0 and value.dtype.kind == "f"
            else value
        )
        kind = value.dtype.kind
    if kind not in kinds:
        raise InputError(
            f"{name}: expected {_KINDS[kinds]}, and got {value.dtype}; convert the array first"
        )
    if value.ndim != 1 or rows not in (None, len(value)):
        due = (
            "(N,); flatten the array" if rows is None else f"({rows},); give one value for each row"
        )
        raise InputError(f"{name}: the shape is {tuple(value.shape)}, and should be {due}")
    return value


def on_host(values: Any) -> Array:
    if is_tensor(values):
        return (values.double() if values.is_floating_point() else values).cpu().numpy()
    return values


def representable(values: Array, dtype: DTypeLike) -> Array:
    limits = np.iinfo(np.dtype(dtype).name)
    return (values >= limits.min) & (values <= limits.max)


def converted(values: Array, name: str, dtype: DTypeLike) -> Array:
    """Contiguous and of `dtype`, with the same values."""
    if not np.can_cast(values.dtype, dtype) and not (fits := representable(values, dtype)).all():
        row = int(fits.argmin())
        raise InputError(
            f"{name}: row {row} is {values[row]}, which {np.dtype(dtype)} cannot hold; check the type"
        )
    return np.require(values, dtype, ["C", "A", "E"])


def like(model: Any, values: Any) -> Any:
    """`values` as the same kind of array as `model`, in the same place."""
    return (
        sys.modules["torch"].as_tensor(values, device=model.device)
        if is_tensor(model)
        else on_host(values)
    )


def unsigned(array: DeviceArray) -> DeviceArray:
    return DeviceArray(array.address, array.shape, f"u{array.dtype.itemsize}", array.owner)


class Exchange:
    """Arrays into and out of a device. With `model`, a CUDA tensor there, torch owns them and nothing is copied."""

    def __init__(self, device: KernelDevice, model: Any = None) -> None:
        self.device, self._model = device if model is None else tensors.gpu_of(model), model

    def send(self, values: Any) -> DeviceArray:
        if self._model is not None:
            return tensors.view(like(self._model, values).contiguous())
        values = on_host(values)
        return self.device.upload(values.view(np.uint8) if values.dtype == bool else values)

    def empty(self, rows: int, dtype: str) -> DeviceArray:
        if self._model is not None:
            return tensors.view(
                self._model.new_empty(rows, dtype=getattr(sys.modules["torch"], dtype))
            )
        return self.device.empty(rows, "uint8" if dtype == "bool" else dtype)

    def receive(self, array: DeviceArray) -> Any:
        if self._model is not None:
            return array.owner
        values = self.device.download(array)
        return values.view(bool) if values.dtype == np.uint8 else values
