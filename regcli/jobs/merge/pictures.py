"""`--report` and `--plot` of a merge. Nothing that draws is imported unless one is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from regcli.core.arrays import Array
from regcli.core.stages import Stages
from regcli.io.files import check_outputs, writing
from regcli.jobs.merge.plan import Merged, Plan
from regcli.report import document
from regcli.report.outputs import Outputs


@dataclass(frozen=True)
class Pictures:
    """The values of the flags. A `report` that is named `.json` is a copy of report.json."""

    report: str | None = None
    plot: str | None = None

    @property
    def files(self) -> dict[str, str]:
        """By their keys in the report's `files`."""
        named = {"page": self.report if self._outputs.page else None, "plot": self.plot}
        return {key: path for key, path in named.items() if path}

    @property
    def _outputs(self) -> Outputs:
        return Outputs(report=self.report, plot=self.plot)

    def check(self, other_outputs: Iterable[str], inputs: Sequence[str]) -> None:
        """Refuse before any work what could not be written at the end."""
        named = [path for path in (self.report, self.plot) if path is not None]
        if named:
            self._outputs.check(inputs)
            check_outputs([*other_outputs, *named], [])

    def write(
        self,
        plan: Plan,
        merged: Merged,
        report: dict[str, Any],
        read: Callable[[list[int]], Iterable[Array]],
        stages: Stages,
    ) -> None:
        """`read` is called once, and yields the points of the given scans, which ascend."""
        if self.report and not self._outputs.page:
            document.write(self.report, report)
        if not self.files:
            return
        from regcli.jobs.merge import page, plot
        from regcli.jobs.merge.content import Overview

        with stages("draw", "drawing"):
            overview = Overview.of(plan, merged, report, read)
            for key, path in self.files.items():
                content = page.render(overview) if key == "page" else plot.render(overview)
                with writing(path) as file:
                    file.write(content)
