"""Robust losses, each given by the weight that IRLS assigns to a residual.

To add a loss, give it a code in `regcli_kernels.layout`, an entry in `LOSSES`, and its formula in
`regcli_kernels.cpu.losses` and `regcli_kernels.gpu.losses`.

The CLI reads its choices here, so the formulas use array methods and do not import NumPy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from regcli_kernels import layout

if TYPE_CHECKING:
    from regcli.core.arrays import Array


@dataclass(frozen=True)
class Loss:
    code: int  # selects the formula in the kernels
    weight: Callable[[Array], Array]  # of u = (residual / delta)^2
    delta_share: float  # `--delta auto`, as a share of the inlier threshold

    def __post_init__(self) -> None:
        if self.code not in layout.LOSS_CODES:
            raise ValueError(f"the kernels have no loss with the code {self.code!r}")


# With these shares, each loss is about as efficient on Gaussian noise as Tukey's is with its delta
# at the inlier threshold.
LOSSES = {
    "l2": Loss(layout.L2, lambda u: u**0, 1.0),  # all ones
    "huber": Loss(layout.HUBER, lambda u: 1 / u.clip(min=1) ** 0.5, 0.3),
    "cauchy": Loss(layout.CAUCHY, lambda u: 1 / (1 + u), 0.5),
    "tukey": Loss(layout.TUKEY, lambda u: (1 - u).clip(min=0) ** 2, 1.0),
    "gm": Loss(layout.GM, lambda u: 1 / (1 + u) ** 2, 0.75),  # Geman-McClure
}
