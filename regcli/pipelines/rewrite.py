"""Reading a cloud, perhaps moving it, and writing it again."""

from __future__ import annotations

from typing import Any

from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.io.clouds import output_format, read_cloud, write_cloud
from regcli.io.files import check_outputs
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
) -> dict[str, Any]:
    if source == transform == "-":
        raise InputError("only one input can be '-', standard input; save the other to a file")
    check_outputs([out], [path for path in (source, transform, hints and hints.intrinsics) if isinstance(path, str)])
    format = output_format(out, format, encoding)
    motion = None if transform is None else read_transform(transform)
    tell(f"reading {source}")
    cloud = read_cloud(source, hints=hints)
    if motion:
        cloud = cloud.moved(motion.inverse() if inverse else motion)
    tell(f"writing {out}")
    warnings = [*cloud.notes, *write_cloud(out, cloud, format, encoding)]
    return {"output": out, "format": format, "points": len(cloud), "warnings": warnings}
