"""The settings of an alignment: `regcli align`'s flags, checked."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from regcli.core.errors import InputError
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model

CHOICES = {
    "pairing": ("auto", "rows", "none"),
    "method": ("gicp", "plane", "point"),
    "model": (None, "sim3", "se3", "scale+se3"),
    "up": ("x", "y", "z"),
    "loss": ("auto", *LOSSES),
    "scale_rule": ("symmetric", "umeyama"),
}
TOLERANCES = {
    "rows": 1e-7,
    "none": 1e-4,
}  # nearest neighbours change with every step, so ICP never settles as far
NAMED_STARTS = ("auto", "lsq", "identity")
READER_FLAGS = (
    "columns",
    "decimal",
    "bin_columns",
    "intrinsics",
    "depth_scale",
)  # these go to `Hints`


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

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                listed = ", ".join(filter(None, allowed))
                raise InputError(
                    f"{_flag(name)} cannot be {getattr(self, name)!r}; choose from {listed}"
                )
        for name in ("max_iters", "seed"):
            if not isinstance(value := getattr(self, name), numbers.Integral) or int(value) < 0:
                raise InputError(
                    f"{_flag(name)} must be a whole number, 0 or more, and not {value!r}"
                )
        if self.tol is not None and not (
            isinstance(self.tol, numbers.Real) and 0 <= float(self.tol) < math.inf
        ):
            raise InputError(f"--tol must be a number, 0 or more, and not {self.tol!r}")
        for name in ("delta", "voxel", "max_distance"):
            object.__setattr__(self, name, length(name, getattr(self, name)))
        object.__setattr__(self, "device", self.device or os.environ.get("REGCLI_DEVICE") or "auto")
        self._check_scale()

    def _check_scale(self) -> None:
        if self.scale is not None:
            object.__setattr__(self, "scale", _positive("scale", self.scale))
            if self.model not in (None, "scale+se3") or self.scale_range is not None:
                raise InputError(
                    "--scale holds the scale: use it with --model scale+se3, and without --scale-range"
                )
            object.__setattr__(self, "model", "scale+se3")
        if self.scale_range is not None:
            if not (
                isinstance(self.scale_range, Collection) and all(map(_is_number, self.scale_range))
            ):
                raise InputError(
                    f"--scale-range needs two numbers, LO and HI, not {self.scale_range!r}"
                )
            if (
                len(self.scale_range) != 2
                or not 0 <= self.scale_range[0] <= self.scale_range[1] > 0
            ):
                raise InputError(
                    f"--scale-range needs 0 <= LO <= HI and HI > 0, not {tuple(self.scale_range)}"
                )
            _positive("scale_range", self.scale_range[0] or 1)
            if self.model == "se3":
                raise InputError(
                    "--scale-range bounds a scale that --model se3 holds at 1; use --model sim3"
                )
            object.__setattr__(self, "model", self.model or "sim3")

    def for_pairing(self, pairing: str) -> Options:
        """With the defaults that depend on the pairing filled in."""
        return replace(
            self,
            pairing=pairing,
            model=self.model or ("sim3" if pairing == "rows" else "se3"),
            loss="tukey" if self.loss == "auto" else self.loss,
            tol=TOLERANCES[pairing] if self.tol is None else self.tol,
        )

    @property
    def tolerance(self) -> float:
        assert self.tol is not None, "it depends on the pairing"
        return self.tol

    @property
    def named_start(self) -> str | None:
        return self.init if isinstance(self.init, str) and self.init in NAMED_STARTS else None

    @property
    def transforms(self) -> Model:
        """The transforms allowed. `scale+se3` without `scale` is still free here: its scale is yet to be estimated."""
        held = 1.0 if self.model == "se3" else self.scale
        low, high = (held, held) if held else self.scale_range or (0.0, math.inf)
        return Model(
            low, high, self.scale_rule == "umeyama", "xyz".index(self.up) if self.yaw_only else None
        )


def length(name: str, value: Any) -> float | str:
    """The value of a flag that takes a positive number or `auto`."""
    return (
        "auto"
        if isinstance(value, str) and value == "auto"
        else _positive(name, value, " or 'auto'")
    )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__")


def _positive(name: str, value: Any, otherwise: str = "") -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{_flag(name)} must be a positive number{otherwise}, and not {value!r}")
