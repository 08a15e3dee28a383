"""The robust losses of `regcli.core.losses`."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.runtime.cpu_loop import helper


@helper
def robust_weight(loss: int, u: float) -> float:
    """The IRLS weight at u = (residual / delta)^2. A code without a formula gives NaN."""
    if loss == layout.TUKEY:
        return (1.0 - u) * (1.0 - u) if u < 1.0 else 0.0
    if loss == layout.HUBER:
        return 1.0 / np.sqrt(u if u > 1.0 else 1.0)
    if loss == layout.L2:
        return 1.0
    if loss == layout.CAUCHY:
        return 1.0 / (1.0 + u)
    if loss == layout.GM:
        return 1.0 / ((1.0 + u) * (1.0 + u))
    return np.nan
