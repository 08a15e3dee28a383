"""COLMAP's sparse models. This module finds a model's files, and imports nothing heavy.

`points` and `images` read those two files, also where they come alone, which pycolmap cannot.
`model` reads and writes whole models through pycolmap.
"""

from __future__ import annotations

import os

from regcli.core.errors import InputError
from regcli.io.files import PathLike

_NEEDED = ("cameras", "images", "points3D")
PARTS = (*_NEEDED, "frames", "rigs")
_EXTENSIONS = (".bin", ".txt")  # COLMAP prefers the first
FILE_NAMES = tuple(part + extension for part in PARTS for extension in _EXTENSIONS)
_USUAL_PLACES = ("0", "sparse", os.path.join("sparse", "0"))


def model_files(folder: PathLike) -> dict[str, str]:
    """By part, the files that COLMAP would read from `folder`. Empty if it is not a model."""
    for extension in _EXTENSIONS:
        paths = {part: os.path.join(folder, part + extension) for part in PARTS}
        found = {part: path for part, path in paths.items() if os.path.isfile(path)}
        if found.keys() >= set(_NEEDED):
            return found
    return {}


def is_model(path: PathLike) -> bool:
    """Raises for a folder that is part of a model, or has one further down."""
    if path == "-" or not os.path.isdir(path):
        return False
    if model_files(path):
        return True
    for place in _USUAL_PLACES:
        if model_files(inner := os.path.join(path, place)):
            raise InputError(f"this folder is not a COLMAP model, but {inner} is; name that one")
    if present := [name for name in FILE_NAMES if os.path.isfile(os.path.join(path, name))]:
        raise InputError(
            "a COLMAP model needs cameras, images and points3D, all .bin or all .txt, and this "
            f"folder has {', '.join(present)}; add the rest, or name one file"
        )
    return False


def named_part(path: PathLike) -> str | None:
    """The part of a model that a file of this name would be."""
    name = os.path.basename(path).lower().removesuffix(".gz")
    stem, extension = os.path.splitext(name)
    known = {part.lower(): part for part in PARTS}
    return known.get(stem) if extension in _EXTENSIONS else None


def frames_beside(path: PathLike) -> str | None:
    """The file from which COLMAP takes the poses, if `path` is an images file with one."""
    if named_part(path) != "images":
        return None
    names = (os.path.join(os.path.dirname(path), "frames" + end) for end in _EXTENSIONS)
    return next(filter(os.path.isfile, names), None)


def refuse_other_parts(path: PathLike) -> None:
    """The numbers in these files would pass for coordinates."""
    if named_part(path) not in ("cameras", "frames", "rigs"):
        return
    if model_files(os.path.dirname(path)) or os.path.basename(path) == "cameras.bin":
        raise InputError("this part of a COLMAP model cannot be read alone; name its folder")
