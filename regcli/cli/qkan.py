"""`regcli qkan`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from regcli.cli.common import Device, Json, Quiet, print_facts, print_json, share_stdout, warn
from regcli.cli.flags import choice, flag
from regcli.companions.choices import ANSATZ_ALIASES, ANSATZES, QKAN_DTYPES, QKAN_TORCH_DTYPES

Source = Annotated[
    str,
    Argument(
        metavar="CIRCUIT.npz",
        help="The arrays x, theta and optionally w and b; - for standard input.",
    ),
]
_OUT_HELP = "Write y, (samples, outputs, inputs); - for standard output."
Out = Annotated[str | None, flag(None, "FILE.npy", _OUT_HELP, "--output", "-o")]
Ansatz = Annotated[str, choice(None, ANSATZES, "The gates of each round.", unlisted=ANSATZ_ALIASES)]
FastMeasure = Annotated[
    bool,
    Option(
        "--fast-measure/--no-fast-measure",
        help="Read out the difference of amplitudes (the default), or of probabilities.",
    ),
]
_GRAD_HELP = "Write gx, gtheta, gw and gb: the gradients of the sum of y, times gy if there is one."
Grad = Annotated[str | None, flag(None, "FILE.npz", _GRAD_HELP)]
Outputs = Annotated[
    int | None,
    flag(None, "N", "The number of outputs, where edges share a group of parameters.", min=1),
]
_DTYPE_HELP = "The precision.  [default: float64 if x is, else float32]"
Dtype = Annotated[str | None, choice(None, QKAN_DTYPES, _DTYPE_HELP, unlisted=QKAN_TORCH_DTYPES)]
Layer = Annotated[
    bool,
    Option(
        "--layer",
        help="Sum over the inputs as a layer does, with the arrays post_w, post_b, base_w "
        "and mask.",
    ),
]


def qkan(
    circuit: Source,
    ansatz: Ansatz = "pz",
    out: Out = None,
    grad: Grad = None,
    fast_measure: FastMeasure = True,
    outputs: Outputs = None,
    dtype: Dtype = None,
    layer: Layer = False,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Evaluate QKAN's one-qubit activations and their gradients.

    Each edge from an input to an output runs its own circuit on every sample. x is (samples,
    inputs), and for pz theta is (outputs, inputs, rounds + 1, 2). With w and b, each (outputs,
    inputs, rounds), the data enters as w * x + b.

    \b
    Example:
      regcli qkan qkan.npz --ansatz pz -o y.npy --grad gradients.npz
    """
    from regcli.companions.qkan import files
    from regcli.report.progress import Progress

    share_stdout(json, out, grad)
    with Progress(quiet) as progress:
        report = files.run(
            circuit,
            ansatz=ansatz,
            out=out,
            grad=grad,
            fast_measure=fast_measure,
            outputs=outputs,
            dtype=dtype,
            layer=layer,
            device=device,
            tell=progress,
        )
    warn(report["warnings"])
    if json:
        print_json(report)
    elif "-" not in (out, grad):
        print_facts(_facts(report, layer, out, grad))


def _facts(
    report: dict[str, Any], layer: bool, out: str | None, grad: str | None
) -> Iterator[tuple[str, str]]:
    data = "w * x + b" if report["preactivations"] else "x"
    readout = "amplitudes" if report["fast_measure"] else "probabilities"
    gates = f"{report['ansatz']}, depth {report['rounds']}"
    yield "circuit", f"{gates}, fed {data}, read out as {readout}"
    values = " x ".join(map(str, report["shape"]))
    if report["min"] is not None:
        values += ", from {min:.6g} to {max:.6g}, mean {mean:.6g}".format(**report)
    yield "layer" if layer else "y", values
    yield "computed", "in {dtype} on {device}, {seconds:.3f} s".format(**report)
    yield "written", out or "no values; add -o Y.npy"
    if grad is not None:
        yield "gradients", f"{grad}: {', '.join(report['gradients'])}"
