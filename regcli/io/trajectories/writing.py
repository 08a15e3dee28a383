"""Writing a trajectory as evo and COLMAP read it, with every number in its shortest exact form."""

from __future__ import annotations

import gzip
import os
from collections.abc import Iterator

import numpy as np

from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.quaternions import quaternions_of
from regcli.core.trajectory import Trajectory
from regcli.io import clouds
from regcli.io.files import PathLike, about, suffix, writing
from regcli.io.trajectories import colmap
from regcli.io.trajectories.reading import FORMATS

_EUROC = (
    "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []"
)


def output_format(path: PathLike, trajectory: Trajectory, format: str | None = None) -> str:
    """`.txt` keeps the trajectory's own format, and `.csv` is EuRoC. A cloud's format takes the positions."""
    chosen = format or suffix(os.fspath(path).lower().removesuffix(".gz"))[1:]
    chosen = {"": trajectory.format, "txt": trajectory.format, "csv": "euroc"}.get(chosen, chosen)
    with about("--format" if format else path):
        if chosen not in (*FORMATS, *clouds.FORMATS):
            raise InputError(
                f"cannot write a trajectory as {chosen}; use {', '.join(FORMATS)}, or npy, ply or xyz for the positions"
            )
        if chosen in ("tum", "euroc") and trajectory.stamps is None:
            raise InputError(
                f"{chosen.upper()} needs times, and this trajectory has none; write it as kitti or da3"
            )
        if chosen == "colmap" and not trajectory.images:
            raise InputError(
                "COLMAP needs image names and cameras, and this trajectory has none; write it as tum"
            )
    return chosen


def write_trajectory(
    path: PathLike, trajectory: Trajectory, format: str | None = None, encoding: str | None = None
) -> list[str]:
    """Returns a warning for what the format cannot hold."""
    chosen = output_format(path, trajectory, format)
    lost = ["times"] * (trajectory.stamps is not None and chosen not in ("tum", "euroc", "colmap"))
    lost += ["image names"] * (bool(trajectory.images) and chosen != "colmap")
    lost += [f"the further columns ({len(trajectory.unread)})"] * bool(trajectory.unread)
    if chosen in FORMATS:
        if encoding is not None:
            raise InputError(
                f"--encoding is for PLY and PCD, and not for {chosen.upper()}; drop it"
            )
        content = "".join(line + "\n" for line in _lines(trajectory, chosen)).encode()
        with writing(path) as file:
            file.write(gzip.compress(content, 4, mtime=0) if suffix(path) == ".gz" else content)
    else:
        lost.insert(0, "rotations")
        clouds.write_cloud(
            path, Cloud(np.ascontiguousarray(trajectory.positions)), chosen, encoding
        )
    return [f"{path}: left out of this {chosen.upper()}: {', '.join(lost)}"] if lost else []


def _lines(trajectory: Trajectory, format: str) -> Iterator[str]:
    positions, stamps = trajectory.positions, trajectory.stamps
    if format == "colmap":
        yield from colmap.lines(trajectory)
    elif format in ("kitti", "da3"):
        rows = np.concatenate([trajectory.rotations, positions[:, :, None]], axis=2).reshape(-1, 12)
        yield from (
            " ".join(map(repr, row)) + " 0 0 0 1" * (format == "da3") for row in rows.tolist()
        )
    elif format == "tum":
        assert stamps is not None
        yield "# timestamp tx ty tz qx qy qz qw"
        rows = np.column_stack([stamps, positions, quaternions_of(trajectory.rotations)])
        yield from (" ".join(map(repr, row)) for row in rows.tolist())
    else:
        assert stamps is not None
        yield _EUROC
        rows = np.column_stack([positions, quaternions_of(trajectory.rotations)[:, [3, 0, 1, 2]]])
        exact = trajectory.nanoseconds or [int(f"{stamp:.9f}".replace(".", "")) for stamp in stamps]
        yield from (
            ",".join(map(repr, [stamp, *row]))
            for stamp, row in zip(exact, rows.tolist(), strict=True)
        )
