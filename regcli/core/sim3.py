"""The one transform type."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.quaternions import degrees_of, quaternions_of, rotations_of

# A rotation typed with three decimals passes this limit; shear or uneven scale does not.
_MAX_DISTORTION = 5e-3
_IDENTITY = np.eye(3)


@dataclass(frozen=True, eq=False)
class Sim3:
    """x -> scale * rotation @ x + translation, in float64."""

    scale: float = 1.0
    rotation: Array = field(default_factory=_IDENTITY.copy)
    translation: Array = field(default_factory=lambda: np.zeros(3))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Sim3:
        """From [sR t], 3x4 or 4x4. Rounding in sR is removed; any other distortion is refused."""
        values = np.asarray(matrix, np.float64)
        if values.shape not in ((3, 4), (4, 4)):
            raise InputError(
                f"a transform is a 4x4 or 3x4 matrix, and this one has shape {values.shape}"
            )
        if not np.isfinite(values).all():
            raise InputError("the matrix holds NaN or Inf")
        translation = values[:3, 3].copy()
        if len(values) == 4 and np.abs(values[3] - (0, 0, 0, 1)).max() > 1e-6:
            hint = "" if translation.any() else "; it looks transposed"
            raise InputError(f"the matrix's last row is not 0 0 0 1{hint}")

        u, singular, vt = np.linalg.svd(values[:3, :3])
        scale = float(singular.mean())
        if singular[0] - singular[2] >= _MAX_DISTORTION * scale:
            raise InputError(
                "the matrix is not a rotation with one scale: it shears, flattens or stretches"
            )
        rotation = u @ vt
        if np.linalg.det(rotation) < 0:
            raise InputError("the matrix is a reflection, not a rotation")
        if abs(scale - 1) < 1e-14:  # a rigid matrix stays exactly rigid
            scale = 1.0
        return cls(scale, rotation, translation)

    @staticmethod
    def as_written(matrix: ArrayLike) -> Sim3:
        """Like `from_matrix`, but points move by exactly this matrix, with its rounding."""
        nearest = Sim3.from_matrix(matrix)
        linear = np.array(matrix, np.float64)[:3, :3]
        if np.abs(linear - nearest.linear).max() < 1e-14 * nearest.scale:
            return nearest
        return RoundedSim3(nearest.scale, nearest.rotation, nearest.translation, linear)

    @classmethod
    def from_quaternion(cls, scale: float, xyzw: ArrayLike, translation: ArrayLike) -> Sim3:
        quaternion = np.asarray(xyzw, np.float64)
        is_unit = abs(np.linalg.norm(quaternion) - 1) < _MAX_DISTORTION
        if not (is_unit and 0 < scale < np.inf and np.isfinite(translation).all()):
            raise InputError(
                "a transform needs a unit quaternion, a positive scale and a finite translation"
            )
        rotation = rotations_of(quaternion[None])[0]
        return cls(float(scale), rotation, np.asarray(translation, np.float64))

    @classmethod
    def through(
        cls, scale: float, rotation: Array, source_point: Array, target_point: Array
    ) -> Sim3:
        """The transform of this scale and rotation that maps `source_point` to `target_point`."""
        return cls(float(scale), rotation, target_point - scale * rotation @ source_point)

    @property
    def linear(self) -> Array:
        return self.scale * self.rotation

    @property
    def matrix(self) -> Array:
        matrix = np.eye(4)
        matrix[:3, :3] = self.linear
        matrix[:3, 3] = self.translation
        return matrix

    @property
    def quaternion_xyzw(self) -> Array:
        """With w >= 0."""
        return quaternions_of(self.rotation[None])[0]

    @property
    def degrees(self) -> float:
        """The rotation's angle."""
        return float(degrees_of(self.rotation[None])[0])

    def apply(self, points: ArrayLike) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(points, np.float64) @ self.linear.T + self.translation

    def exact_at(self, point: Array) -> Sim3:
        """The exact similarity that moves `point` where this transform does."""
        return Sim3.through(self.scale, self.rotation, point, self.apply(point))

    def inverse(self) -> Sim3:
        scale, rotation = 1 / self.scale, self.rotation.T
        return Sim3(scale, rotation, 0.0 - (scale * rotation).dot(self.translation))

    def __matmul__(self, first: Sim3) -> Sim3:
        """The transform that applies `first`, and then this one."""
        scale = self.scale * first.scale
        rotation = self.rotation.dot(first.rotation)
        translation = self.linear.dot(first.translation) + self.translation
        if isinstance(self, RoundedSim3) or isinstance(first, RoundedSim3):
            return RoundedSim3(scale, rotation, translation, self.linear @ first.linear)
        return Sim3(scale, rotation, translation)


@dataclass(frozen=True, eq=False)
class RoundedSim3(Sim3):
    """A matrix that was saved with few digits. `scale` and `rotation` are the nearest exact ones.

    Its translation suits the rounded numbers: a repair of the sixth decimal would move map
    coordinates by metres. So points move by `written`, and only directions by `rotation`.
    """

    written: Array = field(default_factory=lambda: np.eye(3))

    @property
    def linear(self) -> Array:
        return self.written

    def inverse(self) -> Sim3:
        linear = np.linalg.inv(self.written)
        return RoundedSim3(1 / self.scale, self.rotation.T, -linear @ self.translation, linear)


def skew(v: Array) -> Array:
    """The matrix of the cross product with v."""
    x, y, z = v
    return np.array([0.0, -z, y, z, 0.0, -x, -y, x, 0.0]).reshape(3, 3)


def rotation_about(vector: ArrayLike) -> Array:
    """The rotation about `vector` by its length in radians (Rodrigues' formula)."""
    v = np.asarray(vector, np.float64)
    k = skew(v)
    angle = np.sqrt(v.dot(v)) or 1e-20
    return _IDENTITY + np.sin(angle) / angle * k + 2 * (np.sin(angle / 2) / angle) ** 2 * k.dot(k)
