"""A network trained on its own derivative: it solves u' = -2 t u with u(0) = 1 on [0, 2].

The first transform gives the network's slope. The loss is built on that slope, and the second
transform differentiates the loss, through the first, by the weights.
"""

import numpy as np
import onnx

import popart_autodiff_py as pad

HEADER = '<ir_version: 8, opset_import: ["" : 18]>'
POINTS, HIDDEN = 64, 16

# u = 1 + t * network(t) meets the initial condition whatever the weights are.
NETWORK = onnx.parser.parse_model(f"""{HEADER}
network (float[{POINTS}, 1] t, float[1, {HIDDEN}] w1, float[{HIDDEN}] b1, float[{HIDDEN}, 1] w2)
        => (float[{POINTS}, 1] u, float total) {{
    a = Gemm(t, w1, b1)
    h = Tanh(a)
    n = MatMul(h, w2)
    one = Constant<value_float = 1.0>()
    rise = Mul(t, n)
    u = Add(one, rise)
    total = ReduceSum<keepdims = 0>(u)
}}""")

RESIDUAL = onnx.parser.parse_graph("""
residual () => (float loss) {
    tu = Mul(t, u)
    residual = Sum(t_grad, tu, tu)
    square = Mul(residual, residual)
    loss = ReduceMean<keepdims = 0>(square)
}""")


def solve(steps=3000):
    """The largest error against the exact solution, exp(-t^2)."""
    # Each u depends on its own t alone, so the gradient of their sum is du/dt at every point.
    model = pad.grad(NETWORK, of="total", wrt="t").to_proto()
    model.graph.node.extend(RESIDUAL.node)
    model.graph.output.extend(RESIDUAL.output)
    session = pad.Session(pad.grad(model, of="loss", wrt=["w1", "b1", "w2"]))

    rng = np.random.default_rng(0)
    t = np.linspace(0, 2, POINTS).reshape(-1, 1)
    weights = {"w1": rng.normal(size=(1, HIDDEN)), "b1": rng.normal(size=HIDDEN)}
    weights["w2"] = np.zeros((HIDDEN, 1))
    mean, square = dict.fromkeys(weights, 0.0), dict.fromkeys(weights, 0.0)
    for step in range(steps):
        outputs = session.run({"t": t, **weights})
        for name in weights:  # Adam, with a rate that falls to zero.
            gradient = outputs[f"{name}_grad"]
            mean[name] = 0.9 * mean[name] + 0.1 * gradient
            square[name] = 0.99 * square[name] + 0.01 * gradient**2
            weights[name] -= 0.01 * (1 - step / steps) * mean[name] / (np.sqrt(square[name]) + 1e-8)
    return np.abs(outputs["u"] - np.exp(-(t**2))).max()


if __name__ == "__main__":
    print(f"largest error against exp(-t^2): {solve():.1e}")
