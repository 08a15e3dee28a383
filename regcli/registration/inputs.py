"""Whatever a caller passes as a cloud, as weights or as a start, made ready for a backend."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from regcli.backends import tensors
from regcli.backends.device import Request
from regcli.backends.paired.base import Data
from regcli.core.cloud import Cloud
from regcli.core.crs import Crs
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli.io.arrays import cloud_from_array
from regcli.io.clouds import read_cloud
from regcli.io.files import about
from regcli.io.hints import Hints
from regcli.io.subsets import select
from regcli.io.values import read_values
from regcli.registration.coordinate_systems import cartesian_crs
from regcli.registration.open3d_clouds import from_open3d, is_open3d
from regcli.registration.paired import confidence


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def name_of(value: Any, role: str) -> str:
    return os.fspath(value) if is_path(value) else role


@dataclass(frozen=True)
class Inputs:
    source: Any
    target: Any
    weights: Any = None
    source_conf: Any = None
    target_conf: Any = None

    def __post_init__(self) -> None:
        if (self.source_conf is None) != (self.target_conf is None):
            raise InputError(
                "--source-conf and --target-conf go together; for one map alone, use --weights"
            )
        if self.weights is not None and self.source_conf is not None:
            raise InputError(
                "--weights and the confidence maps both set the weights; give one or the other"
            )
        if sum(is_path(value) and value == "-" for value in vars(self).values()) > 1:
            raise InputError("only one input can be '-', standard input; save the others to files")


def load_cloud(value: Any, role: str, whole: bool = True, hints: Hints | None = None) -> Cloud:
    if is_path(value) and not isinstance(value, Cloud):
        return read_cloud(value, whole, hints)
    cloud = value if isinstance(value, Cloud) else _from_memory(value, role, whole)
    with about(role):
        return select(cloud, hints.selection) if hints else cloud


def _from_memory(value: Any, role: str, whole: bool) -> Cloud:
    if is_open3d(value):
        return from_open3d(value, role, whole)
    array = tensors.to_host(value, role)
    with about(role):
        return cloud_from_array(array)


class Geometry(NamedTuple):
    name: str  # in messages
    points: Data
    cloud: Cloud | None = None  # None for a tensor that stays on the GPU
    crs: Crs | None = None


def load_points(value: Any, role: str, request: Request) -> Data:
    return load_geometry(value, role, request).points


def load_geometry(
    value: Any,
    role: str,
    request: Request,
    hints: Hints | None = None,
    warn: Listener = lambda _: None,
    path: str | None = None,
) -> Geometry:
    """Refuses a cloud in degrees. `path` is the file of a cloud that has been read already."""
    name = path or name_of(value, f"the {role}")
    on_gpu = tensors.stays_on_gpu(value, request)
    if on_gpu and value.ndim >= 2 and value.shape[-1] == 3 and value.numel():
        return Geometry(name, tensors.borrow(value, (-1, 3)))
    cloud = load_cloud(value, role, False, hints)
    for note in cloud.notes:
        warn(note)
    return Geometry(name, cloud.points, cloud, cartesian_crs(cloud, name, warn))


def load_weights(inputs: Inputs, rows: int, request: Request) -> Data | None:
    def load(value: Any, flag: str, noun: str, may_borrow: bool = False) -> Any:
        values: Any
        if may_borrow and tensors.stays_on_gpu(value, request):
            values = tensors.borrow(value, (-1,))
        elif is_path(value):
            values = read_values(value).reshape(-1)
        else:
            values = tensors.to_host(value, flag).reshape(-1)
        if math.prod(values.shape) != rows or values.dtype.names:
            raise InputError(
                f"{name_of(value, flag)}: the number of {noun} ({len(values):,}) is not the "
                f"number of rows ({rows:,}); give one plain number per row"
            )
        return values

    if inputs.source_conf is not None:
        source_conf = load(inputs.source_conf, "--source-conf", "confidences")
        target_conf = load(inputs.target_conf, "--target-conf", "confidences")
        return confidence.combine(source_conf, target_conf)
    if inputs.weights is None:
        return None
    return load(inputs.weights, "--weights", "weights", may_borrow=True)


def load_start(options: Options) -> Sim3 | None:
    """The transform that `--init` gives; None for the starts that the solver finds."""
    init = options.init
    if options.named_start:
        return Sim3() if init == "identity" else None
    if is_path(init):
        from regcli.io.transforms import read_transform

        if not os.path.exists(init):
            raise InputError(
                f"--init: {os.fspath(init)!r} is not auto, lsq or identity, and no such file exists"
            )
        return read_transform(init)
    if isinstance(init, Sim3):
        return init
    matrix = init.matrix if isinstance(init, Result) else tensors.to_host(init, "--init")
    with about("--init"):
        return Sim3.from_matrix(matrix)
