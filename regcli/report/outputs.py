"""The files that an alignment writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io import clouds, npy, transforms
from regcli.io.files import PathLike, check_outputs, suffix, writing
from regcli.io.values import write_values_as_text
from regcli.report import document

_CLOUD_SUFFIXES = (".ply", ".las", ".laz")  # these hold the residuals with the moved source
_RESIDUAL_SUFFIXES = (".npy", ".txt", ".csv", *_CLOUD_SUFFIXES)
_PAGE_SUFFIXES = (".html", ".htm")


def encode_transform(result: Result, format: str, report: dict[str, Any] | None = None) -> bytes:
    """The format `json` gives the whole report: `report`, or else the result's own."""
    assert result.transform is not None
    if format == "json":
        return document.encode(report or document.as_dict(result))
    return transforms.encode(result.transform, format)


@dataclass(frozen=True)
class Outputs:
    """The values of the flags of the same names."""

    output: PathLike | None = None
    format: str | None = None
    report: PathLike | None = None
    residuals: PathLike | None = None
    aligned: PathLike | None = None
    plot: PathLike | None = None

    @property
    def pictures(self) -> bool:
        """Whether any is wanted. They need both clouds, each point's residual and traced steps."""
        return self.plot is not None or self.page

    @property
    def page(self) -> bool:
        """Whether the report is HTML."""
        return suffix(self.report or "") in _PAGE_SUFFIXES

    @property
    def need_source(self) -> bool:
        """Whether `write` needs the source cloud."""
        in_cloud = suffix(self.residuals or "") in _CLOUD_SUFFIXES
        return self.pictures or self.aligned is not None or in_cloud

    def check(self, inputs: Sequence[PathLike], of_cloud: bool = True) -> None:
        """Refuse before any work what could not be written at the end.

        `of_cloud` says that `aligned` is to hold a cloud, and not a trajectory.
        """
        named = (self.output, self.report, self.residuals, self.aligned, self.plot)
        paths = [path for path in named if path is not None]
        if "-" in paths:
            raise InputError(
                "standard output carries the transform, so an output file cannot be '-'; "
                "name a file"
            )
        check_outputs(paths, inputs)
        transforms.output_format(self.output, self.format)
        if self.report is not None and suffix(self.report) not in (".json", "", *_PAGE_SUFFIXES):
            raise InputError(
                f"{self.report}: --report writes JSON or a page; end the name in .json or .html"
            )
        if self.plot is not None and suffix(self.plot) != ".png":
            raise InputError(f"{self.plot}: --plot writes PNG; end the name in .png")
        if self.residuals is not None and suffix(self.residuals) not in _RESIDUAL_SUFFIXES:
            listed = ", ".join(_RESIDUAL_SUFFIXES)
            raise InputError(f"{self.residuals}: --residuals writes {listed}; end the name in one")
        if self.aligned is not None and of_cloud:
            clouds.output_format(self.aligned)

    def write(
        self,
        result: Result,
        source: Cloud | None,
        stages: Stages,
        target: Cloud | None = None,
        attempt: Sim3 | None = None,
    ) -> None:
        """Write every file, and add the writers' warnings to `result`.

        Without a transform there are only the report and the plot, which show `attempt`, the
        refused fit.
        """
        if result.transform and (self.aligned or self.residuals):
            with stages("write", "writing"):
                moved = source.moved_into(result.transform, result.target_crs) if source else None
                self._write_per_point_files(result, moved)
        if self.output or self.report:
            self.write_documents(result, document.as_dict(result))
        if self.pictures:
            assert source is not None and target is not None
            with stages("draw", "drawing"):
                self._write_pictures(result, source, target, attempt or result.transform)

    def write_documents(self, result: Result, report: dict[str, Any]) -> None:
        """The transform and the JSON report."""
        if result.transform and self.output:
            format = transforms.output_format(self.output, self.format)
            with writing(self.output) as file:
                file.write(encode_transform(result, format, report))
        if self.report and not self.page:
            document.write(self.report, report)

    def _write_per_point_files(self, result: Result, moved: Cloud | None) -> None:
        if moved:
            result.warnings += [note for note in moved.notes if note not in result.warnings]
            had_crs = result.source_crs and result.source_crs.defined
            if had_crs and not (moved.crs and moved.crs.defined):
                result.warnings.append(
                    "the moved source has no coordinate system, because the target declares none"
                )
        if self.aligned and moved:
            result.warnings += clouds.write_cloud(self.aligned, moved)
        if self.residuals:
            assert result.point_residuals is not None
            result.warnings += _write_residuals(self.residuals, result.point_residuals, moved)

    def _write_pictures(
        self, result: Result, source: Cloud, target: Cloud, transform: Sim3 | None
    ) -> None:
        from regcli.report import page, plot
        from regcli.report.scene import Scene

        drawn = {"source": source.points, "target": target.points} | result.mesh_samples
        residuals = result.sample_residuals if result.mesh_samples else result.point_residuals
        scene = Scene.of(result, drawn["source"], drawn["target"], transform, residuals)
        if self.report and self.page:
            with writing(self.report) as file:
                file.write(page.render(scene))
        if self.plot:
            with writing(self.plot) as file:
                file.write(plot.render(scene))


def _write_residuals(path: PathLike, values: Array, moved: Cloud | None) -> list[str]:
    """Returns the writer's warnings. A cloud's format holds `moved`, with a field `residual`."""
    if suffix(path) in _CLOUD_SUFFIXES and moved:
        # A LAS file's own point records have no room for another field.
        native = moved.native if suffix(path) == ".ply" else None
        fields = moved.fields | {"residual": values}
        return clouds.write_cloud(path, replace(moved, fields=fields, native=native))
    with writing(path) as file:
        if suffix(path) == ".npy":
            npy.write_array(file, values)
        else:
            header = "residual" if suffix(path) == ".csv" else None
            write_values_as_text(file, values, header)
    return []
