"""Feed damaged files to our own parsers, under a cap on memory and on each file's time.

    python tests/fuzz.py SEED ROUNDS

Prints each failure, and then the number of files that were read and refused.
"""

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

NUMBERS = [
    b"0",
    b"-1",
    b"1",
    b"65536",
    b"2147483647",
    b"4294967296",
    b"99999999999999999999",
    b"1e999",
    b"nan",
    b"",
]
FORMS = [
    ("ply", "ascii"),
    ("ply", "binary"),
    ("ply", "big-endian"),
    ("pcd", "ascii"),
    ("pcd", "binary"),
]
FORMS += [
    ("pcd", "compressed"),
    *(
        (name, None)
        for name in ["npy", "npz", "xyz", "csv", "pts", "bin", "pcd.bin", "ply.gz", "las"]
    ),
]
MESH = b"element face 2\nproperty list uchar int vertex_indices\nend_header\n"


def originals(folder):
    rng = np.random.default_rng(0)
    colours = dict.fromkeys(("red", "green", "blue"), np.arange(40, dtype="u1"))
    cloud = Cloud(
        rng.normal(size=(40, 3)).astype("f4"), colours | {"intensity": rng.random(40)}, single=True
    )
    for name, encoding in FORMS:
        write_cloud(path := folder / f"a.{name}", cloud, encoding=encoding)
        yield path.name, (data := path.read_bytes()), read_cloud
        if name == "ply" and encoding != "big-endian":
            faces = (
                b"3 0 1 2\n4 0 1 2 3\n"
                if encoding == "ascii"
                else b"\3" + bytes(12) + b"\4" + bytes(16)
            )
            yield path.name, data.replace(b"end_header\n", MESH) + faces, read_cloud
    for format in transforms.FORMATS:
        yield "t", transforms.encode(Sim3(), format), read_transform
    yield "w", b"id,weight\n1,0.5\n2,0.25\n", read_values
    yield "w", b"0.5\n0.25\n1\n", read_values


def damaged(data, rng):
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(min(len(data), rng.choice([400, 10**9])) + 1))
        number = re.compile(rb"\d+").search(data, at)
        data = [
            data[:at],
            data[:at] + rng.bytes(1) + data[at + 1 :],
            data[:at]
            + rng.choice([b"\xff", b"\x7f", b"\n", b" ", b'"', b","]) * 4
            + data[at + 4 :],
            data[:at] + data[at + rng.integers(1, 40) :],
            data[:at] + data[max(at - rng.integers(1, 80), 0) :],
            data[: number.start()] + NUMBERS[rng.integers(len(NUMBERS))] + data[number.end() :]
            if number
            else data,
        ][rng.integers(6)]
    return data


def main(seed, rounds):
    rng, outcomes = np.random.default_rng(seed), [0, 0]
    warnings.simplefilter("error", RuntimeWarning)
    signal.signal(signal.SIGPROF, lambda *_: sys.exit(f"a hang: {name} {data!r}"))
    with tempfile.TemporaryDirectory() as folder:
        files = list(originals(Path(folder)))
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (600 << 20),) * 2)
        for name, original, read in files * rounds:
            (path := Path(folder, name)).write_bytes(data := damaged(original, rng))
            signal.setitimer(signal.ITIMER_PROF, 5)
            try:
                read(path)
                outcomes[0] += 1
            except InputError:
                outcomes[1] += 1
            except Exception:
                print(name, repr(data[:300]), traceback.format_exc(limit=-2), sep="\n")
    print(*outcomes)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
