"""Write qkan.npz: a pz layer of 4 inputs, 3 outputs and 3 rounds, and 32 samples for it."""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
arrays = {
    "x": rng.uniform(-1, 1, (32, 4)),
    "theta": rng.uniform(-np.pi, np.pi, (3, 4, 4, 2)),
    "w": rng.normal(1, 0.2, (3, 4, 3)),
    "b": rng.normal(0, 0.2, (3, 4, 3)),
}
np.savez(
    Path(__file__).with_name("qkan.npz"),
    **{name: array.astype(np.float32) for name, array in arrays.items()},
)
