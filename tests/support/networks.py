"""Seeded random convolutional networks, each also as a function in PyTorch."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Network:
    """Draws layers one after another. `reference` applies the same ones with torch."""

    def __init__(self, seed, depth=6):
        self.rng = rng = np.random.default_rng(seed)
        self.rank = int(rng.choice([1, 2, 2, 2, 3]))
        sizes = rng.integers(3, 8 if self.rank < 3 else 5, self.rank)
        self.shape = [int(n) for n in (rng.integers(1, 4), rng.choice([1, 3, 4, 8]), *sizes)]
        self.x = self.normal(*self.shape)
        self.nodes, self.weights, self.steps, self.last = [], {}, [], "x"
        layers = [x for x in dir(self) if x.startswith("add_")] + ["add_conv"] * 4
        for name in ["add_conv", *rng.choice(layers, depth)]:
            getattr(self, name)()
        self.emit("Identity", self.last, outputs=["y"])

    def normal(self, *shape):
        return np.float32(self.rng.normal(size=shape))

    def integers(self, low, high):
        return self.rng.integers(low, high + 1, self.rank).tolist()

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.float32(value)
        return name

    def constant(self, value):
        return self.emit("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def emit(self, op_type, *inputs, outputs=None, **attrs):
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attrs))
        return outputs[0]

    def then(self, result, step):
        self.last = result
        self.steps.append(step)

    def add_conv(self):
        channels, sizes = self.shape[1], self.shape[2:]
        group = channels if self.rng.random() < 0.2 else 1
        outputs = channels if group > 1 else int(self.rng.choice([1, 4, 8, 8, 40]))
        kernel = self.integers(1, 1 if self.rng.random() < 0.4 else 3)
        strides, dilations = self.integers(1, self.rng.integers(1, 4)), self.integers(1, 2)
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
        before = self.integers(0, self.rng.integers(0, 3))
        after = [max(a, s - n - b) for a, s, n, b in zip(self.integers(0, 1), spans, sizes, before)]
        fan = channels // group * np.prod(kernel)
        names = [self.weight(self.normal(outputs, channels // group, *kernel) / fan**0.5)]
        names += [self.weight(self.normal(outputs))] if self.rng.random() < 0.7 else []
        attrs = {"strides": strides, "dilations": dilations, "pads": before + after, "group": group}

        def step(torch, x, w):
            x = torch.nn.functional.pad(x, [n for p in zip(before, after) for n in p[::-1]][::-1])
            convolve, bias = getattr(torch, f"conv{self.rank}d"), w.get(names[-1])
            return convolve(
                x, w[names[0]], bias if names[1:] else None, strides, 0, dilations, group
            )

        self.then(self.emit("Conv", self.last, *names, **attrs), step)
        grown = zip(sizes, before, after, spans, strides)
        self.shape[1:] = [outputs, *((n + b + a - s) // t + 1 for n, b, a, s, t in grown)]

    def add_conv_transpose(self):
        kernel, strides, outputs = self.integers(1, 2), self.integers(1, 2), 4
        name = self.weight(self.normal(self.shape[1], outputs, *kernel) / self.shape[1] ** 0.5)
        self.then(
            self.emit("ConvTranspose", self.last, name, strides=strides),
            lambda torch, x, w: getattr(torch, f"conv_transpose{self.rank}d")(
                x, w[name], None, strides
            ),
        )
        grown = zip(self.shape[2:], kernel, strides)
        self.shape[1:] = [outputs, *((n - 1) * s + k for n, k, s in grown)]

    def add_batch_norm(self):
        channels = self.shape[1]
        is_training = bool(self.rng.random() < 0.5 and np.prod(self.shape) >= 8 * channels)
        scale, bias = (self.weight(self.normal(channels)) for _ in range(2))
        mean, variance = self.normal(channels), abs(self.normal(channels)) + 0.5
        inputs = (self.last, scale, bias, self.constant(mean), self.constant(variance))
        outputs = [f"t{len(self.nodes)}{k}" for k in "_mv"[: 3 if is_training else 1]]
        attrs = {"training_mode": int(is_training), "epsilon": 0.125}

        def step(torch, x, w):
            running = (torch.tensor(each).double() for each in (mean, variance))
            return torch.nn.functional.batch_norm(
                x, *running, w[scale], w[bias], is_training, 0, 0.125
            )

        self.then(self.emit("BatchNormalization", *inputs, outputs=outputs, **attrs), step)

    def add_residual_relu(self):
        shifted = self.weight(self.normal(*self.shape[self.rng.integers(1, self.rank + 2) :]))
        total = self.emit("Add", self.emit("Relu", self.emit("Add", self.last, shifted)), self.last)
        self.then(total, lambda torch, x, w: (x + w[shifted]).relu() + x)

    def add_relu_and_conv(self):
        self.then(self.emit("Relu", self.last), lambda torch, x, w: x.relu())
        self.add_conv()

    def add_gate(self):
        gate = self.emit("Tanh", self.emit("GlobalAveragePool", self.last))
        axes = list(range(2, 2 + self.rank))
        self.then(
            self.emit("Mul", self.last, gate), lambda torch, x, w: x * x.mean(axes, True).tanh()
        )

    def add_centring(self):
        axes = [k for k in range(-self.rank - 2, 0) if self.rng.random() < 0.5] or [1]
        mean = self.emit("ReduceMean", self.last, self.constant(axes))
        centred = self.emit("Sub", self.last, self.emit("Sin", mean))
        self.then(centred, lambda torch, x, w: x - x.mean(axes, True).sin())

    def add_pool(self):
        """Noise comes first, so that no two elements tie."""
        kind, noise = self.rng.choice(["max", "avg"]), self.weight(self.normal(*self.shape))
        kernel, strides = [min(2, n) for n in self.shape[2:]], self.integers(1, 2)
        op_type = "MaxPool" if kind == "max" else "AveragePool"
        noisy = self.emit("Add", self.last, noise)
        self.then(
            self.emit(op_type, noisy, kernel_shape=kernel, strides=strides),
            lambda torch, x, w: getattr(torch.nn.functional, f"{kind}_pool{self.rank}d")(
                x + w[noise], kernel, strides
            ),
        )
        self.shape[2:] = [(n - k) // s + 1 for n, k, s in zip(self.shape[2:], kernel, strides)]

    def add_concatenation(self):
        axis = int(self.rng.choice([1, 1, -1]))
        joined = self.emit("Concat", self.last, self.emit("Cos", self.last), axis=axis)
        self.then(joined, lambda torch, x, w: torch.cat([x, x.cos()], axis))
        self.shape[axis] *= 2

    def add_transpose(self):
        perm = [0, *(1 + self.rng.permutation(self.rank + 1)).tolist()]
        self.then(self.emit("Transpose", self.last, perm=perm), lambda torch, x, w: x.permute(perm))
        self.shape = [self.shape[axis] for axis in perm]

    def add_mixing_of_pixels(self):
        """As in a model from TensorFlow or a vision transformer, which turn images into tokens."""
        batch, channels, *_ = shape = list(self.shape)
        last = [0, *range(2, 2 + self.rank), 1]
        turned = self.emit("Transpose", self.last, perm=last)
        tokens = self.emit("Reshape", turned, self.constant([batch, -1, channels]))
        name = self.weight(self.normal(channels, channels) / channels**0.5)
        is_mixed = self.rng.random() < 0.5
        tokens = self.emit("MatMul", tokens, name) if is_mixed else tokens
        back = self.emit("Transpose", tokens, perm=[0, 2, 1])
        back = self.emit("Reshape", back, self.constant(shape))
        first = self.emit("Transpose", turned, perm=np.argsort(last).tolist())
        back = back if is_mixed else self.emit("Mul", back, self.emit("ReduceMean", name))

        def step(torch, x, w):
            mixed = torch.einsum("bc...,cd->bd...", x, w[name]) if is_mixed else x * w[name].mean()
            return mixed + x.sin()

        self.then(self.emit("Add", back, self.emit("Sin", first)), step)

    def model(self, feeds_weights=False):
        return model_of(self, feeds_weights)

    def reference(self, torch, cotangent):
        """Gives `y` and each gradient, from float64."""
        given = {"x": self.x, **self.weights}
        leaves = {name: torch.tensor(x).double().requires_grad_() for name, x in given.items()}
        y = leaves["x"]
        for step in self.steps:
            # PyTorch 2.13's batch_norm gives wrong gradients for some permuted cotangents.
            y = step(torch, y, leaves)
            y = y.flatten().clone().reshape(y.shape)
        y.backward(torch.tensor(cotangent).double())
        return {"y": y.detach().numpy(), **{f"{k}_grad": x.grad.numpy() for k, x in leaves.items()}}


def model_of(drawn, feeds_weights):
    def typed(name, shape):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    fed, held = ({}, drawn.weights)[:: -1 if feeds_weights else 1]
    inputs = [typed(name, x.shape) for name, x in {"x": drawn.x, **fed}.items()]
    held = [numpy_helper.from_array(x, name) for name, x in held.items()]
    graph = helper.make_graph(drawn.nodes, "network", inputs, [typed("y", drawn.shape)], held)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
