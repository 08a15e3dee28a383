"""The page and the plot of `traj`."""

import base64
import gzip
import json
import re
from dataclasses import replace

import numpy as np
import pytest

from regcli.core.sim3 import Sim3
from regcli.jobs.traj import content, page, plot
from regcli.report import charts
from rigs import compared, drifted, drive, located, seen

MAP = Sim3(translation=np.array([512_345.0, 5_412_345.0, 310.0]))
DRIVE = drive().moved(MAP)


@pytest.fixture(autouse=True)
def without_the_library(monkeypatch):
    monkeypatch.setattr("plotly.offline.get_plotlyjs", lambda: "")


def rendered(comparison):
    html = page.render(comparison).decode()
    packed = re.search(r'id="figures">([^<]*)', html)[1]
    return html, json.loads(gzip.decompress(base64.b64decode(packed)))


def test_the_page_has_the_errors_and_the_paths_at_map_coordinates():
    found = compared(drifted(seen(DRIVE)), DRIVE)
    found.result.settings["source"] = "<img src=x>.txt"
    html, figures = rendered(found)
    assert set(figures) == {"plan", "paths", "ate", "rpe", "histogram", "drift"}
    assert all(f'id="{name}"' in html for name in figures) and "<img" not in html
    for name, errors in (("ate", found.absolute), ("rpe", found.relative)):
        curves = [trace["y"] for trace in figures[name]["data"]]
        assert curves == [charts.typed_array(values) for values in errors]
        assert f"<td>{errors.summary()['translation']['rmse']:.4g}</td>" in html

    plan = figures["plan"]
    origin = float(plan["layout"]["yaxis"]["title"]["text"].partition("-")[2])
    north = np.frombuffer(base64.b64decode(plan["data"][0]["y"]["bdata"]), "<f4").astype(float)
    np.testing.assert_allclose(north + origin, DRIVE.positions[:, 1], 0, 1e-4)


def test_what_is_missing_is_said_and_the_rest_is_drawn():
    found = compared(seen(DRIVE), located(DRIVE))
    html, figures = rendered(found)
    assert "There is no RPE: the reference has no rotations." in html and "rpe" not in figures

    apart = compared(replace(DRIVE, positions=np.nan * DRIVE.positions).delayed(100), DRIVE)
    html, figures = rendered(apart)
    assert "<h1>Refused" in html and set(figures) == {"plan", "paths"}
    assert plot.render(apart).startswith(b"\x89PNG")


def test_a_sample_of_a_long_run_keeps_its_spike():
    errors = np.zeros(123_457)
    errors[[5, 77_777]] = np.nan, 9
    series = content._peaks(np.arange(len(errors)), errors)
    assert len(series.values) <= 5000 and series.along[series.values.argmax()] == 77_777
