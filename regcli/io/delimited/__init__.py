"""Clouds as delimited text: XYZ, CSV, TXT and PTS."""

from regcli.io.delimited.reading import read
from regcli.io.delimited.writing import write

__all__ = ["read", "write"]
