"""The long model whose differentiation is timed. It needs only onnx and numpy."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 4


def chain(ops: int, weights_as_inputs: bool = False) -> tuple[onnx.ModelProto, dict]:
    """MatMul, Add, Tanh and Add, repeated, and then a sum. Each layer has its own two weights."""
    layers, rng = ops // 4, np.random.default_rng(0)
    matrices = rng.standard_normal((layers, WIDTH, WIDTH), np.float32) / layers
    biases = rng.standard_normal((layers, WIDTH), np.float32) / layers
    nodes, weights = [], {}
    for k in range(layers):
        weights[f"w{k}"], weights[f"b{k}"] = matrices[k], biases[k]
        nodes += [
            helper.make_node("MatMul", [f"h{k}", f"w{k}"], [f"m{k}"], f"product{k}"),
            helper.make_node("Add", [f"m{k}", f"b{k}"], [f"a{k}"], f"bias{k}"),
            helper.make_node("Tanh", [f"a{k}"], [f"t{k}"], f"tanh{k}"),
            helper.make_node("Add", [f"t{k}", f"h{k}"], [f"h{k + 1}"], f"residual{k}"),
        ]
    nodes.append(helper.make_node("ReduceSum", [f"h{layers}"], ["loss"], "sum", keepdims=0))

    def declared(name: str, shape: tuple) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    graph = helper.make_graph(nodes, "chain", [declared("h0", (2, WIDTH))], [declared("loss", ())])
    if weights_as_inputs:
        graph.input.extend(declared(name, array.shape) for name, array in weights.items())
    else:
        graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), weights
