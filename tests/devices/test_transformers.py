"""Random transformer layers on each runtime, against PyTorch."""

import os

import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.training import SGD, Loss
from tests.devices.runtimes import RUNTIMES, on_openvino, on_webgpu
from tests.support.models import assert_close
from tests.support.transformers import Transformer

SEEDS = range(int(os.environ.get("NETWORK_DRAWS", 15)))
#: OpenVINO 2026.5 cannot fuse the gradients of this one.
UNFUSABLE = 458


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("openvino", marks=[on_openvino, pytest.mark.thorough]),
        pytest.param("webgpu", marks=on_webgpu),
    ]
)
def runtime(request):
    return RUNTIMES[request.param]


def drawn_with_gradients(seed):
    drawn = Transformer(pytest.importorskip("torch"), seed, depth=1 + seed % 5)
    cotangent = drawn.normal(*drawn.shape)
    return drawn, cotangent, drawn.reference(cotangent)


@pytest.mark.parametrize("seed", [*SEEDS, UNFUSABLE])
def test_gradients(runtime, seed):
    (drawn, cotangent, expected), feeds_weights = drawn_with_gradients(seed), seed % 3 == 2
    wrt = [name for name in ("x", *drawn.weights) if f"{name}_grad" in expected]
    feeds = {"x": drawn.x, "y_grad": cotangent, **(drawn.weights if feeds_weights else {})}
    found = runtime.run(pad.vjp(drawn.model(feeds_weights), "y", wrt), feeds)
    for name, value in expected.items():
        assert_close(found[name], value, what=name)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step(runtime, seed):
    drawn, cotangent, expected = drawn_with_gradients(seed)
    wrt = [name for name in drawn.weights if f"{name}_grad" in expected]
    loss, options = Loss("mse", "y", "target"), runtime.options
    trainer = pad.Trainer(drawn.model(), loss, SGD(1.0), wrt=wrt, threads=1, **options)
    target = np.float32(expected["y"] - cotangent * cotangent.size / 2)
    trainer.step({"x": drawn.x, "target": target})
    for name in wrt:
        assert_close(
            drawn.weights[name] - trainer.weights[name], expected[f"{name}_grad"], what=name
        )
