"""What a reader may need to be told, where a file's content leaves it open."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from regcli.core.errors import InputError
from regcli.core.selection import Selection


@dataclass(frozen=True)
class Hints:
    # From the user.
    columns: str | None = None  # text: the names or numbers of x, y and z, such as "2,3,4"
    decimal: str | None = None  # text: "." or ","
    bin_columns: int | None = None  # .bin: float32 values to a point
    intrinsics: Any = None  # depth images: "fx,fy,cx,cy", those numbers, a 3x3 matrix, or a file
    depth_scale: float | None = None  # depth images: stored values to a unit of length

    # Which points to keep; see `Selection`.
    crop: Any = None
    range: Any = None
    thin: Any = None

    # From `read_cloud`.
    name: str = ""  # the file's name, without .gz; "-" for standard input
    path: str | None = None  # set if the file on disk holds exactly the bytes given
    key: str | None = None  # from FILE:KEY
    whole: bool = True  # if not, a reader may skip everything but the coordinates

    @property
    def selection(self) -> Selection:
        return Selection(self.crop, self.range, self.thin)

    def __post_init__(self) -> None:
        for name, value in vars(Selection.of(self.crop, self.range, self.thin)).items():
            object.__setattr__(self, name, value)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal is '.' or ',', and not {self.decimal!r}")
        if self.bin_columns is not None and not 3 <= self.bin_columns <= 1024:
            raise InputError(f"--bin-columns is from 3 to 1024, and not {self.bin_columns}")
        if self.depth_scale is not None and not 0 < self.depth_scale < math.inf:
            raise InputError(f"--depth-scale must be a positive number, and not {self.depth_scale}")
