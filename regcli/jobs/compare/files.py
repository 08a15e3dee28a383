"""The files that a comparison writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from regcli.backends.distances import Distances
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.fields import canonical_name
from regcli.core.stages import Stages
from regcli.io import clouds
from regcli.io.files import PathLike, check_outputs, writing
from regcli.io.formats import WITH_ANY_FIELDS
from regcli.jobs.compare.figures import CompareResult
from regcli.jobs.compare.report import as_dict
from regcli.jobs.compare.surfaces import Surface
from regcli.report import document
from regcli.report.outputs import Outputs


@dataclass(frozen=True)
class Files:
    """The values of the flags of the same names."""

    distances: PathLike | None
    format: str | None
    report: PathLike | None
    plot: PathLike | None

    @property
    def _outputs(self) -> Outputs:
        return Outputs(report=self.report, plot=self.plot)

    def check(self, inputs: Sequence[PathLike]) -> None:
        """Refuse before any work what could not be written at the end."""
        if "-" in (self.report, self.plot):
            raise InputError("--report and --plot cannot be '-'; name a file, or give --json")
        self._outputs.check(inputs)
        named = (self.distances, self.report, self.plot)
        check_outputs([path for path in named if path is not None], inputs)
        if self.distances is None:
            if self.format:
                raise InputError("--format is that of --distances; give both, or neither")
        elif (format := clouds.output_format(self.distances, self.format)) not in WITH_ANY_FIELDS:
            raise InputError(
                f"--distances: {format.upper()} has no place for a distance; "
                f"use {', '.join(WITH_ANY_FIELDS)}"
            )

    def write(
        self,
        comparison: CompareResult,
        surfaces: tuple[Surface, Surface],
        both_ways: tuple[Distances, Distances],
        stages: Stages,
    ) -> None:
        """Write every file, and add the writers' warnings to `comparison`."""
        if self.distances is not None:
            with stages("write", "writing"):
                warnings = self._write_distances(self.distances, surfaces[0].cloud, comparison)
            comparison.warnings.extend(each for each in warnings if each not in comparison.warnings)
        if self.report and not self._outputs.page:
            document.write(self.report, as_dict(comparison))
        if not self._outputs.pictures:
            return

        from regcli.jobs.compare import page, plot
        from regcli.jobs.compare.scene import Scene

        with stages("draw", "drawing"):
            points = [surface.points for surface in surfaces]
            scene = Scene.of(comparison, points, (both_ways[0].host, both_ways[1].host))
            if self.report and self._outputs.page:
                with writing(self.report) as file:
                    file.write(page.render(scene))
            if self.plot:
                with writing(self.plot) as file:
                    file.write(plot.render(scene))

    def _write_distances(self, path: PathLike, cloud: Cloud, found: CompareResult) -> list[str]:
        """`distance` is the last field, where a script finds it whatever the cloud holds."""
        new = {"signed_distance": found.signed_distances, "distance": found.point_distances}
        stale = [name for name in cloud.fields if canonical_name(name) in map(canonical_name, new)]
        fields = {name: values for name, values in cloud.fields.items() if name not in stale}
        fields |= {name: each.astype(np.float32) for name, each in new.items() if each is not None}
        warnings = list(cloud.notes)
        if stale:
            warnings.append(f"the new distances replace the cloud's own {' and '.join(stale)}")
        # A LAS file's own point records have no room for another field.
        format = clouds.output_format(path, self.format)
        native = None if format in ("las", "laz") else cloud.native
        cloud = replace(cloud, fields=fields, native=native)
        encoding = "records" if format == "npy" else None
        return warnings + clouds.write_cloud(path, cloud, format, encoding)
