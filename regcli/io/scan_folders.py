"""Which files of a folder are scans, their order, and their times."""

from __future__ import annotations

import os
import re
from collections import Counter

import numpy as np

from regcli.core.errors import InputError
from regcli.io import formats, text
from regcli.io.detection import unpacked
from regcli.io.files import about, read_bytes, reading_errors

_EXTENSIONS = {format.extension for format in formats.TABLE} | {".asc"}
_GENERAL = (".npy", ".npz", ".txt", ".csv")  # these hold labels and poses as often as points
_PICTURE = ".png"
_SIDE_FILE = re.compile(
    r"(?i)(.*[-_])?(times|timestamps|stamps|poses?|calib\w*|readme|licen[cs]e|gt|(ground.?)?truth"
    r"|trajectory|odometry|intrinsics|extrinsics)(_start|_end)?"
)
_MOST_LISTED = 5

# Times in names. A whole number must be a Unix time of 2001 to 2033, or it may be a counter.
_UNIX_SECONDS = r"(?<![\d.])(1\d{9})"
_SECONDS_AND_NANOSECONDS = re.compile(_UNIX_SECONDS + r"[-_](\d{1,9})(?![\d.])")
_UNIX_TIME = re.compile(_UNIX_SECONDS + r"(?:\.(\d+)|((?:\d{3}){0,3}))(?!\d)")
_DECIMAL = re.compile(r"\d+\.\d{3,}")
_TIME_FILES = ("times.txt", "timestamps.txt")  # of KITTI's odometry and raw data
_DATE = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:\.\d+)?")


def scans_in(folder: str) -> tuple[list[str], list[str]]:
    """The scans in natural order, or by the times in their names; and warnings."""
    with reading_errors():
        entries = sorted(os.scandir(folder), key=lambda entry: _natural_key(entry.name))
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    names = _of_cloud_formats([entry.name for entry in visible if not entry.is_dir()])
    if not names:
        inner = [entry.name for entry in visible if entry.is_dir()]
        advice = f"; name one of its folders: {_listed(inner)}" if inner else ""
        raise InputError(f"this folder has no scans{advice}")
    kept = _series(names)
    if stamps := _stamps_from_names(kept):
        kept = [name for _, name in sorted(zip(stamps, kept, strict=True))]
    others = sorted(set(names) - set(kept), key=_natural_key)
    notes = [f"{folder}: left out, as not of the series of scans: {_listed(others)}"]
    return [os.path.join(folder, name) for name in kept], notes if others else []


def stamps_of(paths: list[str]) -> tuple[list[float] | None, list[str]]:
    """Seconds for all the scans or for none, from their names or a file of times; and warnings."""
    if stamps := _stamps_from_names([os.path.basename(path) for path in paths]):
        return stamps, []
    folders = {os.path.dirname(path) for path in paths}
    if len(folders) != 1 or not all(map(os.path.isfile, paths)):
        return None, []
    folder = folders.pop()
    places = [folder]
    if os.path.basename(os.path.abspath(folder)) in ("velodyne", "data"):
        places.append(os.path.join(folder, os.pardir))
    for file in (os.path.join(place, name) for place in places for name in _TIME_FILES):
        if os.path.isfile(file):
            try:
                with about(file):
                    return _stamps_from_file(file, folder, paths), []
            except InputError as error:
                return None, [f"{error}; the scans are taken without times"]
    return None, []


