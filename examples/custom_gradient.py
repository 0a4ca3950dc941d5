"""A custom gradient: training through Round with a straight-through estimator.

The weights of a linear model are rounded to whole numbers. Round's true gradient is zero, so
nothing would ever be learned. A rule that hands the gradient straight through finds them.
"""

import numpy as np
import onnx

import popart_autodiff_py as pad

MODEL = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["" : 18]>
rounded_regression (float[n, 4] x, float[n] target, float[4] w) => (float loss) {
    whole = Round(w)
    prediction = MatMul(x, whole)
    error = Sub(prediction, target)
    square = Mul(error, error)
    loss = ReduceMean<keepdims = 0>(square)
}""")
TRUE_WEIGHTS = np.array([3, -2, 0, 5], np.float32)


def straight_through(op, g):
    return g


def fit(rules):
    session = pad.Session(pad.grad(MODEL, wrt="w", rules=rules))
    x = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)
    w = np.zeros(4, np.float32)
    for _ in range(200):
        w -= 0.05 * session.run({"x": x, "target": x @ TRUE_WEIGHTS, "w": w})["w_grad"]
    return np.round(w).astype(int).tolist()


if __name__ == "__main__":
    print("true weights:          ", TRUE_WEIGHTS.astype(int).tolist())
    print("with Round's gradient: ", fit(None))
    print("with straight-through: ", fit({"Round": straight_through}))
