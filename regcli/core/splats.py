"""Moving Gaussian splats, as the original 3D Gaussian Splatting code stores them.

`rot_0..3` is a quaternion with w first and of any length, `scale_*` holds logarithms, and
`f_rest_*` holds the spherical harmonics above degree 0: all of red's, then green's, then blue's.
"""

from __future__ import annotations

import math
import re

import numpy as np

from regcli.core.arrays import Array
from regcli.core.fields import Fields, canonical_name, mapped, vectors
from regcli.core.sim3 import Sim3

# The harmonics' highest degree, by the number of `f_rest_*` fields.
_DEGREE_BY_COUNT = {3 * degree * (degree + 2): degree for degree in (1, 2, 3, 4)}


def turned_quaternions(wxyz: Array, transform: Sim3) -> Array:
    """Each orientation, followed by the transform's rotation."""
    x, y, z, w = transform.quaternion_xyzw
    return wxyz @ np.array([[w, x, y, z], [-x, w, z, -y], [-y, -z, w, x], [-z, y, -x, w]])


def moved_splats(fields: Fields, transform: Sim3, rotates: bool) -> tuple[Fields, list[str]]:
    """The fields that change, and warnings about those that should and cannot."""
    changed, notes = _moved_ellipsoids(fields, transform, rotates)
    if rotates:
        colours, colour_notes = _rotated_colours(fields, transform.rotation)
        changed |= colours
        notes += colour_notes
    return changed, notes


def _moved_ellipsoids(fields: Fields, transform: Sim3, rotates: bool) -> tuple[Fields, list[str]]:
    """The splats' orientations and sizes."""
    resizes = transform.scale != 1
    orientation = next(vectors(fields, "rot", "0123"), [])
    sizes = _numbered(fields, "scale")  # three, or two for flat splats

    if orientation and _all_float(fields, orientation + sizes):
        changed: Fields = {}
        if rotates:
            changed |= mapped(fields, orientation, lambda rows: turned_quaternions(rows, transform))
        if sizes and resizes:
            changed |= mapped(fields, sizes, lambda rows: rows + math.log(transform.scale))
        return changed, []

    unchanged = orientation or _ambiguous_orientation(fields)
    if unchanged and (rotates or resizes):
        warning = (
            f"{', '.join(unchanged)}: left unchanged, with any splat sizes; "
            "only float rot_0..3 (w first) and logarithmic scale_* follow the transform"
        )
        return {}, [warning]
    return {}, []


def _rotated_colours(fields: Fields, rotation: Array) -> tuple[Fields, list[str]]:
    """The splats' view-dependent colour."""
    count = sum(canonical_name(name).startswith("frest") for name in fields)
    if count == 0:
        return {}, []
    names = _numbered(fields, "frest")
    if len(names) != count or count not in _DEGREE_BY_COUNT or not _all_float(fields, names):
        warning = (
            "view-dependent colour (f_rest_*) is not rotated, so highlights will face the old way: "
            "it must be 9, 24, 45 or 72 float fields, numbered from 0"
        )
        return {}, [warning]
    one_channel = _harmonic_rotation(rotation, _DEGREE_BY_COUNT[count])
    matrix = np.kron(np.eye(3), one_channel)
    return mapped(fields, names, lambda rows: rows @ matrix.T), []


def _all_float(fields: Fields, names: list[str]) -> bool:
    return all(fields[name].dtype.kind == "f" for name in names)


def _numbered(fields: Fields, stem: str) -> list[str]:
    """The fields `stem_0`, `stem_1` and so on, in order; none if a number is missing."""
    count = sum(bool(re.fullmatch(rf"{stem}\d+", canonical_name(name))) for name in fields)
    if count == 0:
        return []
    return next(vectors(fields, stem, [str(index) for index in range(count)]), [])


def _ambiguous_orientation(fields: Fields) -> list[str]:
    """The fields of a quaternion whose order of components no convention fixes."""
    stems = ("quat", "quats", "quaternion", "quaternions", "rots", "rotation", "rotations")
    return next((names for stem in stems for names in vectors(fields, stem, "0123")), [])


def _harmonic_rotation(rotation: Array, degree: int) -> Array:
    """The matrix on coefficients that gives direction R d the colour that d had.

    It is fitted on 64 directions of a Fibonacci sphere. The fit is exact, because a rotation maps
    the harmonics of each degree onto themselves.
    """
    index = np.arange(64)
    z = (2 * index + 1) / len(index) - 1
    radius = np.sqrt(1 - z * z)
    azimuth = index * math.pi * (3 - math.sqrt(5))
    directions = np.column_stack([radius * np.cos(azimuth), radius * np.sin(azimuth), z])
    rotated = _harmonics(directions @ rotation.T, degree)
    return np.linalg.lstsq(rotated, _harmonics(directions, degree), rcond=None)[0]


def _harmonics(directions: Array, degree: int) -> Array:
    """Real spherical harmonics with the Condon-Shortley sign.

    There is a column for each degree n from 1, and within it for each order from -n to n.
    """
    x, y, z = directions.T
    columns = []
    for n in range(1, degree + 1):
        for order in range(-n, n + 1):
            m = abs(order)
            weight = (2 if m else 1) * (2 * n + 1) / (4 * math.pi)
            norm = math.sqrt(weight * math.factorial(n - m) / math.factorial(n + m))
            azimuthal = (-x - 1j * y) ** m
            polar = np.polynomial.Legendre.basis(n).deriv(m)(z)
            columns.append(norm * polar * (azimuthal.imag if order < 0 else azimuthal.real))
    return np.column_stack(columns)
