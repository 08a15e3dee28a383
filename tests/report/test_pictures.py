import base64
import gzip
import io
import json
import os
import re
import shutil
from functools import cache

import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree

import regcli
from helpers import RIGID, SAMPLES, TRUTH, pair, scene
from regcli.backends.paired.base import Pairs
from regcli.backends.paired.reference import NumpyPairs
from regcli.core.errors import AlignmentError, InputError
from regcli.core.losses import LOSSES
from regcli.core.options import Options
from regcli.core.procrustes import Model
from regcli.core.result import Descended, Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io.clouds import read_cloud
from regcli.registration.align import align_pair
from regcli.registration.inputs import Inputs
from regcli.registration.paired.irls import irls
from regcli.report import content, page, plot
from regcli.report.scene import Scene
from regcli.report.views import splats
from regcli.report.views.overlay import MAX_SURFELS

MAP = np.array([512_345.0, 5_412_345.0, 310.0])
NAME = "a <img src=x onerror=alert(1)> & $\\b$ \N{CJK UNIFIED IDEOGRAPH-70B9}.npy"


@pytest.fixture(autouse=True)
def compress_the_library_once(monkeypatch, packed=cache(page._gzip_base64)):  # noqa: B008
    monkeypatch.setattr(page, "_gzip_base64", packed)


def traced(source, target, tracing=True, **options):
    stages = Stages()
    stages.tracing = tracing
    return align_pair(Inputs(source, target), Options(**options), stages, True)


def embedded(html, name):
    return json.loads(gzip.decompress(base64.b64decode(re.search(f'id="{name}">([^<]*)', html)[1])))


def numbers(packed, dtype):
    return np.frombuffer(base64.b64decode(packed), dtype)


def pixels(png, colour=None):
    image = np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)
    if colour is None:
        return image
    # Light and shade change a colour's brightness, and not its proportions.
    wanted = np.array(list(bytes.fromhex(colour[1:])))
    brightness = image.max(axis=2, keepdims=True) / wanted.max()
    difference = np.abs(image - brightness * wanted).max(axis=2)
    return ((difference < 8) & (brightness[..., 0] > 0.4)).sum()


@pytest.mark.parametrize("names", [("src.ply", "tgt.ply"), ("scan_a.ply", "scan_b.ply")])
def test_tracing_records_each_step_and_changes_no_bit(names):
    clouds = [read_cloud(SAMPLES / name).points for name in names]
    plain, result = traced(*clouds, False), traced(*clouds)
    assert plain.convergence == [] and plain.matrix.tobytes() == result.matrix.tobytes()
    moves = result.convergence[-1].moves
    assert len(moves) == result.iterations == plain.iterations and moves[-1] < moves[0] / 5


@pytest.mark.parametrize("queued", [1, 8])
def test_the_path_holds_what_each_shorter_run_ends_with(queued):
    backend, path = NumpyPairs(Pairs(*pair(wrong=0.2))), []
    backend.steps_per_readback = queued
    irls(backend, None, LOSSES["huber"], 0.1, Model(), 4, 0.0, path)
    ends = [
        irls(backend, None, LOSSES["huber"], 0.1, Model(), refits, 0.0).transform
        for refits in range(5)
    ]
    np.testing.assert_array_equal([t.matrix for t in path], [t.matrix for t in ends])


def test_a_move_is_an_rms_in_target_units():
    path = [
        Sim3(),
        Sim3(translation=np.array([3.0, 4, 0])),
        Sim3(2.0, translation=np.array([3.0, 4, 0])),
    ]
    points = np.array([[1.0, 0, 0], [0, 7, 0]])
    assert Descended.along("run", path, points, 2.0).moves == [10.0, 10.0]


def test_the_page_stays_small_and_keeps_residuals_with_their_points():
    rng = np.random.default_rng(0)
    source = scene(rng, 400_000)
    source[::3] = np.nan
    result = traced(*pair())
    result.warnings = ["<" * 100_000] * 1000
    result.convergence = [Descended("refits", rng.random(100_000).tolist())]
    seen = Scene.of(result, source, scene(rng, 100_000), RIGID, source[:, 2] / 1000)
    assert all(
        MAX_SURFELS / 2 < len(each.rows) <= MAX_SURFELS for each in (seen.source, seen.target)
    )
    np.testing.assert_allclose(seen.residuals * 1000, seen.source.surfels.points[:, 2], 1e-6)
    assert len(page.render(seen)) < 4_500_000


def test_map_coordinates_keep_their_millimetres(tmp_path):
    source, target = pair(wrong=0.2)
    regcli.align(source, target + MAP, report=tmp_path / "r.html")
    html = (tmp_path / "r.html").read_text()
    data = embedded(html, "views")
    after = data["views"]["after"]
    assert len(data["clouds"]) == 2 and list(after["looks"]) == ["two colours", "residuals"]
    layers = {layer["name"][:6]: layer for look in after["looks"].values() for layer in look}
    drawn = {}
    for name in ("source", "target"):
        matrix = np.float32(layers[name]["matrix"]).reshape(4, 4)
        stored = numbers(data["clouds"][layers[name]["cloud"]]["positions"], "<u2").reshape(-1, 3)
        drawn[name] = after["unit"] * (stored @ matrix[:3, :3] + matrix[3, :3]).astype(float)
    centre = target.mean(axis=0) - drawn["target"].mean(axis=0)
    assert KDTree(target).query(drawn["target"] + centre)[0].max() < 1e-3
    beyond = drawn["source"][numbers(layers["beyond"]["codes"], "u1") > 0] + centre
    assert KDTree(beyond).query(TRUTH.apply(source[:80]))[0].max() < 0.01

    layout = embedded(html, "figures")["top"]["layout"]
    west = float(layout["xaxis"]["title"]["text"].partition("-")[2]) + layout["images"][0]["x"]
    assert abs(west - MAP[0] - target[:, 0].min()) < 0.2 * np.ptp(target[:, 0])
    assert "is drawn nearer" in html


