"""The files that `regcli chunks` writes."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io.files import writing
from regcli.jobs.chunks.chunk import Chunk, read_chunk
from regcli.jobs.chunks.run import Realigned
from regcli.jobs.chunks.run_folder import Run
from regcli.report import folders
from regcli.report.folders import rows_of

POSES, INTRINSICS, CLOUD, REPORT = NAMES = (
    "camera_poses.txt",
    "intrinsic.txt",
    "merged.ply",
    "report.json",
)


def prepare(folder: str, run: Run) -> None:
    if os.path.isdir(folder) and os.path.samefile(folder, run.folder):
        raise InputError(
            f"{folder}: this is the run itself, whose {POSES} is never overwritten; choose another -o"
        )
    folders.prepare(
        folder, NAMES, [*run.files, *(str(run.folder / name) for name in (POSES, INTRINSICS))]
    )


def write_cameras(folder: str, found: Realigned) -> list[str]:
    """Returns the names written."""
    contents = {POSES: rows_of(pose.matrix for pose in found.camera_poses())}
    known = [matrices for matrices in found.intrinsics if matrices is not None]
    if len(known) == len(found.spans):
        frames = (matrices[frame] for k, matrices in enumerate(known) for frame in found.owned(k))
        contents[INTRINSICS] = rows_of(matrix[(0, 1, 0, 1), (0, 1, 2, 2)] for matrix in frames)
    for name, content in contents.items():
        with writing(os.path.join(folder, name)) as file:
            file.write(content)
    return list(contents)


def write_cloud(folder: str, found: Realigned, share: float, min_conf: float) -> int:
    """A frame at a time, so the count is filled in last. Returns it."""
    assert found.poses is not None
    first = read_chunk(found.run.chunks[0])
    fields = [("xyz", first.dtype.newbyteorder("<"), 3)] + [("rgb", np.dtype("u1"), 3)] * (
        first.images is not None
    )
    record, rng, count = np.dtype(fields), np.random.default_rng(found.options.seed), 0
    del first
    with writing(os.path.join(folder, CLOUD)) as file:
        file.write(_header(record, count))
        for k, (path, pose) in enumerate(zip(found.run.chunks, found.poses, strict=True)):
            for rows in _sampled(
                read_chunk(path), found.owned(k), pose, record, share, min_conf, rng
            ):
                file.write(rows.tobytes())
                count += len(rows)
        file.seek(0)
        file.write(_header(record, count))
    return count


def _header(record: np.dtype[np.void], count: int) -> bytes:
    """Of one length for any count: the comment takes up the slack."""
    number = "float" if record["xyz"].base.itemsize == 4 else "double"
    lines = [
        "ply",
        "format binary_little_endian 1.0",
        "comment regcli chunks" + " " * (20 - len(str(count))),
    ]
    lines += [f"element vertex {count}", *(f"property {number} {axis}" for axis in "xyz")]
    lines += [
        f"property uchar {colour}"
        for colour in ("red", "green", "blue")
        if "rgb" in (record.names or ())
    ]
    return "\n".join([*lines, "end_header", ""]).encode()


def _sampled(
    chunk: Chunk,
    frames: range,
    pose: Sim3,
    record: np.dtype[np.void],
    share: float,
    min_conf: float,
    rng: np.random.Generator,
) -> Iterator[Array]:
    sums = [
        (values.sum(dtype=np.float64), len(values))
        for values in (c[np.isfinite(c)] for c in chunk.confidence)
    ]
    total, known = np.sum(sums, axis=0)
    bar = min_conf * total / max(known, 1)
    for frame in frames:
        one = range(frame, frame + 1)
        points, confidence = chunk.points(one), chunk.confidences(one)
        kept = np.flatnonzero((confidence >= bar) & (confidence > 0) & finite_rows(points))
        kept = kept[rng.random(len(kept)) < share]
        rows = np.empty(len(kept), record)
        rows["xyz"] = pose.apply(points[kept])
        if "rgb" in (record.names or ()):
            rows["rgb"] = chunk.colours(frame, kept)
        yield rows
