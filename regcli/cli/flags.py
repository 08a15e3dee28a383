"""Flags that several commands take, declared once so that they mean the same in each.

A metavar is also what the shell completes: its lower-case alternatives are the choices, and FILE or DIR asks for paths.
"""

from __future__ import annotations

from typing import Annotated, Any

from typer import Context, Option

from regcli.core.errors import InputError

MODEL, FIT, ROWS, SHAPES = (
    "The transform",
    "The fit",
    "With paired rows",
    "ICP, where rows are not paired",
)
WRITING, READING, CLUSTER = (
    "Files to write",
    "Where a file leaves something open",
    "On several processes",
)

MODELS, LOSSES, STARTS = (
    "sim3|se3|scale+se3",
    "auto|l2|huber|cauchy|tukey|gm",
    "auto|lsq|identity|FILE",
)
PAIRINGS, METHODS, SCALE_RULES = "auto|rows|none", "gicp|plane|point", "symmetric|umeyama"
CLOUD_FORMATS, POSE_FORMATS = (
    "ply|pcd|las|laz|npy|npz|xyz|csv|txt|pts|bin|pcd.bin",
    "tum|kitti|euroc|colmap|da3",
)


def flag(section: str | None, metavar: str | None, help: str, *names: str, **more: Any) -> Any:
    """An option that the help lists under `section`."""
    return Option(*names, metavar=metavar, help=help, rich_help_panel=section, **more)


Scale = Annotated[float | None, flag(MODEL, "S", "Hold the scale at S; implies --model scale+se3.")]
ScaleRange = Annotated[tuple[float, float] | None, flag(MODEL, "LO HI", "Bound the scale.")]
ScaleRule = Annotated[
    str, flag(MODEL, SCALE_RULES, "The ratio of RMS radii, or least squares as evo has it.")
]
YawOnly = Annotated[bool, flag(MODEL, None, "Rotate about the up axis only.", "--yaw-only")]
Up = Annotated[str, flag(MODEL, "x|y|z", "The up axis, for --yaw-only and for pictures.")]

Loss = Annotated[
    str, flag(FIT, LOSSES, "The loss; auto rejects outliers fully, and l2 is least squares.")
]
Delta = Annotated[
    str, flag(FIT, "auto|D", "The loss's width, in the units of what stays in place.")
]
MaxIters = Annotated[int, flag(FIT, "N", "Refits after the first fit, at most.")]
Seed = Annotated[int, flag(FIT, "N", "Seeds every random choice.")]
TOL_HELP = "Stop when a refit moves the points by under this share of the scene."

Method = Annotated[str, flag(SHAPES, METHODS, "The error that ICP minimises.")]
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
    flag(
        WRITING,
        "matrix|json|npy|colmap|pdal",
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

Columns = Annotated[
    str | None, flag(READING, "X,Y,Z", "Text clouds: the coordinates' columns, by name or from 1.")
]
Decimal = Annotated[str | None, flag(READING, ".|,", "Text files: the decimal mark.")]
BinColumns = Annotated[int | None, flag(READING, "N", ".bin clouds: float32 values to a point.")]
Intrinsics = Annotated[str | None, flag(READING, "FX,FY,CX,CY|FILE", "Depth images: the camera.")]
DepthScale = Annotated[
    float | None, flag(READING, "N", "Depth images: stored values to a metre.  [default: 1000]")
]
Kind = Annotated[str | None, flag(READING, f"cloud|{POSE_FORMATS}", "What the input is.", "--as")]


def given(context: Context, *names: str) -> dict[str, Any]:
    return {name: context.params[name] for name in names}


def reading(context: Context) -> dict[str, Any]:
    """The readers' flags, as keywords of `Hints`."""
    from regcli.core.options import READER_FLAGS

    return given(context, *READER_FLAGS)


def transform_outputs(output: str | None, format: str | None, json: bool) -> tuple[str | None, str]:
    """The file for the transform, if any, and the form that standard output gets without --json."""
    if output not in (None, "-"):
        return output, "matrix"
    if json and format not in (None, "json"):
        raise InputError(
            f"--json and --format {format} both set what standard output carries; add -o FILE"
        )
    return None, format or "matrix"
