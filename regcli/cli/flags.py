"""How to declare a flag, and the flags that several commands share.

A flag that takes one of a list of names is declared with `choice`, and any other with `flag`:

    Method = Annotated[str, choice(SHAPES, METHOD_NAMES, "The error that ICP minimises.")]
    Voxel = Annotated[str, flag(SHAPES, "auto|V", "The voxel of ICP's last stage.")]

Either way the command gets a plain `str`. Pass `choice` the list that the job itself reads, from a
module that does not import NumPy, so that `--help` stays fast. An argument takes
`Argument(click_type=Choice(names))`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any

from typer import Context, Option
from typer._types import TyperChoice

from regcli.core.errors import InputError
from regcli.core.options import CHOICES, NAMED_STARTS, READER_FLAGS, REGION_FLAGS
from regcli.io.pose_formats import TRAJECTORY_FORMATS, TRANSFORM_FORMATS

# The titles of the sections of `--help`. A flag with no section is listed under "Options".
MODEL = "The transform"
FIT = "The fit"
ROWS = "With paired rows"
SHAPES = "ICP, where rows are not paired"
WRITING = "Files to write"
READING = "Where a file leaves something open"
POINTS = "Which points to use"
CLUSTER = "On several processes"


def _names(option: str) -> tuple[str, ...]:
    """The choices of a field of `Options`, without the None that stands for its default."""
    return tuple(name for name in CHOICES[option] if name is not None)


MODEL_NAMES = _names("model")
LOSS_NAMES = _names("loss")
PAIRING_NAMES = _names("pairing")
METHOD_NAMES = _names("method")
POSE_FORMAT_NAMES = TRAJECTORY_FORMATS
STARTS = "|".join([*NAMED_STARTS, "FILE"])


class Choice(TyperChoice[str]):
    """Typer's choice type, with the error message that the Python API gives for a bad name."""

    def __init__(self, names: Iterable[str], unlisted: Iterable[str] = ()) -> None:
        super().__init__(tuple(names))
        self.unlisted = tuple(unlisted)

    def convert(self, value: Any, param: Any, ctx: Any) -> str:
        if value in self.choices or value in self.unlisted:
            return str(value)
        name = param.opts[0] if param.param_type_name == "option" else param.metavar.rstrip(".")
        raise InputError(f"{name} cannot be {value!r}; choose from {', '.join(self.choices)}")


def choice(
    section: str | None,
    names: Iterable[str],
    help: str,
    *spellings: str,
    unlisted: Iterable[str] = (),
) -> Any:
    """An option that takes one of `names`, which the help lists and the shell completes.

    `unlisted` values, such as aliases, are accepted too and reach the command as typed.
    """
    choices = Choice(names, unlisted)
    metavar = "|".join(choices.choices)
    return Option(
        *spellings, click_type=choices, metavar=metavar, help=help, rich_help_panel=section
    )


def flag(section: str | None, metavar: str | None, help: str, *spellings: str, **more: Any) -> Any:
    """An option whose value the job checks. `more` goes to `typer.Option`.

    The shell completes the lower-case words of the metavar, as `auto` of `auto|V` and `cuda` of
    `cuda[:N]`, and paths where none of them fits.
    """
    words = [word.partition("[")[0] for word in (metavar or "").split("|") if word[:1].islower()]
    if words:
        more["autocompletion"] = lambda: words
    return Option(*spellings, metavar=metavar, help=help, rich_help_panel=section, **more)


Scale = Annotated[float | None, flag(MODEL, "S", "Hold the scale at S; implies --model scale+se3.")]
ScaleRange = Annotated[tuple[float, float] | None, flag(MODEL, "LO HI", "Bound the scale.")]
ScaleRule = Annotated[
    str,
    choice(MODEL, _names("scale_rule"), "The ratio of RMS radii, or least squares as evo has it."),
]
YawOnly = Annotated[bool, flag(MODEL, None, "Rotate about the up axis only.", "--yaw-only")]
Up = Annotated[str, choice(MODEL, _names("up"), "The up axis, for --yaw-only and for pictures.")]

