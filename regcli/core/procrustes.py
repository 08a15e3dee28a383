"""The closed-form fit of a similarity to weighted pairs (Horn 1987; Umeyama 1991).

Every function takes one set of pairs, or a batch of sets along leading axes.
"""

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
    # No shift along `up` either, between frames whose origins lie in the plane. ICP holds that
    # shift at zero. `solve` need not: it gives none for pairs that lie in the plane.
    planar: bool = False

    @property
    def holds_scale(self) -> bool:
        return self.scale_low == self.scale_high

    @property
    def freed(self) -> Model:
        """With any scale, and any tilt unless the clouds lie in a plane."""
        return Model(umeyama=self.umeyama, up=self.up if self.planar else None, planar=self.planar)

    @property
    def parameters(self) -> int:
        """The degrees of freedom."""
        rotation = 3 if self.up is None else 1
        scale = 0 if self.holds_scale else 1
        shift = 2 if self.planar else 3
        return shift + rotation + scale


RIGID = Model(1.0, 1.0)


class Fits(NamedTuple):
    """Transforms x -> target_centre + scale rotation (x - source_centre), in any batch shape."""

    scale: Array
    rotation: Array
    source_centre: Array
    target_centre: Array
    determined: Array  # False where the pairs are degenerate, such as all on one line

    def sim3(self, index: int | tuple[()] = ()) -> Sim3:
        return Sim3.through(
            float(self.scale[index]),
            self.rotation[index],
            self.source_centre[index],
            self.target_centre[index],
        )


def moments(source: Array, target: Array, weights: Array) -> Array:
    """The `layout.MOMENTS` sums of (..., n, 3) pairs about the coordinate origin."""
    weighted_source = source * weights[..., None]
    weighted_target = target * weights[..., None]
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
    source_centre, target_centre = _centres(mean)
    source_variance = mean[..., layout.SOURCE_SQUARES] - (source_centre**2).sum(axis=-1)
    target_variance = mean[..., layout.TARGET_SQUARES] - (target_centre**2).sum(axis=-1)
    return source_variance, target_variance


@np.errstate(all="ignore")
def solve(sums: Array, model: Model) -> Fits:
    """Minimise sum w |t - (s R x + b)|^2 over the model, given `moments`."""
    mean = sums / sums[..., :1]
    source_centre, target_centre = _centres(mean)
    source_variance, target_variance = variances(sums)

    cross = mean[..., layout.CROSS : layout.SOURCE_SQUARES].reshape(*source_centre.shape, 3)
    covariance = cross - target_centre[..., :, None] * source_centre[..., None, :]
    radii = np.sqrt(source_variance) * np.sqrt(target_variance)
    correlation = covariance / radii[..., None, None]
    finite = np.isfinite(correlation).all(axis=(-2, -1), keepdims=True)
    correlation = np.where(finite, correlation, 0.0)

    if model.up is None:
        rotation, unique = _best_rotation(correlation)
    else:
        rotation, unique = _best_yaw(correlation, model.up)

    scale = np.sqrt(target_variance / source_variance)
    if model.umeyama:
        scale = scale * (rotation * correlation).sum(axis=(-2, -1))
    scale = np.asarray(np.clip(scale, model.scale_low, model.scale_high))
    return Fits(scale, rotation, source_centre, target_centre, unique & (scale > 0))


def fit(source: Array, target: Array, weights: Array, model: Model) -> Fits:
    """`solve` for (..., n, 3) pairs that lie near the coordinate origin."""
    return solve(moments(source, target, weights), model)


def _centres(mean: Array) -> tuple[Array, Array]:
    """The centroids of the source and the target, from moments divided by the total weight."""
    source_centre = mean[..., layout.SOURCE_SUM : layout.TARGET_SUM]
    target_centre = mean[..., layout.TARGET_SUM : layout.CROSS]
    return source_centre, target_centre


def _best_rotation(correlation: Array) -> tuple[Array, Array]:
    """Kabsch's rotation, and whether it is unique, which needs rank 2."""
    u, singular, vt = np.linalg.svd(correlation)
    u[..., 2] *= np.sign(np.linalg.det(u @ vt))[..., None]
    return u @ vt, singular[..., 1] > layout.RANK_TOLERANCE * singular[..., 0]


def _best_yaw(correlation: Array, up: int) -> tuple[Array, Array]:
    """The best rotation about axis `up`, and whether it is unique."""
    i, j = (up + 1) % 3, (up + 2) % 3
    cosine = correlation[..., i, i] + correlation[..., j, j]
    sine = correlation[..., j, i] - correlation[..., i, j]
    angle = np.arctan2(sine, cosine)
    rotation = np.zeros_like(correlation)
    rotation[..., up, up] = 1
    rotation[..., i, i] = rotation[..., j, j] = np.cos(angle)
    rotation[..., j, i] = np.sin(angle)
    rotation[..., i, j] = -np.sin(angle)
    return rotation, np.hypot(cosine, sine) > layout.RANK_TOLERANCE
