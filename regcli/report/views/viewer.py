"""Shaded views as the JSON that `viewer.js` draws."""

from __future__ import annotations

import base64
from importlib.resources import files
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.report.content import robust_bounds
from regcli.report.views import splats
from regcli.report.views.shaded import Layer, Scale, Shaded
from regcli.report.views.surfels import Surfels

Json = dict[str, Any]

_STEPS = 65535  # of a coordinate


def script() -> str:
    return files(__package__).joinpath("viewer.js").read_text("utf-8")


def encode(views: dict[str, Shaded]) -> Json:
    """Each view is drawn about its camera's centre and in units of its own size, in float32."""
    layers = (layer for view in views.values() for look in view.looks.values() for layer in look)
    clouds = list(dict.fromkeys(layer.surfels for layer in layers))
    grids = {surfels: _grid(surfels) for surfels in clouds}
    encoded = {}
    for name, (camera, looks) in views.items():
        unit = float(camera.half.max())
        to_view = Sim3(unit, translation=camera.centre).inverse()
        low, high, cut = (np.array([*camera.heights, camera.cut]) - camera.centre[2]) / unit
        encoded[name] = {
            "unit": unit,
            "half": camera.half / unit,
            "azimuth": camera.azimuth,
            "elevation": camera.elevation,
            "heights": {"low": low, "high": high, "cut": cut},
            "looks": {
                title: [
                    _layer(layer, to_view @ layer.placement @ grids[layer.surfels])
                    | {"cloud": clouds.index(layer.surfels)}
                    for layer in look
                ]
                for title, look in looks.items()
            },
        }
    return {
        "clouds": [_cloud(surfels, grids[surfels]) for surfels in clouds],
        "views": encoded,
        "shading": splats.SHADING._asdict(),
    }


def _grid(surfels: Surfels) -> Sim3:
    """From 16-bit coordinates to the cloud's. It spans the bulk, and half as much again."""
    low, high = robust_bounds(surfels.points)
    size = 1.5 * float((high - low).max()) or 1.0
    return Sim3(size / _STEPS, translation=(low + high - size) / 2)


def _cloud(surfels: Surfels, grid: Sim3) -> Json:
    on_grid = surfels.moved(grid.inverse())
    inside = ((on_grid.points >= 0) & (on_grid.points <= _STEPS)).all(axis=1)
    largest = on_grid.radii.max(initial=1)
    return {
        "count": len(surfels),
        "positions": _packed(np.clip(on_grid.points, 0, _STEPS).round(), "<u2"),
        "normals": _packed((31 * on_grid.normals).round(), "i1"),  # coarse, to compress well
        "radii": _packed(np.ceil(31 * on_grid.radii / largest) * inside, "u1"),  # 0 hides
        "radius": largest / 31,
    }


def _layer(layer: Layer, placement: Sim3) -> Json:
    scale = layer.colour if isinstance(layer.colour, Scale) else None
    return {
        "name": layer.name,
        "matrix": placement.matrix.T.ravel(),  # by columns
        "colours": list(scale.colours) if scale else [layer.colour],
        "scale": scale and {"title": scale.title, "labels": list(scale.labels)},
        "palette": _packed((255 * layer.palette).round(), "u1"),
        "codes": None if layer.codes is None else _packed(layer.codes, "u1"),
    }


def _packed(values: Array, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
