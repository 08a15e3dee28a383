"""Robust losses, as the weight that IRLS gives a residual."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli_kernels import layout


class Loss(NamedTuple):
    code: int
    weight: Callable[[Array], Array]  # of (residual / delta)^2
    delta_share: float  # `--delta auto`, as a share of the distance at which inliers end


# The shares give each loss about the efficiency on Gaussian noise that Tukey's has at that distance.
LOSSES = {
    "l2": Loss(layout.L2, np.ones_like, 1.0),
    "huber": Loss(layout.HUBER, lambda u: 1 / np.sqrt(np.maximum(u, 1)), 0.3),
    "cauchy": Loss(layout.CAUCHY, lambda u: 1 / (1 + u), 0.5),
    "tukey": Loss(layout.TUKEY, lambda u: np.maximum(1 - u, 0) ** 2, 1.0),
    "gm": Loss(layout.GM, lambda u: 1 / (1 + u) ** 2, 0.75),
}
