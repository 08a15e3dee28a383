"""One message of a lidar as a cloud."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.arrays import coordinate_names
from regcli.io.recordings import bag

# By PointField's `datatype`.
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"), 1))
_NORMALS = {"normal_x": "nx", "normal_y": "ny", "normal_z": "nz"}
_LIVOX_POINT = {
    "names": ["offset_time", "x", "y", "z", "reflectivity", "tag", "line"],
    "formats": ["u4", "f4", "f4", "f4", "u1", "u1", "u1"],
}


class Scan(NamedTuple):
    cloud: Cloud  # may be empty
    stamp: int  # nanoseconds
    frame: str


def scan_of(recording: bag.Recording, message: bag.Message) -> Scan:
    if message.topic.type not in (bag.POINT_CLOUD, bag.LASER_SCAN):
        return _livox(message.data, recording.is_ros1)
    decoded = recording.decode(message)
    cloud = _point_cloud(decoded) if message.topic.type == bag.POINT_CLOUD else _laser(decoded)
    return Scan(cloud, bag.stamp_of(decoded.header), bag.frame_name(decoded.header.frame_id))


def _point_cloud(message: Any) -> Cloud:
    height, width, step = message.height, message.width, message.point_step
    if height * width == 0:
        return Cloud(np.empty((0, 3)))
    record = _record(message)
    # Drivers that fill the rows tightly often leave `row_step` at zero, or at an old value.
    row_step = width * step
    if len(message.data) >= height * message.row_step > height * row_step:
        row_step = message.row_step
    if len(message.data) < height * row_step:
        raise InputError(
            f"{height} by {width:,} points of {step} bytes need {height * row_step:,} bytes, and "
            f"the message has {len(message.data):,}"
        )
    records = np.ndarray((height, width), record, message.data, strides=(row_step, step))
    return _cloud(records.reshape(-1), "PointCloud2", (height, width) if height > 1 else ())


def _record(message: Any) -> np.dtype[Any]:
    """The type of one point. Padding has no name, or the name `_`."""
    order = ">" if message.is_bigendian else "<"
    members: dict[str, tuple[np.dtype[Any], int]] = {}
    for field in message.fields:
        name = field.name
        if not name.strip("_"):
            continue
        if field.datatype not in _TYPES:
            raise InputError(f"the field {name} has the unknown datatype {field.datatype}")
        scalar = np.dtype(order + _TYPES[field.datatype])
        if field.offset + max(field.count, 1) * scalar.itemsize > message.point_step:
            raise InputError(f"the field {name} ends past a point's {message.point_step} bytes")
        while name in members:
            name += "_"
        members[name] = np.dtype((scalar, field.count)) if field.count > 1 else scalar, field.offset
    return np.dtype(
        {
            "names": list(members),
            "formats": [type for type, _ in members.values()],
            "offsets": [offset for _, offset in members.values()],
            "itemsize": message.point_step,
        }
    )


def _cloud(records: Array, format: str, grid: tuple[int, ...] = ()) -> Cloud:
    names = records.dtype.names or ()
    axes = coordinate_names(names)
    if any(records.dtype[axis].shape for axis in axes):
        raise InputError("x, y and z must each be one number")
    renamed = _NORMALS if _NORMALS.keys() <= set(names) else {}
    fields: dict[str, Array] = {}
    for name in names:
        values = _native(records[name])
        if name in ("rgb", "rgba") and records.dtype[name].itemsize == values.itemsize == 4:
            packed = values.view(np.uint32)
            shifts = {"red": 16, "green": 8, "blue": 0} | ({"alpha": 24} if name == "rgba" else {})
            fields |= {key: (packed >> shift).astype(np.uint8) for key, shift in shifts.items()}
        elif name not in axes:
            fields[renamed.get(name, name)] = values
    points = _native(structured_to_unstructured(records[axes]))
    return Cloud(points, fields, format, grid, single=np.can_cast(points.dtype, np.float32))


def _native(values: Array) -> Array:
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _laser(message: Any) -> Cloud:
    """A beam outside the sensor's range is a row of NaN."""
    beams = np.arange(len(message.ranges))
    angles = message.angle_min + beams * message.angle_increment
    valid = (message.ranges >= message.range_min) & (message.ranges < message.range_max)
    ranges = np.where(valid, message.ranges, np.nan)
    points = ranges[:, None] * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    fields = {}
    if len(message.intensities) == len(beams):
        fields["intensity"] = message.intensities
    if message.time_increment:
        fields["time"] = (beams * message.time_increment).astype(np.float32)
    return Cloud(points.astype(np.float32), fields, "LaserScan", single=True)


def _livox(data: bytes, is_ros1: bool) -> Scan:
    """Livox's CustomMsg. rosbags would make an object of each point, and needs a definition."""
    order = "<" if is_ros1 or data[1:2] == b"\1" else ">"
    try:
        # The first four bytes are ROS 1's sequence number, or CDR's byte order.
        seconds, nanoseconds, length = struct.unpack_from(order + "III", data, 4)
        frame = bytes(data[16 : 16 + length]).rstrip(b"\0").decode(errors="replace")
        start = 16 + length
        if not is_ros1:  # CDR aligns from its fifth byte on
            start += -(start - 4) % 8
        # timebase, point_num, lidar_id and rsvd come before the points.
        (count,) = struct.unpack_from(order + "16xI", data, start)
        record = np.dtype(_LIVOX_POINT).newbyteorder(order)  # type: ignore[call-overload]
        step = record.itemsize if is_ros1 else record.itemsize + 1
        if abs(len(data) - start - 20 - count * step) > 3:
            raise ValueError(f"{len(data):,} bytes for {count:,} points")
        records = np.ndarray(count, record, data, start + 20, (step,))
    except (struct.error, TypeError, ValueError) as error:
        raise InputError(f"a message is no valid CustomMsg of Livox ({error})") from None
    stamp = seconds * bag.NANOSECONDS + nanoseconds
    return Scan(_cloud(records, "CustomMsg"), stamp, bag.frame_name(frame))
