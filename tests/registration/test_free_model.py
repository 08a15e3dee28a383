"""Naming a scale that the flags forbid."""

from types import SimpleNamespace

import pytest

from regcli.backends.device import Device
from regcli.bench import scenes
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli.registration.unpaired import free_model
from regcli.registration.unpaired.hypotheses import Hypothesis
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Level, Scan
from regcli.registration.unpaired.register import to_local


@pytest.mark.parametrize(("scale", "named"), [(0.8, True), (0.66, False)])
def test_a_scale_at_which_icp_was_stopped_is_not_named(scale, named):
    points = scenes.terrain(8000, 0)
    points -= points.mean(axis=0)
    backend = Device(None).scans()
    source, target = Scan(backend, points), Scan(backend, scale * points)
    units = source.unit / target.unit
    rigid = Model(units, units)
    level = Level.of(source, target, units, COARSE_POINTS)
    best = Hypothesis(to_local(Sim3(1.1 * scale), source, target, Model()), level)
    refusal = free_model.by_icp(SimpleNamespace(fits=True, ranked=[best], model=rigid))
    assert f"scale of about {scale}" in refusal.cause if named else refusal is None
