"""From the columns of an MTZ, NPZ or CSV file to the loss's inputs and the work and free sets.

A role is what a column is for. Most roles are named after the flag that chooses their column.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from regcli.companions.xray.inputs import DOMAINS, Terms, gather
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io import mtz, npy, npz, table, text
from regcli.io.detection import unpacked
from regcli.io.files import Buffer

# The usual labels of each role, best first. `table.matches` ignores case and punctuation.
USUAL_LABELS = {
    "fobs": ("F-obs-filtered", "FP", "FOBS", "FO", "F", "F_meas_au", "F_meas", "FMEAN"),
    "sigma": (
        "SIGMA",
        "SIG",
        "SIGF",
        "SIGFP",
        "SIGFOBS",
        "SIGFO",
        "F_meas_sigma_au",
        "F_meas_sigma",
    ),
    "fcalc": ("FC_ALL", "F-model", "FC", "FCALC", "F_calc_au"),
    "free": (
        "FreeR_flag",
        "FREE",
        "FREER",
        "RFREE",
        "R-free-flags",
        "TEST",
        "free_flag",
        "pdbx_r_free_flag",
    ),
    "centric": ("centric", "centric_flags"),
    "mask": ("mask",),
    "alpha": ("alpha",),
    "beta": ("beta",),
    "epsilon": ("epsilon", "eps"),
    "resolution": ("d", "resolution", "dHKL", "d_spacing"),
    "h": ("H", "index_h"),
    "k": ("K", "index_k"),
    "l": ("L", "index_l"),
    "hkl": ("hkl",),
}
# MTZ column types: those that suit a role, and those that are named by mistake.
_MTZ_TYPES = {"fobs": "FG", "sigma": "QL", "fcalc": "FG", "free": "I"}
_WRONG_MTZ_TYPES = {
    "J": "intensities",
    "K": "intensities",
    "P": "phases",
    "H": "Miller indices",
    "W": "weights",
}
# For each required role: what it holds, and another way to supply it.
_REQUIRED = {
    "fobs": ("observed amplitudes", ""),
    "fcalc": ("model amplitudes", ", or use a refinement program's output"),
    "sigma": ("standard deviations", ", or give --beta"),
}
_NUMBER_ROLES = ("alpha", "beta", "epsilon")  # whose flag may give a number in place of a label
_SCALAR_ROLES = ("sigma", *_NUMBER_ROLES)  # whose array may be a single number
_MAX_FREE_SHARE = 0.3  # a larger free set suggests that the flags were misread


@dataclass
class Columns:
    """A file's named columns, each loaded on demand."""

    names: list[str]
    load: Callable[[int], Array]
    locate: Callable[[int], str]  # a row's place in the file, for messages
    types: list[str] | None = None
    spacegroup: str | None = None
    cell: tuple[float, ...] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def listing(self) -> str:
        more = ", ..." if len(self.names) > 40 else ""
        return ", ".join(self.names[:40]) + more

    def named(self, role: str, label: str) -> int:
        """The index of the column that the user named."""
        matches = table.matches(self.names, label)
        if not matches:
            raise InputError(f"--{role}: there is no column {label!r}; there are {self.listing}")
        index = self._only(matches)
        if self.types and role in _MTZ_TYPES and self.types[index] in _WRONG_MTZ_TYPES:
            raise InputError(
                f"--{role}: {self.names[index]} holds {_WRONG_MTZ_TYPES[self.types[index]]}, "
                "and the loss is of amplitudes; name another"
            )
        return index

    def usual(self, role: str, preferred: Sequence[str] = ()) -> int | None:
        """The index of the column with the best of the role's usual labels, if there is one."""
        for label in (*preferred, *USUAL_LABELS[role]):
            matches = table.matches(self.names, label)
            if self.types and role in _MTZ_TYPES:
                matches = [index for index in matches if self.types[index] in _MTZ_TYPES[role]]
            if matches:
                return self._only(matches)
        return None

    def _only(self, matches: Sequence[int]) -> int:
        if len(matches) > 1:
            first, second = matches[:2]
            raise InputError(
                f"columns {first + 1} and {second + 1} are both {self.names[first]}; rename one"
            )
        return matches[0]


