"""What a user's program can rely on, described as data.

To record a release, run this file with that release installed or on PYTHONPATH. It fills
tests/released/VERSION, which is never edited afterwards.
"""

import importlib
import inspect
import io
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import typer

import regcli
from chunk_runs import Planted, room
from helpers import SAMPLES, cli, pair
from regcli.cli import main

RELEASED = Path(__file__).parent / "released"
FORMATS = ("matrix", "json", "npy", "colmap", "pdal")

JOBS = {
    "paired": "align src.ply tgt.ply --report paired.json",
    "unpaired": "align scan_a.ply scan_b.ply --report unpaired.json",
    "failed": "align mirrored.npy b.npy --report failed.json",
    "traj": "traj traj_estimate.txt traj_reference.txt --report traj.json",
    "merge": "merge scan_a.ply scan_b.ply -o merged",
    "chunks": "chunks run -o realigned",
    "batch": "batch pairs.txt -o results.jsonl --loss huber --seed 3",
    "apply": "apply truth.txt src.ply moved.ply",
    "transform": "transform truth.txt --inverse",
    "compare": "compare scan_a.ply scan_b.ply --transform scan_truth.txt",
    "convert": "convert traj_estimate.txt poses.kitti",
    "info": "info src.ply",
    "info on poses": "info traj_estimate.txt",
    "spline": "spline splines.npz spline_x.npy",
    "ml-loss": "ml-loss reflections.mtz",
    "hash": "hash keys.npy --lookup keys_lookup.npy",
    "qkan": "qkan qkan.npz --grad gradients.npz",
}
SLOW_JOBS = {
    "doctor": "doctor",
    "bench": "bench align --points 5000 --repeats 1",
}  # test_cli.py runs these
KEPT = ("paired.json", "unpaired.json", "failed.json", "traj.json", "pairs.txt", "results.jsonl")
KEPT += ("merged/report.json", "merged/poses.npy", "merged/poses.txt", "realigned/camera_poses.txt")

_PAIRS = """\
a.npy b.npy
mirrored.npy b.npy
# a comment
{"id": 7, "source": "absent.npy", "target": "b.npy"}
"""
_EXPORTING = (
    "regcli",
    *(f"regcli.companions.{name}" for name in ("spline", "xray", "hashtable", "qkan")),
)
_ALSO = (
    "regcli.compat:robust_weighted_estimate_sim3_triton",
    "regcli.compat:estimate",
    *(f"regcli.core.result:{name}" for name in ("Residuals", "Histogram", "Descended")),
)


def lay_out(folder):
    """The inputs of the jobs."""
    shutil.copytree(SAMPLES, folder, dirs_exist_ok=True)
    source, target = pair()
    for name, points in (("a", source), ("b", target), ("mirrored", source * (1, 1, -1))):
        np.save(folder / name, points)
    (folder / "pairs.txt").write_text(_PAIRS)
    Planted(room(), loops=[(12, 15, 0, 3)]).write(folder / "run")


def run_here(*arguments):
    """As `cli`, without the cost of a process. Standard input is not available."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with mock.patch.multiple(sys, argv=["regcli", *map(str, arguments)], stdout=out, stderr=err):
        code = main._run()
    return subprocess.CompletedProcess(
        arguments, code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()
    )


def commands():
    """Each as the parser has it. "" is `regcli` itself."""
    root = typer.main.get_command(main.app)
    context = root.make_context("regcli", [], resilient_parsing=True)
    return {"": root} | {
        name: root.get_command(context, name) for name in root.list_commands(context)
    }


def parameters(command):
    """Arguments by their place, and flags by each spelling."""
    found = {}
    for place, each in enumerate(command.params):
        kind = {"text": "str", "choice": "str", "integer": "int", "boolean": "bool"}.get(
            each.type.name, each.type.name
        )
        default = each.default if isinstance(each.default, str | int | float) else None
        facts = {
            "values": 0 if getattr(each, "is_flag", False) else each.nargs,
            "required": each.required,
        }
        facts["default"] = bool(default) if facts["values"] == 0 else default
        facts["type"] = kind.split()[0].replace("integer", "int") if each.nargs == 1 else None
        facts["choices"] = [
            word for word in (each.metavar or "").split("|") if word.replace("+", "").islower()
        ]
        spellings = (
            [f"argument {place}"]
            if each.param_type_name == "argument"
            else each.opts + each.secondary_opts
        )
        found |= {spelling: facts | {"same as": spellings} for spelling in spellings}
    return found


def flags():
    return {
        f"{name} {key}".strip(): facts
        for name, it in commands().items()
        for key, facts in parameters(it).items()
    }


def keys(value, path=""):
    """Every key of a report, as a path. Which stages are timed is no part of the promise."""
    if isinstance(value, list):
        return set().union(*(keys(item, path + "[]") for item in value))
    if isinstance(value, dict) and not path.endswith(".timings"):
        return {f"{path}.{key}" for key in value}.union(
            *(keys(item, f"{path}.{key}") for key, item in value.items())
        )
    return set()


def keys_of(stdout):
    return set().union(*(keys(json.loads(line)) for line in stdout.splitlines()))


def released(name):
    """One of the descriptions, from each release."""
    return [json.loads(file.read_text()) for file in sorted(RELEASED.glob(f"*/{name}.json"))]


def released_keys(job):
    return {key for jobs in released("jobs") if job in jobs for key in jobs[job]["keys"]}


def signature(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in found
    ]


def members(owner):
    """A class's public attributes, fields and operators; not those that every object has."""
    own = [kind for kind in owner.__mro__ if kind.__module__.startswith("regcli")]
    names = {name for kind in own for name in [*vars(kind), *inspect.get_annotations(kind)]}
    return sorted(
        name for name in names if name[0] != "_" or name in ("__call__", "__len__", "__matmul__")
    )


def python_names():
    names = [
        f"{module}:{name}"
        for module in _EXPORTING
        for name in importlib.import_module(module).__all__
    ]
    found = {}
    for name in [*names, *_ALSO]:
        found[name] = {"signature": signature(thing := resolve(name))}
        if inspect.isclass(thing):
            found[name]["bases"] = [base.__name__ for base in thing.__mro__[1:-1]]
            found[name]["members"] = {
                member: signature(getattr(thing, member, None)) for member in members(thing)
            }
    return found


def resolve(name):
    module, attribute = name.split(":")
    return getattr(importlib.import_module(module), attribute)


def record(folder):
    folder.mkdir(parents=True)
    jobs = {}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        lay_out(Path(scratch))
        for name, job in (JOBS | SLOW_JOBS).items():
            run = cli(*shlex.split(job), "--json")
            jobs[name] = {
                "command": job,
                "exit": run.returncode,
                "keys": sorted(keys_of(run.stdout)),
            }
        for format in FORMATS:
            cli(
                "align", "src.ply", "tgt.ply", "--format", format, "-o", f"transform.{format}"
            ).check_returncode()
        for name in (*KEPT, *(f"transform.{format}" for format in FORMATS)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copy(name, folder / name)
    for name, content in (("flags", flags()), ("jobs", jobs), ("python", python_names())):
        lines = ",\n".join(
            f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()
        )
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    record(RELEASED / regcli.__version__)
