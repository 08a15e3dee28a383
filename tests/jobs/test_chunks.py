import json
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chunk_runs import KITCHEN, Planted, centres, compare, infer, kitchen, room, save, solve
from helpers import cli
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.io.clouds import read_cloud
from regcli.jobs.chunks import files, inputs
from regcli.jobs.chunks.run import ChunksJob, run_chunks

ROOM = room()
LOOP = (12, 15, 0, 3)
UNALIGNED = "_tmp_results_unaligned"


@pytest.mark.parametrize("npz", [False, True])
@pytest.mark.parametrize("layout", ["da3", "vggt"])
def test_every_form_gives_the_true_cameras_and_cloud(tmp_path, layout, npz):
    run = Planted(ROOM, size=7, loops=[LOOP], noise=0)
    found = solve(run.write(tmp_path / "run", layout, npz=npz))
    assert (found.reason, found.warnings) == (None, [])
    assert (found.layout, found.loops[0].status) == (layout, "used")
    assert run.error(centres(found)) < 1e-4
    for pose, truth in zip(found.camera_poses(), ROOM.cameras, strict=True):
        np.testing.assert_allclose(run.to_truth.rotation @ pose.linear, truth.rotation, atol=1e-5)
    assert files.write_cloud(tmp_path, found, 1.0, 0.0) == ROOM.depths.size  # each frame once
    cloud = read_cloud(tmp_path / "merged.ply")
    points = run.to_truth.apply(cloud.points).reshape(*ROOM.depths.shape, 3)
    depths = [
        camera.inverse().apply(frame)[..., 2]
        for camera, frame in zip(ROOM.cameras, points, strict=True)
    ]
    np.testing.assert_allclose(depths, ROOM.depths, atol=1e-3)
    assert cloud.fields["red"][:: ROOM.depths[0].size].tolist() == list(range(15))
    assert set(cloud.fields["blue"]) == {200}


@settings(max_examples=8)
@given(
    st.integers(0, 99),
    st.integers(1, 4),
    st.integers(2, 6),
    st.sampled_from([1e-3, 1.0, 1e3]),
    st.booleans(),
)
def test_any_chunking_and_unit(tmp_path_factory, seed, overlap, stride, unit, images):
    cameras = [Sim3(1.0, camera.rotation, unit * camera.translation) for camera in ROOM.cameras]
    video = ROOM._replace(depths=unit * ROOM.depths, cameras=cameras)
    run = Planted(video, seed, overlap + stride, overlap, noise=1e-3)
    without = () if images else ("processed_images",)
    found = solve(run.write(tmp_path_factory.mktemp("run"), without=without))
    assert (found.reason, found.overlap) == (None, overlap)
    assert found.overlap_from == ("the images" if images else "the depths")
    assert run.error(centres(found)) < 0.01 * unit


def test_chunks_are_ordered_by_number_and_only_two_are_held(tmp_path, monkeypatch):
    run = Planted(ROOM, size=2, overlap=1, loops=[(13, 15, 0, 2)], noise=0)
    alive = weakref.WeakSet()
    counts = []
    make_chunk = inputs.Chunk

    def counted(*fields):
        chunk = make_chunk(*fields)
        alive.add(chunk)
        counts.append(len(alive))
        return chunk

    monkeypatch.setattr(inputs, "Chunk", counted)
    found = solve(run.write(tmp_path / "run"))
    files.write_cloud(tmp_path, found, 0.5, 0.75)
    assert (len(found.spans), max(counts), len(alive)) == (14, 2, 0)
    assert run.error(centres(found)) < 1e-3


def bend(chunk, frames, by):
    """Moves some frames of a chunk rigidly, as a network that drifts or mistakes a place does."""
    chunk["points"][frames] = by.apply(chunk["points"][frames])
    chunk["cameras"][frames] = by.matrix @ chunk["cameras"][frames]


