"""Spline evaluation on every backend, against SciPy's reference values and the definition."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import ROOT
from regcli.backends.device import Device
from regcli.companions.choices import SPLINE_OUTSIDE
from regcli.companions.spline import Splines, evaluate, evaluate_on, gpu
from regcli.companions.spline.inputs import Settings

GOLDEN = dict(np.load(ROOT / "tests" / "golden" / "spline.npz"))
CASES = ("linear", "cubic", "quintic", "jump")
ON_GPU = [
    pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu guided", "cuda", "cuda bare")
]


def golden(case, dtype="f8"):
    return [GOLDEN[f"{case}_{name}"].astype(dtype) for name in ("knots", "coeffs", "x")]


def launch_every_kernel(device, monkeypatch):
    for dtype, options, guided in (
        ("f4", Settings(), True),
        ("f8", Settings(1, "nan", True), False),
    ):
        knots, coeffs, x = golden("cubic", dtype)
        gpu.evaluate(device, knots, coeffs, x[:, 0], options, guided)


@pytest.fixture(params=["numpy", "numba", "torch", "interpreter", "interpreter guided", *ON_GPU])
def backend(request):
    """A function from host arrays to y and the segments."""
    name, _, variety = request.param.partition(" ")
    device = request.getfixturevalue(name) if name in ("interpreter", "gpu") else None

    def run(knots, coeffs, x, derivative=0, outside="extrapolate"):
        options = Settings(derivative, outside, True)
        if device:
            found = gpu.evaluate(
                device, np.atleast_2d(knots), coeffs, x.ravel(), options, bool(variety)
            )
            return [array.reshape(x.shape) for array in found]
        if name in ("numpy", "numba"):
            return evaluate(knots, coeffs, x, **options._asdict(), device=name)
        torch = pytest.importorskip("torch")
        tensors = [
            torch.tensor(array, device="cpu" if name == "torch" else "cuda")
            for array in (knots, coeffs, x)
        ]
        return [
            array.cpu().numpy()
            for array in evaluate(*tensors, **options._asdict(), check=not variety)
        ]

    return run


def by_definition(knots, coeffs, x, derivative, outside):
    y, segments = np.empty(x.shape), np.empty(x.shape, int)
    for at, query in np.ndenumerate(x.astype("f8")):
        t = (knots[at[0]] if knots.ndim == 2 else knots).astype("f8")
        j = segments[at] = np.clip(np.count_nonzero(t <= query) - 1, 0, len(t) - 2)
        within = query if outside == "extrapolate" else np.clip(query, t[0], t[-1])
        y[at] = np.polyval(np.polyder(coeffs[at[0], j].astype("f8"), derivative), within - t[j])
        if np.isnan(query) or (within != query and outside == "nan"):
            y[at] = np.nan
        elif within != query and derivative:
            y[at] = 0
    return y, segments


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-5), ("f8", 1e-12)])
def test_the_reference_values(backend, dtype, tolerance):
    for case in CASES:
        for name, options in (("y", ()), ("dy", (1,)), ("y_nan", (0, "nan"))):
            y, segment = backend(*golden(case, dtype), *options)
            assert (y.dtype, segment.dtype) == (dtype, "i4")
            np.testing.assert_allclose(
                y, GOLDEN[f"{case}_{name}"], rtol=tolerance, atol=tolerance, err_msg=case + name
            )


@pytest.mark.parametrize(
    ("derivative", "outside"), [(0, "clamp"), (2, "clamp"), (3, "nan"), (9, "extrapolate")]
)
def test_higher_derivatives_and_clamping(backend, derivative, outside):
    knots, coeffs, x = golden("cubic")
    y, segment = backend(knots, coeffs, x, derivative, outside)
    due, due_segment = by_definition(knots, coeffs, x, derivative, outside)
    np.testing.assert_allclose(y, due, rtol=1e-12, atol=1e-12)
    np.testing.assert_array_equal(segment, due_segment)


@pytest.mark.parametrize(
    ("splines", "queries", "count"),
    [(300, 1, 300), (50, 7, 9), (3, 200, 1000), (2, 600, 20), (2, 3, 2)],
)
def test_the_search_is_exact_on_any_spacing(backend, splines, queries, count):
    rng = np.random.default_rng(count)
    gaps = [np.ones(count), rng.exponential(1, count) + 0.01, np.geomspace(1e-9, 1e9, count)]
    coeffs = rng.normal(size=(splines, count - 1, 1)).astype("f4")
    mixed = np.array([gaps[row % 3].cumsum() * (1 + row % 5) for row in range(splines)])
    for knots in (mixed.astype("f4"), mixed[::-1].astype("f4"), mixed[1].astype("f4")):
        rows = np.broadcast_to(knots, mixed.shape)
        x = np.take_along_axis(rows, rng.integers(0, count, (splines, queries)), 1)
        x = np.nextafter(x, x * rng.integers(0, 3, x.shape).astype("f4"))
        x.flat[:4] = -np.inf, np.inf, np.nan, 3e38
        due = by_definition(knots, coeffs, np.clip(x, -1e38, 1e38), 0, "extrapolate")
        for found, expected in zip(backend(knots, coeffs, x), due, strict=True):
            np.testing.assert_array_equal(found, expected)


def test_a_knot_takes_the_segment_on_its_right_and_the_far_end_stays_in_its_own_spline(backend):
    knots, x = np.array([[0.0, 1, 2]] * 2), np.array([[1.0, 2, 3]] * 2)
    y, segment = backend(knots, np.array([[[1.0, 0], [2, 10]], [[0, 100], [3, 200]]]), x)
    assert y.tolist() == [[10, 12, 14], [200, 203, 206]]
    assert segment.tolist() == [[1, 1, 1]] * 2


def test_float64_queries_are_not_rounded_to_float32_tables(backend):
    y, segment = backend(
        np.array([0, 1, 2], "f4"), np.array([[[1, 0], [0, 7]]], "f4"), np.array([[1 - 1e-12]])
    )
    assert (y.item(), segment.item()) == (1 - 1e-12, 0)


@settings(max_examples=25)
@given(
    *(st.integers(1, most) for most in (5, 40, 13)),
    st.integers(0, 3),
    st.sampled_from(SPLINE_OUTSIDE),
    st.booleans(),
)
def test_any_degree_follows_the_definition(splines, segments, terms, derivative, outside, shared):
    rng = np.random.default_rng([splines, segments, terms])
    knots = rng.uniform(0.01, 1, segments + 1 if shared else (splines, segments + 1)).cumsum(-1)
    coeffs, x = (
        rng.normal(size=(splines, segments, terms)),
        rng.uniform(-1, knots.max() + 1, (splines, 9)),
    )
    due, due_segment = by_definition(knots, coeffs, x, derivative, outside)
    for device in ("numpy", "numba"):
        y, segment = evaluate(
            knots, coeffs, x, derivative, outside=outside, indices=True, device=device
        )
        np.testing.assert_allclose(y, due, rtol=1e-9, atol=1e-9)
        np.testing.assert_array_equal(segment, due_segment)


def test_knots_out_of_order_cannot_lead_outside_the_arrays(device):
    rng = np.random.default_rng(0)
    knots = rng.choice([np.nan, np.inf, -1, 0, 1, 2], (100, 40))
    knots[0] = np.linspace(-1, 2, 40)
    for guided in (False, True):
        options = Settings(indices=True)
        _, segment = gpu.evaluate(
            device, knots, np.ones((100, 39, 2)), rng.normal(size=100), options, guided
        )
        assert 0 <= segment.min() <= segment.max() <= 38


def test_shapes_of_queries(device):
    knots, coeffs, x = golden("cubic")
    splines = Splines(knots, coeffs)
    full = splines(np.tile(x[0], (6, 1)))
    for queries, due in (
        (x[:1], full),
        (x[0, 30], full[:, 30]),
        (x[:, :0], full[:, :0]),
        (x[:, 5], splines(x)[:, 5]),
    ):
        np.testing.assert_array_equal(splines(queries), due)
        found = evaluate_on(Device(device), knots, coeffs, np.asarray(queries), Settings()).y
        assert (found.shape, found.dtype) == (due.shape, due.dtype)
        np.testing.assert_allclose(found, due, atol=1e-12)
    np.testing.assert_array_equal(
        Splines(knots[0], coeffs[0])(x[0].reshape(8, 8)), full[0].reshape(8, 8)
    )


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("outside", ["extrapolate", "clamp"])
def test_autograd(where, outside):
    torch = pytest.importorskip("torch")
    knots, coeffs, x = golden("cubic")
    splines = Splines(knots, coeffs, outside=outside).to(where)
    queries = torch.tensor(x[:, :-1], device=where, requires_grad=True)
    y, _ = splines(queries, indices=True)
    (slope,) = torch.autograd.grad(3 * y.sum(), queries, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), queries)
    for order, found in ((1, slope), (2, curvature)):
        due = 3 * by_definition(knots, coeffs, x[:, :-1], order, outside)[0]
        np.testing.assert_allclose(found.detach().cpu(), due, atol=1e-11)
    shared = torch.tensor(x[:1, 40:43], device=where, requires_grad=True)
    assert torch.autograd.gradcheck(splines, shared)
    learned = splines.coeffs[:2].clone().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda c: evaluate(splines.knots[:2], c, shared, outside=outside), learned
    )


@pytest.mark.gpu
def test_repeated_calls_follow_the_stream_the_thread_and_the_layout():
    torch = pytest.importorskip("torch")
    knots, coeffs, x = golden("cubic", "f4")
    splines, square = Splines(knots, coeffs).to("cuda"), torch.tensor(x[:, 40:46], device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for queries in (square, square + 1, square.T, square.double(), square.half(), square[:1]):
            due = evaluate(knots, coeffs, queries.cpu().numpy())
            np.testing.assert_allclose(splines(queries).cpu(), due, rtol=1e-4, atol=1e-4)
    due = [splines(square + shift) for shift in range(64)]
    shifted = [square + shift for shift in range(64)]
    with ThreadPoolExecutor(4) as fresh_threads:
        assert all(map(torch.equal, fresh_threads.map(splines, shifted), due))
    assert splines(square.requires_grad_()).requires_grad


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    torch = pytest.importorskip("torch")
    count = 1_900_000
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of GPU memory")
    coeffs = torch.zeros((count, 299, 4), device="cuda")
    coeffs[:, 7, 3] = due = torch.arange(count, device="cuda")
    assert (evaluate(torch.arange(300.0, device="cuda"), coeffs, 7.5, check=False) == due).all()
