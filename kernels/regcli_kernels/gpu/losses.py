"""The robust losses of `regcli.core.losses`."""

import triton
import triton.language as tl

from regcli_kernels import layout


@triton.jit
def robust_weight(loss: tl.tensor, u: tl.tensor) -> tl.tensor:
    """The IRLS weight at u = (residual / delta)^2. A code without a formula gives NaN."""
    if loss == layout.TUKEY:
        rest = tl.maximum(1.0 - u, 0.0)
        weight = rest * rest
    elif loss == layout.HUBER:
        weight = tl.rsqrt(tl.maximum(u, 1.0))
    elif loss == layout.L2:
        weight = tl.full(u.shape, 1.0, u.dtype)
    else:  # these two share their division
        cauchy = 1.0 / (1.0 + u)
        weight = tl.where(loss == layout.CAUCHY, cauchy, float("nan"))
        weight = tl.where(loss == layout.GM, cauchy * cauchy, weight)
    return weight
