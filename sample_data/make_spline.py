"""Write the samples for `regcli spline`: sin(x) to sin(4x) on uneven knots, five queries each."""

from pathlib import Path

import numpy as np

from regcli.companions.spline import Splines

HERE = Path(__file__).parent

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    knots = np.linspace(0, 3, 31) + rng.uniform(-0.03, 0.03, (4, 31))
    values = np.sin(np.arange(1, 5)[:, None] * knots)
    np.savez(
        HERE / "splines.npz",
        knots=knots,
        values=values,
        coeffs=Splines.from_values(knots, values).coeffs,
    )
    np.save(HERE / "spline_x.npy", np.tile([0.5, 1.0, 1.5, 2.0, 2.5], (4, 1)))
