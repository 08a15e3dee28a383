"""Two clouds in Open3D's window."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError, MachineError
from regcli.core.sim3 import Sim3
from regcli.report import content
from regcli.report.scene import drawable, frame

_INSTEAD = (
    "run it on a desktop or through `ssh -X`, or get a picture with "
    "`regcli align A B --report report.html` or `--plot plot.png`"
)


def _choose_display() -> None:
    """Where no display answers, Open3D draws off screen, and would wait for ever for that window to be closed."""
    if sys.platform in ("darwin", "win32"):
        return
    x11, wayland = os.environ.get("DISPLAY"), os.environ.get("WAYLAND_DISPLAY")
    if x11 and _answers("libX11.so.6", "XOpenDisplay", "XCloseDisplay"):
        os.environ["XDG_SESSION_TYPE"] = "x11"  # or Wayland is tried first, and complains
    elif not (
        wayland
        and _answers("libwayland-client.so.0", "wl_display_connect", "wl_display_disconnect")
    ):
        cause = (
            f"the display {x11 or wayland} does not answer"
            if x11 or wayland
            else "there is no display"
        )
        raise MachineError(f"{cause}, so no window can be opened; {_INSTEAD}")


def _answers(name: str, connect: str, disconnect: str) -> bool:
    try:
        library = ctypes.CDLL(name)
    except OSError:
        return False
    opening = library[connect]
    opening.restype = ctypes.c_void_p
    if connection := opening(None):
        library[disconnect](ctypes.c_void_p(connection))
    return bool(connection)


def placed(source: Array, target: Array, transform: Sim3 | None) -> tuple[list[Array], Array]:
    """The source as it is first shown and as Space shows it, and the target.

    All are about the target's middle, since OpenGL's float32 would round map coordinates to decimetres.
    """
    source, target = (points[drawable(points)].astype(np.float64) for points in (source, target))
    if not (len(source) and len(target)):
        raise InputError(
            f"{'B' if len(source) else 'A'} has nothing to draw: its points are (0, 0, 0) or not finite"
        )
    middle = np.mean(frame(target[:: max(len(target) // 10_000, 1)]), axis=0)
    states = [transform.apply(source), source] if transform else [source]
    return [points - middle for points in states], target - middle


def show(source: Array, target: Array, transform: Sim3 | None, title: str) -> None:
    """Returns when the window is closed."""
    _choose_display()
    states, target = placed(source, target, transform)
    try:
        import open3d as o3d
    except (ImportError, OSError) as error:
        raise MachineError(
            f"Open3D cannot be loaded ({error}); on Debian or Ubuntu, install libgl1, libegl1 and libusb-1.0-0"
        ) from None

    def painted(points: Array, colour: str) -> Any:
        cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))
        return cloud.paint_uniform_color([byte / 255 for byte in bytes.fromhex(colour[1:])])

    sources = [painted(points, content.SOURCE) for points in states]

    def swap(window: Any) -> bool:
        window.remove_geometry(sources[0], reset_bounding_box=False)
        sources.reverse()
        window.add_geometry(sources[0], reset_bounding_box=False)
        return True

    window = o3d.visualization.VisualizerWithKeyCallback()
    with o3d.utility.VerbosityContextManager(
        o3d.utility.VerbosityLevel.Error
    ):  # it warns on standard output
        opened = window.create_window(content.text(title, 200), 1280, 800)
    if not opened:
        raise MachineError(f"the display has no usable OpenGL; {_INSTEAD}")
    try:
        window.add_geometry(painted(target, content.TARGET))
        window.add_geometry(sources[0])
        window.get_render_option().point_size = 2.0
        window.register_key_callback(ord(" "), swap)
        while window.poll_events():  # Open3D's own loop would not come back to Python for Ctrl-C
            time.sleep(0.005)
    finally:
        window.destroy_window()
