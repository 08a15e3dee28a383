"""`regcli transform`: a chain of transform files as one transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import transforms
from regcli.io.files import check_outputs, writing
from regcli.report.document import SCHEMA


def compose(
    paths: Sequence[str], inverse: bool, output: str | None, format: str | None
) -> tuple[Sim3, list[str]]:
    """The transform that applies `paths` in order, and warnings about the file `output`."""
    if paths.count("-") > 1:
        raise InputError("only one input can be '-', standard input; save the others to files")
    format = transforms.output_format(output, format, "to move a cloud, use `regcli apply`")
    check_outputs([output] if output else [], paths)

    result, *later = map(transforms.read_transform, paths)
    with np.errstate(all="ignore"):
        for step in later:
            result = step @ result
        if inverse and result.scale:
            result = result.inverse()
        if not (result.scale and np.isfinite(result.matrix).all()):
            raise InputError("the result is beyond the range of float64; check the scales")

    if not output:
        return result, []
    with writing(output) as file:
        file.write(transforms.encode(result, format))
    return result, transforms.rounding_warnings(result, format)


def report(transform: Sim3, warnings: list[str]) -> dict[str, Any]:
    return {"schema": SCHEMA, **transforms.as_dict(transform), "warnings": warnings}
