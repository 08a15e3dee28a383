"""`convert` and `apply` from a recording's topic of clouds to a folder."""

from __future__ import annotations

import os
from typing import Any

from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli.io import clouds
from regcli.io.files import about, writing_folder
from regcli.io.hints import Hints
from regcli.io.recordings import Address
from regcli.io.recordings.scans import list_topic
from regcli.report.document import SCHEMA


def write_scans(
    source: str,
    address: Address,
    out: str,
    format: str,
    encoding: str | None,
    motion: Sim3 | None,
    progress: Listener,
    hints: Hints,
) -> dict[str, Any]:
    """A file for each scan, named by its stamp, so that the folder keeps the order and times."""
    clouds.output_format(out, format, encoding)
    if os.path.lexists(out) and (not os.path.isdir(out) or os.listdir(out)):
        raise InputError(f"{out}: this exists, and scans need a new or empty folder; name another")
    if os.path.realpath(out) == os.getcwd():
        raise InputError("the current folder cannot be replaced; name a new folder in it")
    progress(f"reading {source}")
    with about(source):
        listing = list_topic(address)
    warnings = dict.fromkeys(listing.notes)
    names = ["{}.{:09d}".format(*divmod(stamp, 10**9)) for stamp in listing.stamps]
    if listing.stamps != sorted(set(listing.stamps)) or listing.stamps[0] < 0:
        names = [f"{number:06d}" for number in range(len(names))]
        warnings[f"{out}: the files are numbered, as the stamps do not rise"] = None
    points = filtered = 0
    progress(f"writing {out}")
    with writing_folder(out) as folder:
        for path, name in zip(listing.paths, names, strict=True):
            cloud = clouds.read_cloud(path, hints=hints)
            cloud = cloud.moved(motion) if motion else cloud
            file = os.path.join(folder, f"{name}.{format}")
            for warning in (*cloud.notes, *clouds.write_cloud(file, cloud, format, encoding)):
                warnings[warning.replace(file, out)] = None
            points += len(cloud)
            filtered += cloud.filtered
    return {
        "schema": SCHEMA,
        "output": out,
        "format": format,
        "scans": len(names),
        "points": points,
        "filtered": filtered,
        "warnings": list(warnings),
    }
