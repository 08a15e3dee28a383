"""Tables of positions without rotations: by time, by name or by row, in lengths or in degrees."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError
from regcli.core.trajectory import Trajectory
from regcli.io import columns, crs, limits, npy, text
from regcli.io.detection import detect
from regcli.io.files import Buffer
from regcli.io.poses.layouts import ticks_per_second
from regcli.io.table import Table, is_name, key_without_unit

# Patterns for the titles of columns, as `_keys` gives them. Each tuple has the best first.
_LATITUDE = (r"(y/)?lat(itude)?(deg(rees)?|dd|rad)?",)
_LONGITUDE = (r"(x/)?(lon|long|lng|longitude)(deg(rees)?|dd|rad)?",)
_HEIGHT = (
    r"(alt(itude)?|h(eight)?)?ellipsoid(al)?(h|height)?([cm]?m|ft|feet)?|hae",
    r"(z/|abs(olute)?)?(alt(itude)?|height|ele(v|vation)?)(msl)?([cm]?m|ft|feet|met(er|re)s)?",
    r"h|z|hmsl|msl",
)
_HEMISPHERES = ((r"(lon|longitude)(ref|dir)|e/?w", "W"), (r"lat(itude)?(ref|dir)|n/?s", "S"))
_TIME = (
    r"headerstamp(secs?)?",
    r"(unix|utc|epoch)?(time(stamp)?s?|stamp)(s|secs?|ms|us|ns|utc)?",
    r"ts?|secs?|(nano)?seconds|utc|unix|epoch|datetime(utc|original)?",
)
_FRACTION = (r"(header)?(stamp)?(nanosecs?|nsecs?)",)
_NAME = (r"(image|img|photo|picture|sourcefile|file)(file)?(name|path)?", r"name|label|camera")
_AXES = r".*(position|point|translation|prsr){}"
_LOCAL_FRAMES = (("east", "north", "up"), ("north", "east", "down"))  # both right-handed
_RADIANS = re.compile(r"(?i)(?<!g)rad")  # Grad and grados are degrees
_JOINED_UNIT = re.compile(r"(?i)([cm]m|ft|feet)$")  # as in AltFt

_USUAL_NAMES = columns.USUAL_NAMES | {
    *("time", "timestamp", "name", "image", "label", "lat", "lon", "latitude", "longitude", "alt")
}
# The first line of OpenDroneMap's geo.txt, whose rows are a name, x or longitude, y and z.
_ODM_SYSTEM = re.compile(
    rb"(?i)(\xef\xbb\xbf)?(EPSG:\d+|\+proj=[^\r\n]*|WGS84 UTM \d+[NS])[ \t]*(?=[\r\n])"
)
_ODM_DEGREES = re.compile(rb"(?i)EPSG:(4326|4979)\b|\+proj=(longlat|latlong)")
_SEXAGESIMAL = re.compile(rb"\d ?(deg|\xc2?\xb0) ?\d+ ?('|\xe2\x80\xb2)")
_HOW_TO_NAME = "name the columns in a header, such as `time x y z` or `name lat lon alt`"


def may_hold(data: Buffer) -> bool:
    """Whether this is delimited text or NPY."""
    try:
        return detect(data, "") in ("delimited", "npy") and not re.match(rb"\s*\{", data[:64])
    except InputError:
        return False


def parse(data: Buffer, in_degrees: bool | None, decimal: str | None) -> Trajectory:
    """The format of the result is "gps" if its positions are longitude, latitude and height.

    Without `in_degrees`, the header decides. With it and no header, latitude comes first, except
    in a geo.txt.
    """
    if data[: len(npy.MAGIC)] == npy.MAGIC:
        return from_array(npy.parse(data), bool(in_degrees))
    limits.check_lines(data)
    _refuse_sexagesimal(data)
    system = _ODM_SYSTEM.match(data[:1024])
    table = Table(data[system.end() :] if system else data, _USUAL_NAMES, decimal)
    notes = table.notes[:3]
    if table.named:
        axes, in_degrees = _axes_by_title(table, in_degrees, notes)
        time, name = _find(table, _TIME), _name_column(table)
    elif system and len(table.names) > 3:
        axes, time, name = [1, 2, 3], None, 0
        if in_degrees is None:
            in_degrees = bool(_ODM_DEGREES.search(system[0]))
    else:
        axes, time, name = _columns_by_place(table, in_degrees)

    positions = _degrees(table, axes, notes) if in_degrees else _lengths(table, axes)
    invalid = np.flatnonzero(~finite_rows(positions))
    if len(invalid) == len(table):
        raise InputError("no row has a position")
    if len(invalid):
        first = table.line(invalid[0])
        notes.append(f"rows with no position: {len(invalid):,}, the first on line {first}")
    return Trajectory(
        positions,
        np.full((len(table), 3, 3), np.nan),
        None if time is None else _seconds(table, time, notes),
        "gps" if in_degrees else "positions",
        names=() if name is None else _names(table, name, notes),
        notes=tuple(notes),
    )


def may_be_degrees(positions: Array) -> bool:
    """Whether x and y could be angles, and hardly vary for their size or beside the heights."""
    points = positions[finite_rows(positions) & positions[:, :2].any(axis=1)]
    if len(points) < 3:
        return False
    sizes = np.abs(points[:, :2]).max(axis=0)
    spans = np.ptp(points, axis=0)
    span = spans[:2].max()
    if span == 0 or sizes.min() > 90 or sizes.max() > 180:
        return False
    return bool(min(sizes.max(), spans[2]) > 20 * span or sizes.max() > 500 * span)


def from_array(array: Array, in_degrees: bool) -> Trajectory:
    """Rows of `x y z` or `time x y z`. In degrees, latitude comes first."""
    if array.ndim != 2 or array.shape[1] not in (3, 4) or array.dtype.kind not in "fiu":
        raise InputError(f"an array of shape {array.shape} holds neither poses nor positions")
    values = array.astype(np.float64)
    stamps = None
    if values.shape[1] == 4:
        if not _is_time(values[:, 0]) or not np.isfinite(values[:, 0]).all():
            raise InputError("the first of 4 columns does not rise as a time does; save t x y z")
        stamps = values[:, 0] / ticks_per_second("", values[:, 0])
    positions = _checked_degrees(values[:, [-2, -3, -1]]) if in_degrees else values[:, -3:]
    rotations = np.full((len(values), 3, 3), np.nan)
    return Trajectory(positions, rotations, stamps, "gps" if in_degrees else "positions")


def _refuse_sexagesimal(data: Buffer) -> None:
    lines = data[:4096].splitlines()
    if 2 * sum(bool(_SEXAGESIMAL.search(line)) for line in lines) >= max(len(lines), 1):
        raise InputError(
            "its angles are degrees, minutes and seconds; "
            "save decimal degrees, as `exiftool -n -csv` does"
        )


# Which columns


def _keys(table: Table) -> list[str]:
    """Without what ROS and receivers put before a title."""
    keys = (key_without_unit(name.lstrip("%#")) for name in table.names)
    return [re.sub(r"^(field)?(gps|gnss|rtk)?", "", key) for key in keys]


def _find(table: Table, patterns: Sequence[str]) -> int | None:
    keys = _keys(table) if table.named else []
    for pattern in patterns:
        found = [column for column, key in enumerate(keys) if re.fullmatch(pattern, key)]
        if len(found) > 1:
            first, second = (table.names[column] for column in found[:2])
            raise InputError(f"the columns {first} and {second} mean the same; rename one")
        if found:
            return found[0]
    return None


def _axes_by_title(
    table: Table, in_degrees: bool | None, notes: list[str]
) -> tuple[list[int], bool]:
    """The columns of x, y and z, or of longitude, latitude and any height; and which of the two."""
    longitude, latitude = _find(table, _LONGITUDE), _find(table, _LATITUDE)
    if longitude is not None and latitude is not None and in_degrees is not False:
        height = _find(table, _HEIGHT)
        return [longitude, latitude, *([] if height is None else [height])], True

    found = [_find(table, [_AXES.format(axis)]) for axis in "xyz"]
    axes = [column for column in found if column is not None]
    if len(axes) < 3:
        axes = _local_axes(table, notes)
    if len(axes) < 3:
        try:
            axes, guesses = columns.find_axes(table)
        except InputError:
            axes, guesses = [], []
        notes += guesses
    if len(axes) < 3 or _find(table, _TIME) in axes:
        titles = ", ".join(table.names)[:200]
        raise InputError(f"the columns {titles} hold neither poses nor positions; {_HOW_TO_NAME}")
    return axes, bool(in_degrees)


def _local_axes(table: Table, notes: list[str]) -> list[int]:
    """The columns of east, north and up, or of north, east and down; or none."""
    for directions in _LOCAL_FRAMES:
        found = [_find(table, [f"({name}(ing)?|{name[0]})m?"]) for name in directions]
        axes = [column for column in found if column is not None]
        if len(axes) == 3:
            titles = ", ".join(table.names[column] for column in axes)
            notes.append(f"the columns {titles} are taken for x, y and z")
            return axes
    return []


def _name_column(table: Table) -> int | None:
    column = _find(table, _NAME)
    if column is not None:
        return column
    return next((column for column, title in enumerate(table.names) if is_name(title)), None)


def _columns_by_place(
    table: Table, in_degrees: bool | None
) -> tuple[list[int], int | None, int | None]:
    """The columns of the position, the time and the name, in a table without a header."""
    width = len(table.names)
    while width and not any(table.cells(width - 1)):  # after a trailing separator
        width -= 1
    if width < 3 or (width > 4 and in_degrees is None):
        raise InputError(
            f"its {width} columns are not poses with valid rotations; for positions alone, "
            f"{_HOW_TO_NAME}; for point clouds, use `regcli align`"
        )
    firsts = table.cells(0)
    is_text = 2 * sum(not text.NUMERAL.fullmatch(cell) for cell in firsts) > len(firsts)
    if width == 3:
        if is_text or np.nanmedian(np.abs(table.column(0))) > 1e8:
            raise InputError(f"its 3 columns are not x, y and z; {_HOW_TO_NAME}")
        return [1, 0, 2] if in_degrees else [0, 1, 2], None, None

    axes = [2, 1, 3] if in_degrees else [1, 2, 3]
    if is_text:
        return (axes, 0, None) if _date(firsts[0]) else (axes, None, 0)
    if not _is_time(table.column(0)) or np.nanmedian(table.column(3)) > 1e8:
        raise InputError(f"the first column does not rise as a time does; {_HOW_TO_NAME}")
    # Whole numbers may be times, or the names of frames.
    return axes, 0, 0 if all(map(str.isdecimal, firsts)) else None


def _is_time(values: Array) -> bool:
    steps = np.diff(values)
    return bool(np.nanmin(values) > 1e8 or (steps >= 0).sum() >= 0.95 * len(steps))


# Their values


def _metres(title: str) -> float | None:
    """The unit in a column's title."""
    declared = crs.from_columns([title, title])
    return declared.unit.metres if declared and declared.unit else None


