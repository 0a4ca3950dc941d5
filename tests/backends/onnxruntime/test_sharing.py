"""4-bit weights, which a training session packs for the forward product."""

import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.backends.onnxruntime.backend import OnnxRuntimeExecutable
from popart_autodiff_py.backends.onnxruntime.sharing import with_weights_fed
from tests.support.models import assert_close, parse


@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_packed_product_is_not_rounded_to_int8(has_zeros):
    random = np.random.default_rng(0)
    weights = {
        "w": random.integers(0, 256, (512, 8, 16), np.uint8),
        "scales": random.random((512, 8), np.float32),
        **({"zeros": np.full((512, 4), 0x55, np.uint8)} if has_zeros else {}),
    }
    text = f"""g (float[n, 256] x) => (float[n, 512] y) {{
        y = com.microsoft.MatMulNBits<K = 256, N = 512, bits = 4, block_size = 32, accuracy_level = 4>(
            x, {", ".join(weights)}) }}"""
    forward = pad.Model(parse(text, 20, ["com.microsoft"], **weights))
    model = pad.vjp(forward, wrt="x")
    shared, fed = with_weights_fed(model)
    (product,) = (node for node in shared.structure.graph.node if node.op_type == "MatMulNBits")
    assert "w" in fed and shared.weights.keys() >= set(product.input[1:])

    codes = np.stack([weights["w"] & 15, weights["w"] >> 4], -1).reshape(512, 8, 32)
    matrix = ((codes - (5.0 if has_zeros else 8.0)) * weights["scales"][..., None]).reshape(512, -1)
    x, g = (random.standard_normal((3, size), np.float32) for size in (256, 512))
    executable = OnnxRuntimeExecutable(model, shares_weights=True)
    found = executable.run({"x": x, "y_grad": g}, ["y", "x_grad"])
    assert_close(found["y"], x @ matrix.T, 1e-5)
    assert_close(found["x_grad"], g @ matrix, 1e-5)
    # As in `evaluate`, where nothing else reads the scales.
    found = OnnxRuntimeExecutable(forward, shares_weights=True).run({"x": x}, ["y"])
    assert_close(found["y"], x @ matrix.T, 1e-5)