def _natural_key(name: str) -> tuple[str, str]:
    """Puts scan9 before scan10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), name.lower()), name


def _split(name: str) -> tuple[str, str]:
    """The stem, and the extension in lower case; .gz and the .pcd of .pcd.bin are dropped."""
    stem, extension = os.path.splitext(re.sub(r"(?i)\.gz$", "", name))
    return stem.removesuffix(".pcd"), extension.lower()


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _of_cloud_formats(names: list[str]) -> list[str]:
    """Files of a general format count only if they outnumber the clouds, and pictures if alone."""
    groups: dict[str, list[str]] = {kind: [] for kind in ("cloud", *_GENERAL, _PICTURE)}
    for name in names:
        stem, extension = _split(name)
        if extension in _GENERAL and _SIDE_FILE.fullmatch(stem):
            continue
        if extension in _EXTENSIONS:
            groups.get(extension, groups["cloud"]).append(name)
    pictures = groups.pop(_PICTURE)
    largest = max(groups.values(), key=len)
    return pictures if len(largest) < 2 <= len(pictures) else largest


def _series(names: list[str]) -> list[str]:
    """Without second copies in another format, nor a map that lies among numbered scans."""
    extensions = Counter(_split(name)[1] for name in names)
    by_stem: dict[str, str] = {}
    for name in sorted(names, key=lambda name: -extensions[_split(name)[1]]):
        by_stem.setdefault(_split(name)[0], name)
    words = {stem: re.sub(r"[\W\d_]+", "", stem) for stem in by_stem}
    usual, count = Counter(words.values()).most_common(1)[0]
    is_series = count >= max(3, 0.75 * len(words))
    kept = {
        name
        for stem, name in by_stem.items()
        if not is_series or words[stem] == usual or re.search(r"\d", stem)
    }
    return [name for name in names if name in kept]


def _stamps_from_names(names: list[str]) -> list[float] | None:
    stems = [_split(name)[0] for name in names]
    pairs = [found for stem in stems if (found := _SECONDS_AND_NANOSECONDS.search(stem))]
    times = [found for stem in stems if (found := _UNIX_TIME.search(stem))]
    widths = {len(found[2]) for found in pairs}
    if len(pairs) == len(stems) and (9 in widths or widths in ({3}, {6})):
        # Some programs do not pad the nanoseconds with zeros.
        stamps = [float(f"{found[1]}.{found[2].zfill(max(widths))}") for found in pairs]
    elif len(times) == len(stems):
        stamps = [float(f"{found[1]}.{found[2] or found[3]}") for found in times]
    elif all(map(_DECIMAL.fullmatch, stems)):
        stamps = [float(stem) for stem in stems]
    else:
        return None
    return stamps if len(set(stamps)) == len(stamps) else None


def _stamps_from_file(file: str, folder: str, paths: list[str]) -> list[float]:
    """The file has a line for each scan of the folder, or for each number that names one."""
    times = _read_times(file)
    names = [os.path.basename(path) for path in scans_in(folder or os.curdir)[0]]
    stems = [_split(name)[0] for name in names]
    if len(times) == len(names):
        by_name = dict(zip(names, times, strict=True))
    elif all(re.fullmatch(r"[0-9]{6,}", stem) and int(stem) < len(times) for stem in stems):
        by_name = {name: times[int(stem)] for name, stem in zip(names, stems, strict=True)}
    else:
        raise InputError(f"there are {len(times):,} times for {len(names):,} scans")
    try:
        return [by_name[os.path.basename(path)] for path in paths]
    except KeyError as error:
        raise InputError(f"there is no time for {error.args[0]}") from None


def _read_times(file: str) -> list[float]:
    content = text.decode(unpacked(read_bytes(file)))
    if dates := _DATE.findall(content):
        try:
            times = np.array(dates, "datetime64[ns]").astype(np.int64) / 1e9
        except ValueError as error:
            raise InputError(f"a date is not valid ({error})") from None
    else:
        rows = text.number_rows(content, one_column=True)
        if any(len(row) != 1 for row in rows):
            raise InputError("expected one time on each line")
        times = np.array(rows).reshape(-1)
        for unit in (1e3, 1e6, 1e9):  # a Unix time in a smaller unit
            if len(times) and unit * 1e9 <= times[0] < unit * 2e9:
                times = times / unit
    if not np.isfinite(times).all() or (np.diff(times) <= 0).any():
        raise InputError("the times do not rise from line to line")
    return [float(time) for time in times]