def _lengths(table: Table, axes: list[int]) -> Array:
    """In the unit of x, if the titles give several."""
    units = [_metres(table.names[column]) for column in axes]
    factors = [unit / units[0] if unit and units[0] else 1.0 for unit in units]
    return np.column_stack([table.column(column) for column in axes]) * factors


def _degrees(table: Table, axes: list[int], notes: list[str]) -> Array:
    positions = np.zeros((len(table), 3))
    for axis, (pattern, negative) in enumerate(_HEMISPHERES):
        values = table.column(axes[axis])
        if _RADIANS.search(table.names[axes[axis]]):
            values = np.degrees(values)
        hemisphere = _find(table, [pattern])
        if hemisphere is not None:
            letters = np.array([cell[:1].upper() for cell in table.cells(hemisphere)])
            values = np.where(letters == negative, -np.abs(values), values)
        positions[:, axis] = values
    if len(axes) == 3:
        title = _JOINED_UNIT.sub(r"_\1", table.names[axes[2]])
        positions[:, 2] = table.column(axes[2]) * (_metres(title) or 1.0)
    else:
        notes.append("no column is named alt or height, so every height is taken as 0")
    return _checked_degrees(positions)


def _checked_degrees(positions: Array) -> Array:
    """NaN where a receiver without a fix wrote 0, 0."""
    for name, values, limit in (
        ("latitude", positions[:, 1], 90),
        ("longitude", positions[:, 0], 360),
    ):
        beyond = values[np.abs(values) > limit]
        if len(beyond):
            raise InputError(
                f"{beyond[0]:.10g} is no {name}; check the order of the columns, "
                "and save decimal degrees"
            )
    return np.where(positions[:, :2].any(axis=1, keepdims=True), positions, np.nan)


