"""Iteratively reweighted least squares over paired rows."""

from __future__ import annotations

from regcli.backends.paired.base import PairBackend, State
from regcli.core.losses import LOSSES, Loss
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli_kernels import layout


def irls(
    backend: PairBackend,
    start: State | None,
    loss: Loss,
    delta: float,
    model: Model,
    max_iters: int,
    tolerance: float,
    path: list[Sim3] | None = None,
) -> State:
    """Refit up to `max_iters` times, from `start` or else from a least-squares fit.

    The loop stops once a refit moves the points by less than `tolerance` times the target's RMS
    radius. `path` is given the first transform and that of each refit, at the cost of reading the
    state after every step.
    """
    backend.begin(start)
    if start is None:
        backend.step(LOSSES["l2"], 1.0, model, tolerance)
    queued = backend.steps_per_readback
    recorded_step = 0
    if path is not None:
        queued = 1
        state = backend.state()
        if state.transform:
            path.append(state.transform)
            recorded_step = state.steps
    remaining = max_iters
    while True:
        for _ in range(min(remaining, queued)):
            backend.step(loss, delta, model, tolerance)
            remaining -= 1
        state = backend.state()
        if path is not None and state.steps > recorded_step and state.transform:
            path.append(state.transform)
            recorded_step = state.steps
        if remaining == 0 or state.status != layout.RUNNING:
            return state
