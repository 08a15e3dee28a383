"""Reading a cloud or a trajectory, perhaps moving it, and writing it again."""

from __future__ import annotations

from typing import Any

from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.core.trajectory import Trajectory
from regcli.io import trajectories
from regcli.io.clouds import output_format, write_cloud
from regcli.io.files import check_outputs, suffix
from regcli.io.hints import Hints
from regcli.io.transforms import read_transform


def rewrite_cloud(
    source: str,
    out: str,
    format: str | None,
    encoding: str | None,
    transform: str | None,
    inverse: bool,
    tell: Listener,
    hints: Hints | None = None,
    kind: str | None = None,
) -> dict[str, Any]:
    if source == transform == "-":
        raise InputError("only one input can be '-', standard input; save the other to a file")
    check_outputs(
        [out],
        [path for path in (source, transform, hints and hints.intrinsics) if isinstance(path, str)],
    )
    if (format or suffix(out.lower().removesuffix(".gz"))[1:]) not in ("", *trajectories.FORMATS):
        try:
            output_format(out, format, encoding)
        except InputError as error:
            raise InputError(
                f"{error}; for a trajectory also {', '.join(trajectories.FORMATS)}"
            ) from None
    motion = None if transform is None else read_transform(transform)
    tell(f"reading {source}")
    cloud = trajectories.read_either(source, kind, hints or Hints())
    if motion:
        cloud = cloud.moved(motion.inverse() if inverse else motion)
    tell(f"writing {out}")
    if isinstance(cloud, Trajectory):
        format = trajectories.output_format(out, cloud, format)
        warnings = [*cloud.notes, *trajectories.write_trajectory(out, cloud, format, encoding)]
        return {
            "schema": 1,
            "output": out,
            "format": format,
            "poses": len(cloud),
            "warnings": warnings,
        }
    format = output_format(out, format, encoding)
    warnings = [*cloud.notes, *write_cloud(out, cloud, format, encoding)]
    return {
        "schema": 1,
        "output": out,
        "format": format,
        "points": len(cloud),
        "warnings": warnings,
    }
