"""Known formats that are not read."""

import gzip
import io
import zipfile

import numpy as np
import pytest

from regcli import Cloud, InputError, read_cloud
from regcli.io.clouds import write_cloud


def zipped(member):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member, "{}")
    return file.getvalue()


FILES = [
    ("a.splat", np.ones(800, "<f4").tobytes(), "Gaussian splats.*splat-transform"),
    ("a.spz", gzip.compress(b"NGSP\2\0\0\0" + bytes(99)), "Gaussian splats.*splat-transform"),
    ("a.sog", zipped("meta.json"), "Gaussian splats.*splat-transform"),
    ("a.txt", b"# vtk DataFile Version 3.0\nx\nASCII\nPOINTS 1 float\n1 2 3\n", "VTK.*ParaView"),
    ("a.vtp", b'<?xml version="1.0"?>\n<VTKFile type="PolyData">\n1 2 3\n', "VTK.*ParaView"),
    ("a.stp", b"ISO-10303-21;\nHEADER;\n", "STEP.*STL"),
    ("a.dxf", b"0\nSECTION\n2\nHEADER\n", "AutoCAD.*STL"),
    ("a.xlsx", zipped("xl/workbook.xml"), "workbook.*CSV"),
    ("a.pt", zipped("a/data.pkl"), "pickle.*numpy.save"),
    ("a.zip", zipped("a.ply"), "ZIP.*unzip"),
    ("a.tif", b"II*\0\x08\0\0\0", "TIFF.*gdal_translate"),
]


@pytest.mark.parametrize(("name", "data", "said"), FILES, ids=[name for name, *_ in FILES])
def test_the_format_is_named_with_a_way_to_convert_it(tmp_path, name, data, said):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=said):
        read_cloud(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "format"), [("a.splat", "ply"), ("a.zip", "npz"), ("a.pt", "xyz")]
)
def test_content_that_is_read_counts_before_the_name(tmp_path, name, format):
    write_cloud(tmp_path / name, Cloud(np.eye(3)), format)
    np.testing.assert_array_equal(read_cloud(tmp_path / name).points, np.eye(3))
