"""`regcli batch` in one process: the list, the reports, resuming, and the manual's recipes."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import threading
import time
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import regcli
from helpers import COMMAND, ROOT, TRUTH, cli, miss, pair
from regcli.backends.unpaired.cpu import NumbaScans
from regcli.bench.scenes import terrain
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3
from regcli.io.clouds import read_cloud, write_cloud
from regcli.jobs import processes
from regcli.jobs.batch import answer, clouds, lines, local
from regcli.jobs.batch.run import run
from regcli.report import document


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        for name, points in zip("st", pair(seed, wrong=0.1), strict=True):
            np.save(f"{name}{seed}.npy", points)
    Path("list").write_text("".join(f"s{seed}.npy t{seed}.npy\n" for seed in range(4)))


def batch(*rows, defaults=None, **keywords):
    if rows:
        texts = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        Path("list").write_text("".join(text + "\n" for text in texts))
    reports = []
    tally = run("list", defaults or {}, lambda report, _: reports.append(report), **keywords)
    return reports, tally.exit_code


def stored(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def parsed(data):
    return list(lines.read_lines(io.BytesIO(data), {}))


FIRST = {"source": "s0.npy", "target": "t0.npy"}


def test_a_report_is_that_of_align_and_a_line_overrides_the_flags():
    (plain, own), code = batch(
        "s0.npy t0.npy", FIRST | {"loss": "cauchy", "max-iters": 7}, defaults={"loss": "gm"}
    )
    assert code == 0
    for report, options in ((plain, {"loss": "gm"}), (own, {"loss": "cauchy", "max_iters": 7})):
        alone = document.as_dict(regcli.align("s0.npy", "t0.npy", **options))
        assert all(report[key] == alone[key] for key in alone if key != "timings")
        assert miss(Sim3.from_matrix(np.array(report["matrix"])), TRUTH, np.load("s0.npy")) < 0.01


def test_a_region_is_a_flag_and_a_key():
    box = [-99, -99, -99, 99, 99, 6]
    listed = ["s0.npy t0.npy", json.dumps(FIRST | {"range": [0, 99], "crop": box})]
    Path("list").write_text("\n".join(listed))
    done = cli("batch", "list", "--range", "0", "12")
    by_flag, by_keys = map(json.loads, done.stdout.splitlines())
    clouds = np.stack([np.load("s0.npy"), np.load("t0.npy")])
    assert by_flag["pairs"] == (np.linalg.norm(clouds, axis=2) <= 12).all(axis=0).sum()
    assert by_keys["pairs"] == (clouds[..., 2] <= 6).all(axis=0).sum()
    with pytest.raises(InputError, match="0 <= MIN <= MAX"):
        batch(defaults={"range": (5, 0)})


def test_every_option_of_align_is_a_key():
    assert {field.name for field in fields(Options)} <= set(lines.KEY_TYPES)


def test_a_bad_line_fails_alone():
    bad = [
        ("s0.npy", "found 1 word"),
        ("s0.npy 't0.npy", "quotation"),
        ("s0.npy gone.npy", "gone.npy: no such file"),
        ("- t0.npy", "standard input"),
        ('{"source": "s0.npy"', "not valid JSON"),
        ('{"seed": 1, "seed": 2}', "twice"),
        ({"source": "s0.npy"}, 'no "target"'),
        (FIRST | {"modle": "se3"}, 'did you mean "model"'),
        (FIRST | {"model": "affine"}, "choose from"),
        (FIRST | {"yaw_only": "false"}, "true or false"),
        (FIRST | {"weights": 0}, "a string"),
        (FIRST | {"init": [[1, 2], [3]]}, "array of numbers"),
        (FIRST | {"init": [[1, 2], [3, 4]]}, "--init"),
        (FIRST | {"aligned": "s0.npy"}, "never overwritten"),
        (FIRST | {"output": "list"}, "list or its results"),
        (FIRST | {"output": "out"}, "list or its results"),
        (FIRST | {"output": "/dev/stdout"}, "batch's own"),
    ]
    rows = ["# a note", "", *(row for row, _ in bad), FIRST | {"id": "last"}]
    reports, code = batch(*rows, output="out")
    assert code == 2
    assert [report["line"] for report in stored("out")] == list(range(3, len(bad) + 4))
    for report, (_, words) in zip(reports, bad, strict=False):
        assert (report["status"], report["exit_code"], report["matrix"]) == ("failed", 2, None)
        assert words in report["reason"] and report.keys() == reports[-1].keys()
    assert (reports[-1]["status"], reports[-1]["id"]) == ("ok", "last")


def test_a_refusal_gives_no_matrix_and_exit_3():
    (refused, good), code = batch("s0.npy t1.npy", FIRST, defaults={"pairing": "rows"})
    assert (code, refused["exit_code"], refused["matrix"], good["status"]) == (3, 3, None, "ok")


names = st.text(" \t\r'\"\\#{}$*~-:aé雲", min_size=1).map(lambda name: name + ".ply")


@given(names.filter(lambda name: not name.startswith("-:")), st.sampled_from([b"", b"\n", b"\r\n"]))
def test_any_name_survives_either_form(name, ending):
    keywords = {"source": name, "target": name}
    for text in (shlex.join([name, name]), json.dumps(keywords, ensure_ascii=False)):
        data = b"\xef\xbb\xbf" + text.encode() + ending
        assert [line.keywords for line in parsed(data)] == [keywords]


values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.just("?"), st.lists
)


@given(st.sampled_from(sorted(set(lines.KEY_TYPES) - set(lines.OUTPUT_KEYS))), values)
def test_no_value_is_taken_for_a_bug(key, value):
    (line,) = parsed(json.dumps({"source": "gone", "target": "gone", key: value}).encode())
    assert answer.answer(line)["exit_code"] == 2


def test_the_next_pair_is_read_while_this_one_is_computed(monkeypatch):
    read = threading.Event()
    align = answer.align

    def reading(path, *rest):
        if path == "t1.npy":
            read.set()
        return read_cloud(path, *rest)

    def aligning(**keywords):
        assert read.wait(30) and isinstance(keywords["source"], Cloud)
        return align(**keywords)

    monkeypatch.setattr(clouds, "read_cloud", reading)
    monkeypatch.setattr(answer, "align", aligning)
    assert batch()[1] == 0


@pytest.fixture
def answered_here(monkeypatch):
    """The numbers of the lines that no worker takes, with two workers for four lines or more."""
    monkeypatch.setenv("REGCLI_THREADS", "2")
    monkeypatch.setattr(local, "_WORTH_STARTING", 4)
    numbers = []

    def answering(line):
        numbers.append(line.number)
        time.sleep(0.2)  # while the other lines are read
        return answer.answer(line)

    monkeypatch.setattr(local, "answer", answering)
    return numbers


def without_times(reports):
    return [report | {"timings": None} for report in reports]


def test_small_pairs_run_in_workers_with_the_same_results(answered_here, monkeypatch):
    rows = [*(f"s{k % 4}.npy t{k % 4}.npy" for k in range(8)), "s0.npy t1.npy", "s0.npy list"]
    shared, code = batch(*rows, FIRST | {"output": "T.txt"})
    assert (answered_here, code) == ([1, 11], 2)
    monkeypatch.setenv("REGCLI_THREADS", "1")
    np.testing.assert_equal(without_times(shared), without_times(batch()[0]))


def test_the_lines_of_workers_that_die_are_answered_here(answered_here, monkeypatch):
    monkeypatch.setattr(processes, "_PROGRAM", "raise SystemExit({})")
    reports, code = batch(*["s0.npy t0.npy"] * 6)
    assert (code, len(reports), answered_here) == (0, 6, [1, 2, 3, 4, 5, 6])


@pytest.fixture
def described(monkeypatch):
    """The size of each surface that the CPU describes."""
    monkeypatch.setattr(clouds, "_TICK_NANOSECONDS", (0, 0))
    sizes, describe = [], NumbaScans.describe
    monkeypatch.setattr(
        NumbaScans, "describe", lambda self, one: sizes.append(len(one)) or describe(self, one)
    )
    return sizes


def test_a_map_is_described_once_and_each_result_is_that_of_align(described):
    np.save("map.npy", terrain(60_000, 0, size=(2, 2)))
    for k in range(3):
        scan = terrain(60_000, k + 1, size=(2, 2))
        np.save(f"{k}.npy", scan[(np.abs(scan[:, :2] - 0.6 - 0.4 * k) < 0.4).all(axis=1)] + k)
    reports, code = batch(*(f"{k}.npy map.npy" for k in (0, 1, 2, 0)), defaults={"device": "cpu"})
    assert code == 0 and len(described) == 4
    for report in reports:
        alone = document.as_dict(regcli.align(report["source"], "map.npy", device="cpu"))
        np.testing.assert_equal(*without_times([report, report | alone]))


def test_a_changed_file_is_read_again(described):
    cache, (line,) = clouds.CloudCache(1 << 30), parsed(b"s0.npy t0.npy")
    first, second = cache.fill_in(line), cache.fill_in(line)
    assert second.keywords["source"] is first.keywords["source"]
    before = os.stat("s0.npy")
    time.sleep(0.02)
    np.save("s0.npy", np.load("s1.npy"))
    os.utime("s0.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    third = cache.fill_in(line)
    assert third.keywords["source"] is not first.keywords["source"]
    assert third.keywords["target"] is first.keywords["target"]


def test_a_file_that_could_change_unseen_is_not_kept(monkeypatch):
    monkeypatch.setattr(clouds, "_TICK_NANOSECONDS", (10**12, 10**12))
    cache, (line,) = clouds.CloudCache(1 << 30), parsed(b"s0.npy t0.npy")
    assert cache.fill_in(line).keywords["source"] is not cache.fill_in(line).keywords["source"]


def test_a_full_cache_keeps_only_the_last_line(described):
    cache, (one, other) = clouds.CloudCache(1), parsed(b"s0.npy t0.npy\ns1.npy t0.npy")
    first = cache.fill_in(one)
    cache.fill_in(other)
    cache.trim()
    again = cache.fill_in(one)
    assert again.keywords["source"] is not first.keywords["source"]
    assert again.keywords["target"] is first.keywords["target"]


def test_a_line_sees_what_an_earlier_one_wrote():
    shutil.copy("s0.npy", "moved.npy")
    (_, second), code = batch(FIRST | {"aligned": "moved.npy"}, "moved.npy t0.npy")
    assert code == 0 and np.allclose(second["matrix"], np.eye(4), atol=1e-3)
    assert "existed before this batch, but is also an output of line 1" in second["warnings"][0]
    (_, second), _ = batch(FIRST | {"aligned": "new.npy"}, "new.npy t0.npy")
    assert not any("new.npy" in warning for warning in second["warnings"])


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    ("outputs", "owner"),
    [
        ({"aligned": "s0.npy"}, "an input"),
        ({"residuals": "./t0.npy"}, "an input"),
        ({"aligned": "link.npy"}, "an input"),
        ({"output": "weights.npz"}, "an input"),
        ({"aligned": "moved.npy"}, "an output"),
        ({"output": "moved.npy"}, "an output"),
    ],
)
def test_a_line_never_overwrites_the_files_of_an_earlier_one(outputs, owner, resume):
    os.symlink("s0.npy", "link.npy")
    np.savez("weights.npz", w=np.ones(400))
    first = FIRST | {"aligned": "moved.npy", "weights": "weights.npz:w"}
    batch(first, output="out")
    before = {path: path.read_bytes() for path in Path().glob("*.np?")}
    second = {"source": "s1.npy", "target": "t1.npy"} | outputs
    keywords = {"output": "out", "resume": True} if resume else {}
    (*_, refused, last), code = batch(first, second, "s2.npy t2.npy", **keywords)
    assert (code, last["status"]) == (2, "ok")
    assert f"this is also {owner} of line 1" in refused["reason"]
    assert {path: path.read_bytes() for path in before} == before


def test_lines_may_share_an_output_that_is_no_file():
    assert batch(FIRST | {"report": os.devnull}, FIRST | {"report": os.devnull})[1] == 0


def test_a_line_is_answered_before_the_next_is_sent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "batch", "-"], text=True, **pipes) as process:
        for text, status in (
            ("s0.npy t0.npy", "ok"),
            ("nonsense", "failed"),
            ("s1.npy t1.npy", "ok"),
        ):
            print(text, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["status"] == status
        rest, said = process.communicate()
    assert (rest, process.returncode) == ("", 2) and "line 2:" in said and "2 ok, 1 failed" in said


def test_resume_after_a_kill_loses_and_repeats_nothing():
    os.mkfifo("gate.npy")
    Path("list").write_text("s0.npy t0.npy\nbad\ns1.npy t1.npy\ngate.npy t2.npy\ns3.npy t3.npy\n")
    with (
        subprocess.Popen([*COMMAND, "batch", "list", "-o", "out", "--resume"]) as process,
        open("gate.npy", "wb"),
    ):
        try:  # it is now inside line 4
            with pytest.raises(InputError, match="another batch is writing"):
                batch(output="out", resume=True)
        finally:
            process.kill()
            process.wait()
    before = Path("out").read_bytes()
    assert len(before.splitlines()) == 3
    os.replace("s2.npy", "gate.npy")
    done = cli("batch", "list", "-o", "out", "--resume", "--json")
    assert done.returncode == 2 and "4 ok, 1 failed (3 from the earlier run)" in done.stderr
    assert Path("out").read_bytes() == before + done.stdout.encode()
    assert [(r["line"], r["matrix"]) for r in stored("out")] == [
        (r["line"], r["matrix"]) for r in batch()[0]
    ]


def test_resume_from_a_cut_anywhere():
    whole = [report["matrix"] for report in batch(output="out")[0]]
    data = Path("out").read_bytes()
    end = data.index(b"\n")
    cuts = [0, 1, end, end + 1, end + 5, len(data) - 1, len(data)]
    cuts += np.random.default_rng(0).integers(0, len(data), 4).tolist()
    for left in [*(data[:cut] for cut in cuts), data[: end + 1] + bytes(99)]:
        Path("out").write_bytes(left)
        assert len(batch(output="out", resume=True)[0]) == 4 - left.count(b"\n")
        assert [report["matrix"] for report in stored("out")] == whole


def test_the_digests_are_those_that_version_0_1_0_stored():
    flags = shlex.split("--model sim3 --loss huber --max-iters 7 --delta 0.5 --device cpu")
    Path("list").write_text("gone.npy t0.npy\n")
    digests = [json.loads(cli("batch", "list", *given).stdout)["digest"] for given in ([], flags)]
    assert digests == ["c71df26b41c85eb1", "2cd71c4d12f35437"]


def test_a_file_from_elsewhere_is_refused_and_kept():
    batch("s0.npy t0.npy", "s1.npy t1.npy", output="out")
    ours = Path("out").read_bytes() + b'{"sch'
    for content, rows, keywords, words in (
        (ours, ["s0.npy t0.npy", "s2.npy t2.npy"], {}, "line 2 belongs to another list"),
        (ours, ["s0.npy t0.npy"], {}, "another list"),
        (ours, ["s0.npy t0.npy", "s1.npy t1.npy"], {"defaults": {"model": "se3"}}, "other flags"),
        (ours, [], {"resume": False}, "add --resume"),
        (b"notes with no newline", [], {}, "not a report"),
        (Path("s0.npy").read_bytes(), [], {}, "not a report"),
    ):
        Path("out").write_bytes(content)
        with pytest.raises(InputError, match=words):
            batch(*rows, **{"output": "out", "resume": True} | keywords)
        assert Path("out").read_bytes() == content


@pytest.mark.parametrize(
    ("listing", "defaults", "keywords", "words"),
    [
        ("gone", {}, {}, "no such file"),
        ("s0.npy", {}, {}, "not a list"),
        ("list", {"model": "affine"}, {}, "--model"),
        ("list", {"device": "tpu"}, {}, "--device"),
        ("list", {}, {"resume": True}, "-o FILE"),
        ("list", {}, {"output": "list", "resume": True}, "also an input"),
        ("list", {}, {"workers": 1, "scheduler": "unused"}, "one or the other"),
        ("list", {}, {"scheduler": "tcp://127.0.0.1:port"}, "give an address"),
    ],
)
def test_bad_usage_is_refused_before_any_work(listing, defaults, keywords, words):
    with pytest.raises(InputError, match=words):
        run(listing, defaults, lambda *_: pytest.fail("a line was run"), **keywords)


@pytest.mark.skipif(not (shutil.which("jq") and shutil.which("bash")), reason="needs jq and bash")
def test_the_manuals_recipes():
    source, target = pair()
    os.mkdir("scans")
    for name, points in (
        ("scans/0.ply", target),
        ("scans/1 it's.ply", source),
        ("map.ply", target),
    ):
        write_cloud(name, Cloud(points))
    Path("scans/2.ply").touch()
    recipes = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/batch.md").read_text(), re.DOTALL)
    assert len(recipes) == 4

    def shell(*blocks):
        script = f'set -eo pipefail\nregcli() {{ {shlex.join(COMMAND)} "$@"; }}\n' + "".join(blocks)
        done = subprocess.run(
            ["bash", "-c", script], capture_output=True, text=True, check=False, timeout=100
        )
        assert done.returncode == 0, done.stderr

    shell(*recipes[:2])
    assert [report["status"] for report in stored("results.jsonl")] == ["ok", "failed"]
    name, onto, scale, _ = Path("table.tsv").read_text().split("\t")
    assert (name, onto) == ("scans/1 it's.ply", "scans/0.ply")
    assert float(scale) == pytest.approx(TRUTH.scale, rel=1e-3)
    assert np.abs(read_cloud("moved.ply").points - target).max() < 0.02
    write_cloud("scans/2.ply", Cloud(target))
    shell(*recipes[2:])
    assert [(report["id"], report["status"]) for report in stored("retried.jsonl")] == [(2, "ok")]
    statuses = Path("statuses.txt").read_text()
    assert statuses == "scans/0.ply: ok\nscans/1 it's.ply: ok\nscans/2.ply: ok\n"
