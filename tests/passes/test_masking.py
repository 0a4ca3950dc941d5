"""A training step multiplies by Relu's mask only where that cannot change what it does."""

import os

import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.training import SGD, Loss
from tests.passes.test_shortcuts import both
from tests.support.models import assert_close, f32, op_types, parse, run
from tests.support.networks import Network

X = f32([[-1, -2], [3, 4]])
WEIGHTS = {"v": f32(np.eye(2)), "w": f32([[1, 2], [3, 4]])}


def network(tail):
    text = f"g (float[2, 2] x) => (float[2, 2] y) {{ h = MatMul(x, v) r = Relu(h) {tail} }}"
    return parse(text, **WEIGHTS)


def test_a_mask_before_a_trained_layer_is_a_product():
    short, usual = both(network("m = MatMul(r, w) y = Add(m, r)"))
    assert "Where" in set(op_types(usual)) - set(op_types(short))
    feeds = {"x": X, "y_grad": f32([[1, -2], [3, 5]])}
    np.testing.assert_equal(run(short, feeds), run(usual, feeds))


@pytest.mark.parametrize(
    "tail, wrt",
    [
        ("y = Sqrt(r)", ["v"]),
        ("m = MatMul(r, w) y = Sqrt(m)", ["v"]),
        ("m = MatMul(r, w) s = Sqrt(r) y = Add(m, s)", ["v", "w"]),
        ("s = Sqrt(r) y = MatMul(s, w)", ["v", "w"]),
    ],
)
def test_a_mask_that_alone_hides_an_infinite_slope_still_does(tail, wrt):
    short, usual = both(network(tail), wrt=wrt)
    feeds = {"x": X, "y_grad": f32([[1, -2], [3, 5]])}
    assert np.isfinite(run(short, feeds)["v_grad"]).all()
    np.testing.assert_equal(run(short, feeds), run(usual, feeds))


@pytest.mark.parametrize("seed", range(int(os.environ.get("NETWORK_DRAWS", 20))))
def test_a_step_on_a_random_network_follows_pytorchs_gradients(seed):
    drawn = Network(seed)
    target = drawn.normal(*drawn.shape)
    torch = pytest.importorskip("torch")
    y = drawn.reference(torch, target)["y"]
    expected = drawn.reference(torch, 2 * (y - target) / y.size)
    # Where no layer is in training mode, a trainer would switch them all on.
    is_mixed = any(len(node.output) > 1 for node in drawn.nodes)
    trainer = pad.Trainer(
        drawn.model(),
        Loss("mse", "y", "target"),
        SGD(1.0),
        wrt=list(drawn.weights),
        threads=1,
        training_mode=None if is_mixed else False,
    )
    trainer.step({"x": drawn.x, "target": target})
    for name, start in drawn.weights.items():
        assert_close(start - trainer.weights[name], expected[f"{name}_grad"], what=name)