def _names(table: Table, column: int, notes: list[str]) -> tuple[str, ...]:
    names = tuple(table.cells(column))
    repeats = len(names) - len(set(names))
    if repeats and _find(table, _TIME) is None and table.named:
        notes.append(f"rows that repeat a name: {repeats:,}; such a name pairs with nothing")
    return names


def _seconds(table: Table, column: int, notes: list[str]) -> Array:
    cells = table.cells(column)
    if ":" in cells[0]:
        seconds = _dates(table, cells, notes)
    else:
        stamps = table.column(column)
        seconds = stamps / ticks_per_second(table.names[column], stamps)
        fraction = _find(table, _FRACTION)
        if fraction is not None:
            seconds = seconds + table.column(fraction) / 1e9
    missing = np.flatnonzero(~np.isfinite(seconds))
    if len(missing):
        raise InputError(f"line {table.line(missing[0])} has no time; correct or delete it")
    if len(seconds) > 2 and len(np.unique(seconds)) <= len(seconds) / 2:
        notes.append("most times are repeated, as when a spreadsheet has rounded them")
    return seconds


def _dates(table: Table, cells: list[str], notes: list[str]) -> Array:
    """Unix times. The day may have a column of its own."""
    day = _find(table, ["date"])
    if day is not None and not _date(cells[0]):
        cells = [f"{date} {time}" for date, time in zip(table.cells(day), cells, strict=True)]
    moments = []
    for row, cell in enumerate(cells):
        moment = _date(cell)
        if moment is None:
            raise InputError(
                f"line {table.line(row)}: {cell[:40]!r} is no time; "
                "save seconds, or the form 2024-05-31T14:30:00.5Z"
            )
        moments.append(moment)
    if any(moment.tzinfo is None for moment in moments):
        notes.append("its times name no zone, so they are taken for UTC")
    return np.array([moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in moments])


def _date(cell: str) -> datetime | None:
    """ISO 8601, also with the slashes or colons that receivers and EXIF put in the date."""
    plain, count = re.subn(r"^(\d{4})[-/:](\d\d)[-/:](\d\d)(?=[ T])", r"\1-\2-\3", cell)
    try:
        return datetime.fromisoformat(plain) if count else None
    except ValueError:
        return None
