"""The values of the companions' options. `--help` reads them, so this file imports no NumPy."""

from typing import NamedTuple

SPLINE_KINDS = ("linear", "cubic")
SPLINE_ENDS = ("not-a-knot", "natural")
SPLINE_OUTSIDE = ("extrapolate", "clamp", "nan")
SPLINE_DTYPES = ("float32", "float64")

# The precision that each name means. fp8 narrows the states that QKAN keeps between the forward
# and backward passes. We keep none, so it equals bf16.
QKAN_DTYPES = {"float32": "float32", "float64": "float64", "bf16": "bfloat16", "fp8": "bfloat16"}
QKAN_TORCH_DTYPES = {
    "complex64": "float32",
    "complex128": "float64",
    "bfloat16": "bfloat16",
    "float8_e4m3fn": "bfloat16",
}

X, Y, Z, NO_GATE = 0, 1, 2, -1  # rotation axes, numbered as in the QKAN kernel


class Ansatz(NamedTuple):
    """One round of a QKAN circuit: up to two trained rotations, then one by the data."""

    name: str
    first: int  # the axis of the first trained rotation
    second: int  # the axis of the second
    data: int  # the axis of the rotation by the data
    arccos: bool = False  # whether the data's angle is the arccosine of its value

    @property
    def sinusoid(self) -> bool:
        """Whether the whole circuit collapses into one rotation."""
        return self.first == NO_GATE

    @property
    def width(self) -> int:
        """The number of trained angles in a round."""
        return 1 if self.second == NO_GATE else 2

    @property
    def closing_sets(self) -> int:
        """The number of sets of trained angles that follow the last round."""
        return 0 if self.first == NO_GATE else 1


ANSATZES = {
    ansatz.name: ansatz
    for ansatz in (
        Ansatz("pz", Z, Y, Z),
        Ansatz("rpz", Y, NO_GATE, Z),
        Ansatz("real", NO_GATE, NO_GATE, Y),
        Ansatz("px", Z, NO_GATE, X, arccos=True),
        Ansatz("mix", Z, X, Y),
    )
}
ANSATZ_ALIASES = {f"{name}_encoding": ansatz for name, ansatz in ANSATZES.items()}  # as in QKAN
