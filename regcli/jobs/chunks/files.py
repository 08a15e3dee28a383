"""The files that `regcli chunks` writes."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError
from regcli.io.files import writing
from regcli.jobs.chunks.inputs import Chunk, RunFolder, read_chunk
from regcli.jobs.chunks.realign import Realigned
from regcli.report import folders

POSES = "camera_poses.txt"
INTRINSICS = "intrinsic.txt"
CLOUD = "merged.ply"
REPORT = "report.json"
NAMES = (POSES, INTRINSICS, CLOUD, REPORT)

_MAX_COUNT_DIGITS = 20


def prepare(folder: str, run: RunFolder) -> None:
    """Makes the folder, and refuses one that would overwrite a file of the run."""
    if os.path.isdir(folder) and os.path.samefile(folder, run.path):
        raise InputError(
            f"{folder}: this is the run itself, whose {POSES} is never overwritten; "
            "choose another -o"
        )
    inputs = [*run.files, str(run.path / POSES), str(run.path / INTRINSICS)]
    folders.prepare(folder, NAMES, inputs)


def write_cameras(folder: str, realigned: Realigned) -> list[str]:
    """Writes the poses, and the intrinsics if every chunk has them. Returns the names written."""
    contents = {POSES: folders.rows_of(pose.matrix for pose in realigned.camera_poses())}
    intrinsics = _intrinsics_rows(realigned)
    if intrinsics is not None:
        contents[INTRINSICS] = folders.rows_of(intrinsics)
    for name, content in contents.items():
        with writing(os.path.join(folder, name)) as file:
            file.write(content)
    return list(contents)


def _intrinsics_rows(realigned: Realigned) -> list[Array] | None:
    """fx, fy, cx and cy for each frame."""
    rows = []
    for chunk, matrices in enumerate(realigned.intrinsics):
        if matrices is None:
            return None
        for frame in realigned.own_frames(chunk):
            matrix = matrices[frame]
            rows.append(np.array([matrix[0, 0], matrix[1, 1], matrix[0, 2], matrix[1, 2]]))
    return rows


def write_cloud(folder: str, realigned: Realigned, share: float, min_conf: float) -> int:
    """Writes a random `share` of the confident pixels as a PLY file, and returns their count.

    It is written a frame at a time to bound the memory, so the header's count is filled in last.
    """
    vertex = _vertex_type(read_chunk(realigned.run.chunks[0]))
    rng = np.random.default_rng(realigned.options.seed)
    count = 0
    with writing(os.path.join(folder, CLOUD)) as file:
        file.write(_ply_header(vertex, count))
        for index in range(len(realigned.run.chunks)):
            for vertices in _sample_chunk(realigned, index, vertex, share, min_conf, rng):
                file.write(vertices.tobytes())
                count += len(vertices)
        file.seek(0)
        file.write(_ply_header(vertex, count))
    return count


def _vertex_type(first: Chunk) -> np.dtype[np.void]:
    """The first chunk decides the precision, and whether there are colours."""
    fields = [("xyz", first.dtype.newbyteorder("<"), 3)]
    if first.images is not None:
        fields.append(("rgb", np.dtype("u1"), 3))
    return np.dtype(fields)


def _has_colours(vertex: np.dtype[np.void]) -> bool:
    return "rgb" in (vertex.names or ())


def _ply_header(vertex: np.dtype[np.void], count: int) -> bytes:
    """The comment is padded so that the header has the same length for any count."""
    padding = " " * (_MAX_COUNT_DIGITS - len(str(count)))
    number = "float" if vertex["xyz"].base.itemsize == 4 else "double"
    lines = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment regcli chunks{padding}",
        f"element vertex {count}",
    ]
    lines += [f"property {number} {axis}" for axis in "xyz"]
    if _has_colours(vertex):
        lines += [f"property uchar {colour}" for colour in ("red", "green", "blue")]
    lines.append("end_header\n")
    return "\n".join(lines).encode()


def _sample_chunk(
    realigned: Realigned,
    index: int,
    vertex: np.dtype[np.void],
    share: float,
    min_conf: float,
    rng: np.random.Generator,
) -> Iterator[Array]:
    """The sampled vertices of each of a chunk's own frames, in the world's frame."""
    assert realigned.poses is not None
    chunk = read_chunk(realigned.run.chunks[index])
    threshold = _confidence_threshold(chunk, min_conf)
    for frame in realigned.own_frames(index):
        frames = range(frame, frame + 1)
        points = chunk.points(frames)
        confidence = chunk.confidences(frames)
        pixels = np.flatnonzero((confidence >= threshold) & (confidence > 0) & finite_rows(points))
        pixels = pixels[rng.random(len(pixels)) < share]
        vertices = np.empty(len(pixels), vertex)
        vertices["xyz"] = realigned.poses[index].apply(points[pixels])
        if _has_colours(vertex):
            vertices["rgb"] = chunk.colours(frame, pixels)
        yield vertices


def _confidence_threshold(chunk: Chunk, min_conf: float) -> np.float64:
    """`min_conf` times the chunk's mean finite confidence, which is summed a frame at a time."""
    total = np.float64(0)
    count = 0
    for confidence in chunk.confidence:
        finite = confidence[np.isfinite(confidence)]
        total += finite.sum(dtype=np.float64)
        count += len(finite)
    return min_conf * total / max(count, 1)
