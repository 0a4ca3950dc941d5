"""A model for the back ends' tests, and its gradient worked out by hand."""

import numpy as np

import popart_autodiff_py as pad
from tests.support.models import f32, parse

W = f32([[0.5], [-0.25]])
X = f32([[1, 2], [3, -4], [0, 1]])


def forward(batch="3", w=W):
    text = f"""g (float[{batch},2] x) => (float loss) {{
        h = MatMul(x, w)  y = Tanh(h)  loss = ReduceSum <keepdims = 0> (y) }}"""
    return parse(text, w=w)


def gradient(batch="3", w=W):
    return pad.grad(forward(batch, w), wrt="w")


def w_grad(x=X, w=W):
    return x.T @ (1 - np.tanh(x @ w) ** 2)
