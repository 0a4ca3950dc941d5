"""Seeded random networks of a transformer's layers, which runtimes fuse by their patterns."""

import numpy as np
from onnx import helper, numpy_helper

from tests.support.networks import model_of

_FUNCTIONS = {
    "Add": "add",
    "Cos": "cos",
    "Div": "div",
    "Erf": "erf",
    "MatMul": "matmul",
    "Mul": "mul",
    "Neg": "neg",
    "Pow": "pow",
    "Reciprocal": "reciprocal",
    "Sigmoid": "sigmoid",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Sub": "sub",
    "Tanh": "tanh",
    "Where": "where",
}


class Transformer:
    """Draws layers on [batch, tokens, width], and computes each op with torch in float64."""

    def __init__(self, torch, seed, depth=4):
        self.torch, self.rng = torch, np.random.default_rng(seed)
        self.nodes, self.weights, self.values = [], {}, {}
        self.x = self.normal(self.pick(1, 2, 3), self.pick(1, 3, 4, 8, 17), self.pick(4, 8, 16, 32))
        self.values["x"], last = torch.tensor(self.x).double().requires_grad_(), "x"
        layers = [x for x in dir(self) if x.startswith("add_")] + ["add_attention"] * 2
        for name in ["add_linear", *self.rng.choice(layers, depth)]:
            found = getattr(self, name)(last)
            is_residual = self.sizes(found) == self.sizes(last) and self.pick(False, False, True)
            last = self.op("Add", found, last) if is_residual else found
        self.nodes.append(helper.make_node("Identity", [last], ["y"]))
        self.y, self.shape = self.values[last], self.sizes(last)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return np.float32(self.rng.normal(size=shape))

    def sizes(self, name):
        return list(self.values[name].shape)

    def emit(self, op_type, inputs, value, **attrs):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attrs))
        self.values[name] = value
        return name

    def constant(self, array):
        array = np.asarray(array, np.float32 if np.asarray(array).dtype.kind == "f" else None)
        name, value = f"t{len(self.nodes)}", self.torch.tensor(array)
        self.nodes.append(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
        )
        self.values[name] = value.double() if array.dtype.kind == "f" else value
        return name

    def weight(self, array):
        """Some are frozen, since a runtime fuses more around a constant."""
        if self.weights and self.pick(False, False, True):
            return self.constant(array)
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(array, np.float32)
        self.values[name] = self.torch.tensor(self.weights[name]).double().requires_grad_()
        return name

    def op(self, op_type, *inputs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        value = getattr(self.torch, _FUNCTIONS[op_type])(*map(self.values.get, names))
        return self.emit(op_type, names, value)

    def transpose(self, x, *perm):
        return self.emit("Transpose", [x], self.values[x].permute(perm), perm=perm)

    def reshape(self, x, *shape):
        return self.emit("Reshape", [x, self.constant(shape)], self.values[x].reshape(shape))

    def slice(self, x, axis, start, end, step=1):
        settings = [self.constant([each]) for each in (start, end, axis, step)]
        kept = self.torch.arange(self.sizes(x)[axis]).tolist()[start:end:step]
        return self.emit(
            "Slice", [x, *settings], self.values[x].index_select(axis, self.torch.tensor(kept))
        )

    def concat(self, axis, *parts):
        return self.emit(
            "Concat", parts, self.torch.cat([self.values[x] for x in parts], axis), axis=axis
        )

    def mean(self, x, *axes):
        return self.emit("ReduceMean", [x, self.constant(axes)], self.values[x].mean(axes, True))

    def softmax(self, x, axis):
        return self.emit("Softmax", [x], self.values[x].softmax(axis), axis=axis)

    def add_linear(self, x, outputs=None):
        *leading, width = self.sizes(x)
        outputs = outputs or self.pick(width, width, 4, 24)
        matrix, form = (
            self.normal(width, outputs) / width**0.5,
            self.pick("plain", "turned", "Gemm"),
        )
        if form == "Gemm":
            inputs = [
                self.reshape(x, -1, width),
                self.weight(matrix.T),
                self.weight(self.normal(outputs)),
            ]
            value = self.torch.nn.functional.linear(*map(self.values.get, inputs))
            return self.reshape(self.emit("Gemm", inputs, value, transB=1), *leading, outputs)
        weight = (
            self.weight(matrix) if form == "plain" else self.transpose(self.weight(matrix.T), 1, 0)
        )
        y = self.op("MatMul", x, weight)
        return self.op("Add", self.weight(self.normal(outputs)), y) if self.pick(False, True) else y

    def add_tied_layers(self, x):
        width = self.sizes(x)[-1]
        weight = self.weight(self.normal(width, self.pick(width, 8)) / width**0.5)
        hidden = self.op("Tanh", self.op("MatMul", x, weight))
        return self.op("MatMul", hidden, self.transpose(weight, 1, 0))

    def rotated(self, x):
        tokens, size = self.sizes(x)[2:]
        angles = np.tile(self.normal(1, 1, tokens, size // 2), 2)
        first, second = self.slice(x, 3, 0, size // 2), self.slice(x, 3, size // 2, 2**63 - 1)
        turned = self.concat(-1, self.op("Neg", second), first)
        return self.op(
            "Add", self.op("Mul", x, np.cos(angles)), self.op("Mul", turned, np.sin(angles))
        )

    def heads_of(self, x, count, size):
        split = self.reshape(self.add_linear(x, count * size), *self.sizes(x)[:2], count, size)
        return self.transpose(split, 0, 2, 1, 3)

    def masked(self, scores):
        batch, heads, tokens, _ = self.sizes(scores)
        causal, form = np.tri(tokens, dtype=bool), self.pick("none", "added", "chosen", "bias")
        if form == "added":
            return self.op("Add", scores, np.where(causal, 0, self.pick(-np.inf, -1e4))[None, None])
        if form == "chosen":
            return self.op("Where", causal, scores, -1e9)
        shape = self.pick([batch, 1, 1, tokens], [1, heads, tokens, tokens], [tokens, 1], [tokens])
        return (
            self.op("Add", scores, self.weight(self.normal(*shape))) if form == "bias" else scores
        )

    def add_attention(self, x):
        (batch, tokens, _), heads, size = self.sizes(x), self.pick(1, 2, 4), self.pick(2, 4, 16)
        query = self.heads_of(x, heads, size)
        key, value = (self.heads_of(x, self.pick(heads, heads, 1), size) for _ in range(2))
        if self.pick(False, True):
            query, key = self.rotated(query), self.rotated(key)
        key, scaled = self.transpose(key, 0, 1, 3, 2), self.pick("factors", "scores", "heads")
        if scaled == "factors":
            query, key = (self.op("Mul", each, size**-0.25) for each in (query, key))
        scores = self.op("MatMul", query, key)
        if scaled != "factors":
            scale = (
                size**0.5 if scaled == "scores" else self.weight(2 + abs(self.normal(heads, 1, 1)))
            )
            scores = self.op("Div", scores, scale)
        mixed = self.op("MatMul", self.softmax(self.masked(scores), self.pick(-1, 3, 3, 2)), value)
        return self.reshape(self.transpose(mixed, 0, 2, 1, 3), batch, tokens, heads * size)

    def add_normalisation(self, x):
        axis, form = self.pick(-1, -1, -1, -2), self.pick("op", "spelled", "rms")
        shape = self.pick(self.sizes(x)[axis:], self.sizes(x)[axis:], [self.sizes(x)[1], 1], [1])
        scale, bias = (self.weight(self.normal(*shape)) for _ in range(2))
        if form == "op":
            plain = self.torch.layer_norm(self.values[x], self.sizes(x)[axis:], eps=0.125)
            value = plain * self.values[scale] + self.values[bias]
            return self.emit(
                "LayerNormalization", [x, scale, bias], value, axis=axis, epsilon=0.125
            )
        axes = self.pick(range(axis, 0), [axis])
        x = self.op("Sub", x, self.mean(x, *axes)) if form == "spelled" else x
        square = self.op("Pow", x, 2.0) if self.pick(False, True) else self.op("Mul", x, x)
        root = self.op("Sqrt", self.op("Add", self.mean(square, *axes), 0.125))
        inverse = self.pick(None, None, ("Reciprocal", root), ("Div", 1.0, root))
        plain = self.op("Mul", x, self.op(*inverse)) if inverse else self.op("Div", x, root)
        y = self.op("Mul", scale, plain)
        return self.op("Add", y, bias) if form == "spelled" else y

    def add_activation(self, x):
        form = self.pick("erf", "tanh", "silu", "gated")
        if form in ("silu", "gated"):
            y = self.op("Mul", x, self.op("Sigmoid", self.pick(x, x, self.op("Mul", x, 1.702))))
            return y if form == "silu" else self.op("Mul", y, self.add_linear(x, self.sizes(x)[-1]))
        if form == "erf":
            curve = self.op("Erf", self.op("Div", x, 2**0.5))
        else:
            cubic = self.op("Add", x, self.op("Mul", self.op("Pow", x, 3.0), 0.044715))
            curve = self.op("Tanh", self.op("Mul", cubic, (2 / np.pi) ** 0.5))
        return self.op("Mul", self.op("Mul", x, 0.5), self.op("Add", curve, 1.0))

    def add_broadcast(self, x):
        shape = [self.pick(size, 1) for size in self.sizes(x)][self.pick(0, 1, 2, 3) :]
        weight, op_type = (
            self.weight(1 + abs(self.normal(*shape))),
            self.pick("Add", "Sub", "Mul", "Div"),
        )
        is_second = op_type == "Div" or self.pick(False, True)
        return self.op(op_type, *((x, weight) if is_second else (weight, x)))

    def add_reduction(self, x):
        axes = self.pick([0], [1], [2], [0, 1], [1, 2], [0, 2])
        return self.op(
            self.pick("Mul", "Sub"), x, self.op("Cos", self.add_broadcast(self.mean(x, *axes)))
        )

    def add_softmax(self, x):
        axis = self.pick(0, 1, -1)
        if self.pick(False, True):
            return self.softmax(x, axis)
        return self.op(
            "Sin", self.emit("LogSoftmax", [x], self.values[x].log_softmax(axis), axis=axis)
        )

    def add_transpose(self, x):
        return self.transpose(x, *self.rng.permutation(3).tolist())

    def add_reshape(self, x):
        return self.reshape(x, *self.rng.permutation(self.sizes(x)).tolist())

    def add_shift(self, x):
        axis, step = self.pick(1, 2), self.pick(1, 2, -1)
        forwards = (0, -1 if self.sizes(x)[axis] > 1 else 1)
        part = self.slice(x, axis, *(forwards if step > 0 else (-1, -(2**62))), step)
        return self.concat(axis, *self.pick((part, x), (x, self.op("Sin", part))))

    def add_embedding(self, x):
        *leading, width = self.sizes(x)
        table = self.weight(self.normal(rows := self.pick(2, 50), width))
        indices = self.constant(self.rng.integers(-rows, rows, leading))
        found = self.emit("Gather", [table, indices], self.values[table][self.values[indices]])
        return self.op("Add", x, found)

    def model(self, feeds_weights=False):
        return model_of(self, feeds_weights)

    def reference(self, cotangent):
        """Gives `y`, and the gradient of `x` and of each weight that `y` reads."""
        names = ["x", *self.weights]
        leaves, seed = [self.values[name] for name in names], self.torch.tensor(cotangent).double()
        found = self.torch.autograd.grad(self.y, leaves, seed, retain_graph=True, allow_unused=True)
        gradients = {f"{k}_grad": g.numpy() for k, g in zip(names, found) if g is not None}
        return {"y": self.y.detach().numpy(), **gradients}
