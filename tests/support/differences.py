"""Derivatives by central differences in float64: a reference that shares no code with ours.

A function here takes a dict of arrays and returns a dict of arrays.
"""

import numpy as np
from onnx.reference import ReferenceEvaluator


def evaluator(model):
    """A float64 model as a function, by ONNX's reference evaluator."""
    session = ReferenceEvaluator(model)
    return lambda feeds: dict(zip(session.output_names, session.run(None, feeds)))


def widened(feeds):
    return {k: v.astype(np.float64) if v.dtype.kind == "f" else v for k, v in feeds.items()}


def _moved(feeds, direction, step):
    return {**feeds, **{k: np.asarray(feeds[k] + step * v) for k, v in widened(direction).items()}}


def jvp(function, feeds, tangents, step=1e-6):
    feeds = widened(feeds)
    ahead, behind = (function(_moved(feeds, tangents, sign * step)) for sign in (1, -1))
    return {k: (ahead[k] - behind[k]) / (2 * step) for k in ahead if ahead[k].dtype.kind == "f"}


def vjp(function, feeds, cotangents, wrt, step=1e-6):
    gradients = {name: np.zeros(feeds[name].shape) for name in wrt}
    for name, gradient in gradients.items():
        for index in np.ndindex(gradient.shape):
            unit = np.zeros(gradient.shape)
            unit[index] = 1
            slopes = jvp(function, feeds, {name: unit}, step)
            gradient[index] = sum(np.sum(slopes[k] * g) for k, g in cotangents.items())
    return gradients


def hvp(function, feeds, cotangents, tangents, step=5e-5):
    """The derivative of `vjp` along the tangents."""

    def gradients(moved):
        return vjp(function, moved, cotangents, tangents, step)

    return jvp(gradients, feeds, tangents, step)