def open_columns(data: Buffer, decimal: str | None) -> Columns:
    """The content decides the format, not the file's name."""
    data = unpacked(data)
    if data[:4] == mtz.MAGIC and b"\0" in data[:80]:
        file = mtz.Mtz(data)
        return Columns(
            file.names,
            file.column,
            lambda row: f"row {row + 1}",
            file.types,
            file.spacegroup,
            file.cell,
        )
    if data[:4] == b"PK\3\4":
        return _npz_columns(npz.Archive(data))
    if data[:6] == npy.MAGIC:
        raise InputError("an NPY file has no column names; save fo, fc and sigma with numpy.savez")
    if data[:5] == b"data_" and b"\nloop_" in data[: 1 << 16]:
        raise InputError("this is mmCIF; convert it with `gemmi cif2mtz`")
    known_labels = [label for labels in USUAL_LABELS.values() for label in labels]
    rows = table.Table(data, known_labels, decimal)
    return Columns(rows.names, rows.column, lambda row: f"line {rows.line(row)}", notes=rows.notes)


def _npz_columns(archive: npz.Archive) -> Columns:
    if not archive.keys:
        raise InputError("this archive holds no NPY arrays; if it is a spreadsheet, save it as CSV")

    def load(index: int) -> Array:
        name = archive.keys[index]
        array = archive.load(name)
        if array.dtype.kind not in "fiub":
            advice = "; save the absolute values" if array.dtype.kind == "c" else ""
            raise InputError(f"{name}: expected real numbers, and got {array.dtype}{advice}")
        return array if array.dtype == bool else array.astype(np.float64)

    return Columns(archive.keys, load, lambda row: f"index {row}")


@dataclass(frozen=True)
class Settings:
    """The command's flags that say how to read the reflections."""

    labels: dict[str, str]  # by role: a label, a number or "none". Other roles get the usual labels
    free_value: int | None = None
    sigma_a: float | None = None
    add_sigma: bool = False
    spacegroup: str | None = None
    cell: tuple[float, ...] | None = None
    drop_invalid: bool = False


