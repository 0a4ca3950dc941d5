"""Transposes beside a convolution, which OpenVINO 2026.5 by itself gets wrong."""

import pytest

from popart_autodiff_py.backends.openvino import preparing
from tests.backends.openvino.test_backend import session
from tests.support.models import assert_close, parse, run
from tests.training.samples import wave

pytestmark = pytest.mark.thorough

READ_TWICE = """g (float[2, 4, 5, 32] x, float[32, 32, 1, 1] w) => (float[40, 1, 32] y) {
    r = Relu(x)
    t = Transpose <perm = [0, 3, 1, 2]> (r)
    c = Conv(t, w)
    u = Transpose <perm = [0, 2, 3, 1]> (c)
    shape = Constant <value_ints = [40, 1, 32]> ()
    a = Reshape(r, shape)
    b = Reshape(u, shape)
    y = Mul(a, b)
}"""
TURNED_BACK = """g (float[2, 32, 4, 5] x, float[32, 32, 1, 1] w) => (float[2, 32, 20] y) {
    c = Conv(x, w)
    u = Transpose <perm = [0, 2, 3, 1]> (c)
    shape = Constant <value_ints = [2, 20, 32]> ()
    tokens = Reshape(u, shape)
    y = Transpose <perm = [0, 2, 1]> (tokens)
}"""


def compare(model):
    shapes = {
        x.name: [n.dim_value for n in x.type.tensor_type.shape.dim] for x in model.graph.input
    }
    feeds = {name: wave(*shape, phase=k) for k, (name, shape) in enumerate(shapes.items())}
    assert_close(session(model).run(feeds)["y"], run(model, feeds)["y"])


@pytest.mark.parametrize("text", [READ_TWICE, TURNED_BACK], ids=["read twice", "turned back"])
def test_a_transposed_image_beside_a_reshape(text):
    compare(parse(text))


def test_one_that_has_no_copy_is_found_once_compiled(monkeypatch):
    monkeypatch.setattr(preparing, "copy_transposed_images", lambda program: None)
    compare(parse(READ_TWICE))
