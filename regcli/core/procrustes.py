"""The closed-form fit of a similarity to weighted pairs (Horn 1987; Umeyama 1991), for one set or a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli_kernels import layout


@dataclass(frozen=True)
class Model:
    """The transforms that a fit may choose from. Equal scale bounds hold the scale."""

    scale_low: float = 0.0
    scale_high: float = np.inf
    umeyama: bool = False  # least-squares scale, in place of the ratio of RMS radii
    up: int | None = None  # rotate about this axis only

    @property
    def holds_scale(self) -> bool:
        return self.scale_low == self.scale_high

    @property
    def parameters(self) -> int:
        return 3 + (3 if self.up is None else 1) + (not self.holds_scale)


RIGID = Model(1.0, 1.0)


class Fits(NamedTuple):
    """Transforms x -> target_centre + scale rotation (x - source_centre), with any leading batch shape."""

    scale: Array
    rotation: Array
    source_centre: Array
    target_centre: Array
    determined: Array

    def sim3(self, index: int | tuple[()] = ()) -> Sim3:
        return Sim3.through(float(self.scale[index]), *(part[index] for part in self[1:4]))


def moments(source: Array, target: Array, weights: Array) -> Array:
    """The `layout.MOMENTS` sums of (..., n, 3) pairs about the coordinate origin."""
    weighted_source, weighted_target = source * weights[..., None], target * weights[..., None]
    cross = weighted_target.swapaxes(-1, -2) @ source
    parts = [
        weights.sum(axis=-1)[..., None],
        (weights[..., None, :] @ source)[..., 0, :],
        (weights[..., None, :] @ target)[..., 0, :],
        cross.reshape(*cross.shape[:-2], 9),
        np.einsum("...ij,...ij->...", weighted_source, source)[..., None],
        np.einsum("...ij,...ij->...", weighted_target, target)[..., None],
    ]
    return np.concatenate(parts, axis=-1)


def variances(sums: Array) -> tuple[Array, Array]:
    """The mean squared radius of the source and of the target."""
    mean = sums / sums[..., :1]
    return (
        mean[..., layout.SOURCE_SQUARES]
        - (mean[..., layout.SOURCE_SUM : layout.TARGET_SUM] ** 2).sum(axis=-1),
        mean[..., layout.TARGET_SQUARES]
        - (mean[..., layout.TARGET_SUM : layout.CROSS] ** 2).sum(axis=-1),
    )


@np.errstate(all="ignore")
def solve(sums: Array, model: Model) -> Fits:
    """Minimise sum w |t - (s R x + b)|^2 over the model, given `moments`."""
    mean = sums / sums[..., :1]
    s, t = (
        mean[..., layout.SOURCE_SUM : layout.TARGET_SUM],
        mean[..., layout.TARGET_SUM : layout.CROSS],
    )
    source_variance, target_variance = variances(sums)
    h = (
        mean[..., layout.CROSS : layout.SOURCE_SQUARES].reshape(*s.shape, 3)
        - t[..., :, None] * s[..., None, :]
    )
    h = h / (np.sqrt(source_variance) * np.sqrt(target_variance))[..., None, None]
    h = np.where(np.isfinite(h).all(axis=(-2, -1), keepdims=True), h, 0.0)
    rotation, ranked = _best_rotation(h) if model.up is None else _best_yaw(h, model.up)
    scale = np.sqrt(target_variance / source_variance) * (
        (rotation * h).sum(axis=(-2, -1)) if model.umeyama else 1
    )
    scale = np.asarray(np.clip(scale, model.scale_low, model.scale_high))
    return Fits(scale, rotation, s, t, ranked & (scale > 0))


def fit(source: Array, target: Array, weights: Array, model: Model) -> Fits:
    """`solve` for (..., n, 3) pairs that lie near the coordinate origin."""
    return solve(moments(source, target, weights), model)


def _best_rotation(h: Array) -> tuple[Array, Array]:
    u, singular, vt = np.linalg.svd(h)
    u[..., 2] *= np.sign(np.linalg.det(u @ vt))[..., None]
    return u @ vt, singular[..., 1] > layout.RANK_TOLERANCE * singular[..., 0]


def _best_yaw(h: Array, up: int) -> tuple[Array, Array]:
    i, j = (up + 1) % 3, (up + 2) % 3
    cosine, sine = h[..., i, i] + h[..., j, j], h[..., j, i] - h[..., i, j]
    angle, rotation = np.arctan2(sine, cosine), np.zeros_like(h)
    rotation[..., up, up] = 1
    rotation[..., i, i] = rotation[..., j, j] = np.cos(angle)
    rotation[..., j, i], rotation[..., i, j] = np.sin(angle), -np.sin(angle)
    return rotation, np.hypot(cosine, sine) > layout.RANK_TOLERANCE
