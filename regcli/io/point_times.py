"""When each point of a lidar's sweep was measured.

Drivers agree on neither the field's name, its unit nor its epoch:

| Velodyne         | `time`        | seconds from the stamp, perhaps negative |
| Ouster           | `t`           | nanoseconds from the stamp               |
| Hesai, RoboSense | `timestamp`   | Unix seconds                             |
| Livox            | `offset_time` | nanoseconds from the stamp               |
| Livox, driver 2  | `timestamp`   | Unix nanoseconds                         |
| LAS              | `gps_time`    | GPS seconds                              |

So the unit is the one in which the sweep lasts as long as sweeps do.
"""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.cloud import Cloud
from regcli.core.fields import canonical_name

_NAMES = ("offsettime", "timeoffset", "t", "time", "times", "timestamp", "timestamps", "stamps")
_GPS_TIME = "gpstime"
_UNITS = (1.0, 1e3, 1e6, 1e9)  # to a second
_SHORTEST, _LONGEST = 0.002, 2.0  # seconds that a sweep may last
_NEAR = 0.25  # of a sweep: how far from its stamp the first return may come
_MIN_STEPS = 16  # that the field's type can tell apart within a sweep


def point_times(cloud: Cloud, stamp: float | None) -> Array | None:
    """Each point's seconds after `stamp`; None if the cloud has no times, or is not one sweep.

    Times on another clock than the stamp's count from the first point. All values are finite.
    """
    columns = {
        canonical_name(name): values.reshape(-1)
        for name, values in cloud.fields.items()
        if values.size == len(cloud) and values.dtype.kind in "fiu"
    }
    names = [name for name in (*_NAMES, _GPS_TIME) if name in columns]
    if not names:
        return None
    # A beam with no return is NaN or zero, and its time may be anything.
    returned = finite_rows(cloud.points) & cloud.points.any(axis=1)
    for name in names:
        seconds = _seconds(columns[name], returned, stamp, name == _GPS_TIME)
        if seconds is not None:
            return seconds
    return None


def _seconds(stored: Array, returned: Array, stamp: float | None, is_gps: bool) -> Array | None:
    values = stored.astype(np.float64)
    known = values[returned & np.isfinite(values)]
    if len(known) == 0:
        return None
    first, last = float(known.min()), float(known.max())
    span = last - first
    if stored.dtype.kind == "f" and span < _MIN_STEPS * np.spacing(stored.dtype.type(abs(last))):
        return None
    if (first, last) == (0, 1):  # shares of a sweep whose length is not known
        return None
    unit = next((unit for unit in _UNITS if _SHORTEST < span / unit <= _LONGEST), None)
    if unit is None:
        return None

    def distance(origin: float) -> float:
        return max(first - origin, origin - last, 0.0)

    # A stamp near zero may lie among times that count from it.
    origin = (stamp or 0.0) * unit
    if distance(0.0) <= distance(origin) + _NEAR * span:
        origin = 0.0
    on_other_clock = distance(origin) > span
    # A survey that took minutes has such a span in seconds, and fractions of them.
    if unit > 1 and (is_gps or (on_other_clock and (known % 1).any())):
        return None
    if on_other_clock:
        origin = first
    return (np.nan_to_num(values, nan=first).clip(first, last) - origin) / unit
