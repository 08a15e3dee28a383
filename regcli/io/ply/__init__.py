"""PLY, as text and in both byte orders. Every element, property and comment is kept for writing."""

from regcli.io.ply.reading import read
from regcli.io.ply.writing import write

__all__ = ["read", "write"]
