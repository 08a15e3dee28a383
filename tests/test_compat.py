"""The Depth-Anything-3 drop-in."""

import inspect

import numpy as np
import pytest

import regcli
from regcli.bench import align_peers
from regcli.bench.align import DA3_SETTINGS, make_pairs
from regcli.compat import robust_weighted_estimate_sim3_triton as drop_in

ARRAYS = make_pairs(5000)


def test_signature_and_return_types():
    defaults = {name: p.default for name, p in inspect.signature(drop_in).parameters.items()}
    assert list(defaults)[:3] == ["src", "tgt", "init_weights"]
    assert list(defaults.items())[3:] == [
        ("delta", 0.1),
        ("max_iters", 20),
        ("tol", 1e-9),
        ("align_method", "sim3"),
    ]
    assert [(type(v), v.shape, v.dtype) for v in drop_in(*ARRAYS)] == [
        (np.ndarray, s, "f4") for s in ((), (3, 3), (3,))
    ]
    for method in ("se3", "scale+se3"):
        scale = drop_in(*ARRAYS, align_method=method)[0]
        assert (type(scale), scale) == (float, 1.0)


def test_it_and_the_flags_are_plain_huber_irls():
    due = align_peers.eager(np, *(array.astype(float) for array in ARRAYS))
    np.testing.assert_allclose(align_peers.with_da3_signature(drop_in, *ARRAYS), due, atol=3e-7)
    np.testing.assert_allclose(
        regcli.align(*ARRAYS[:2], weights=ARRAYS[2], **DA3_SETTINGS).matrix, due, atol=1e-12
    )


def test_no_weight_raises_for_sim3_only():
    with pytest.raises(ValueError, match="total weight"):
        drop_in(*ARRAYS[:2], ARRAYS[2] * 1e-11)
    with pytest.raises(ValueError, match="total weight"):
        drop_in(*(array[:0] for array in ARRAYS))
    np.testing.assert_array_equal(
        drop_in(*ARRAYS[:2], ARRAYS[2] * 0, align_method="se3")[1], np.eye(3)
    )


def test_negative_weights_are_refused():
    with pytest.raises(ValueError, match="negative"):
        drop_in(*ARRAYS[:2], ARRAYS[2] - 1)
