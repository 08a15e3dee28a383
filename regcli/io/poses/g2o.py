"""The vertices of a g2o graph as a trajectory. `io.graphs` writes a merge's whole graph."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.quaternions import quaternions_of
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.trajectory import Trajectory
from regcli.io import graphs, text
from regcli.io.files import about
from regcli.io.poses import stacked
from regcli.io.poses.found import Stored, native_of, was_scaled

_SE3 = "VERTEX_SE3:QUAT"
_SIM3 = "VERTEX_SIM3:EXPMAP"
_POSE_NUMBERS = {_SE3: 7, _SIM3: 7, "VERTEX_SE2": 3}
_TAG = re.compile(rb"(?m)^(\xef\xbb\xbf)?[ \t]*(VERTEX|EDGE)_[A-Z][\w:]*[ \t]+\d")
_NO_POSE = ("EDGE", "FIX", "PARAMS")  # how the tags of lines without a pose start
_RELATIVE_TAGS = ("EDGE_SE3:QUAT", "FIX")  # lines that a rigid motion leaves true


class Graph(NamedTuple):
    ids: list[int]  # of the poses
    tags: set[str]  # of all lines
    others: list[str]  # the lines that are not poses


def is_graph(head: bytes) -> bool:
    return bool(_TAG.search(head))


def parse(content: str) -> Stored:
    matrices, graph = vertices(content)
    found = stacked.from_matrices(matrices, "g2o")
    unread = sorted(tag for tag in graph.tags - {*_POSE_NUMBERS} if not tag.startswith(_NO_POSE))
    notes = [f"lines that start with {tag[:40]!r} are not read as poses" for tag in unread[:3]]
    return replace(found, native=graph, notes=(*notes, *found.notes))


def vertices(content: str) -> tuple[Array, Graph]:
    """Each pose's matrix, with its scale, in the order of their ids."""
    poses: dict[int, Array] = {}
    tags = set()
    others = []
    for number, line in enumerate(content.splitlines(), 1):
        tag, *words = line.split() or ["#"]
        if tag.startswith(("#", "\x1a")):
            continue
        tags.add(tag)
        if tag not in _POSE_NUMBERS:
            others.append(line.strip())
            continue
        count = _POSE_NUMBERS[tag]
        is_whole = len(words) == count + 1 or (tag == _SIM3 and len(words) > count)
        if not is_whole or not re.fullmatch(r"\d{1,20}", words[0]):
            raise InputError(f"line {number}: a {tag} is an id and {count} numbers")
        if int(words[0]) in poses:
            raise InputError(f"line {number}: there is already a vertex {words[0]}")
        values = [text.printf_number(word, number, "g2o") for word in words[1 : count + 1]]
        with about(f"line {number}"):
            poses[int(words[0])] = _pose(tag, np.array(values)).matrix
    if not poses:
        raise InputError(f"this g2o graph has no poses: none of {', '.join(_POSE_NUMBERS)}")
    ids = sorted(poses)
    return np.array([poses[node] for node in ids]), Graph(ids, tags, others)


def _pose(tag: str, values: Array) -> Sim3:
    if tag == _SE3:
        return Sim3.from_quaternion(1.0, values[3:], values[:3])
    angles = values[[0, 1, 2, 6]] if tag == _SIM3 else values[2:]
    if not np.isfinite(values).all() or np.abs(angles).max() > 500:
        raise InputError("the vertex holds NaN, Inf or a number that is out of range")
    if tag == _SIM3:
        return graphs.sim3_exp(values)
    x, y, angle = values
    return Sim3(1.0, rotation_about([0, 0, angle]), np.array([x, y, 0.0]))


def _keeps_other_lines(trajectory: Trajectory) -> bool:
    graph = native_of(trajectory)
    is_plain = isinstance(graph, Graph) and graph.tags <= {_SE3, *_RELATIVE_TAGS}
    return is_plain and not was_scaled(trajectory)


def left_out(trajectory: Trajectory, format: str) -> list[str]:
    graph = native_of(trajectory)
    if not isinstance(graph, Graph) or (format == "g2o" and _keeps_other_lines(trajectory)):
        return []
    lost = ["the graph's edges and other lines"] if graph.others else []
    return [*lost, "the vertices' scales"] if _SIM3 in graph.tags else lost


def lines(trajectory: Trajectory) -> Iterator[str]:
    graph = native_of(trajectory)
    ids = graph.ids if isinstance(graph, Graph) else range(len(trajectory))
    rows = np.column_stack([trajectory.positions, quaternions_of(trajectory.rotations)])
    for node, row in zip(ids, rows, strict=True):
        if np.isfinite(row).all():  # g2o cannot parse NaN
            yield f"{_SE3} {node} {graphs.numbers(row)}"
    if _keeps_other_lines(trajectory):
        yield from graph.others
