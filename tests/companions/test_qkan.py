"""QKAN's circuits against reference values and complex matrices, on every backend."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT
from regcli.backends.device import Device
from regcli.companions import qkan
from regcli.companions.choices import ANSATZES
from regcli.companions.qkan.inputs import Job, bfloat16_bits, from_bfloat16
from regcli.core.errors import InputError

GOLDEN = ROOT / "tests" / "golden"
FILES = ("pz_encoding", "rpz_encoding", "real", "px_encoding", "mix")
NAMES = ("y", "gx", "gtheta", "gw", "gb")


def cases(ansatz):
    with np.load(GOLDEN / f"qkan_{ansatz}.npz") as file:
        return [
            {key.split("__")[1]: file[key] for key in file if key.startswith(f"{name}__")}
            for name in file["cases"]
        ]


def forward(job, device):
    return qkan.forward_on(Device(device), job)


def results(job, device, gy):
    """y and the gradients, from the kernels of `device`, or from the CPU if that is None."""
    gradients = qkan.backward_on(Device(device), job, job.upstream(gy))
    return [forward(job, device), *(each for each in gradients if each is not None)]


def assert_close(found, due, tolerance):
    for one, other in zip(found, due, strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(
            one, other, rtol=0, atol=tolerance * np.abs(other).max(initial=1), equal_nan=False
        )


def check_golden(ansatz, device, dtype, tolerance):
    for case in cases(ansatz):
        pre = (case["w"], case["b"]) if case["pre"] or ansatz == "rpz_encoding" else (None, None)
        job = Job.of(
            case["x"], case["theta"], *pre, ansatz, case["fast"], case["gy"].shape[1], dtype
        )
        due = [case[name] for name in NAMES[: 3 if pre[0] is None else 5]]
        assert_close(results(job, device, case["gy"]), due, tolerance)


def random_arrays(ansatz, shape, rounds=2, theta_group=None, w_group=None, seed=0):
    """x, theta, w, b and gy, with every w * x + b within the range of px."""
    rng, kind = np.random.default_rng(seed), ANSATZES[ansatz]
    theta = rng.uniform(
        -3, 3, (*(theta_group or shape[1:]), rounds + (not kind.sinusoid), kind.width)
    )
    w, b = rng.uniform(-0.45, 0.45, (2, *(w_group or shape[1:]), rounds))
    return rng.uniform(-0.9, 0.9, shape[::2]), theta, w, b, rng.normal(size=shape)


def by_matrices(ansatz, x, theta, w, b, fast):
    """One edge and one sample, from the definition."""
    pauli = {
        "x": np.array([[0, 1], [1, 0]]),
        "y": np.array([[0, -1j], [1j, 0]]),
        "z": np.diag([1, -1]),
    }
    fixed, data = {
        "pz": ("zy", "z"),
        "rpz": ("y", "z"),
        "real": ("y", "y"),
        "px": ("z", "x"),
        "mix": ("zx", "y"),
    }[ansatz]

    def gate(axis, angle):
        return np.cos(angle / 2) * np.eye(2) - 1j * np.sin(angle / 2) * pauli[axis]

    state = np.ones(2) / np.sqrt(2)
    for k, angles in enumerate(theta):
        for axis, angle in zip(fixed, angles, strict=True):
            state = (
                pauli["z"] @ gate(axis, angle) @ pauli["x"]
                if ansatz == "real"
                else gate(axis, angle)
            ) @ state
        if k < len(w):
            state = (
                gate(data, np.arccos(w[k] * x + b[k]) if ansatz == "px" else w[k] * x + b[k])
                @ state
            )
    return np.subtract(*np.abs(state) ** (1 if fast else 2))


def launch_every_kernel(device, monkeypatch):
    x, theta, w, b, gy = random_arrays("pz", (2, 2, 2), 1, (1, 1))
    results(Job.of(x, theta, w, b, "pz", True, 2, "bf16"), device, gy)


@pytest.mark.parametrize("ansatz", FILES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5)])
def test_reference_values_on_the_cpu(ansatz, dtype, tolerance):
    check_golden(ansatz, None, dtype, tolerance)


@pytest.mark.parametrize("ansatz", FILES)
def test_reference_values_in_the_kernels(ansatz, device, monkeypatch):
    if device.name == "interpreter":  # whose time goes by the number of passes
        monkeypatch.setattr("regcli.companions.qkan.gpu.TILE", 512)
    check_golden(ansatz, device, "float32", 1e-5)


def test_the_reference_layer(device):
    arrays = dict(np.load(GOLDEN / "qkan_layer.npz"))
    due = arrays.pop("out")
    assert_close([qkan.layer(**arrays, device="cpu")], [due], 1e-12)
    x, *parameters = (arrays.pop(name) for name in ("x", "theta", "w", "b"))
    y = forward(Job.of(x, *parameters, "pz", True, None, "float32"), device)
    assert_close([qkan.sum_edges(x, y, arrays)], [due], 1e-5)


@given(st.sampled_from(list(ANSATZES)), st.integers(1, 5), st.booleans(), st.integers(0, 1 << 30))
def test_any_circuit_equals_its_matrices_and_its_differences(ansatz, rounds, fast, seed):
    *arrays, gy = random_arrays(ansatz, (2, 3, 5), rounds, (2, 3), (2,), seed)
    x, theta, w, b = arrays
    options = {"ansatz": ansatz, "fast_measure": fast, "outputs": 3}
    y = qkan.activations(*arrays, **options)
    for o, i in ((0, 0), (2, 4), (1, 3)):
        due = by_matrices(ansatz, x[1, i], theta[o % 2, i % 3], w[i % 2], b[i % 2], fast)
        assert y[1, o, i] == pytest.approx(due, abs=1e-12)
    steps = [np.random.default_rng(k).normal(size=array.shape) for k, array in enumerate(arrays)]
    up, down = (
        qkan.activations(*map(lambda a, s: a + h * s, arrays, steps), **options)
        for h in (1e-7, -1e-7)
    )
    slope = sum(
        np.vdot(*pair)
        for pair in zip(qkan.gradients(*arrays, gy=gy, **options), steps, strict=True)
    )
    assert slope == pytest.approx(np.vdot(gy, up - down) / 2e-7, abs=1e-5)


@pytest.mark.parametrize(
    ("shape", "theta_group", "w_group"),
    [((10, 5, 33), (2, 7), (1, 1)), ((1100, 1, 1), None, None), ((0, 2, 3), None, None)],
)
def test_ragged_tiles_chunks_and_groups_in_float64(device, shape, theta_group, w_group):
    *arrays, gy = random_arrays("real", shape, 1, theta_group, w_group)
    job = Job.of(*arrays, "real", True, shape[1], None)
    assert_close(results(job, device, gy), results(job, None, gy), 1e-11)


def test_bfloat16_rounds_the_inputs_and_y_and_fp8_is_the_same(device):
    *arrays, gy = (array.astype("f4") for array in random_arrays("rpz", (4, 3, 5), 1))
    *rounded, rounded_gy = (from_bfloat16(bfloat16_bits(array)) for array in (*arrays, gy))
    y, *found = results(Job.of(*arrays, "rpz", True, None, "bf16"), device, gy)
    exact, *due = results(Job.of(*rounded, "rpz", True, None, "float64"), None, rounded_gy)
    assert not (y.view("u4") & 0xFFFF).any()
    assert (np.abs(y - exact) <= np.abs(exact) * 2**-8 + 1e-6).all()
    assert_close(found, due, 1e-5)
    assert np.array_equal(
        *(qkan.activations(*arrays, ansatz="rpz", dtype=name) for name in ("bf16", "fp8"))
    )


def test_kinks_give_no_gradient(device):
    """With u = 1 or -1, px stays on the equator. With theta = pi/2 and u = 0, it reaches a pole."""
    job = Job.of([[1.0, -1.0]], np.zeros((1, 2, 2, 1)), None, None, "px", True, None, "float32")
    pole = Job.of([[0.0]], [[[[np.pi / 2], [0.0]]]], None, None, "px", True, None, "float64")
    for place in (None, device):
        assert_close(results(job, place, None)[:2], [np.zeros((1, 1, 2)), np.zeros((1, 2))], 1e-6)
        assert_close(
            results(pole, place, None),
            [np.ones((1, 1, 1)), np.zeros((1, 1)), np.zeros((1, 1, 2, 1))],
            1e-12,
        )


def test_large_angles_keep_their_accuracy(device):
    x, theta, *_ = (array.astype("f4") for array in random_arrays("pz", (4, 3, 5), 1))
    single, double = (
        Job.of(x * 1e5, theta, None, None, "pz", True, None, name)
        for name in ("float32", "float64")
    )
    assert_close([forward(single, device)], [forward(double, None)], 1e-5)


@pytest.mark.parametrize("group", [(5,), (2, 3)])
def test_a_group_always_gives_the_outputs_asked_for(group):
    """QKAN gives one row for a group as long as the inputs, and too many for a group with rows."""
    x, theta, *_ = random_arrays("pz", (2, 4, 5), 1, group)
    y = qkan.activations(x, theta, outputs=4)
    assert y.shape == (2, 4, 5)
    assert np.array_equal(y[:, :2], y[:, 2:])


@pytest.mark.gpu
@pytest.mark.parametrize(("ansatz", "rounds"), [("pz", 3), ("real", 3), ("mix", 6), ("rpz", 12)])
def test_a_large_job_matches_the_cpu_and_repeats_bit_for_bit(gpu, ansatz, rounds):
    *arrays, gy = (
        array.astype("f4") for array in random_arrays(ansatz, (1001, 37, 70), rounds, None, (3, 4))
    )
    job = Job.of(*arrays, ansatz, False, None, None)
    found = results(job, gpu, gy)
    assert_close(found, results(Job.of(*arrays, ansatz, False, None, "float64"), None, gy), 1e-5)
    assert all(map(np.array_equal, found, results(job, gpu, gy)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros(5)}, r"x: expected the shape \(samples, inputs\)"),
        ({"x": np.zeros((2, 4))}, "theta: expected at most 3 outputs and the 4 inputs"),
        (
            {"x": np.full((2, 5), np.nan)},
            r"x: expected numbers that are finite in float64, and got nan at \(0, 0\)",
        ),
        (
            {"x": np.full((2, 5), 1e300), "dtype": "bf16"},
            "x: expected numbers that are finite in bfloat16",
        ),
        ({"theta": np.zeros((3, 5, 3, 2), complex)}, "theta: expected real numbers"),
        ({"theta": np.zeros((3, 5, 1, 2))}, "theta: .* at least one round"),
        (
            {"ansatz": "rpz"},
            r"theta: the rpz ansatz expects the shape \(outputs, inputs, rounds \+ 1, 1\)",
        ),
        ({"ansatz": "zz"}, "ansatz cannot be 'zz'"),
        ({"w": np.zeros((3, 5, 3))}, r"w: expected the shape \(outputs, inputs, 2\)"),
        ({"b": np.zeros((5, 2))}, "b: expected the shape of w"),
        ({"b": None}, "b is missing"),
        ({"gy": np.zeros((2, 3))}, r"gy: expected the shape of y, \(2, 3, 5\)"),
        ({"outputs": 0}, "outputs: expected a whole number"),
        ({"x": np.zeros((10**5, 5)), "outputs": 10**8}, "y: the shape .* needs 400,000.0 GB"),
        ({"dtype": "int8"}, "dtype cannot be 'int8'"),
        (
            {"ansatz": "px", "theta": np.zeros((3, 5, 3, 1)), "b": np.full((3, 5, 2), 2)},
            r"w \* x \+ b: .* -1 to 1",
        ),
    ],
)
def test_bad_input_is_named(change, message):
    arrays = dict(zip(("x", "theta", "w", "b", "gy"), random_arrays("pz", (2, 3, 5)), strict=True))
    with pytest.raises(InputError, match=message):
        qkan.gradients(**arrays | change)
