"""Numba and the real Triton kernels against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest

from helpers import TRUTH, miss, pair
from regcli.backends.paired import gpu as paired_gpu
from regcli.backends.paired.base import Pairs, State
from regcli.backends.paired.cpu import NumbaPairs
from regcli.backends.paired.gpu import TritonPairs
from regcli.backends.paired.reference import NumpyPairs
from regcli.core.losses import LOSSES
from regcli.core.procrustes import RIGID, Model
from regcli.core.sim3 import Sim3, rotation_about
from regcli.registration.paired.irls import irls
from regcli.registration.residuals import summarise
from regcli_kernels import layout


@pytest.fixture(params=["numba", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "numba":
        return NumbaPairs
    device = request.getfixturevalue(request.param)
    return lambda pairs: TritonPairs(pairs, device)


def messy(count=1301, dtype="f4", weighted=True):
    """Pairs with outliers, in which rows 200 to 206 are each left out for some cause."""
    source, target = pair(1, count, wrong=0.1, noise=0.02)
    weights = np.random.default_rng(2).uniform(0.1, 2, count)
    source[200] = np.nan
    target[201, 1] = np.inf
    target[202] = 0
    source[203] = 0
    weights[204] = 0
    weights[205] = np.nan
    source[206] = np.finfo("f4").max
    weights = weights.astype(dtype) if weighted else None
    return Pairs(source.astype(dtype), target.astype(dtype), weights)


def fit(backend, loss="huber", model=Model(), refits=2, start=None, tolerance=0.0):  # noqa: B008
    return irls(backend, start, LOSSES[loss], 2.0, model, refits, tolerance)


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_matches_the_reference(backend, loss):
    found = fit(backend(messy()), loss)
    expected = fit(NumpyPairs(messy()), loss)
    np.testing.assert_allclose(found.values, expected.values, 1e-11, 1e-11)


def test_every_loss_has_a_code_of_its_own():
    assert sorted(loss.code for loss in LOSSES.values()) == list(layout.LOSS_CODES)


@pytest.mark.parametrize("code", [-1, len(layout.LOSS_CODES)])
def test_a_loss_with_an_unknown_code_cannot_be_made(code):
    with pytest.raises(ValueError, match=f"no loss with the code {code}"):
        replace(LOSSES["cauchy"], code=code)


def test_a_listed_loss_whose_kernel_lacks_a_formula_gives_nan(backend, monkeypatch):
    code = len(layout.LOSS_CODES)
    monkeypatch.setattr(layout, "LOSS_CODES", range(code + 1))
    loss = replace(LOSSES["cauchy"], code=code)
    state = irls(backend(messy()), State.at(TRUTH, np.zeros(3)), loss, 2.0, Model(), 2, 0.0)
    assert state.status == layout.STALLED
    assert np.isnan(state.first_weight)


@pytest.mark.parametrize(
    "model",
    [
        RIGID,
        Model(umeyama=True),
        Model(0.5, 1.1),
        Model(up=0),
        Model(1, 1, up=1),
        Model(umeyama=True, up=2),
    ],
)
def test_every_model_matches_the_reference(backend, model):
    pairs = messy(dtype="f8", weighted=False)
    found = fit(backend(pairs), model=model, refits=1)
    expected = fit(NumpyPairs(pairs), model=model, refits=1)
    np.testing.assert_allclose(found.values, expected.values, 1e-11, 1e-11)


@pytest.mark.parametrize(
    "shape", [(1, 1, 0), (1, 1e-3, 1e-3), (1, 1, -1)], ids=["plane", "corridor", "mirror"]
)
@pytest.mark.parametrize("turn", [(0, 0, 0), (0, np.pi, 0), (2.0, 1.0, -1.5)])
def test_the_rotation_is_proper_and_best_on_hard_shapes(backend, shape, turn):
    points = pair(3, 100)[0]
    pairs = Pairs(points * np.abs(shape), Sim3(2.0, rotation_about(turn)).apply(points * shape))
    found = fit(backend(pairs), refits=0).transform
    assert np.linalg.det(found.rotation) == pytest.approx(1, abs=1e-12)
    assert miss(found, fit(NumpyPairs(pairs), refits=0).transform, pairs.source) < 1e-9


def test_map_coordinates_keep_their_digits(backend):
    source, target = pair(noise=0)
    utm = np.array([431e3, 5412e3, 300])
    found = fit(backend(Pairs(source + utm, target + utm)), refits=1).transform
    assert np.abs(found.apply(source + utm) - utm - target).max() < 1e-7


def test_a_fit_without_support_stalls_and_keeps_its_start(backend):
    start = State.at(Sim3(translation=np.full(3, 1e3)), np.zeros(3))
    state = fit(backend(messy()), "tukey", start=start)
    assert (state.status, state.steps) == (layout.STALLED, 0)
    np.testing.assert_array_equal(state.transform.matrix, start.transform.matrix)


def test_steps_after_convergence_do_nothing(backend):
    state = fit(backend(Pairs(*pair(noise=0))), refits=7, tolerance=1e-9)
    assert (state.status, state.steps) == (layout.CONVERGED, 2)


def test_the_first_fit_finds_rare_usable_rows(backend):
    source, target = pair(count=3000, noise=0)
    usable = np.isin(np.arange(3000), [5, 1001, 2999])
    found = fit(backend(Pairs(source + 1e6, target, usable * 1.0)), refits=0).transform
    assert np.abs(found.apply(source + 1e6) - target).max() < 1e-6


def test_statistics_are_those_of_the_residuals(backend):
    pairs = messy()
    solver = backend(messy())
    solver.begin(State.at(TRUTH, np.zeros(3)))
    statistics, causes = summarise(solver.tally, 0.1)
    assert causes.tolist() == [1294, 4, 2, 1, 0]
    used = np.r_[:200, 207:1301]
    expected = np.linalg.norm(TRUTH.apply(pairs.source[used]) - pairs.target[used], axis=1)
    figures = [
        np.sqrt(np.mean(expected**2)),
        expected.mean(),
        np.median(expected),
        np.percentile(expected, 95),
        expected.max(),
        0.1,
        np.mean(expected <= 0.1),
        np.sqrt(np.mean(expected[expected <= 0.1] ** 2)),
    ]
    np.testing.assert_allclose(list(vars(statistics).values())[:-1], figures, rtol=2e-7)
    counts, _ = np.histogram(expected.astype("f4"), statistics.histogram.edges)
    assert statistics.histogram.counts == counts.tolist()
    assert sum(statistics.histogram.counts) == len(expected)
    np.testing.assert_allclose(solver.residuals()[used], expected, rtol=2e-7)
    assert solver.residuals()[200:207].tolist() == [-1, -1, -2, -2, -3, -1, -1]


def test_float32_lanes_stay_within_a_millionth(device, monkeypatch):
    monkeypatch.setattr(paired_gpu, "SINGLE_FROM_ROWS", 0)
    found = fit(TritonPairs(messy(), device))
    expected = fit(NumpyPairs(messy()))
    assert 0 < miss(found.transform, expected.transform, pair()[0]) < 1e-6 * 20


def test_rows_are_gathered_from_device_memory(device):
    pairs = messy()
    rows = np.array([7, 1300, 0, 200, 7])
    solver = TritonPairs(Pairs(*map(device.upload, pairs.arrays)), device)
    for found, array in zip(solver.take(rows), pairs.arrays, strict=True):
        np.testing.assert_array_equal(found, array[rows])


def test_numba_reads_any_layout_and_ignores_the_thread_count(monkeypatch):
    source, target = pair(count=600_000, wrong=0.1)
    records = np.zeros(len(source), [("xyz", "f4", 3), ("rgb", "u1", 3)])
    records["xyz"] = source
    pairs = Pairs(records["xyz"], np.asfortranarray(target.astype(">f4")))
    states = []
    for threads in ("1", "3"):
        monkeypatch.setenv("REGCLI_THREADS", threads)
        states.append(fit(NumbaPairs(pairs), refits=1).values)
    assert states[0].tobytes() == states[1].tobytes()
    np.testing.assert_allclose(states[0], fit(NumpyPairs(pairs), refits=1).values, 1e-10, 1e-10)
