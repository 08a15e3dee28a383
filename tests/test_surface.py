"""Whatever a release offered is still there, and whatever it wrote still opens. Additions pass."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import regcli
import surface
from helpers import SAMPLES, pair
from surface import RELEASED, keys_of, released, run_here

RELEASES = sorted(RELEASED.iterdir())
TRANSFORMS = [
    "paired.json",
    "unpaired.json",
    "traj.json",
    *(f"transform.{format}" for format in surface.FORMATS),
]
JOBS = {
    job["command"]: job
    for jobs in released("jobs")
    for name, job in jobs.items()
    if name not in surface.SLOW_JOBS
}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    surface.lay_out(folder := tmp_path_factory.mktemp("inputs"))
    return folder


@pytest.fixture
def scratch(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))


def flag_breaks(old, new):
    """What a command line that was written for `old` could trip over."""
    breaks = [f"{name} is gone" for name in old if name not in new]
    known = {name.split()[0] for name in old}
    breaks += [
        f"{name} is demanded" for name, now in new.items()
        if now["required"] and name.split()[0] in known and not old.get(name, {}).get("required")
    ]  # fmt: skip
    for name in old.keys() & new.keys():
        was, now = old[name], new[name]
        breaks += [
            f"{name}: {key} changed"
            for key in ("values", "default", "type")
            if was[key] != now[key]
        ]
        breaks += [f"{name}: lost {word}" for word in was["same as"] if word not in now["same as"]]
        if "..." not in was["choices"]:
            breaks += [
                f"{name}: lost {word}" for word in was["choices"] if word not in now["choices"]
            ]
    return breaks


def call_breaks(old, new):
    """The same for a call. A parameter is a name, a kind and a default."""
    if old is None or new is None:
        return [] if old is None else ["no longer callable"]
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    breaks = [
        f"{name} is demanded"
        for name, kind, default in new
        if default is None and "VAR" not in kind
    ]
    breaks = [
        each
        for each in breaks
        if each.split()[0] not in [name for name, _, default in old if default is None]
    ]
    for place, (name, kind, default) in enumerate(old):
        if "VAR" in kind:
            breaks += [f"*{name} is gone"] * (kind not in [each[1] for each in new])
        elif name not in now:
            breaks.append(f"{name} is gone")
        elif (kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind)) or default not in (
            None,
            now[name][2],
        ):
            breaks.append(f"{name} changed")
    return breaks


@pytest.mark.parametrize("old", released("flags"), ids=[folder.name for folder in RELEASES])
def test_commands_arguments_and_flags(old):
    assert flag_breaks(old, surface.flags()) == []
    assert all(run_here(name, "-h").returncode == 0 for name in surface.commands() if name)


@pytest.mark.parametrize("old", released("python"), ids=[folder.name for folder in RELEASES])
def test_python_names(old):
    new, breaks = surface.python_names(), []
    assert old.keys() <= new.keys()
    for name, was in old.items():
        breaks += [
            f"{name}: {each}" for each in call_breaks(was["signature"], new[name]["signature"])
        ]
        breaks += [
            f"{name} is no {base}"
            for base in was.get("bases", ())
            if base not in new[name]["bases"]
        ]
        for member, signature in was.get("members", {}).items():
            members = new[name]["members"]
            found = call_breaks(signature, members[member]) if member in members else ["is gone"]
            breaks += [f"{name}.{member}: {each}" for each in found]
    assert breaks == []


def test_the_comparisons_pass_an_addition_and_nothing_else():
    flag = {
        "values": 1,
        "required": False,
        "default": 2,
        "type": "int",
        "choices": ["a"],
        "same as": ["-n"],
    }
    assert flag_breaks({"c -n": flag}, {"c -n": flag | {"choices": ["a", "b"]}, "c -m": flag}) == []
    changes = [{"default": 3}, {"required": True}, {"choices": []}, {"values": 2}]
    for new in [{"c -m": flag}, *({"c -n": flag | change} for change in changes)]:
        assert flag_breaks({"c -n": flag}, new)
    old = surface.signature(lambda a, b=1, *, c=2: 0)
    assert call_breaks(old, surface.signature(lambda a, b=1, d=0, *, e=0, c=2: 0)) == []
    for new in (
        lambda a, *, b=1, c=2: 0,
        lambda x, b=1, *, c=2: 0,
        lambda a, b=1, *, c=3: 0,
        lambda a, b=1, *, c=2, d: 0,
    ):
        assert call_breaks(old, surface.signature(new))


@each_release
def test_align_takes_its_flags_as_keywords(release):
    flags = json.loads((release / "flags.json").read_text())
    keywords = {
        name.removeprefix("align --").replace("-", "_"): facts["default"]
        for name, facts in flags.items()
        if name.startswith("align --") and name not in ("align --json", "align --quiet")
    }
    source, target = pair()
    np.testing.assert_array_equal(
        regcli.align(source, target, **keywords).matrix, regcli.align(source, target).matrix
    )


def test_attributes_that_only_instances_have():
    from regcli.companions.hashtable import HashTable
    from regcli.companions.spline import Splines

    table, splines = (
        HashTable(8, "int64", device="numpy"),
        Splines.from_values(np.arange(3.0), np.eye(3), "linear"),
    )
    assert (table.load, table.slots >= 16, splines.knots.shape[-1], splines.coeffs.shape) == (
        0,
        True,
        3,
        (3, 2, 2),
    )
    assert regcli.AlignmentError(result := regcli.Result()).result is result


@pytest.mark.parametrize("command", JOBS)
def test_report_keys_and_exit_codes(command, scratch):
    run = run_here(*shlex.split(command), "--json")
    assert run.returncode == JOBS[command]["exit"], run.stderr
    assert set(JOBS[command]["keys"]) - keys_of(run.stdout) == set()
    assert all(json.loads(line).get("schema", 1) == 1 for line in run.stdout.splitlines())


def test_the_exit_codes_of_errors():
    errors = regcli.RegcliError, regcli.MachineError, regcli.InputError, regcli.AlignmentError
    assert [error.exit_code for error in errors] == [1, 1, 2, 3]
    assert (
        run_here(
            "align", SAMPLES / "src.ply", SAMPLES / "tgt.ply", "--device", "cuda:99"
        ).returncode
        == 1
    )
    assert [run_here(*words).returncode for words in ([], ["align"], ["--version"])] == [2, 2, 0]


@each_release
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_released_transform_opens(release, name, scratch):
    report = json.loads((release / (name if name.endswith(".json") else "paired.json")).read_text())
    matrix, (source, _) = np.array(report["matrix"]), pair()
    moved = source @ matrix[:3, :3].T + matrix[:3, 3]
    np.testing.assert_allclose(regcli.read_transform(release / name).matrix, matrix, 0, 1e-13)
    assert run_here("apply", release / name, "a.npy", "moved.npy").returncode == 0
    np.testing.assert_allclose(np.load("moved.npy"), moved, 0, 1e-12)
    np.save("noisy.npy", moved + np.random.default_rng(0).normal(0, 1e-3, moved.shape))
    run = run_here("align", "a.npy", "noisy.npy", "--init", release / name, "--json")
    np.testing.assert_allclose(json.loads(run.stdout)["matrix"], matrix, 0, 1e-3)


@each_release
def test_a_released_refusal_gives_its_reason(release, scratch):
    run = run_here("apply", release / "failed.json", "a.npy", "moved.npy")
    assert (
        run.returncode == 2
        and json.loads((release / "failed.json").read_text())["reason"] in run.stderr
    )


@each_release
def test_released_poses_open(release, scratch):
    from regcli.io.scan_poses import read_scan_poses

    poses = json.loads((release / "merged/report.json").read_text())["poses"]
    for name in ("report.json", "poses.npy", "poses.txt"):
        found = read_scan_poses(release / "merged" / name, 2, False)
        np.testing.assert_allclose([pose.matrix for pose in found], poses, 0, 1e-13)
    run = run_here(
        "merge", "scan_a.ply", "scan_b.ply", "-o", "out", "--poses", release / "merged/report.json"
    )
    np.testing.assert_allclose(np.loadtxt(run.stdout.splitlines()).reshape(2, 4, 4), poses, 0, 0.02)
    facts = json.loads(run_here("info", release / "realigned/camera_poses.txt", "--json").stdout)
    assert (facts["format"], facts["poses"], facts["non_finite"]) == ("da3", 15, 0)


@each_release
@pytest.mark.parametrize("done", [1, 3])
def test_a_released_batch_resumes(release, done, scratch):
    lines = (release / "results.jsonl").read_text().splitlines(keepends=True)
    shutil.copy(release / "pairs.txt", ".")
    Path("results.jsonl").write_text("".join(lines[:done]))
    run = run_here(
        *shlex.split(json.loads((release / "jobs.json").read_text())["batch"]["command"]),
        "--resume",
    )
    assert run.returncode == 2 and f"1 ok, 2 failed ({done} from the earlier run)" in run.stderr
    now = Path("results.jsonl").read_text().splitlines(keepends=True)
    assert now[:done] == lines[:done]
    for key in ("line", "id", "digest", "exit_code"):
        assert [json.loads(line)[key] for line in now] == [json.loads(line)[key] for line in lines]
