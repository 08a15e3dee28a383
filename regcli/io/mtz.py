"""Crystallographic reflections in CCP4's MTZ format, and their symmetry, through gemmi."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError, MachineError
from regcli.io.files import Buffer, temporary_copy

MAGIC = b"MTZ "
# The header follows the data, and ends with this. gemmi accepts a header that is cut short.
_LAST_RECORD = b"END".ljust(40)


def _gemmi() -> Any:
    try:
        import gemmi
    except ImportError as error:
        raise MachineError(f"gemmi cannot be imported ({error}); run `pip install gemmi`") from None
    return gemmi


class Mtz:
    """A file of merged reflections.

    `names` and `types` are the columns' labels and type letters. `spacegroup` and `cell` are None
    where the file does not set them.
    """

    def __init__(self, data: Buffer) -> None:
        gemmi = _gemmi()
        with temporary_copy(data, "data.mtz") as path:
            try:
                self._file = gemmi.read_mtz_file(path)
                self.names: list[str] = [column.label for column in self._file.columns]
                self.types: list[str] = [column.type for column in self._file.columns]
            except (RuntimeError, ValueError, OSError, IndexError, MemoryError) as error:
                cause = " ".join(str(error).replace(path, "").split()).strip(": ")
                raise InputError(
                    f"the MTZ file is damaged or truncated ({cause}); copy it again"
                ) from None
        if self.types[:3] != ["H"] * 3 or data.rfind(_LAST_RECORD) < 0:
            raise InputError(
                "the MTZ file is damaged or truncated (its header is incomplete); copy it again"
            )
        if len(self._file.batches):
            raise InputError("the MTZ file holds unmerged observations; scale and merge them first")
        group = self._file.spacegroup
        cell = self._file.cell
        self.spacegroup: str | None = group.xhm() if group else None
        self.cell: tuple[float, ...] | None = tuple(cell.parameters) if cell.is_crystal() else None

    def column(self, index: int) -> Array:
        """Float64, with NaN where the file marks a value as missing."""
        values = self._file.columns[index].array
        with np.errstate(invalid="ignore"):  # some programs write signalling NaNs
            missing = values == np.float32(self._file.valm)
            return np.where(missing, np.nan, values.astype(np.float64))


def symmetry(
    spacegroup: str, hkl: Array, cell: tuple[float, ...] | None = None
) -> tuple[Array, Array]:
    """Whether each reflection is centric, and its multiplicity epsilon without lattice centring.

    A name such as R32 leaves the axes open. They are hexagonal, unless the cell is rhombohedral.
    """
    gemmi = _gemmi()
    try:
        group = gemmi.SpaceGroup(spacegroup)
    except ValueError:
        raise InputError(
            f"there is no space group {spacegroup!r}; give a symbol such as P212121, or a number"
        ) from None
    if cell and group.ext == "H" and ":" not in spacegroup:
        group = gemmi.find_spacegroup_by_name(group.hm, alpha=cell[3], gamma=cell[5])
    operations = group.operations()
    centric = operations.centric_flag_array(hkl)
    epsilon = operations.epsilon_factor_without_centering_array(hkl)
    return centric, epsilon


def resolution(cell: tuple[float, ...], hkl: Array) -> Array:
    """Each reflection's spacing d, in the cell's unit."""
    angles = cell[3:]
    if min(cell) > 0 and max(angles) < min(180, sum(angles) / 2) and sum(angles) < 360:
        return _gemmi().UnitCell(*cell).calculate_d_array(hkl)
    listed = " ".join(f"{value:g}" for value in cell)
    raise InputError(f"{listed} is not a unit cell; give three lengths, then three angles")
