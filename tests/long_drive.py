"""Merges simulated drives with loops, and prints the time, the memory and the error of each.

python tests/long_drive.py 500 5000
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from regcli.bench import drives
from regcli.core.procrustes import RIGID, fit


def save_drive(folder, count):
    """Returns the true positions."""
    route = drives.loops()
    drive = drives.Drive(drives.town(route, count * drives.PERIOD), route)
    folder.mkdir()
    for index, (points, _) in enumerate(drive.sweeps(count)):
        np.save(folder / f"{index}.npy", points.astype("f4"))
    return route(np.arange(count) * drives.PERIOD)[0]


def measure(count):
    with tempfile.TemporaryDirectory() as scratch:
        scans, out = Path(scratch, "scans"), Path(scratch, "out")
        truth = save_drive(scans, count)
        command = [sys.executable, "-m", "regcli", "merge", scans, "-o", out, "--force"]
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, _, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        report = json.loads((out / "report.json").read_text())
    attached = report["groups"][0]
    found = np.array(report["group_poses"])[attached, :3, 3]
    aligned = fit(found, truth[attached], np.ones(len(found)), RIGID).sim3().apply(found)
    error = np.sqrt(np.square(aligned - truth[attached]).sum(axis=1).mean())
    loops = sum(edge["kind"] == "loop" and edge["status"] == "kept" for edge in report["edges"])
    print(
        f"{len(attached)} of {count} sweeps, {loops} loops, ATE {error:.3f} m, {seconds:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss / 1024:.0f} MB"
    )
    print({stage: round(spent, 1) for stage, spent in report["timings"].items()}, flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["500", "5000"]:
        measure(int(argument))
