"""Two clouds laid over each other, from above and in section."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.report import content
from regcli.report.views import sampling
from regcli.report.views.section import Section
from regcli.report.views.surfels import Surfels
from regcli.report.views.top import Top
from regcli.report.views.upright import Frame

MAX_SURFELS = 50_000  # of each cloud
_MAX_POINTS = 400_000  # of each cloud, from above and in section
_MAX_PIXELS = 600

NO_SECTION = "The clouds are flat, and have no section."


class Sample(NamedTuple):
    points: Array  # many, shuffled
    surfels: Surfels  # fewer, spread evenly
    rows: Array  # the surfels' rows in the cloud
    total: int  # the cloud's rows

    @classmethod
    def of(cls, cloud: Array) -> Sample:
        rows = sampling.random_rows(cloud, _MAX_POINTS)
        points = cloud[rows].astype(np.float64)
        even = sampling.even_rows(points, MAX_SURFELS)
        return cls(points, Surfels.of(points[even]), rows[even], len(cloud))


class Overlay(NamedTuple):
    frame: Frame
    top: Top
    section: Section | None
    cuts: list[tuple[str, str, Array]]  # each cloud's name, colour, and points in the section

    @classmethod
    def of(
        cls,
        source: Sample,
        target: Sample,
        transform: Sim3,
        frame: Frame,
        names: tuple[str, str] = ("source", "target"),
    ) -> Overlay:
        placed = (frame.from_world @ transform, frame.from_world)
        surfels = [source.surfels.moved(placed[0]), target.surfels.moved(placed[1])]
        clouds = [
            (names[0], content.SOURCE, placed[0].apply(source.points)),
            (names[1], content.TARGET, placed[1].apply(target.points)),
        ]
        low, high = content.robust_bounds(Surfels.joined(surfels).points)
        top = Top.of([(points, colour) for _, colour, points in clouds], low, high, _MAX_PIXELS)
        section = Section.through(*surfels)
        cuts = [(name, colour, section.cut(points)) for name, colour, points in clouds if section]
        return cls(frame, top, section, cuts)

    @property
    def section_label(self) -> str:
        assert self.section is not None
        return f"from A to B, in a slice {self.section.thickness:.2g} thick"
