"""Moving Gaussian splats, as the original 3D Gaussian Splatting code stores them.

`rot_0..3` is a quaternion with w first and of any length, `scale_*` holds logarithms, and `f_rest_*` holds the
spherical harmonics above degree 0: all of red's, then green's, then blue's.
"""

from __future__ import annotations

import math
import re

import numpy as np

from regcli.core.arrays import Array
from regcli.core.fields import Fields, mapped, plain, vectors
from regcli.core.sim3 import Sim3

_DEGREES = {3 * degree * (degree + 2): degree for degree in (1, 2, 3, 4)}


def turned_quaternions(wxyz: Array, transform: Sim3) -> Array:
    """Each orientation, followed by the transform's rotation."""
    x, y, z, w = transform.quaternion_xyzw
    return wxyz @ np.array([[w, x, y, z], [-x, w, z, -y], [-y, -z, w, x], [-z, y, -x, w]])


def moved_splats(fields: Fields, transform: Sim3, turns: bool) -> tuple[Fields, list[str]]:
    """The fields that change, and warnings about those that should and cannot."""
    changed: Fields = {}
    notes = []
    orientations = next(vectors(fields, "rot", "0123"), [])
    scales = _numbered(fields, "scale")
    if orientations and all(fields[name].dtype.kind == "f" for name in orientations + scales):
        if turns:
            changed |= mapped(
                fields, orientations, lambda rows: turned_quaternions(rows, transform)
            )
        if scales and transform.scale != 1:  # three, or two for flat splats
            changed |= mapped(fields, scales, lambda rows: rows + math.log(transform.scale))
    elif (turns or transform.scale != 1) and (stuck := orientations or _other_orientations(fields)):
        notes.append(
            f"{', '.join(stuck)}: left unchanged, with any splat sizes; "
            "only float rot_0..3 (w first) and logarithmic scale_* follow the transform"
        )
    if turns and (rest := [name for name in fields if plain(name).startswith("frest")]):
        names = _numbered(fields, "frest")
        if (
            len(names) == len(rest)
            and len(names) in _DEGREES
            and all(fields[n].dtype.kind == "f" for n in names)
        ):
            matrix = np.kron(
                np.eye(3), _harmonic_rotation(transform.rotation, _DEGREES[len(names)])
            )
            changed |= mapped(fields, names, lambda rows: rows @ matrix.T)
        else:
            notes.append(
                "view-dependent colour (f_rest_*) is not rotated, so highlights will face the old way: "
                "it must be 9, 24, 45 or 72 float fields, numbered from 0"
            )
    return changed, notes


def _numbered(fields: Fields, stem: str) -> list[str]:
    count = sum(bool(re.fullmatch(rf"{stem}\d+", plain(name))) for name in fields)
    return next(vectors(fields, stem, [str(index) for index in range(count)]), []) if count else []


def _other_orientations(fields: Fields) -> list[str]:
    """Quaternions whose order of components no convention fixes."""
    stems = ("quat", "quats", "quaternion", "quaternions", "rots", "rotation", "rotations")
    return next((names for stem in stems for names in vectors(fields, stem, "0123")), [])


def _harmonic_rotation(rotation: Array, degree: int) -> Array:
    """The matrix on coefficients that gives direction R d the colour that d had. The fit is exact."""
    index = np.arange(64)
    z, angle = (2 * index + 1) / len(index) - 1, index * math.pi * (3 - math.sqrt(5))
    directions = np.column_stack(
        [np.sqrt(1 - z * z) * np.cos(angle), np.sqrt(1 - z * z) * np.sin(angle), z]
    )
    return np.linalg.lstsq(
        _harmonics(directions @ rotation.T, degree), _harmonics(directions, degree)
    )[0]


def _harmonics(directions: Array, degree: int) -> Array:
    """Real spherical harmonics with the Condon-Shortley sign, by degree from 1 and then by order from -degree."""
    x, y, z = directions.T
    columns = []
    for n in range(1, degree + 1):
        for order in range(-n, n + 1):
            m = abs(order)
            size = math.sqrt(
                (2 if m else 1)
                * (2 * n + 1)
                / (4 * math.pi)
                * math.factorial(n - m)
                / math.factorial(n + m)
            )
            around = (-x - 1j * y) ** m
            along = np.polynomial.Legendre.basis(n).deriv(m)(z)
            columns.append(size * along * (around.imag if order < 0 else around.real))
    return np.column_stack(columns)