def test_a_refusal_is_marked_on_the_page_and_the_plot(tmp_path):
    rng = np.random.default_rng(0)
    with pytest.raises(AlignmentError) as refusal:
        regcli.align(
            scene(rng, 50),
            scene(rng, 50),
            pairing="rows",
            report=tmp_path / "r.html",
            plot=tmp_path / "p.png",
        )
    html, png = (tmp_path / "r.html").read_text(), (tmp_path / "p.png").read_bytes()
    assert refusal.value.result.transform is None
    assert "<h1>Refused" in html and "Aligned" not in html
    assert 'id="reason"' in html and "do not rely" in html
    assert pixels(png, content.BAD) > 1000 and pixels(png, content.GOOD) < 50


@pytest.mark.parametrize(
    "points", [np.zeros((5, 3)), np.ones((1, 3)), np.eye(3) * 1e29, np.eye(3) * 1e-30]
)
def test_clouds_with_no_shape_still_have_figures(points):
    result = Result(reason="no shape")
    assert page.figures_of(Scene.of(result, points, points, None, None)) == {}
    seen = Scene.of(result, points, points, Sim3(), None)
    html = page.render(seen).decode()
    assert "top" in embedded(html, "figures")
    for view in embedded(html, "views")["views"].values():
        assert np.isfinite(
            np.hstack([view["half"], view["looks"]["two colours"][0]["matrix"]])
        ).all()
    image = splats.image(seen.after.looks["two colours"], seen.after.camera, 40, 30)
    assert (image < 1).any() == bool(len(seen.source.rows))


def test_the_plot_shows_both_clouds_whatever_their_names():
    source, target = pair(wrong=0.2)
    result = traced(source, target)
    result.settings["source"] = NAME
    png = plot.render(Scene.of(result, source, target, result.transform, result.point_residuals))
    assert all(
        pixels(png, colour) > 300
        for colour in (content.SOURCE, content.TARGET, content.GOOD, content.BAD)
    )


@pytest.mark.parametrize(
    ("flag", "name"), [("plot", "p.jpg"), ("report", "r.pdf"), ("plot", "missing/p.png")]
)
def test_a_bad_name_is_refused_before_anything_is_read(tmp_path, flag, name):
    with pytest.raises(InputError, match=name):
        regcli.align("absent.ply", "absent.ply", **{flag: tmp_path / name})


@pytest.fixture
def tab():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    flags = [
        "--use-angle=swiftshader",
        "--enable-unsafe-swiftshader",
        "--disable-quic",
        "--disable-sync",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=program, args=flags) as browser,
    ):
        yield browser.new_context(offline=True, viewport={"width": 900, "height": 1200}).new_page()


@pytest.mark.skipif(os.name == "nt", reason="the file's name is not allowed on Windows")
def test_the_page_draws_offline_and_turns(tmp_path, tab):
    source, target = pair(wrong=0.2)
    np.save(tmp_path / NAME, source)
    result = regcli.align(tmp_path / NAME, target, report=tmp_path / "r.html")
    requests, faults = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
    tab.goto((tmp_path / "r.html").as_uri())
    body = tab.wait_for_selector("body[data-state]", timeout=120_000)
    assert body.get_attribute("data-state") == "drawn"
    assert tab.inner_text("h1") == "Aligned"
    assert NAME in tab.inner_text("#names") and not tab.locator("img").count()
    np.testing.assert_array_equal(np.loadtxt(io.StringIO(tab.inner_text("#matrix"))), result.matrix)
    assert tab.locator("#histogram .point").count() == len(result.residuals.histogram.counts)
    assert tab.locator("#convergence .scatterlayer .point").count() == result.iterations

    def view(name):
        tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return tab.locator(f"#{name} canvas").screenshot()

    first = view("after")
    assert pixels(first, content.SOURCE) > 500 and pixels(first, content.TARGET) > 500
    # The page and the plot draw the same picture.
    seen = Scene.of(result, source, target, result.transform, None).after
    height, width, _ = pixels(first).shape
    plotted = splats.image(seen.looks["two colours"], seen.camera, width * 3 // 2, height * 3 // 2)
    images = Image.open(io.BytesIO(first)), Image.fromarray(np.uint8(255 * plotted))
    shown, plotted = (np.asarray(each.convert("RGB").resize((50, 50)), float) for each in images)
    assert np.abs(shown - plotted).mean() < 0.2 * (255 - plotted).mean()

    tab.locator("#before canvas").hover()
    tab.mouse.down()
    tab.mouse.move(400, 600)
    tab.mouse.up()
    assert (np.abs(pixels(first) - pixels(view("after"))).max(axis=2) > 60).sum() > 2000
    tab.get_by_label("residuals").check()
    by_residual = view("after")
    assert pixels(by_residual, content.BAD) > 500 > pixels(by_residual, content.SOURCE)
    assert faults == []
    assert [url for url in requests if not url.startswith(("blob:", "data:"))] == [tab.url]
