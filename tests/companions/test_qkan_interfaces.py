"""QKAN's circuits from torch, from the shell and in the benchmark."""

import io
import json
import os

import numpy as np
import pytest
from test_qkan import FILES, GOLDEN, NAMES, assert_close, cases, random_arrays

from helpers import SAMPLES, cli
from regcli.bench import qkan as benchmark
from regcli.bench.measure import Bench
from regcli.companions import qkan
from regcli.companions.qkan import files
from regcli.core.errors import InputError

places = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def leaves(torch, place, *arrays):
    return [
        torch.tensor(array, dtype=torch.float32, device=place, requires_grad=True)
        for array in arrays
    ]


@places
@pytest.mark.parametrize("ansatz", FILES)
def test_the_solver_gives_the_reference_values_through_autograd(torch, place, ansatz):
    for case in cases(ansatz):
        tensors = leaves(torch, place, *(case[name] for name in ("x", "theta", "w", "b")))
        options = {
            "preacts_trainable": case["pre"],
            "fast_measure": case["fast"],
            "out_dim": case["gy"].shape[1],
        }
        # complex64 is QKAN's default type, which its own fused solver refuses
        y = qkan.flash_exact_solver(
            *tensors, int(case["reps"]), ansatz=ansatz, dtype=torch.complex64, **options
        )
        y.backward(torch.tensor(case["gy"]).to(y))
        found = [
            each.detach().cpu().numpy()
            for each in (y, *(leaf.grad for leaf in tensors))
            if each is not None
        ]
        assert_close(
            found,
            [case[name] for name in NAMES[: 5 if case["pre"] or ansatz == "rpz_encoding" else 3]],
            1e-5,
        )


