"""The one transform type."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.quaternions import degrees_of, quaternions_of, rotations_of

_SKEW_ALLOWED = 5e-3  # a rotation typed with three decimals passes; shear or uneven scale does not


@dataclass(frozen=True, eq=False)
class Sim3:
    """x -> scale * rotation @ x + translation, in float64."""

    scale: float = 1.0
    rotation: Array = field(default_factory=lambda: np.eye(3))
    translation: Array = field(default_factory=lambda: np.zeros(3))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Sim3:
        """From [sR t], 3x4 or 4x4. Rounding in sR is removed; anything that is no similarity is refused."""
        m = np.asarray(matrix, np.float64)
        if m.shape not in ((3, 4), (4, 4)):
            raise InputError(
                f"a transform is a 4x4 or 3x4 matrix, and this one has shape {m.shape}"
            )
        if not np.isfinite(m).all():
            raise InputError("the matrix holds NaN or Inf")
        if len(m) == 4 and np.abs(m[3] - (0, 0, 0, 1)).max() > 1e-6:
            hint = "; it looks transposed" if not m[:3, 3].any() else ""
            raise InputError(f"the matrix's last row is not 0 0 0 1{hint}")
        u, stretch, vt = np.linalg.svd(m[:3, :3])
        scale = float(stretch.mean())
        if stretch[0] - stretch[2] >= _SKEW_ALLOWED * scale:
            raise InputError(
                "the matrix is not a rotation with one scale: it shears, flattens or stretches"
            )
        if np.linalg.det(u @ vt) < 0:
            raise InputError("the matrix is a reflection, not a rotation")
        return cls(1.0 if abs(scale - 1) < 1e-14 else scale, u @ vt, m[:3, 3].copy())

    @classmethod
    def from_quaternion(cls, scale: float, xyzw: ArrayLike, translation: ArrayLike) -> Sim3:
        q = np.asarray(xyzw, np.float64)
        if not (
            abs(np.linalg.norm(q) - 1) < _SKEW_ALLOWED
            and 0 < scale < np.inf
            and np.isfinite(translation).all()
        ):
            raise InputError(
                "a transform needs a unit quaternion, a positive scale and a finite translation"
            )
        return cls(float(scale), rotations_of(q[None])[0], np.asarray(translation, np.float64))

    @classmethod
    def through(
        cls, scale: float, rotation: Array, source_point: Array, target_point: Array
    ) -> Sim3:
        """The transform with this scale and rotation that takes `source_point` to `target_point`."""
        return cls(float(scale), rotation, target_point - scale * rotation @ source_point)

    @property
    def linear(self) -> Array:
        return self.scale * self.rotation

    @property
    def matrix(self) -> Array:
        m = np.eye(4)
        m[:3, :3], m[:3, 3] = self.linear, self.translation
        return m

    @property
    def quaternion_xyzw(self) -> Array:
        """With w >= 0."""
        return quaternions_of(self.rotation[None])[0]

    @property
    def degrees(self) -> float:
        return float(degrees_of(self.rotation[None])[0])

    def apply(self, points: ArrayLike) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(points, np.float64) @ self.linear.T + self.translation

    def inverse(self) -> Sim3:
        return Sim3.through(1 / self.scale, self.rotation.T, self.translation, np.zeros(3))

    def __matmul__(self, first: Sim3) -> Sim3:
        return Sim3(
            self.scale * first.scale, self.rotation @ first.rotation, self.apply(first.translation)
        )


def skew(v: Array) -> Array:
    """The matrix of the cross product with v."""
    return np.array([[0.0, -v[2], v[1]], [v[2], 0.0, -v[0]], [-v[1], v[0], 0.0]])


def rotation_about(vector: ArrayLike) -> Array:
    """The rotation about `vector` by its length in radians."""
    v = np.asarray(vector, np.float64)
    k, turns = skew(v), np.linalg.norm(v) / (2 * np.pi)
    return np.eye(3) + np.sinc(2 * turns) * k + 0.5 * np.sinc(turns) ** 2 * k @ k
