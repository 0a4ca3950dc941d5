"""Convolutional networks keep their gradients when their images go channels-last."""

import os

import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.backends.openvino.preparing import prepared
from tests.support.models import assert_close, parse
from tests.support.networks import Network
from tests.training.samples import wave

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("seed", range(int(os.environ.get("NETWORK_DRAWS", 40))))
def test_random_networks_against_pytorch(seed):
    network, feeds_weights = Network(seed), seed % 2
    cotangent = network.normal(*network.shape)
    expected = network.reference(pytest.importorskip("torch"), cotangent)
    model = pad.vjp(network.model(feeds_weights), "y", ["x", *network.weights])
    feeds = {"x": network.x, "y_grad": cotangent, **(network.weights if feeds_weights else {})}
    found = pad.Session(model, runtime="openvino", threads=1).run(feeds)
    for name, value in expected.items():
        assert_close(found[name], value, what=name)


BLOCK = """g (float[2, 4, 6, 6] x) => (float[2, 4, 6, 6] y) {
    a = Conv(x, k1)
    n = BatchNormalization(a, scale, bias, mean, variance)
    r = Relu(n)
    b = Conv(r, k2)
    y = Add(b, a)
}"""


def block():
    vectors = {name: 2 + wave(4, phase=k) for k, name in enumerate(("scale", "bias", "mean"))}
    return parse(
        BLOCK, k1=wave(4, 4, 1, 1), k2=wave(4, 4, 1, 1, phase=1), variance=2 + wave(4), **vectors
    )


def count(model, op_type):
    """Counts the distinct inputs, since OpenVINO merges repeated ops."""
    nodes = prepared(model, {}).proto.graph.node
    return len({node.input[0] for node in nodes if node.op_type == op_type})


def test_only_the_images_that_come_and_go_are_transposed():
    model = pad.vjp(block(), "y", ["k1", "k2", "scale"])
    assert count(model, "Conv") == 0
    assert count(model, "Transpose") == len(["x", "y", "y_grad"])


def test_a_forward_pass_is_left_alone():
    assert (count(pad.Model(block()), "Conv"), count(pad.Model(block()), "Transpose")) == (2, 0)
