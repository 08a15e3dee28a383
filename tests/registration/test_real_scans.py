"""Clouds without pairs on real scans with a known truth, where the shared data is present."""

import json

import numpy as np
import pytest

import regcli
from helpers import SHARED
from regcli import Sim3
from regcli.bench.scenes import random_pose

REAL = SHARED / "real"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KINDS = ["rgbd", "lidar", "object", "survey"]

pytestmark = pytest.mark.skipif(
    not (REAL / "cases.json").exists(), reason="needs the real scans in REGCLI_SHARED"
)


def first_case(kind):
    cases = json.loads((REAL / "cases.json").read_text())
    return next(case for case in cases if case["kind"] == kind)


def points_of(name):
    return regcli.read_cloud(REAL / name).points.astype(float)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_real_pair_aligns_from_a_random_pose(kind, device):
    case = first_case(kind)
    source, move = points_of(case["source"]), random_pose(1)
    result = regcli.align(move.apply(source), REAL / case["target"], device=device)
    found, truth = result.transform @ move, Sim3.from_matrix(case["truth"])
    centre = source.mean(axis=0)
    assert result.pairing == "none"
    assert (found @ truth.inverse()).degrees <= case["max_rot_deg"]
    assert np.linalg.norm(found.apply(centre) - truth.apply(centre)) <= case["max_trans"]


@pytest.mark.parametrize("device", DEVICES)
def test_real_scans_of_different_things_are_refused(device):
    room, statue = (points_of(first_case(kind)["source"]) for kind in ("rgbd", "object"))
    statue *= np.sqrt(room.var(axis=0).sum() / statue.var(axis=0).sum())
    with pytest.raises(regcli.AlignmentError) as raised:
        regcli.align(statue, room, device=device)
    assert raised.value.result.refusal.code == "no_match"


@pytest.mark.parametrize("device", DEVICES)
def test_a_buildings_edge_does_not_pass_for_a_rooms(device):
    cases = {case["scene"]: case for case in json.loads((REAL / "cases.json").read_text())}
    roof, room = points_of(cases["roof"]["source"]), points_of(cases["pcl_room"]["target"])
    roof *= np.sqrt(room.var(axis=0).sum() / roof.var(axis=0).sum())
    assert not regcli.align(roof, room, device=device, force=True).ok