class Reflections:
    """The loss's `terms`, and the masks `work` and `free`, whose union is `terms.mask`.

    `sources` says where each role's values came from. `dropped` counts the rows that are in neither
    set, by their first cause.
    """

    def __init__(self, columns: Columns, settings: Settings) -> None:
        self._columns = columns
        self._settings = settings
        self._count: int | None = None  # of rows, set by the first column that is read
        self.sources: dict[str, str | float] = {}
        self.dropped: dict[str, int] = {}
        self.warnings = list(columns.notes)

        fo = self._required("fobs")
        fc = self._required("fcalc")
        self._used = np.ones(len(fo), bool)
        mask = self._flags("mask")
        if mask is not None:
            self._drop(mask != 1, "masked")

        self.hkl = self._miller_indices()
        self.spacegroup = settings.spacegroup or columns.spacegroup
        self._cell = settings.cell or columns.cell
        centric, symmetry_epsilon = self._symmetry()
        self.resolution = self._resolution()

        if settings.sigma_a is None:
            alpha = self._optional("alpha")
            beta = self._optional("beta")
        else:
            alpha = None
            beta = 1.0  # a placeholder: both come from the shells, which are made later
        model_error = beta is not None
        sigma = self._required("sigma") if settings.add_sigma or not model_error else None
        epsilon = self._epsilon(symmetry_epsilon) if model_error else None
        self._check_flags_apply(model_error)

        self._screen("fobs", "fo", fo)
        self._screen("fcalc", "fc", fc)
        optional = {"sigma": sigma, "alpha": alpha, "beta": beta, "epsilon": epsilon}
        for role, values in optional.items():
            if isinstance(values, np.ndarray):
                self._screen(role, role, values)

        self.free_rule, free = self._free_set()
        self.work = self._used & ~free
        self.free = self._used & free
        self._check_any_used()
        self.terms: Terms = gather(fo, fc, sigma, centric, self._used, alpha, beta, epsilon)

    def _optional(self, role: str) -> Any:
        """A role's column, the number that its flag gives, or None."""
        label = self._settings.labels.get(role)
        if label is None:
            fobs = self.sources.get("fobs")
            preferred = (f"SIG{fobs}", f"SIGMA{fobs}", f"{fobs}_sigma") if role == "sigma" else ()
            index = self._columns.usual(role, preferred)
            return None if index is None else self._load(role, index)
        if label.lower() == "none":
            return None
        number = text.number(label) if label and role in _NUMBER_ROLES else None
        if number is not None:
            self.sources[role] = number
            return number
        return self._load(role, self._columns.named(role, label))

    def _required(self, role: str) -> Array:
        values = self._optional(role)
        if values is None:
            what, advice = _REQUIRED[role]
            raise InputError(
                f"found no {what} among {self._columns.listing}; name them with --{role}{advice}"
            )
        return values

    def _load(self, role: str, index: int) -> Array:
        name = self.sources[role] = self._columns.names[index]
        values = self._columns.load(index)
        if self._count is None:
            if values.ndim != 1:
                raise InputError(
                    f"{name}: expected shape (N,), one amplitude per reflection, "
                    f"and got {values.shape}"
                )
            self._count = len(values)
        shape = (self._count, 3) if role == "hkl" else (self._count,)
        is_scalar = values.ndim == 0 and role in _SCALAR_ROLES
        if values.shape != shape and not is_scalar:
            raise InputError(
                f"{name}: expected shape {shape} to go with {self.sources['fobs']}, "
                f"and got {values.shape}"
            )
        return np.broadcast_to(values, shape)

    def _reject(
        self, role: str, values: Array, wrong: Array, expected: str, advice: str = "correct it"
    ) -> None:
        """Raise an error that names the first `wrong` row, if there is one."""
        rows = np.flatnonzero(wrong)
        if len(rows):
            first = int(rows[0])
            raise InputError(
                f"{self._columns.locate(first)}: {self.sources[role]} is {values[first]:g}, "
                f"where {expected} was expected ({len(rows):,} such in all); {advice}"
            )

    def _drop(self, rows: Array, cause: str) -> None:
        count = int(np.count_nonzero(rows & self._used))
        if count:
            self.dropped[cause] = self.dropped.get(cause, 0) + count
            self._used &= ~rows

    def _screen(self, role: str, term: str, values: Array) -> None:
        """Drop the rows with no value, and reject or drop those outside the term's domain."""
        domain = DOMAINS[term]
        self._drop(np.isnan(values), f"missing_{role}")
        invalid = ~domain.contains(values)
        if not self._settings.drop_invalid:
            advice = "correct it, or give --drop-invalid"
            self._reject(role, values, invalid & self._used, domain.description, advice)
        self._drop(invalid, f"invalid_{role}")

    def _flags(self, role: str) -> Array | None:
        values = self._optional(role)
        if values is not None:
            missing = np.isnan(values)
            self._reject(role, values, self._used & ~np.isin(values, (0, 1)) & ~missing, "0 or 1")
            self._drop(missing, f"missing_{role}")
        return values

    def _miller_indices(self) -> Array | None:
        columns = {role: self._optional(role) for role in ("h", "k", "l")}
        if any(values is None for values in columns.values()):
            columns = {"hkl": self._optional("hkl")}
            if columns["hkl"] is None:
                return None
        for role, values in columns.items():
            for axis in np.atleast_2d(values.T):
                wrong = (axis != np.round(axis)) | (np.abs(axis) > 1e6)
                self._reject(role, axis, wrong, "a Miller index")
        return np.ascontiguousarray(np.column_stack(list(columns.values())), np.int32)

    def _hkl_for(self, flag: str) -> Array:
        if self.hkl is None:
            raise InputError(f"{flag} needs Miller indices; add columns h, k and l")
        return self.hkl

    def _symmetry(self) -> tuple[Array | None, Array | None]:
        """The centric flags, and the space group's epsilon.

        The flags come from the first there is of --centric, --spacegroup, a column with a usual
        label, and the file's own space group.
        """
        centric = epsilon = None
        if self.spacegroup:
            hkl = self._hkl_for("--spacegroup")
            centric, epsilon = mtz.symmetry(self.spacegroup, hkl, self._cell)
            self.sources["centric"] = f"space group {self.spacegroup}"
        named = "centric" in self._settings.labels
        if self._settings.spacegroup and not named:
            return centric, epsilon
        flags = self._flags("centric")
        if flags is not None:
            centric = flags == 1
        elif named:
            centric = None
            self.sources["centric"] = "none"
        elif centric is None:
            self.warnings.append(
                "every reflection is taken as acentric; give --centric or --spacegroup"
            )
        return centric, epsilon

    def _epsilon(self, from_symmetry: Array | None) -> Any:
        given = self._optional("epsilon")
        if given is not None:
            return given
        if "epsilon" in self._settings.labels:  # as "none"
            return 1.0
        if from_symmetry is not None:
            self.sources["epsilon"] = f"space group {self.spacegroup}"
            return from_symmetry
        self.warnings.append("epsilon is taken as 1; give --epsilon or --spacegroup")
        return 1.0

    def _resolution(self) -> Array | None:
        if self._cell and "resolution" not in self._settings.labels:
            return mtz.resolution(self._cell, self._hkl_for("--cell"))
        values = self._optional("resolution")
        if values is not None:
            self._reject("resolution", values, self._used & (values <= 0), "a spacing above 0")
        return values

    def _check_flags_apply(self, model_error: bool) -> None:
        settings = self._settings
        named = {role for role, label in settings.labels.items() if label.lower() != "none"}
        if settings.sigma_a is not None and named & {"alpha", "beta"}:
            raise InputError("--sigma-a sets alpha and beta itself; give it or them")
        if not model_error and (settings.add_sigma or "epsilon" in named):
            raise InputError(
                "--epsilon and --add-sigma act on the model's error; give --beta or --sigma-a too"
            )
        if model_error and "sigma" in named and not settings.add_sigma:
            self.warnings.append(
                "--sigma is unused, as the variance is epsilon times beta; --add-sigma includes it"
            )

    def _check_any_used(self) -> None:
        if self._used.any():
            return
        causes = [f"{count:,} {cause.replace('_', ' ')}" for cause, count in self.dropped.items()]
        why = ", ".join(causes) or "there are none"
        raise InputError(f"no reflection is usable ({why}); check the columns")

    def _free_set(self) -> tuple[str | None, Array]:
        """The rule that selects the free set, in words, and its mask."""
        flags = self._optional("free")
        value = self._settings.free_value
        if flags is None:
            if value is not None:
                raise InputError(
                    f"--free-value needs flags; name one of {self._columns.listing} with --free"
                )
            return None, np.zeros_like(self._used)
        self._drop(np.isnan(flags), "missing_free")
        self._reject("free", flags, self._used & (flags != np.round(flags)), "a whole number")
        if value is None or value >= 0:
            self._drop(flags < 0, "negative_free")

        if value is None:
            # In CCP4 flag 0 is free. In Phenix and CNS most flags are 0, and the others are free.
            mostly_zero = 2 * np.count_nonzero(flags == 0) > np.count_nonzero(flags >= 0)
            if flags.dtype != bool and not mostly_zero:
                value = 0
        name = self.sources["free"]
        rule = f"{name} > 0" if value is None else f"{name} = {value}"
        free = flags > 0 if value is None else flags == value

        share = free[self._used].mean() if self._used.any() else 0.0
        if not 0 < share <= _MAX_FREE_SHARE:
            self.warnings.append(
                f"{share:.0%} of the reflections are free ({rule}); check --free and --free-value"
            )
        return rule, free
