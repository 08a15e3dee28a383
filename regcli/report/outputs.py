"""The files that an alignment writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io import clouds, npy, transforms
from regcli.io.files import PathLike, check_outputs, suffix, writing
from regcli.io.values import write_values_as_text
from regcli.report import document

_RESIDUAL_FORMS = (".npy", ".txt", ".csv", ".ply")
_PAGE_FORMS = (".html", ".htm")


def encode_transform(result: Result, format: str, report: dict[str, Any] | None = None) -> bytes:
    """As JSON, the transform is the whole report: `report`, or else the result's own."""
    assert result.transform is not None
    if format == "json":
        return document.encode(report or document.as_dict(result))
    return transforms.encode(result.transform, format)


@dataclass(frozen=True)
class Outputs:
    output: PathLike | None = None
    format: str | None = None
    report: PathLike | None = None
    residuals: PathLike | None = None
    aligned: PathLike | None = None
    plot: PathLike | None = None

    @property
    def pictures(self) -> bool:
        """Pictures need both clouds, the residual of each point, and the steps traced."""
        return self.plot is not None or self.page

    @property
    def page(self) -> bool:
        return suffix(self.report or "") in _PAGE_FORMS

    @property
    def need_source(self) -> bool:
        return self.pictures or self.aligned is not None or suffix(self.residuals or "") == ".ply"

    def check(self, inputs: Sequence[PathLike], of_cloud: bool = True) -> None:
        """Refuse now what could not be written at the end. `of_cloud` says that `aligned` is to hold a cloud."""
        named = (self.output, self.report, self.residuals, self.aligned, self.plot)
        paths = [path for path in named if path is not None]
        if "-" in paths:
            raise InputError(
                "standard output carries the transform, so an output file cannot be '-'; name a file"
            )
        check_outputs(paths, inputs)
        transforms.output_format(self.output, self.format)
        if self.report is not None and suffix(self.report) not in (".json", "", *_PAGE_FORMS):
            raise InputError(
                f"{self.report}: --report writes JSON or a page; end the name in .json or .html"
            )
        if self.plot is not None and suffix(self.plot) != ".png":
            raise InputError(f"{self.plot}: --plot writes PNG; end the name in .png")
        if self.residuals is not None and suffix(self.residuals) not in _RESIDUAL_FORMS:
            raise InputError(
                f"{self.residuals}: --residuals writes {', '.join(_RESIDUAL_FORMS)}; end the name in one"
            )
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
        """Without a transform, only the report and the plot are written. They show `attempt`, the refused fit."""
        if result.transform and (self.aligned or self.residuals):
            with stages("write", "writing"):
                moved = source and source.moved(result.transform)
                result.warnings += [
                    note for note in (moved.notes if moved else ()) if note not in result.warnings
                ]
                if self.aligned and moved:
                    result.warnings += clouds.write_cloud(self.aligned, moved)
                if self.residuals:
                    _write_residuals(self.residuals, result, moved)
        if self.output or self.report:
            self.write_documents(result, document.as_dict(result))
        if self.pictures:
            assert source is not None and target is not None
            with stages("draw", "drawing"):
                self._draw(result, source, target, attempt or result.transform)

    def write_documents(self, result: Result, report: dict[str, Any]) -> None:
        """The transform and the JSON report."""
        if result.transform and self.output:
            with writing(self.output) as file:
                file.write(
                    encode_transform(
                        result, transforms.output_format(self.output, self.format), report
                    )
                )
        if self.report and not self.page:
            document.write(self.report, report)

    def _draw(self, result: Result, source: Cloud, target: Cloud, attempt: Sim3 | None) -> None:
        from regcli.report import page, still
        from regcli.report.scene import Scene

        scene = Scene.of(source.points, target.points, attempt, result.point_residuals)
        if self.report and self.page:
            with writing(self.report) as file:
                file.write(page.render(result, scene))
        if self.plot:
            with writing(self.plot) as file:
                file.write(still.render(result, scene))


def _write_residuals(path: PathLike, result: Result, moved: Cloud | None) -> None:
    values = result.point_residuals
    assert values is not None
    if suffix(path) == ".ply" and moved:
        result.warnings += clouds.write_cloud(
            path, replace(moved, fields=moved.fields | {"residual": values})
        )
        return
    with writing(path) as file:
        if suffix(path) == ".npy":
            npy.write_array(file, values)
        else:
            write_values_as_text(file, values, "residual" if suffix(path) == ".csv" else None)
