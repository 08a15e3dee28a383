import numpy as np
import pytest

from regcli.core.cloud import Cloud
from regcli.io.clouds import write_cloud
from regcli.io.spool import spooling


@pytest.mark.parametrize("extension", ["ply", "pcd", "las", "npz"])
@pytest.mark.parametrize(("shift", "label_type"), [(0, "u2"), (4e6, "u2"), (0, "u8")])
def test_parts_give_the_file_of_the_whole(tmp_path, extension, shift, label_type):
    rng = np.random.default_rng(0)
    points = rng.normal(shift, 5, (300, 3))
    labels = np.arange(300).astype(label_type)
    spooled, whole = tmp_path / f"spooled.{extension}", tmp_path / f"whole.{extension}"
    with spooling(str(spooled)) as spool:
        first = {"label": labels[:100].astype("u1"), "odd": labels[:100]}
        spool.append(Cloud(points[:100], first, single=True))
        spool.append(Cloud(points[:0], {"label": labels[:0]}, single=True))
        spool.append(Cloud(points[100:], {"label": labels[100:], "new": labels[100:]}, single=True))
        assert spool.uneven == {"odd", "new"}
        spool.write(None, standard_gps_time=False)
    write_cloud(whole, Cloud(points, {"label": labels}, single=True))
    assert spooled.read_bytes() == whole.read_bytes()
    assert set(tmp_path.iterdir()) == {spooled, whole}
