"""The named columns of an MTZ, NPZ or CSV file, and which of them is meant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io import mtz, npy, npz, table
from regcli.io.detection import unpacked
from regcli.io.files import Buffer

# The usual labels, best first, compared by `table.key`.
USUAL = {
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
_MTZ_TYPES = {"fobs": "FG", "sigma": "QL", "fcalc": "FG", "free": "I"}
_OTHER_TYPES = {
    "J": "intensities",
    "K": "intensities",
    "P": "phases",
    "H": "Miller indices",
    "W": "weights",
}


@dataclass
class Columns:
    names: list[str]
    load: Callable[[int], Array]
    place: Callable[[int], str]  # of a row, for messages
    types: list[str] | None = None
    spacegroup: str | None = None
    cell: tuple[float, ...] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def listing(self) -> str:
        return ", ".join(self.names[:40]) + ", ..." * (len(self.names) > 40)

    def named(self, role: str, label: str) -> int:
        found = table.matches(self.names, label)
        if not found:
            raise InputError(f"--{role}: there is no column {label!r}; there are {self.listing}")
        index = self._only(found)
        if self.types and role in _MTZ_TYPES and (kind := _OTHER_TYPES.get(self.types[index])):
            raise InputError(
                f"--{role}: {self.names[index]} holds {kind}, and the loss is of amplitudes; name another"
            )
        return index

    def usual(self, role: str, first: Sequence[str] = ()) -> int | None:
        for label in (*first, *USUAL[role]):
            found = table.matches(self.names, label)
            if self.types and role in _MTZ_TYPES:
                found = [index for index in found if self.types[index] in _MTZ_TYPES[role]]
            if found:
                return self._only(found)
        return None

    def _only(self, found: Sequence[int]) -> int:
        if len(found) > 1:
            raise InputError(
                f"columns {found[0] + 1} and {found[1] + 1} are both {self.names[found[0]]}; rename one"
            )
        return found[0]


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
        archive = npz.Archive(data)
        if not archive.keys:
            raise InputError(
                "this archive holds no NPY arrays; if it is a spreadsheet, save it as CSV"
            )
        return Columns(
            archive.keys, lambda index: _numbers(archive, archive.keys[index]), "index {}".format
        )
    if data[:6] == npy.MAGIC:
        raise InputError("an NPY file has no column names; save fo, fc and sigma with numpy.savez")
    if data[:5] == b"data_" and b"\nloop_" in data[: 1 << 16]:
        raise InputError("this is mmCIF; convert it with `gemmi cif2mtz`")
    rows = table.Table(data, [label for labels in USUAL.values() for label in labels], decimal)
    return Columns(rows.names, rows.column, lambda row: f"line {rows.line(row)}", notes=rows.notes)


def _numbers(archive: npz.Archive, name: str) -> Array:
    array = archive.load(name)
    if array.dtype.kind not in "fiub":
        advice = "; save the absolute values" if array.dtype.kind == "c" else ""
        raise InputError(f"{name}: expected real numbers, and got {array.dtype}{advice}")
    return array if array.dtype == bool else array.astype(np.float64)
