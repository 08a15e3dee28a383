"""Order statistics of distances, on the host and in kernels, against a full sort."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regcli.backends.distances import DeviceDistances, Distances, HostDistances


def launch_every_kernel(device, monkeypatch):
    for dtype in ("f4", "f8"):
        DeviceDistances(device, device.upload(np.ones(3, dtype))).count_below(np.ones(1, dtype))


def assert_exact(make, count, dtype):
    rng = np.random.default_rng(count)
    values = (10 ** rng.uniform(-20, 15, count)).astype(dtype)
    values[1::5], values[2::9], values[3::7] = np.nan, 0, 1.5
    scaled = values * np.dtype(dtype).type(0.3)
    known = np.sort(scaled[~np.isnan(scaled)]).astype(float)
    ranks = np.array([0, len(known) // 2, len(known) - 1])
    edges = np.r_[0, rng.choice(known, 20), np.inf].astype(dtype)

    found = make(values, 0.3)
    np.testing.assert_array_equal(found.host, scaled)
    np.testing.assert_array_equal(found.at_ranks(ranks), known[ranks])
    np.testing.assert_array_equal(found.count_below(edges), known.searchsorted(edges))
    assert found.totals == pytest.approx((len(known), known.sum(), known @ known, known[-1]), 1e-12)


def on(device, values, unit):
    return DeviceDistances(device, device.upload(values), unit)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("count", [1, 50, 300_001])
def test_on_the_host(count, dtype):
    assert_exact(HostDistances, count, dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_in_kernels(dtype, device):
    assert_exact(partial(on, device), 700, dtype)


@pytest.mark.gpu
@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_in_kernels_whose_programs_have_several_blocks(dtype, gpu):
    assert_exact(partial(on, gpu), 1_000_003, dtype)


@given(st.lists(st.floats(0, 1e150), min_size=1, max_size=20))
def test_radix_selection_finds_every_rank(values):
    found = Distances.at_ranks(HostDistances(np.abs(values)), np.arange(len(values)))
    assert found.tolist() == sorted(values)
