"""Many piecewise polynomials at once, on NumPy arrays or torch tensors. docs/spline.md describes them."""

from regcli.companions.spline.splines import Splines, evaluate

__all__ = ["Splines", "evaluate"]