def test_a_loop_spreads_drift_and_a_false_one_changes_nothing(tmp_path):
    run = Planted(ROOM, noise=1e-3)
    for chunk, planted in zip(run.chunks[1:], run.starts[1:], strict=True):
        to_chunk = Sim3.from_matrix(chunk["cameras"][0]) @ ROOM.cameras[planted].inverse()
        bend(chunk, np.s_[3:], Sim3(translation=to_chunk.rotation @ [0, 0, 0.02]))
    run.loops[LOOP] = infer(ROOM, [12, 13, 14, 0, 1, 2], np.random.default_rng(1), 1e-3)
    closed = centres(solve(run.write(tmp_path)))
    assert run.error(closed) < 0.6 * run.error(centres(solve(tmp_path, loops=False)))
    run.loops[0, 2, 9, 11] = false = infer(ROOM, [0, 1, 9, 10], np.random.default_rng(2), 1e-3)
    bend(false, np.s_[2:], Sim3(1.0, rotation_about([0, 1, 0]), np.ones(3)))
    run.loops[0, 2, 6, 8] = infer(ROOM, [3, 4, 6, 7], np.random.default_rng(3), 1e-3)
    run.loops[0, 2, 6, 8]["conf"][:2] = 0
    run.loops[0, 1, 2, 3] = infer(ROOM, [0, 2], np.random.default_rng(4))
    found = solve(run.write(tmp_path))
    assert [loop.status for loop in found.loops] == ["unused", "failed", "dropped", "used"]
    assert found.reason is None
    assert len(found.warnings) == 2
    np.testing.assert_allclose(centres(found), closed, atol=1e-4)
    assert solve(tmp_path, tolerance=100).loops[2].status == "used"


def test_a_noisy_chunk_stands_out(tmp_path):
    run = Planted(ROOM, noise=0.002)
    run.chunks[2] = infer(ROOM, list(range(6, 12)), np.random.default_rng(0), noise=0.03)
    found = solve(run.write(tmp_path))
    assert [seam.status for seam in found.seams] == ["ok", "suspect", "suspect"]
    assert found.suspects == [2]


def test_warped_seams_share_one_warning(tmp_path):
    run = Planted(ROOM, noise=0.002)
    for chunk in run.chunks[1::2]:
        chunk["points"][..., 0] *= 1.1
    found = solve(run.write(tmp_path, "vggt"))
    (warning,) = found.warnings
    assert found.reason is None and "3 of 3 seams leave a smooth warp" in warning


def test_masked_and_doubted_pixels_are_left_out(tmp_path):
    run = Planted(ROOM, size=9, noise=0)
    run.chunks[0]["mask"] = np.ones((9, 24, 32), bool)
    run.chunks[0]["mask"][:, :14] = False
    run.chunks[1]["points"][:, :14] += 1  # a majority that agrees on a wrong answer
    run.chunks[1]["conf"][:, 14] = 0.01
    found = solve(run.write(tmp_path, "vggt"))
    assert found.seams[0].fit.result.pairs == 3 * 9 * 32
    assert run.error(centres(found)) < 1e-4


def test_cameras_that_do_not_follow_the_points_are_named(tmp_path):
    run = Planted(ROOM, size=9)
    run.chunks[1]["cameras"][:, :3, 3] += 2
    assert "the shared cameras lie" in solve(run.write(tmp_path, "vggt")).warnings[-1]


def test_the_overlap_is_stated_where_the_frames_cannot_show_it(tmp_path):
    still = ROOM._replace(
        depths=ROOM.depths[[0] * 9], cameras=ROOM.cameras[:2] + ROOM.cameras[:1] * 7
    )
    Planted(still).write(tmp_path, without=("processed_images",))
    with pytest.raises(InputError, match="give --overlap N"):
        solve(tmp_path)
    (tmp_path / "base_config.yaml").write_text("Model:\n  chunk_size: 6\n  overlap: 3 # frames\n")
    assert solve(tmp_path).overlap == 3
    with pytest.raises(InputError, match="too few to share 6"):
        solve(tmp_path, overlap=6)


def test_bad_input_is_named(tmp_path):
    def refused(match, folder=tmp_path, **options):
        with pytest.raises(InputError, match=match):
            solve(folder, **options)

    refused("no such folder", tmp_path / "absent")
    refused("delete_temp_files: False")
    run = Planted(ROOM)
    run.write(tmp_path)
    second = tmp_path / UNALIGNED / "chunk_1"
    assert len(solve(tmp_path / UNALIGNED).spans) == 4
    refused("--overlap says that chunks share 2 frames.*give --overlap 3", overlap=2)
    for name, complaint in (
        ("loop_0_3_14_17", "no chunk holds frames 14 to 16"),
        ("loop_0_2_12_14", "name says 4"),
    ):
        save(tmp_path / name, run.chunks[0], "da3")
        refused(complaint)
        (tmp_path / f"{name}.npy").unlink()
    for change, complaint in (
        ({"conf": np.ones((6, 2, 2))}, r"chunk_1.npy: 'conf' has shape \(6, 2, 2\)"),
        ({"conf": None}, "no array 'conf'"),
        ({"conf": "text"}, "not an array of numbers"),
        ({"intrinsics": np.zeros((6, 3, 3))}, "focal length"),
        ({"cameras": np.array([np.diag([1.0, 1, -1, 1])] * 6)}, "camera of frame 0.*reflection"),
        (
            {key: run.chunks[1][key][:, :9] for key in ("depth", "conf", "images")},
            "cannot be paired",
        ),
    ):
        save(second, run.chunks[1] | change, "da3")
        refused(complaint)
    np.save(second, np.zeros(3))
    refused("not named arrays")
    second.with_suffix(".npy").unlink()
    refused("chunk_1 is missing")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["da3", "vggt"])
