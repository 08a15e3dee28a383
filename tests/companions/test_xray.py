"""The X-ray loss on arrays and tensors, in NumPy, the interpreter and on the GPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT
from regcli.bench.ml_loss import reflections
from regcli.companions import xray
from regcli.companions.xray import cpu, gpu
from regcli.companions.xray.inputs import Evaluation, gather, host_terms
from regcli.core.errors import InputError

GOLDEN = dict(np.load(ROOT / "tests" / "golden" / "ml_loss.npz"))
INPUTS = ("fo", "fc", "sigma", "centric", "mask", "alpha", "beta", "epsilon")
TOLERANCES = {"f4": (2e-6, 2e-5), "f8": (1e-13, 1e-12)}  # of the loss and of the gradient


def terms_of(*values, **named):
    return host_terms(
        gather(**dict.fromkeys(INPUTS) | dict(zip(INPUTS, values, strict=False)) | named)
    )


def launch_every_kernel(device, monkeypatch):
    gpu.evaluate(device, terms_of(*reflections(4)), True, False)
    gpu.evaluate(device, terms_of(np.ones(4), np.ones(4), beta=np.ones(4)), True, True)


@pytest.fixture(params=["numpy", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "numpy":
        return lambda *values, **named: cpu.evaluate(terms_of(*values, **named), True, True)
    device = request.getfixturevalue(request.param)
    return lambda *values, **named: gpu.evaluate(device, terms_of(*values, **named), True, True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tensor(request):
    torch = pytest.importorskip("torch")
    return lambda array: torch.tensor(array, device=request.param)


def assert_close(found, loss, gradient, deviation, tolerances):
    assert np.max(np.abs(found.losses - loss) / np.maximum(1, np.abs(loss))) < tolerances[0]
    assert (
        np.max(np.abs(found.gradient - gradient) / np.maximum(1 / deviation, np.abs(gradient)))
        < tolerances[1]
    )
    assert found.total == pytest.approx(loss.sum(), rel=tolerances[0])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("case", ["", "gen_", "edge_"])
def test_golden_values(run, case, dtype):
    given = {name: GOLDEN[case + name].astype(dtype) for name in INPUTS if case + name in GOLDEN}
    deviation = (
        np.sqrt(given["beta"] * given["epsilon"])
        if case == "gen_"
        else np.maximum(given["sigma"], 1e-3)
    )
    found = run(**given)
    assert found.losses.dtype == found.gradient.dtype == dtype
    # The edge values come from a function that adds 1e-12 inside its logarithms.
    tolerances = np.maximum(TOLERANCES[dtype], 1e-9 if case == "edge_" else 0)
    assert_close(found, GOLDEN[case + "loss"], GOLDEN[case + "grad"], deviation, tolerances)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("centric", [False, True])
def test_every_bessel_argument_against_scipy(run, centric, dtype):
    special = pytest.importorskip("scipy.special")
    fc = np.r_[np.geomspace(1e-9, 1, 300), np.linspace(0, 8, 1300)].astype("f4").astype(float)
    fo, z = np.full_like(fc, 2), 4 * fc
    if centric:
        loss, slope = (
            (fo - fc) ** 2 / 2 + np.log(np.sqrt(2 * np.pi) / (1 + np.exp(-z))),
            fc - fo * np.tanh(z / 2),
        )
    else:
        loss, slope = (
            (fo - fc) ** 2 - np.log(4 * special.i0e(z)),
            2 * (fc - fo * special.i1e(z) / special.i0e(z)),
        )
    found = run(fo.astype(dtype), fc.astype(dtype), 1, centric)
    assert_close(found, loss, slope, 1, TOLERANCES[dtype])
    np.testing.assert_allclose(found.gradient[:250], slope[:250], rtol=TOLERANCES[dtype][1])


def test_strong_reflections_are_not_capped_and_the_sign_of_fc_is_ignored(run):
    found = run(np.float32([720, 1000, 10]), np.float32([720, 990, -9]), np.ones(3))
    np.testing.assert_allclose(found.losses[[0, 2]], [0.572365, 1.518988], atol=3e-6)
    np.testing.assert_allclose(found.gradient, [1 / 1440, -19.99949, 1.944367], rtol=1e-3)


def test_sigma_adds_to_the_model_error_twice_or_once(run):
    fo, fc, sigma, centric, _ = (each.astype(float) for each in reflections(50))
    both = run(fo, fc, sigma, centric, alpha=0.9, beta=30, epsilon=2)
    alone = run(fo, 0.9 * fc, np.sqrt(60 + (2 - centric) * sigma**2), centric)
    assert_close(both, alone.losses, 0.9 * alone.gradient, 1, TOLERANCES["f8"])


@pytest.mark.parametrize("centric", [False, True])
@pytest.mark.parametrize("name", ["fo", "fc", "sigma", "alpha", "beta", "epsilon"])
def test_bad_rows_are_harmless_outside_the_mask_and_never_hidden_inside(run, name, centric):
    given = {each: np.ones(5, "f4") for each in ("fo", "fc", "sigma", "alpha", "beta", "epsilon")}
    given[name][1:] = np.nan, np.inf, -np.inf, np.nan if name == "fc" else -0.1
    given["centric"] = np.full(5, centric)
    masked = run(**given, mask=np.arange(5) < 1)
    assert masked.total == masked.losses[0]
    assert not masked.gradient[1:].any() and not masked.losses[1:].any()
    assert not np.isfinite(run(**given, mask=np.ones(5, bool)).losses[1:]).any()
    with pytest.raises(InputError, match=rf"^{name}\[1\] is nan, where a finite number.*4 such"):
        xray.evaluate(**given)


@pytest.mark.parametrize("count", [0, 1, gpu.BLOCK, 3 * gpu.BLOCK + 5])
def test_any_count_and_the_same_bits_again(run, count):
    arrays = reflections(count)
    found, due = run(*arrays), xray.evaluate(*(each.astype(float) for each in arrays), losses=True)
    np.testing.assert_allclose(found.losses, due.losses, rtol=3e-6, atol=3e-6)
    assert found.total == pytest.approx(due.total, rel=1e-6)
    assert found.total == run(*arrays).total


def test_a_new_count_needs_no_new_kernel(interpreter):
    device = type(interpreter)()
    for count in (1, 16, 1000, gpu.BLOCK + 1):
        gpu.evaluate(device, terms_of(*reflections(count)), True, False)
    assert len(device.launched) == 2


def test_unaligned_arrays_and_more_partial_sums_than_a_block(device, monkeypatch):
    monkeypatch.setattr(gpu, "TOTAL_BLOCK", 2)
    terms = terms_of(*reflections(2 * gpu.BLOCK + 9))
    there = terms.converted(lambda _, a: device.upload(a, "u1" if a.dtype == bool else None)[1:])
    out = Evaluation(device.empty(1, "f8"), None, None)
    gpu.launch(device, there, out, device.empty(3, "f8"))
    due = cpu.evaluate(terms.converted(lambda _, a: a[1:]), False, False).total
    assert device.download(out.total)[0] == pytest.approx(due, rel=1e-6)


@given(st.floats(0, 300), st.floats(0.1, 30), st.booleans())
def test_the_loss_is_minus_the_logarithm_of_a_density(fc, sigma, centric):
    fo, step = np.linspace(max(fc - 9 * sigma, 0), fc + 9 * sigma, 4001, retstep=True)
    losses = xray.evaluate(fo, np.full_like(fo, fc), sigma, centric, losses=True).losses
    density = np.exp(-losses)
    integral = step * (density[1:] + density[:-1]).sum() / 2
    assert integral == pytest.approx(1, abs=1e-5)


@given(
    st.floats(0, 100), st.floats(-100, 100), st.floats(0.1, 1.2), st.floats(0.5, 500), st.booleans()
)
def test_the_gradient_is_the_slope(fo, fc, alpha, beta, centric):
    near = [fc - 1e-6, fc, fc + 1e-6]
    found = xray.evaluate([fo] * 3, near, None, centric, alpha=alpha, beta=beta, losses=True)
    assert found.gradient[1] == pytest.approx(
        (found.losses[2] - found.losses[0]) / 2e-6, rel=1e-5, abs=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fc": np.ones(2)}, r"fc: expected shape \(3,\)"),
        ({"fo": np.ones((3, 1))}, r"fo: expected shape \(N,\)"),
        ({"fc": np.ones(3, complex)}, "fc: expected real amplitudes"),
        ({"mask": np.array([0, 2, 1])}, "mask: expected booleans"),
        ({"sigma": "wide"}, "sigma: expected real numbers"),
        ({"sigma": None}, "give sigma, beta or both"),
        ({"epsilon": 2}, "give beta too"),
        ({"beta": 0}, "beta: expected a finite number above 0"),
        ({"fo": np.array([1, -2.0, 1])}, r"fo\[1\] is -2"),
        ({"fo": np.full(3, 1e200)}, "overflows float64"),
    ],
)
def test_bad_input_is_named(tensor, change, message):
    given = {"fo": np.ones(3), "fc": np.ones(3), "sigma": np.ones(3)} | change
    for arrays in (
        given,
        {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in given.items()},
    ):
        with pytest.raises(InputError, match=message):
            xray.loss(**arrays)


@pytest.mark.parametrize("check", [True, False])
def test_autograd_scales_the_fused_gradient(tensor, check):
    arrays = reflections(5000)
    arrays[0][~arrays[4]] = np.nan
    due, (fo, fc, *rest) = xray.evaluate(*arrays), map(tensor, arrays)
    total = xray.loss(fo, fc.requires_grad_(), *rest, check=check)
    for _ in range(2):
        (1.5 * total).backward(retain_graph=True)
    assert (total.dtype, total.device, total.item()) == (
        fc.dtype,
        fc.device,
        pytest.approx(due.total, rel=1e-6),
    )
    np.testing.assert_allclose(fc.grad.cpu(), 3 * due.gradient, rtol=1e-4, atol=1e-4)
    plain = xray.loss(fo, fc.detach(), *rest)
    assert (plain.dtype, plain.item()) == (total.dtype, pytest.approx(total.item(), rel=1e-6))
    assert xray.loss(fo, fc, rest[0], check=False).isnan()


def test_a_bad_row_never_reaches_the_gradient(tensor):
    fc = tensor(np.array([1.0, np.nan])).requires_grad_()
    with pytest.raises(InputError, match=r"fc\[1\] is nan"):
        xray.loss(tensor(np.ones(2)), fc, 1.0).backward()
    assert fc.grad is None


def test_strided_half_and_mixed_inputs(tensor):
    fo, fc, sigma, centric, mask = reflections(3001)
    half = tensor(fc).bfloat16().requires_grad_()
    due = xray.loss(
        fo[1::2], half.detach().float().cpu().numpy()[1::2], sigma[1::2], centric[1::2], mask[1::2]
    )
    rest = sigma[1::2], tensor(centric).int()[1::2], tensor(mask)[1::2]
    total = xray.loss(tensor(fo)[1::2], half[1::2], *rest, alpha=tensor(1.0))
    total.backward()
    assert total.item() == pytest.approx(due, rel=1e-6)
    assert half.grad[1::2].any() and not half.grad[::2].any()


def test_gradients_that_do_not_exist_are_refused(tensor):
    import torch

    fo, fc = tensor(np.array([3.0, 4.0])), tensor(np.array([2.0, -5.0])).requires_grad_()
    assert torch.autograd.gradcheck(lambda fc: xray.loss(fo, fc, beta=2.0), fc)
    with pytest.raises(InputError, match="beta requires a gradient"):
        xray.loss(fo, fc, beta=fo.clone().requires_grad_())
    with pytest.raises(InputError, match="no second derivative"):
        torch.autograd.grad(xray.loss(fo, fc, 1.0), fc, create_graph=True)


@pytest.mark.gpu
def test_millions_of_rows_repeat_bit_for_bit_in_any_stream():
    import torch

    arrays = reflections(9_000_001)
    tensors = [torch.tensor(each, device="cuda") for each in arrays]
    totals = {xray.evaluate(*tensors).total.item() for _ in range(20)} | {
        xray.evaluate(*arrays, device="cuda").total
    }
    with torch.cuda.stream(torch.cuda.Stream()):
        totals.add(xray.evaluate(*tensors, check=False).total.item())
    assert list(totals) == [pytest.approx(xray.loss(*arrays, device="cpu"), rel=1e-7)]
