"""Whole models, each with feeds."""

import os
from pathlib import Path

import numpy as np
import pytest

import popart_autodiff_py as pad
from tests.support.models import parse

#: They are read from the folder that `benchmarks/real_models.py --cache` fills.
EXPORTED = ("minilm", "distilgpt2", "resnet-50")

_DIGITS_CNN = """digits (float[batch,1,8,8] images, int64[batch] labels) => (float loss) {
    c1 = Conv <pads = [1,1,1,1]> (images, w1, b1)
    r1 = Relu(c1)
    p1 = MaxPool <kernel_shape = [2,2], strides = [2,2]> (r1)
    c2 = Conv <pads = [1,1,1,1]> (p1, w2, b2)
    r2 = Relu(c2)
    p2 = AveragePool <kernel_shape = [2,2], strides = [2,2]> (r2)
    flat = Flatten(p2)
    logits = Gemm <transB = 1> (flat, w3, b3)
    loss = SoftmaxCrossEntropyLoss(logits, labels)
}"""


def digits_cnn():
    rng = np.random.default_rng(0)
    shapes = {"w1": (8, 1, 3, 3), "w2": (16, 8, 3, 3), "w3": (10, 64), "b1": 8, "b2": 16, "b3": 10}
    weights = {k: rng.normal(0, 0.2, shape).astype(np.float32) for k, shape in shapes.items()}
    feeds = {"images": rng.random((4, 1, 8, 8), np.float32), "labels": rng.integers(0, 10, 4)}
    return pad.Model(parse(_DIGITS_CNN, **weights)), feeds


def load(name):
    if name == "digits":
        return digits_cnn()
    cache = os.environ.get("POPART_AUTODIFF_MODELS")
    if not cache:
        pytest.skip("needs POPART_AUTODIFF_MODELS, a folder of exported models")
    with np.load(Path(cache, name, "feeds0.npz")) as feeds:
        return pad.Model(Path(cache, name, "model.onnx")), dict(feeds)


def shapes_of(feeds):
    return {name: list(value.shape) for name, value in feeds.items()}
