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
from regcli.report.content import MAX_POINTS, Scene
from regcli.report.page import figures

MAP = np.array([512_345.0, 5_412_345.0, 310.0])
NAME = "a <img src=x onerror=alert(1)> & $\\b$ \N{CJK UNIFIED IDEOGRAPH-70B9}.npy"


@pytest.fixture(autouse=True)
def compress_the_library_once(monkeypatch, packed=cache(page._gzip_base64)):  # noqa: B008
    monkeypatch.setattr(page, "_gzip_base64", packed)


def traced(source, target, tracing=True, **options):
    stages = Stages()
    stages.tracing = tracing
    return align_pair(Inputs(source, target), Options(**options), stages, True)


def embedded(html):
    return json.loads(
        gzip.decompress(base64.b64decode(re.search(r'id="figures">([^<]*)', html)[1]))
    )


def numbers(packed):
    return np.frombuffer(base64.b64decode(packed["bdata"]), "<f4")


def pixels(png, colour=None):
    image = np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)
    if colour is None:
        return image
    difference = np.abs(image - list(bytes.fromhex(colour[1:]))).max(axis=2)
    return (difference < 25).sum()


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
    seen = Scene.of(source, scene(rng, 400_000), Sim3(), source[:, 2] / 1000)
    assert len(seen.before.target) == MAX_POINTS and len(seen.before.source) > MAX_POINTS / 2
    np.testing.assert_allclose(seen.residuals * 1000, seen.after.source[:, 2], 1e-6)
    full = Scene.of(scene(rng, 400_000), scene(rng, 400_000), RIGID, rng.uniform(0, 0.005, 400_000))
    assert len(page.render(result, full)) < 4_500_000


def test_map_coordinates_keep_their_millimetres(tmp_path):
    source, target = pair(wrong=0.2)
    regcli.align(source, target + MAP, report=tmp_path / "r.html")
    after = embedded((tmp_path / "r.html").read_text())["after"]
    origin = [
        float(after["layout"]["scene"][f"{axis}axis"]["title"]["text"].partition("-")[2] or 0)
        for axis in "xyz"
    ]
    drawn = {
        trace["name"][:6]: np.column_stack([numbers(trace[axis]) for axis in "xyz"])
        for trace in after["data"]
    }
    np.testing.assert_allclose(drawn["target"] + np.array(origin), target + MAP, 0, 1e-4)
    np.testing.assert_allclose(
        drawn["beyond"][:80] + np.array(origin), TRUTH.apply(source[:80]) + MAP, 0, 0.01
    )
    assert "is drawn nearer" in (tmp_path / "r.html").read_text()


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
    seen = Scene.of(points, points, None, None)
    assert list(figures(Result(reason="no shape"), seen)) == ["before"]
    assert np.isfinite(seen.before.proportions).all()
    assert seen.before.shows(seen.before.source).all()


def test_the_plot_shows_both_clouds_whatever_their_names():
    source, target = pair(wrong=0.2)
    result = traced(source, target)
    result.settings["source"] = NAME
    png = plot.render(result, Scene.of(source, target, result.transform, result.point_residuals))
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

    box = tab.locator("#before").bounding_box()
    first = tab.screenshot(clip=box)
    assert pixels(first, content.SOURCE) > 500 and pixels(first, content.TARGET) > 500
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    tab.mouse.move(x, y)
    tab.mouse.down()
    tab.mouse.move(x + 90, y + 10, steps=3)
    tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    tab.mouse.up()
    eye = embedded((tmp_path / "r.html").read_text())["after"]["layout"]["scene"]["camera"]["eye"]
    tab.wait_for_function("x => Math.abs(after.layout.scene.camera.eye.x - x) > 0.1", arg=eye["x"])
    assert (np.abs(pixels(first) - pixels(tab.screenshot(clip=box))).max(axis=2) > 60).sum() > 2000
    assert faults == []
    assert [url for url in requests if not url.startswith(("blob:", "data:"))] == [tab.url]
