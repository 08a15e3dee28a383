"""From a file's columns to the loss's inputs, with the work and free sets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from regcli.companions.xray.columns import Columns
from regcli.companions.xray.terms import DOMAINS, Terms, gather
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io import mtz, text

_ROLES = {"fo": "fobs", "fc": "fcalc"}  # where a term's name is not its flag's


@dataclass(frozen=True)
class Choices:
    """The command's flags. `labels` maps a role to a column, a number or "none"; the usual labels serve the rest."""

    labels: dict[str, str]
    free_value: int | None = None
    sigma_a: float | None = None
    add_sigma: bool = False
    spacegroup: str | None = None
    cell: tuple[float, ...] | None = None
    drop_invalid: bool = False


class Reflections:
    """`terms.mask` is `work | free`. `sources` says where inputs came from, and `dropped` why rows are in neither."""

    def __init__(self, columns: Columns, choices: Choices) -> None:
        self._columns, self._choices = columns, choices
        self.sources: dict[str, str | float] = {}
        self.dropped: dict[str, int] = {}
        self.warnings = list(columns.notes)
        self._count: int | None = None
        fo, fc = self._required("fobs"), self._required("fcalc")
        self._used = np.ones(len(fo), bool)
        if (mask := self._flags("mask")) is not None:
            self._drop(mask != 1, "masked")

        self.hkl = self._indices()
        self.spacegroup = choices.spacegroup or columns.spacegroup
        self._cell = choices.cell or columns.cell
        centric, epsilon = self._symmetry()
        self.resolution = self._resolution()
        alpha, beta = (
            self._optional(role) if choices.sigma_a is None else None for role in ("alpha", "beta")
        )
        model_error = beta is not None or choices.sigma_a is not None
        sigma = self._required("sigma") if choices.add_sigma or not model_error else None
        self.epsilon = self._epsilon(epsilon) if model_error else None
        self._check_flags_apply(model_error)
        given = {
            "fo": fo,
            "fc": fc,
            "sigma": sigma,
            "alpha": alpha,
            "beta": beta,
            "epsilon": self.epsilon,
        }
        for name, values in given.items():
            if isinstance(values, np.ndarray):
                self._screen(name, values)

        self.free_rule, free = self._free_set()
        self.work, self.free = self._used & ~free, self._used & free
        if not self._used.any():
            causes = ", ".join(
                f"{count:,} {cause.replace('_', ' ')}" for cause, count in self.dropped.items()
            )
            raise InputError(
                f"no reflection is usable ({causes or 'there are none'}); check the columns"
            )
        beta = 1.0 if choices.sigma_a is not None else beta  # until the shells are known
        self.terms: Terms = gather(fo, fc, sigma, centric, self._used, alpha, beta, self.epsilon)

    def _optional(self, role: str) -> Any:
        label, columns = self._choices.labels.get(role), self._columns
        if label is not None and label.lower() == "none":
            return None
        if (
            role in ("alpha", "beta", "epsilon")
            and label
            and (number := text.number(label)) is not None
        ):
            self.sources[role] = number
            return number
        fobs = self.sources.get("fobs")
        paired = (f"SIG{fobs}", f"SIGMA{fobs}", f"{fobs}_sigma") if role == "sigma" else ()
        index = columns.usual(role, paired) if label is None else columns.named(role, label)
        if index is None:
            return None
        self.sources[role] = name = columns.names[index]
        values = columns.load(index)
        if self._count is None:
            if values.ndim != 1:
                raise InputError(
                    f"{name}: expected shape (N,), one amplitude per reflection, and got {values.shape}"
                )
            self._count = len(values)
        shape = (self._count, 3) if role == "hkl" else (self._count,)
        if values.shape != shape and (
            values.ndim or role not in ("sigma", "alpha", "beta", "epsilon")
        ):
            raise InputError(
                f"{name}: expected shape {shape} to go with {fobs}, and got {values.shape}"
            )
        return np.broadcast_to(values, shape)

    def _required(self, role: str) -> Array:
        if (values := self._optional(role)) is None:
            what = {
                "fobs": "observed amplitudes",
                "fcalc": "model amplitudes",
                "sigma": "standard deviations",
            }[role]
            advice = {
                "fcalc": ", or use a refinement program's output",
                "sigma": ", or give --beta",
            }.get(role, "")
            raise InputError(
                f"found no {what} among {self._columns.listing}; name them with --{role}{advice}"
            )
        return values

    def _refuse(
        self, role: str, values: Array, wrong: Array, expected: str, advice: str = "correct it"
    ) -> None:
        if len(rows := np.flatnonzero(wrong)):
            raise InputError(
                f"{self._columns.place(int(rows[0]))}: {self.sources[role]} is {values[rows[0]]:g}, where {expected} "
                f"was expected ({len(rows):,} such in all); {advice}"
            )

    def _drop(self, rows: Array, cause: str) -> None:
        if count := int(np.count_nonzero(rows & self._used)):
            self.dropped[cause] = self.dropped.get(cause, 0) + count
            self._used &= ~rows

    def _screen(self, name: str, values: Array) -> None:
        role, (expected, valid) = _ROLES.get(name, name), DOMAINS[name]
        self._drop(np.isnan(values), f"missing_{role}")
        if not self._choices.drop_invalid:
            self._refuse(
                role,
                values,
                ~valid(values) & self._used,
                expected,
                "correct it, or give --drop-invalid",
            )
        self._drop(~valid(values), f"invalid_{role}")

    def _flags(self, role: str) -> Any:
        if (values := self._optional(role)) is not None:
            self._refuse(
                role, values, self._used & ~np.isin(values, (0, 1)) & ~np.isnan(values), "0 or 1"
            )
            self._drop(np.isnan(values), f"missing_{role}")
        return values

    def _indices(self) -> Array | None:
        axes = {role: self._optional(role) for role in "hkl"}
        if any(values is None for values in axes.values()):
            if (whole := self._optional("hkl")) is None:
                return None
            axes = {"hkl": whole}
        for role, values in axes.items():
            for axis in np.atleast_2d(values.T):
                self._refuse(
                    role, axis, (axis != np.round(axis)) | (np.abs(axis) > 1e6), "a Miller index"
                )
        return np.ascontiguousarray(np.column_stack(list(axes.values())), np.int32)

    def _need_indices(self, flag: str) -> Array:
        if self.hkl is None:
            raise InputError(f"{flag} needs Miller indices; add columns h, k and l")
        return self.hkl

    def _symmetry(self) -> tuple[Array | None, Array | None]:
        """A column of centric flags yields only to a space group that was asked for."""
        centric, epsilon = None, None
        if self.spacegroup:
            centric, epsilon = mtz.symmetry(
                self.spacegroup, self._need_indices("--spacegroup"), self._cell
            )
            self.sources["centric"] = f"space group {self.spacegroup}"
        if "centric" in self._choices.labels or not self._choices.spacegroup:
            if (flags := self._flags("centric")) is not None:
                centric = flags == 1
            elif "centric" in self._choices.labels:
                centric, self.sources["centric"] = None, "none"
            elif centric is None:
                self.warnings.append(
                    "every reflection is taken as acentric; give --centric or --spacegroup"
                )
        return centric, epsilon

    def _epsilon(self, from_symmetry: Array | None) -> Any:
        if (given := self._optional("epsilon")) is not None:
            return given
        if "epsilon" not in self._choices.labels:
            if from_symmetry is not None:
                self.sources["epsilon"] = f"space group {self.spacegroup}"
                return from_symmetry
            self.warnings.append("epsilon is taken as 1; give --epsilon or --spacegroup")
        return 1.0

    def _resolution(self) -> Array | None:
        if self._cell and "resolution" not in self._choices.labels:
            return mtz.resolution(self._cell, self._need_indices("--cell"))
        if (values := self._optional("resolution")) is not None:
            self._refuse("resolution", values, self._used & (values <= 0), "a spacing above 0")
        return values

    def _check_flags_apply(self, model_error: bool) -> None:
        choices = self._choices
        named = {role for role, label in choices.labels.items() if label.lower() != "none"}
        if choices.sigma_a is not None and named & {"alpha", "beta"}:
            raise InputError("--sigma-a sets alpha and beta itself; give it or them")
        if not model_error and (choices.add_sigma or "epsilon" in named):
            raise InputError(
                "--epsilon and --add-sigma act on the model's error; give --beta or --sigma-a too"
            )
        if model_error and "sigma" in named and not choices.add_sigma:
            self.warnings.append(
                "--sigma is unused, as the variance is epsilon times beta; --add-sigma includes it"
            )

    def _free_set(self) -> tuple[str | None, Array]:
        flags, value = self._optional("free"), self._choices.free_value
        if flags is None:
            if value is not None:
                raise InputError(
                    f"--free-value needs flags; name one of {self._columns.listing} with --free"
                )
            return None, np.zeros_like(self._used)
        self._drop(np.isnan(flags), "missing_free")
        self._refuse("free", flags, self._used & (flags != np.round(flags)), "a whole number")
        if value is None or value >= 0:
            self._drop(flags < 0, "negative_free")
        name = self.sources["free"]
        if value is not None:
            rule, free = f"{name} = {value}", flags == value
        elif flags.dtype == bool or 2 * np.count_nonzero(flags == 0) > np.count_nonzero(flags >= 0):
            rule, free = f"{name} > 0", flags > 0
        else:
            rule, free = f"{name} = 0", flags == 0
        share = free[self._used].mean() if self._used.any() else 0.0
        if not 0 < share <= 0.3:
            self.warnings.append(
                f"{share:.0%} of the reflections are free ({rule}); check --free and --free-value"
            )
        return rule, free
