"""The page and the plot of `regcli compare`."""

import numpy as np
import pytest
from PIL import Image
from test_pictures import NAME, tab  # noqa: F401

from regcli import compare
from regcli.jobs.compare.scene import DISTANCES, Scene

FLOOR = np.indices((30, 30, 1)).reshape(3, -1).T + np.array([1.0, 1, 0])
LIFTED = FLOOR + np.outer(FLOOR[:, 0] > 20, (0, 0, 0.9))


def test_the_maps_colour_what_changed_and_the_curve_meets_the_scores():
    comparison = compare(LIFTED, FLOOR, threshold=0.2)
    scene = Scene.of(comparison, [LIFTED, FLOOR], [LIFTED[:, 2], LIFTED[:, 2]])
    for view in scene.maps.values():
        (layer,) = view.looks[DISTANCES]
        np.testing.assert_array_equal(
            layer.codes, np.where(layer.surfels.points[:, 0] > 20, 255, 1)
        )
    at_threshold = [curve.percents[scene.thresholds == 0.2][0] / 100 for curve in scene.curves]
    assert at_threshold == pytest.approx(comparison.thresholds[0][1:])


@pytest.mark.parametrize(("cloud", "changed"), [(LIFTED, 1 / 3), (FLOOR[:1] + 1e9, 1)])
def test_the_plot_shows_the_changed_share_in_red(cloud, changed, tmp_path):
    compare(cloud, FLOOR, threshold=np.arange(2, 30) / 10, plot=tmp_path / "p.png")
    pixels = np.asarray(Image.open(tmp_path / "p.png"), int)
    height, width, _ = pixels.shape
    completeness_map = pixels[height // 4 : height * 56 // 100, width // 2 : width * 92 // 100]
    red, _, blue = completeness_map.T[:3]
    far, near = np.sum(red > blue + 100), np.sum(blue > red + 100)
    assert far > 5000
    assert far / (far + near) == pytest.approx(changed, abs=0.05)  # perspective favours one side


def test_the_page_draws_and_keeps_names_as_text(tmp_path, tab):  # noqa: F811
    np.save(tmp_path / NAME, LIFTED)
    compare(tmp_path / NAME, FLOOR, threshold=0.2, report=tmp_path / "r.html")
    tab.goto((tmp_path / "r.html").as_uri())
    body = tab.wait_for_selector("body[data-state]", timeout=120_000)
    assert body.get_attribute("data-state") == "drawn"
    assert NAME in tab.inner_text("#names") and not tab.locator("img").count()
    assert tab.locator("#accuracy canvas, #completeness canvas").count() == 2
    assert tab.locator("#scores .scatterlayer .trace").count() == 3
    assert "F-score 66.67%" in tab.inner_text("main")
