"""Unordered scans, from their files to their poses."""

import numpy as np
import pytest

from helpers import miss
from regcli.bench import scenes
from regcli.core.options import Options
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io.hints import Hints
from regcli.jobs.merge import proposals, workers
from regcli.jobs.merge.links import Attempt, ScanCache, Setup
from regcli.jobs.merge.multiway import MultiwayRegistration
from regcli.jobs.merge.plan import Plan

EYES = [(1.3, 3.6, 2.2), (1.0, 2.0, 2.1), (1.4, 2.5, 2.0), (0.7, 3.1, 1.9)]
OPTIONS = Options(model="se3", device="cpu").for_pairing("none")


def saved(folder, clouds):
    paths = tuple(str(folder / f"{k}.npy") for k in range(len(clouds)))
    for path, points in zip(paths, clouds, strict=True):
        np.save(path, points)
    return Setup("", paths, Hints(), OPTIONS)


def merge(setup, fresh_caches=False):
    """With `fresh_caches`, no task finds what an earlier one left, as on a new worker."""
    plan = Plan(setup.paths, OPTIONS, unordered=True, loops=1)

    def map_anew(setup, method, items):
        def run(item):
            return workers.run_here(lambda own, each: each(own, method, [item]), setup, id, print)

        return [run(item)[0] for item in items]

    def job(setup, map_scans):
        mapper = map_anew if fresh_caches else map_scans
        return MultiwayRegistration(plan, setup, mapper, Stages()).run()

    return workers.run_here(job, setup, id, print)


@pytest.fixture(scope="module")
def room():
    world, rays = scenes.World.random(0), scenes.camera(64, 48)
    scans = [world.scan(eye, rays, 0.1 * k, seed=k) for k, eye in enumerate(EYES)]
    return [points for points, _ in scans], [scans[0][1].inverse() @ pose for _, pose in scans]


def test_a_stray_first_scan_costs_the_others_nothing(room, tmp_path):
    clouds, truth = room
    line = np.outer(np.arange(500.0), [1, 2, 3])
    merged = merge(saved(tmp_path, [6 * scenes.terrain(1500, 0), *clouds, line]))
    assert merged.groups == [[0], [1, 2, 3, 4], [5]]
    assert max(map(miss, merged.group_poses[1:5], truth, clouds)) < 0.01
    refused = [link for link in merged.links if link.attempt.target == 0]
    assert refused and all(link.code and link.reason for link in refused)


def test_the_poses_do_not_depend_on_which_process_did_what(room, tmp_path):
    setup = saved(tmp_path, room[0][:3])
    one, many = merge(setup), merge(setup, fresh_caches=True)
    assert len(one.outcomes) == 3
    assert np.array_equal([p.matrix for p in one.poses], [p.matrix for p in many.poses])


def test_nor_on_whether_workers_took_the_pairs(room, tmp_path, monkeypatch):
    setup = saved(tmp_path, room[0])
    here = merge(setup)
    monkeypatch.setenv("REGCLI_THREADS", "2")
    for name in ("_FEWEST_WORKERS", "_WORTH_STARTING", "_WORTH_SHARING"):
        monkeypatch.setattr(workers, name, 1)
    monkeypatch.setattr(proposals, "propose", None)  # which only the workers still have
    assert np.array_equal([p.matrix for p in here.poses], [p.matrix for p in merge(setup).poses])


def test_a_judged_pose_that_fine_registration_leaves_is_refused(room, tmp_path):
    clouds, truth = room
    starts = truth[1], Sim3(translation=np.array([1.5, 0, 0])) @ truth[1]
    attempts = [Attempt(1, 0, "bridge", start, confidence=0.9) for start in starts]
    kept, left = workers.run_here(
        lambda setup, map_scans: map_scans(setup, ScanCache.register, attempts),
        saved(tmp_path, clouds[:2]),
        id,
        print,
    )
    assert kept.confidence == 0.9 and miss(kept.transform, truth[1], clouds[1]) < 0.02
    assert left.transform is None and left.reason
