"""Messages and recordings, written by rosbags."""

import functools

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from regcli.core.quaternions import quaternions_of

FORMS = ("ros1", "sqlite3", "mcap", "bare.mcap", "bare.db3")
START = 1_700_000_000 * 10**9
STEP = 10**8
_DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}
_DEFINITIONS = {
    "livox_ros_driver2/msg/CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\n"
    "uint8 reflectivity\nuint8 tag\nuint8 line",
    "livox_ros_driver2/msg/CustomMsg": "std_msgs/Header header\nuint64 timebase\n"
    "uint32 point_num\nuint8 lidar_id\nuint8[3] rsvd\nCustomPoint[] points",
    "tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms",
}


@functools.cache
def _store(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name, definition in _DEFINITIONS.items():
        store.register(get_types_from_msg(definition, name))
    return store


class Bag:
    """A recording being written in `folder`. Once it is closed, `path` names it."""

    def __init__(self, folder, form="ros1", compression=None):
        self.is_ros1 = form == "ros1"
        self.store = _store(self.is_ros1)
        self.connections = {}
        if self.is_ros1:
            self.path = folder / "drive.bag"
            self.writer = rosbag1.Writer(self.path)
            if compression:
                self.writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
        else:
            self.path = folder / "drive"
            plugin = rosbag2.StoragePlugin["MCAP" if "mcap" in form else "SQLITE3"]
            self.writer = rosbag2.Writer(self.path, version=9, storage_plugin=plugin)
            if compression:
                mode = rosbag2.CompressionMode[compression]
                self.writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
            if form.startswith("bare"):
                self.path /= form.replace("bare", "drive")

    def __enter__(self):
        self.writer.open()
        return self

    def __exit__(self, *error):
        self.writer.close()

    def __str__(self):
        return str(self.path)

    def new(self, type, *values, **named):
        return self.store.types[type.replace("/", "/msg/")](*values, **named)

    def write(self, topic, logged, message):
        type = message.__msgtype__
        if topic not in self.connections:
            self.connections[topic] = self.writer.add_connection(topic, type, typestore=self.store)
        encode = self.store.serialize_ros1 if self.is_ros1 else self.store.serialize_cdr
        self.writer.write(self.connections[topic], logged, encode(message, type))

    def header(self, stamp, frame):
        time = self.new("builtin_interfaces/Time", *divmod(stamp, 10**9))
        return self.new("std_msgs/Header", *[0] * self.is_ros1, time, frame)

    def cloud(self, stamp, records, frame="lidar", row_padding=0, **changes):
        """A PointCloud2 of (N, 3) points, or of records, which may be a grid."""
        if not records.dtype.names:
            records = np.rec.fromarrays(records.T.astype("f4"), names="x,y,z")
        records = np.atleast_2d(records)
        fields = [
            self.new(
                "sensor_msgs/PointField", name, at, _DATATYPES[t.base.str[1:]], *t.shape or [1]
            )
            for name, (t, at) in records.dtype.fields.items()
        ]
        data = b"".join(row.tobytes() + b"\xff" * row_padding for row in records)
        values = {
            "header": self.header(stamp, frame),
            "height": records.shape[0],
            "width": records.shape[1],
            "fields": fields,
            "is_bigendian": any(t.base.str[0] == ">" for t, _ in records.dtype.fields.values()),
            "point_step": records.itemsize,
            "row_step": records.shape[1] * records.itemsize + row_padding,
            "data": np.frombuffer(data, np.uint8),
            "is_dense": False,
        }
        return self.new("sensor_msgs/PointCloud2", **values | changes)

    def _rotation(self, matrix):
        return self.new("geometry_msgs/Quaternion", *quaternions_of(matrix[None, :3, :3])[0])

    def pose(self, matrix):
        point = self.new("geometry_msgs/Point", *matrix[:3, 3])
        return self.new("geometry_msgs/Pose", point, self._rotation(matrix))

    def stamped(self, stamp, matrix):
        return self.new("geometry_msgs/PoseStamped", self.header(stamp, "odom"), self.pose(matrix))

    def odometry(self, stamp, matrix, child="base"):
        zero = self.new("geometry_msgs/Vector3", 0, 0, 0)
        twist = self.new("geometry_msgs/Twist", zero, zero)
        return self.new(
            "nav_msgs/Odometry",
            self.header(stamp, "odom"),
            child,
            self.new("geometry_msgs/PoseWithCovariance", self.pose(matrix), np.zeros(36)),
            self.new("geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
        )

    def transform(self, stamp, parent, child, matrix):
        shift = self.new("geometry_msgs/Vector3", *matrix[:3, 3])
        transform = self.new("geometry_msgs/Transform", shift, self._rotation(matrix))
        header = self.header(stamp, parent)
        return self.new("geometry_msgs/TransformStamped", header, child, transform)

    def link(self, topic, stamp, parent, child, matrix):
        transforms = [self.transform(stamp, parent, child, matrix)]
        self.write(topic, stamp, self.new("tf2_msgs/TFMessage", transforms))

    def fix(self, stamp, latitude, longitude, altitude, status=0):
        status = self.new("sensor_msgs/NavSatStatus", status, 1)
        place = latitude, longitude, altitude
        header = self.header(stamp, "gps")
        return self.new("sensor_msgs/NavSatFix", header, status, *place, np.zeros(9), 0)
