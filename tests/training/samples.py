"""Small models and data to train, and running scripts in processes of their own."""

import os
import sys
from pathlib import Path

import numpy as np

import popart_autodiff_py as pad
from tests.support.models import f32, parse

ROOT = Path(__file__).parents[2]
LOSS = "cross_entropy(logits, labels)"
PYTHON = sys.executable


def environment(**more):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **more}


def wave(*shape, phase=0):
    """Fixed values that owe nothing to a random generator."""
    return f32(np.round(np.sin(1.7 * np.arange(np.prod(shape)) + phase) / 2, 3).reshape(shape))


def mlp(rows="batch", middle="h2 = Tanh(h)", hidden=6, opset=18, **weights):
    return parse(
        f"""mlp (float[{rows}, 4] x) => (float[{rows}, 3] logits) {{
            h = Gemm(x, w1, b1)
            {middle}
            logits = Gemm(h2, w2, b2)
        }}""",
        opset,
        w1=wave(4, hidden),
        b1=wave(hidden, phase=1),
        w2=wave(hidden, 3, phase=2),
        b2=wave(3, phase=3),
        **weights,
    )


def layered(rows="batch", hidden=6):
    """With BatchNormalization and Dropout, both as exported for inference."""
    ones = np.ones(hidden, np.float32)
    return mlp(
        rows,
        """n = BatchNormalization(h, scale, shift, mean, variance)
        t = Tanh(n)
        h2 = Dropout(t, ratio)""",
        hidden,
        scale=ones,
        shift=0 * ones,
        mean=0 * ones,
        variance=ones,
        ratio=f32(0.25),
    )


def labelled(rows=20, seed=0):
    x = f32(np.random.default_rng(seed).normal(size=(rows, 4)))
    return {"x": x, "labels": x[:, :3].argmax(axis=1)}


def part(data, start, stop):
    return {name: array[start:stop] for name, array in data.items()}


def trainer(model=None, loss=LOSS, optimizer="adamw", **settings):
    settings = {"device": "cpu", "threads": 1, **settings}
    return pad.Trainer(mlp() if model is None else model, loss, optimizer, **settings)


def arrays_of(model):
    model = model.export() if isinstance(model, pad.Trainer) else pad.Model(model)
    return {name: weight.array() for name, weight in model.weights.items()}


def assert_same_weights(found, expected, tolerance=0):
    found, expected = arrays_of(found), arrays_of(expected)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 0, tolerance, False, name)
