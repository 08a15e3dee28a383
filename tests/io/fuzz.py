"""Feed damaged files to the readers, under a cap on memory and on each file's time.

    python tests/io/fuzz.py SEED ROUNDS

Prints each failure, and then the number of files that were read and refused.
"""

import base64
import json
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

from regcli import Cloud, InputError, Sim3, read_cloud, read_transform
from regcli.io import transforms
from regcli.io.clouds import write_cloud
from regcli.io.values import read_values

NUMBERS = [b"", *b"0 -1 1 65536 2147483647 4294967296 99999999999999999999 1e999 nan".split()]
FILLERS = [b"\xff", b"\x7f", b"\n", b" ", b'"', b","]
EXTENSIONS = ["npy", "npz", "xyz", "csv", "pts", "bin", "pcd.bin", "ply.gz", "las", "laz"]
FORMS = [
    *(("ply", encoding) for encoding in ("ascii", "binary", "big-endian")),
    *(("pcd", encoding) for encoding in ("ascii", "binary", "compressed")),
    *((extension, None) for extension in EXTENSIONS),
]
FACE_HEADER = b"element face 2\nproperty list uchar int vertex_indices\nend_header\n"
FACES = {"ascii": b"3 0 1 2\n4 0 1 2 3\n", "binary": b"\3" + bytes(12) + b"\4" + bytes(16)}


def gltf(points):
    uri = "data:;base64," + base64.b64encode(points.tobytes()).decode()
    document = {
        "asset": {"version": "2.0"},
        "nodes": [{"mesh": 0, "children": [1]}, {"mesh": 0, "rotation": [0, 0, 1, 0]}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 0}]}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3"}],
        "bufferViews": [{"buffer": 0, "byteLength": 36, "byteStride": 12}],
        "buffers": [{"uri": uri}],
    }
    return json.dumps(document).encode()


def originals(folder):
    """Sound files: each one's name, content and reader."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(40, 3)).astype("f4")
    colours = dict.fromkeys(("red", "green", "blue"), np.arange(40, dtype="u1"))
    cloud = Cloud(points, colours | {"intensity": rng.random(40)}, single=True)
    for extension, encoding in FORMS:
        path = folder / f"a.{extension}"
        write_cloud(path, cloud, encoding=encoding)
        data = path.read_bytes()
        yield path.name, data, read_cloud
        if extension == "ply" and encoding in FACES:
            mesh = data.replace(b"end_header\n", FACE_HEADER) + FACES[encoding]
            yield path.name, mesh, read_cloud
    yield "a.gltf", gltf(points[:3]), read_cloud
    yield "a.stl", bytes(80) + b"\1\0\0\0" + points[:4].tobytes() + bytes(2), read_cloud
    scan = b"2\n1\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n0 1 0 0\n-1 0 0 0\n0 0 1 0\n4 5 6 1\n"
    yield "a.ptx", (scan + b"0 0 0 0.5\n1.5 2 3 0.5 7 8 9\n") * 2, read_cloud
    yield "a.csv", b"name,x,y\n007,1.5,2\n#2,3,4.5\n#N/A,#N/A,#N/A\n", read_cloud
    yield "a.txt", b"A1 1.5 2 3\n#2 4 5.5 6\nA3 7 8 9.5\n", read_cloud
    for format in transforms.FORMATS:
        yield "t", transforms.encode(Sim3(), format), read_transform
    yield "w", b"id,weight\n1,0.5\n2,0.25\n", read_values
    yield "w", b"0.5\n0.25\n1\n", read_values


def damaged_once(data, rng):
    reach = rng.choice([400, 10**9])  # half of the damage goes to the header
    at = int(rng.integers(min(len(data), reach) + 1))
    number = re.compile(rb"\d+").search(data, at)
    match rng.integers(6):
        case 0:  # cut short
            return data[:at]
        case 1:  # one byte changed
            return data[:at] + rng.bytes(1) + data[at + 1 :]
        case 2:  # four bytes overwritten
            return data[:at] + rng.choice(FILLERS) * 4 + data[at + 4 :]
        case 3:  # some bytes missing
            return data[:at] + data[at + rng.integers(1, 40) :]
        case 4:  # some bytes repeated
            return data[:at] + data[max(at - rng.integers(1, 80), 0) :]
        case 5 if number:  # a number replaced
            other = NUMBERS[rng.integers(len(NUMBERS))]
            return data[: number.start()] + other + data[number.end() :]
    return data


def main(seed, rounds):
    rng = np.random.default_rng(seed)
    accepted = refused = 0
    warnings.simplefilter("error", RuntimeWarning)
    signal.signal(signal.SIGPROF, lambda *_: sys.exit(f"a hang: {name} {data!r}"))
    with tempfile.TemporaryDirectory() as folder:
        files = list(originals(Path(folder)))
        for name, data, read in files:  # load each reader's libraries before memory is capped
            Path(folder, name).write_bytes(data)
            read(Path(folder, name))
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (600 << 20),) * 2)
        for name, data, read in files * rounds:
            for _ in range(rng.integers(1, 4)):
                data = damaged_once(data, rng)
            path = Path(folder, name)
            path.write_bytes(data)
            signal.setitimer(signal.ITIMER_PROF, 5)
            try:
                read(path)
                accepted += 1
            except InputError:
                refused += 1
            except Exception:
                print(name, repr(data[:300]), traceback.format_exc(limit=-2), sep="\n")
    print(accepted, refused)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
