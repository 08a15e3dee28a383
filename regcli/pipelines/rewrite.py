"""Reading a cloud, perhaps moving it, and writing it again."""

from __future__ import annotations

from typing import Any

from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.io.clouds import output_format, read_cloud, write_cloud
from regcli.io.files import check_outputs
from regcli.io.transforms import read_transform


def rewrite_cloud(
    source: str,
    out: str,
    format: str | None,
    encoding: str | None,
    transform: str | None,
    inverse: bool,
    tell: Listener,
) -> dict[str, Any]:
    if source == transform == "-":
        raise InputError("only one input can be '-', standard input; save the other to a file")
    check_outputs([out], [source] if transform is None else [source, transform])
    format = output_format(out, format, encoding)
    motion = None if transform is None else read_transform(transform)
    tell(f"reading {source}")
    cloud = read_cloud(source)
    if motion:
        cloud = cloud.moved(motion.inverse() if inverse else motion)
    tell(f"writing {out}")
    warnings = write_cloud(out, cloud, format, encoding)
    return {"output": out, "format": format, "points": len(cloud), "warnings": warnings}
