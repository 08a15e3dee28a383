import json
import os
import shlex
import shutil
import subprocess
import time

import numpy as np
import pytest
from PIL import ImageGrab

from helpers import COMMAND, SAMPLES, TRUTH, cli, open3d, pair
from regcli.core.sim3 import Sim3
from regcli.jobs.view import centred

CLOUDS = SAMPLES / "scan_a.ply", SAMPLES / "scan_b.ply"
HEADLESS = {name: value for name, value in os.environ.items() if not name.endswith("DISPLAY")}


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="other systems always have a display")
@pytest.mark.parametrize("stale", [False, True])
def test_without_a_display_it_says_what_to_do(tmp_path, stale):
    gone = {"DISPLAY": "gone", "WAYLAND_DISPLAY": str(tmp_path / "gone")} if stale else {}
    done = cli("view", *CLOUDS, env=HEADLESS | gone, timeout=60)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert all(
        words in done.stderr
        for words in ("does not answer" if stale else "no display", "--report", "--plot")
    )


@pytest.mark.parametrize(
    ("arguments", "words"), [(("-", "-"), "only one"), ((*CLOUDS, "--transform", "no"), "no such")]
)
def test_bad_input_is_named_first(arguments, words):
    done = cli("view", *arguments, env=HEADLESS, input="")
    assert done.returncode == 2 and words in done.stderr


def test_map_coordinates_survive_float32():
    source, target = pair(noise=0)
    far = Sim3(translation=np.array([5e5, 5e6, 0]))
    source[0] = target[0] = np.nan
    (moved, _), fixed = centred(source, far.apply(target), far @ TRUTH)
    assert len(fixed) == len(target) - 1
    np.testing.assert_allclose(moved.astype("f4"), fixed, 0, 1e-5)


@pytest.fixture
def screen():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("Xvfb or xdotool is not on PATH")
    command = shlex.split("Xvfb -displayfd 1 -screen 0 1400x900x24 -nolisten tcp -noreset")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        yield ":" + server.stdout.readline().strip()
        server.terminate()


def test_the_window_shows_both_clouds_and_obeys_its_keys(screen):
    open3d()
    env = HEADLESS | {"DISPLAY": screen}

    def orange_once(ready):
        for _ in range(600):
            assert viewer.poll() is None
            image = np.asarray(ImageGrab.grab(xdisplay=screen)).astype(int)
            red, _, blue = image.transpose(2, 0, 1)
            orange = red - blue > 120
            if (blue - red > 120).sum() > 2000 and orange.sum() > 2000 and ready(orange):
                return orange
            time.sleep(0.1)
        pytest.fail("the window never showed it")

    def press(key):
        subprocess.run(["xdotool", "mousemove", "600", "400", "key", key], env=env, check=True)

    command = [*COMMAND, "view", *CLOUDS, "--transform", SAMPLES / "scan_truth.txt", "--json"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as viewer:
        try:
            moved = orange_once(lambda _: True)
            press("space")
            orange_once(lambda orange: (orange != moved).sum() > 2000)
            press("q")
            shown = json.loads(viewer.communicate(timeout=60)[0])  # and nothing of Open3D's
            assert viewer.returncode == 0
            np.testing.assert_allclose(
                shown["matrix"], np.loadtxt(SAMPLES / "scan_truth.txt"), atol=1e-6
            )
        finally:
            viewer.kill()
