"""`regcli qkan`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from regcli.cli.common import Device, Json, Quiet, print_facts, print_json, share_stdout, warn

Source = Annotated[
    str,
    Argument(
        metavar="CIRCUIT.npz",
        help="The arrays x, theta and optionally w and b; - for standard input.",
    ),
]
Out = Annotated[
    str | None,
    Option(
        "--output",
        "-o",
        metavar="FILE.npy",
        help="Write y, (samples, outputs, inputs); - for standard output.",
    ),
]
Ansatz = Annotated[str, Option(metavar="pz|rpz|real|px|mix", help="The gates of each round.")]
FastMeasure = Annotated[
    bool,
    Option(
        "--fast-measure/--no-fast-measure",
        help="Read out the difference of amplitudes (the default), or of probabilities.",
    ),
]
Grad = Annotated[
    str | None,
    Option(
        metavar="FILE.npz",
        help="Write gx, gtheta, gw and gb: the gradients of the sum of y, times gy if there is one.",
    ),
]
Outputs = Annotated[
    int | None,
    Option(
        metavar="N", min=1, help="The number of outputs, where edges share a group of parameters."
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        metavar="float32|float64|bf16|fp8",
        help="The precision.  [default: float64 if x is, else float32]",
    ),
]
Layer = Annotated[
    bool,
    Option(
        "--layer",
        help="Sum over the inputs as a layer does, with the arrays post_w, post_b, base_w and mask.",
    ),
]


def qkan(
    circuit: Source, ansatz: Ansatz = "pz", out: Out = None, grad: Grad = None, fast_measure: FastMeasure = True,
    outputs: Outputs = None, dtype: Dtype = None, layer: Layer = False, device: Device = None, json: Json = False,
    quiet: Quiet = False,
) -> None:  # fmt: skip
    """Evaluate QKAN's one-qubit activations and their gradients.

    Each edge from an input to an output runs its own circuit on every sample. x is (samples, inputs), and for pz theta
    is (outputs, inputs, rounds + 1, 2). With w and b, each (outputs, inputs, rounds), the data enters as w * x + b.

    \b
    Example:
      regcli qkan qkan.npz --ansatz pz -o y.npy --grad gradients.npz
    """
    from regcli.companions.qkan.files import evaluate
    from regcli.report.plain import Progress

    share_stdout(json, out, grad)
    with Progress(quiet) as progress:
        summary = evaluate(
            circuit, out, grad, ansatz, fast_measure, outputs, dtype, layer, device, progress
        )
    warn(summary["warnings"])
    if json:
        print_json(summary)
    elif "-" not in (out, grad):
        angle = "w * x + b" if summary["preactivations"] else "x"
        readout = "amplitudes" if fast_measure else "probabilities"
        values = (
            ""
            if summary["min"] is None
            else ", from {min:.6g} to {max:.6g}, mean {mean:.6g}".format(**summary)
        )
        rows = [
            (
                "circuit",
                f"{summary['ansatz']}, depth {summary['rounds']}, fed {angle}, read out as {readout}",
            ),
            ("layer" if layer else "y", " x ".join(map(str, summary["shape"])) + values),
            (
                "computed",
                f"in {summary['dtype']} on {summary['device']}, {summary['seconds']:.3f} s",
            ),
            ("written", out or "no values; add -o Y.npy"),
        ]
        print_facts(
            rows
            + [("gradients", f"{grad}: {', '.join(summary['gradients'])}")] * (grad is not None)
        )