@places
def test_narrow_types_strides_and_nan(torch, place):
    x, theta, *_ = random_arrays("pz", (4, 3, 5), 1)
    tensors = leaves(torch, place, x.T.copy(), theta)
    y = qkan.activations(tensors[0].T, tensors[1], dtype=torch.float8_e4m3fn)
    y.sum().backward()
    assert (y.dtype, tensors[0].grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(
        [y.detach().float().cpu().numpy()], [qkan.activations(x, theta, dtype="bf16")], 2**-8
    )
    assert_close(
        [tensors[0].grad.T.cpu().numpy()], [qkan.gradients(x, theta, dtype="bf16").x], 1e-5
    )
    x[1, 2] = np.nan
    spoiled = qkan.activations(*leaves(torch, place, x, theta), dtype="bf16").isnan()
    assert spoiled.nonzero().tolist() == [[1, o, 2] for o in range(3)]


@places
def test_the_layer_on_tensors_keeps_no_state(torch, place):
    arrays = dict(np.load(GOLDEN / "qkan_layer.npz"))
    due = arrays.pop("out")
    tensors = dict(zip(arrays, leaves(torch, place, *arrays.values()), strict=True))
    assert_close([qkan.layer(**tensors).detach().cpu().numpy()], [due], 1e-5)
    y = qkan.activations(tensors["x"], tensors["theta"])
    assert [each.data_ptr() for each in y.grad_fn.saved_tensors] == [
        tensors[k].data_ptr() for k in ("x", "theta")
    ]


def test_misused_tensors_are_named(torch):
    x, theta, w, b = leaves(torch, "cpu", *random_arrays("px", (2, 3, 5))[:4])
    with pytest.raises(InputError, match="theta: reps=3 expects 4"):
        qkan.flash_exact_solver(x, theta, w, b, 3, ansatz="px")
    with pytest.raises(InputError, match="theta: expected a real tensor, and got ndarray"):
        qkan.activations(x, theta.detach().numpy(), ansatz="px")
    with pytest.raises(InputError, match="x: the px ansatz expects values from -1 to 1"):
        qkan.activations(x * 9, theta, ansatz="px")
    with pytest.raises(InputError, match="first derivatives only"):
        torch.autograd.grad(qkan.activations(x, theta, ansatz="px").sum(), x, create_graph=True)


@places
def test_the_command_writes_y_and_the_gradients(tmp_path, place):
    case = next(case for case in cases("pz_encoding") if case["theta"].ndim == 3)
    np.savez(tmp_path / "c.npz", **case)
    done = cli(
        "qkan", "c.npz", "-o", "y.npy", "--grad", "g.npz", "--json", "--device", place, cwd=tmp_path
    )
    summary = json.loads(done.stdout)
    assert (summary["shape"], summary["gradients"]) == ([9, 3, 5], list(NAMES[1:]))
    assert summary["device"].startswith(place)
    assert "were not used" in done.stderr
    found = dict(np.load(tmp_path / "g.npz"), y=np.load(tmp_path / "y.npy"))
    assert_close([found[name] for name in NAMES], [case[name] for name in NAMES], 1e-12)


def test_the_command_works_in_a_pipe_without_torch_or_triton():
    piped = (GOLDEN / "qkan_layer.npz").read_bytes()
    done = cli(
        "qkan",
        "-",
        "--layer",
        "-o",
        "-",
        input=piped,
        text=False,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert imported & {b"numpy", b"torch", b"triton", b"numba"} == {b"numpy"}
    assert_close(
        [np.load(io.BytesIO(done.stdout))], [np.load(GOLDEN / "qkan_layer.npz")["out"]], 1e-12
    )


def test_bad_files_are_named_and_nothing_is_written(tmp_path):
    np.savez(tmp_path / "partial.npz", x=np.zeros((2, 2)))
    np.save(tmp_path / "plain.npy", np.zeros(3))
    (tmp_path / "good.npz").write_bytes((SAMPLES / "qkan.npz").read_bytes())
    for name, grad, ansatz, message in (
        ("partial.npz", "g.npz", "pz", "partial.npz: expected an array 'theta', and found x"),
        ("plain.npy", "g.npz", "pz", "plain.npy: expected an NPZ archive"),
        ("good.npz", "g.npz", "real", "good.npz: theta: the real ansatz expects"),
        ("good.npz", "good.npz", "pz", "inputs are never overwritten"),
        ("good.npz", "g.npy", "pz", "--grad: .* end its name in .npz"),
    ):
        source, out, grad = (str(tmp_path / each) for each in (name, "y.npy", grad))
        with pytest.raises(InputError, match=message):
            files.run(source, out=out, grad=grad, ansatz=ansatz)
    assert len(list(tmp_path.iterdir())) == 3


def test_the_benchmark_checks_what_it_times():
    size, rows = benchmark.run(Bench(5000, 1, None, None, lambda _: None))
    errors = [row.error for row in rows if row.seconds]
    assert (size, len(errors)) == (4096, 6)
    assert 0 < max(errors) < 1e-5


def test_launches_remembered_by_address_see_new_values(torch, interpreter):
    """The path of CUDA tensors, with host memory standing in for the GPU's."""
    from regcli.companions.qkan import gpu, tensors
    from regcli.companions.qkan.inputs import describe

    *given, gy = map(torch.from_numpy, random_arrays("real", (2, 5, 32), 1))
    circuit = describe("real", True, None, *(tuple(each.shape) for each in given))
    y, *found = (torch.empty(each.shape, dtype=each.dtype) for each in (gy, *given))
    scratch = y.new_empty(gpu.scratch_size(interpreter, circuit, True))
    for _ in range(2):
        given[0] += 1
        tensors._launch(interpreter, circuit, given, [y])
        tensors._launch(interpreter, circuit, [*given, gy], [*found, scratch])
        due = (
            qkan.activations(*given, ansatz="real").numpy(),
            *qkan.gradients(*given, gy=gy, ansatz="real"),
        )
        assert_close([each.numpy() for each in (y, *found)], due, 1e-12)