def test_the_gpu_agrees_with_the_cpu(tmp_path, layout):
    folder = Planted(ROOM, loops=[LOOP], sky=0.05).write(tmp_path / "run", layout)
    cpu = solve(folder)
    gpu = solve(folder, "cuda")
    assert (gpu.reason, gpu.loops[0].status) == (None, "used")
    assert {seam.fit.result.backend for seam in gpu.seams} == {"triton"}
    np.testing.assert_allclose(centres(gpu), centres(cpu), rtol=0, atol=1e-3)


def test_the_command(tmp_path):
    run = Planted(ROOM, loops=[LOOP])
    folder = run.write(tmp_path / "run")
    out = tmp_path / "new" / "[red]out"
    done = cli("chunks", folder, "-o", out, "--sample", "0.2")
    assert done.returncode == 0, done.stderr
    report = json.loads((out / "report.json").read_text())
    assert (report["schema"], report["status"]) == (1, "ok")
    assert (report["frames"], len(report["seams"])) == (15, 3)
    printed = np.loadtxt(done.stdout.splitlines()).reshape(-1, 4, 4)
    np.testing.assert_array_equal(printed, report["poses"])
    assert run.error(np.loadtxt(out / "camera_poses.txt")[:, 3:12:4]) < 0.02
    intrinsics = np.loadtxt(out / "intrinsic.txt")
    np.testing.assert_allclose(intrinsics, [[25.6, 28.8, 16, 12]] * 15, rtol=1e-6)
    assert len(read_cloud(out / "merged.ply")) == report["points"]
    assert report["points"] == pytest.approx(0.15 * ROOM.depths.size, rel=0.1)
    assert all(text in done.stderr for text in ("2-3", "1 used", "[red]out"))
    refused = cli("chunks", folder, "-o", folder)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)


def test_a_broken_chunk_is_refused(tmp_path):
    run = Planted(ROOM)
    out = tmp_path / "out"
    np.random.default_rng(0).shuffle(run.chunks[2]["points"].reshape(-1, 3))
    folder = run.write(tmp_path / "run", "vggt")
    done = cli("chunks", folder, "-o", out, "--json", "-q", "--device", "numpy")
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], report["poses"]) == (3, "failed", None)
    assert [seam["status"] for seam in report["seams"]] == ["ok", "failed", "failed"]
    assert "chunk_2.npy" in done.stderr
    assert [file.name for file in out.iterdir()] == ["report.json"]


def test_a_forced_job_writes_its_best_attempt_and_names_the_cause(tmp_path, capsys):
    folder = Planted(ROOM).write(tmp_path / "run")
    rigid = Options(model="se3", device="numpy")  # each chunk has a scale of its own
    done = run_chunks(ChunksJob(str(folder), str(tmp_path / "out"), rigid, force=True))
    fit = next(seam.fit for seam in done.realigned.seams if seam.status == "failed")
    refusal = done.realigned.refusal
    assert refusal.code == "failed_seam"
    assert refusal.cause.endswith(fit.result.refusal.cause)
    assert fit.result.refusal.advice not in done.report["reason"]
    assert sorted(done.written) == sorted(file.name for file in (tmp_path / "out").iterdir())
    assert set(done.written) == set(files.NAMES)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "flags", [{"sample": 1.5}, {"min_conf": float("nan")}, {"loop_tolerance": 0.0}]
)
def test_a_job_checks_its_numbers(flags):
    (name,) = flags
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} must be"):
        ChunksJob("run", "out", **flags)


@pytest.mark.skipif(
    not KITCHEN.is_dir(), reason="needs the kitchen's depth images in REGCLI_SHARED"
)
@pytest.mark.parametrize(("sky", "seeds", "share"), [(0.0, 4, 1.0), (0.05, 1, 0.05)])
def test_real_depth_against_da3(tmp_path, sky, seeds, share):
    theirs, *ours = compare(kitchen(), range(seeds), tmp_path, sky=sky, loops=[(18, 21, 0, 3)])
    assert max(ours) <= share * theirs