Loss = Annotated[
    str, choice(FIT, LOSS_NAMES, "The loss; auto rejects outliers fully, and l2 is least squares.")
]
Delta = Annotated[
    str, flag(FIT, "auto|D", "The loss's width, in the units of what stays in place.")
]
MaxIters = Annotated[int, flag(FIT, "N", "Refits after the first fit, at most.")]
Seed = Annotated[int, flag(FIT, "N", "Seeds every random choice.")]
MIN_CONFIDENCE_HELP = "Refuse a pose whose chance of being right, 0 to 1, is under P."
MinConfidence = Annotated[float, flag(FIT, "P", MIN_CONFIDENCE_HELP)]
TOL_HELP = "Stop when a refit moves the points by under this share of the scene."

Method = Annotated[str, choice(SHAPES, METHOD_NAMES, "The error that ICP minimises.")]
Voxel = Annotated[
    str, flag(SHAPES, "auto|V", "The voxel of ICP's last stage, in the target's units.")
]
MaxDistance = Annotated[
    str, flag(SHAPES, "auto|D", "How near a partner must be, in that stage and for fitness.")
]

Output = Annotated[str | None, flag(WRITING, "FILE", "The transform.", "--output", "-o")]
Folder = Annotated[
    str, flag(WRITING, "DIR", "The folder to write into; made if need be.", "--output", "-o")
]
Format = Annotated[
    str | None,
    choice(
        WRITING,
        TRANSFORM_FORMATS,
        "The form of -o, if not its extension's; without -o, of stdout.",
    ),
]
Report = Annotated[
    str | None, flag(WRITING, "FILE.json|.html", "The report or its page, also on a refusal.")
]
Force = Annotated[
    bool,
    flag(None, None, "Give the best attempt even on a refusal; the exit code stays 3.", "--force"),
]

Scheduler = Annotated[str | None, flag(CLUSTER, "ADDRESS", "Align the pairs on this Dask cluster.")]
Workers = Annotated[
    int | None, flag(CLUSTER, "N", "Align them on N new local processes; use one per GPU.", min=1)
]

Crop = Annotated[
    tuple[float, float, float, float, float, float] | None,
    flag(
        POINTS,
        "XMIN YMIN ZMIN XMAX YMAX ZMAX",
        "Only the points in this box, in each input's own coordinates; inf leaves a side open.",
    ),
]
Range = Annotated[
    tuple[float, float] | None,
    flag(POINTS, "MIN MAX", "Only the points this far from their input's origin."),
]

Columns = Annotated[
    str | None, flag(READING, "X,Y,Z", "Text clouds: the coordinates' columns, by name or from 1.")
]
Decimal = Annotated[
    str | None,
    flag(READING, ".|,", "Text files: the decimal mark.", autocompletion=lambda: [".", ","]),
]
BinColumns = Annotated[int | None, flag(READING, "N", ".bin clouds: float32 values to a point.")]
Intrinsics = Annotated[str | None, flag(READING, "FX,FY,CX,CY|FILE", "Depth images: the camera.")]
DepthScale = Annotated[
    float | None, flag(READING, "N", "Depth images: stored values to a metre.  [default: 1000]")
]
Kind = Annotated[
    str | None, choice(READING, ("cloud", *POSE_FORMAT_NAMES), "What the input is.", "--as")
]


def given(context: Context, *names: str) -> dict[str, Any]:
    """The values of these parameters of the running command."""
    return {name: context.params[name] for name in names}


def reading(context: Context) -> dict[str, Any]:
    """The readers' flags, with --crop and --range if the command has them, as `Hints` keywords."""
    return given(context, *READER_FLAGS, *(name for name in REGION_FLAGS if name in context.params))


def transform_outputs(output: str | None, format: str | None, json: bool) -> tuple[str | None, str]:
    """The transform's file, if any, and the format that standard output gets without --json."""
    if output not in (None, "-"):
        return output, "matrix"
    if json and format not in (None, "json"):
        raise InputError(
            f"--json and --format {format} both set what standard output carries; add -o FILE"
        )
    return None, format or "matrix"
