"""Iteratively reweighted least squares over paired rows."""

from __future__ import annotations

from regcli.backends.pairs import PairBackend, State
from regcli.core.losses import LOSSES, Loss
from regcli.core.procrustes import Model
from regcli_kernels import layout


def irls(
    backend: PairBackend, start: State | None, loss: Loss, delta: float, model: Model, max_iters: int, tolerance: float
) -> State:
    """Refit up to `max_iters` times, from `start` or else from a least-squares fit.

    The loop stops once a refit moves the points by less than `tolerance` times the target's RMS radius.
    """
    backend.begin(start)
    if start is None:
        backend.step(LOSSES["l2"], 1.0, model, tolerance)
    left = max_iters
    while True:
        for _ in range(min(left, backend.steps_per_look)):
            backend.step(loss, delta, model, tolerance)
            left -= 1
        state = backend.state()
        if left == 0 or state.status != layout.RUNNING:
            return state
