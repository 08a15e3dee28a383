"""The settings of an alignment: `regcli align`'s flags, checked.

The CLI reads its choices here, so this module does not import NumPy.
"""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from regcli.core.checks import check_count, flag_of, positive
from regcli.core.errors import InputError
from regcli.core.losses import LOSSES
from regcli_kernels import layout

if TYPE_CHECKING:
    from regcli.core.procrustes import Model

# From `--method` to the kernels' code. To add a method, give it a code in `regcli_kernels.layout`,
# an entry here, and its formula in `_metric` of `regcli_kernels.cpu.icp` and `.gpu.icp`.
ICP_METHODS = {"gicp": layout.GICP, "plane": layout.PLANE, "point": layout.POINT}

CHOICES = {
    "pairing": ("auto", "rows", "none"),
    "method": tuple(ICP_METHODS),
    "model": (None, "sim3", "se3", "scale+se3"),
    "up": ("x", "y", "z"),
    "loss": ("auto", *LOSSES),
    "scale_rule": ("symmetric", "umeyama"),
}
MIN_CONFIDENCE = 0.75  # that a result needs, unless `--min-confidence` says otherwise
NAMED_STARTS = ("auto", "lsq", "identity")

# The default `--tol` of each pairing. ICP's is looser: its correspondences change with every step.
TOLERANCES = {"rows": 1e-7, "none": 1e-4}

# The flags that go to the file readers' `Hints`, and not to `Options`.
READER_FLAGS = ("columns", "decimal", "bin_columns", "intrinsics", "depth_scale")
REGION_FLAGS = ("crop", "range")  # these go there too, in the commands that have them


@dataclass(frozen=True)
class Options:
    pairing: str = "auto"
    model: str | None = None
    scale: float | None = None
    scale_range: tuple[float, float] | None = None
    scale_rule: str = "symmetric"
    yaw_only: bool = False
    up: str = "z"
    init: Any = "auto"  # a name, a path, a matrix or a Sim3
    loss: str = "auto"
    delta: float | str = "auto"
    max_iters: int = 50
    tol: float | None = None
    seed: int = 0
    device: str | None = None
    method: str = "gicp"
    voxel: float | str = "auto"
    max_distance: float | str = "auto"
    min_confidence: float = MIN_CONFIDENCE

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            _check_choice(name, getattr(self, name), allowed)
        check_count("max_iters", self.max_iters)
        check_count("seed", self.seed)
        if self.tol is not None:
            _check_tolerance(self.tol)
        self._set("min_confidence", _chance("min_confidence", self.min_confidence))
        for name in ("delta", "voxel", "max_distance"):
            self._set(name, length(name, getattr(self, name)))
        self._set("device", self.device or os.environ.get("REGCLI_DEVICE") or "auto")

        if self.scale is not None:
            self._set("scale", positive("scale", self.scale))
            if self.model not in (None, "scale+se3") or self.scale_range is not None:
                raise InputError(
                    "--scale holds the scale: use it with --model scale+se3, "
                    "and without --scale-range"
                )
            self._set("model", "scale+se3")
        if self.scale_range is not None:
            _check_scale_range(self.scale_range)
            if self.model == "se3":
                raise InputError(
                    "--scale-range bounds a scale that --model se3 holds at 1; use --model sim3"
                )
            self._set("model", self.model or "sim3")

    def _set(self, name: str, value: Any) -> None:
        """Assign to a field of this frozen instance, while it is being built."""
        object.__setattr__(self, name, value)

    def for_pairing(self, pairing: str) -> Options:
        """A copy with the defaults that depend on the pairing filled in."""
        default_model = "sim3" if pairing == "rows" else "se3"
        return replace(
            self,
            pairing=pairing,
            model=self.model or default_model,
            loss="tukey" if self.loss == "auto" else self.loss,
            tol=TOLERANCES[pairing] if self.tol is None else self.tol,
        )

    @property
    def tolerance(self) -> float:
        assert self.tol is not None, "call for_pairing first"
        return self.tol

    @property
    def named_start(self) -> str | None:
        return self.init if isinstance(self.init, str) and self.init in NAMED_STARTS else None

    @property
    def transforms(self) -> Model:
        """The transforms allowed.

        For `scale+se3` without `scale`, the scale is free here: it is yet to be estimated.
        """
        from regcli.core.procrustes import Model

        if self.model == "se3":
            low = high = 1.0
        elif self.scale is not None:
            low = high = self.scale
        else:
            low, high = self.scale_range or (0.0, math.inf)
        up = "xyz".index(self.up) if self.yaw_only else None
        return Model(low, high, umeyama=self.scale_rule == "umeyama", up=up)


def length(name: str, value: Any) -> float | str:
    """The checked value of a flag that takes a positive number or `auto`."""
    if isinstance(value, str) and value == "auto":
        return "auto"
    return positive(name, value, " or 'auto'")


def _chance(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and 0 <= value <= 1:
        return float(value)
    raise InputError(f"{flag_of(name)} must be from 0 to 1, such as 0.95, and not {value!r}")


def _check_choice(name: str, value: Any, allowed: Collection[str | None]) -> None:
    if value not in allowed:
        listed = ", ".join(choice for choice in allowed if choice is not None)
        raise InputError(f"{flag_of(name)} cannot be {value!r}; choose from {listed}")


def _check_tolerance(value: Any) -> None:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise InputError(f"--tol must be a number, 0 or more, and not {value!r}")


def _check_scale_range(bounds: Any) -> None:
    numeric = isinstance(bounds, Collection) and all(hasattr(x, "__float__") for x in bounds)
    if not numeric:
        raise InputError(f"--scale-range needs two numbers, LO and HI, not {bounds!r}")
    if not (len(bounds) == 2 and 0 <= bounds[0] <= bounds[1] and bounds[1] > 0):
        raise InputError(f"--scale-range needs 0 <= LO <= HI and HI > 0, not {tuple(bounds)}")
    if bounds[0] != 0:
        positive("scale_range", bounds[0])  # only HI may be infinite
