"""A wide weight's gradient is the same with its left factor transposed beforehand."""

import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.backends.onnxruntime.transposing import with_factors_transposed
from tests.support.models import assert_close, checked, op_types, parse
from tests.training.samples import wave


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("columns, count", [(767, 0), (768, 1)])
def test_only_a_wide_product_changes(rows, columns, count):
    text = f"g (float[n, 3] x) => (float[n, {columns}] y) {{ y = MatMul(x, w) }}"
    model = checked(with_factors_transposed(pad.vjp(parse(text, w=wave(3, columns)))))
    assert op_types(model).count("Transpose") == count
    x, g = wave(rows, 3), wave(rows, columns, phase=1)
    assert_close(pad.Session(model).run({"x": x, "y_grad": g})["w_grad"], np.float64(x).T @ g)
