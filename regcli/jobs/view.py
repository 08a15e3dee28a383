"""`regcli view`: two clouds in Open3D's window."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError, MachineError
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli.io.clouds import read_cloud
from regcli.io.hints import Hints
from regcli.io.transforms import read_transform
from regcli.report import content
from regcli.report.document import SCHEMA

_ADVICE = (
    "run it on a desktop or through `ssh -X`, or get a picture with "
    "`regcli align A B --report report.html` or `--plot plot.png`"
)


@dataclass(frozen=True)
class Viewer:
    source_path: str
    target_path: str
    source: Cloud
    target: Cloud
    transform: Sim3 | None

    @classmethod
    def read(
        cls, source: str, target: str, transform: str | None, hints: Hints, progress: Listener
    ) -> Viewer:
        if [source, target, transform].count("-") > 1:
            raise InputError("only one input can be '-', standard input; save the others to files")
        motion = None if transform is None else read_transform(transform)
        progress("reading the clouds")
        source_cloud = read_cloud(source, whole=False, hints=hints)
        target_cloud = read_cloud(target, whole=False, hints=hints)
        return cls(source, target, source_cloud, target_cloud, motion)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.source.notes + self.target.notes

    def report(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "source": self.source_path,
            "target": self.target_path,
            "points": [len(self.source), len(self.target)],
            "matrix": self.transform.matrix if self.transform else None,
            "warnings": self.warnings,
        }

    def show(self) -> None:
        """Returns when the window is closed."""
        _require_display()
        sources, target = centred(self.source.points, self.target.points, self.transform)
        title = f"regcli: {self.source_path} (orange), {self.target_path} (blue)"
        _run_window(sources, target, title)


def centred(source: Array, target: Array, transform: Sim3 | None) -> tuple[list[Array], Array]:
    """The source with and without the transform, and the target, all about the target's centre.

    OpenGL's float32 would round map coordinates to decimetres.
    """
    source = source[content.drawable(source)].astype(np.float64)
    target = target[content.drawable(target)].astype(np.float64)
    for name, points in (("A", source), ("B", target)):
        if len(points) == 0:
            raise InputError(f"{name} has nothing to draw: its points are (0, 0, 0) or not finite")
    stride = max(len(target) // 10_000, 1)
    centre = np.mean(content.robust_bounds(target[::stride]), axis=0)
    sources = [transform.apply(source), source] if transform else [source]
    return [points - centre for points in sources], target - centre


def _require_display() -> None:
    """Without a display Open3D draws off screen, and waits for ever for that window to close."""
    if sys.platform in ("darwin", "win32"):
        return
    x11 = os.environ.get("DISPLAY")
    if x11 and _can_connect("libX11.so.6", "XOpenDisplay", "XCloseDisplay"):
        os.environ["XDG_SESSION_TYPE"] = "x11"  # or Open3D tries Wayland first, and complains
        return
    wayland = os.environ.get("WAYLAND_DISPLAY")
    if wayland and _can_connect(
        "libwayland-client.so.0", "wl_display_connect", "wl_display_disconnect"
    ):
        return
    display = x11 or wayland
    cause = f"the display {display} does not answer" if display else "there is no display"
    raise MachineError(f"{cause}, so no window can be opened; {_ADVICE}")


def _can_connect(library_name: str, connect_name: str, disconnect_name: str) -> bool:
    """Whether this client library reaches its default display."""
    try:
        library = ctypes.CDLL(library_name)
    except OSError:
        return False
    connect = library[connect_name]
    connect.restype = ctypes.c_void_p
    connection = connect(None)
    if not connection:
        return False
    library[disconnect_name](ctypes.c_void_p(connection))
    return True


def _run_window(sources: list[Array], target: Array, title: str) -> None:
    """Show the first of `sources` with the target. Space switches to the other source."""
    try:
        import open3d as o3d
    except (ImportError, OSError) as error:
        raise MachineError(
            f"Open3D cannot be loaded ({error}); "
            "on Debian or Ubuntu, install libgl1, libegl1 and libusb-1.0-0"
        ) from None

    def painted(points: Array, colour: str) -> Any:
        cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))
        return cloud.paint_uniform_color([byte / 255 for byte in bytes.fromhex(colour[1:])])

    source_clouds = [painted(points, content.SOURCE) for points in sources]

    def switch_source(window: Any) -> bool:
        window.remove_geometry(source_clouds[0], reset_bounding_box=False)
        source_clouds.reverse()
        window.add_geometry(source_clouds[0], reset_bounding_box=False)
        return True

    window = o3d.visualization.VisualizerWithKeyCallback()
    # Open3D prints its warnings on standard output.
    with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):
        opened = window.create_window(content.text(title, 200), 1280, 800)
    if not opened:
        raise MachineError(f"the display has no usable OpenGL; {_ADVICE}")
    try:
        window.add_geometry(painted(target, content.TARGET))
        window.add_geometry(source_clouds[0])
        window.get_render_option().point_size = 2.0
        window.register_key_callback(ord(" "), switch_source)
        while window.poll_events():  # Open3D's own loop would not come back to Python for Ctrl-C
            time.sleep(0.005)
    finally:
        window.destroy_window()
