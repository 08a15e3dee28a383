"""PCD, the Point Cloud Library's format. Fields, comments, the grid and the viewpoint are kept."""

from regcli.io.pcd.reading import read
from regcli.io.pcd.writing import caveats, write

__all__ = ["caveats", "read", "write"]
