"""Feeds large weights to a session as inputs, so that all sessions read one copy of them.

Given an initializer, ONNX Runtime copies it, and then transposes or packs the copy.
"""

from typing import Dict, List, Tuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ...model import Model
from ...storage.walking import names_read
from ...storage.weights import Weight
from ...storage.wire import LARGE_BYTES

#: Constant kernels let the runtime fold BatchNormalization and use its blocked layout.
_KERNEL_RANK = 4


def with_weights_fed(model: Model) -> Tuple[Model, Dict[str, np.ndarray]]:
    """Gives the model with those weights as inputs, and the arrays to feed them."""
    listed = {each.name for each in model.structure.graph.input}
    fed = {
        name: weight
        for name, weight in model.weights.items()
        if weight.nbytes >= LARGE_BYTES and weight.is_plain
        if len(weight.shape) < _KERNEL_RANK and name not in listed
    }
    if not fed:
        return model, {}
    proto = model.skeleton()
    graph = proto.graph
    graph.input.extend(helper.make_tensor_value_info(k, w.dtype, w.shape) for k, w in fed.items())
    turned = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Transpose" and node.input[0] in fed
        if len(fed[node.input[0]].shape) == 2
        and all(each.ints != [0, 1] for each in node.attribute)
    }
    for node in list(graph.node) if turned else ():
        if node.op_type == "Gemm" and node.input[1] in turned:
            _transpose_in_gemm(node, turned[node.input[1]])
        elif node.op_type == "Gather" and node.input[0] in turned and not _integer(node, "axis"):
            table = turned[node.input[0]]
            graph.node.extend(_gather_columns(node, table, fed[table].shape[0]))
    rest = {name: weight for name, weight in model.weights.items() if name not in fed}
    for node in graph.node:
        if (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits") and node.input[1] in fed:
            rest.update(_with_own_copies(node, model))
    unread = turned.keys() - names_read(graph)
    for place in reversed(range(len(graph.node))) if unread else ():
        if unread.intersection(graph.node[place].output):
            del graph.node[place]
    return model.derive(proto, rest), {name: weight.mapped() for name, weight in fed.items()}


def _with_own_copies(node: NodeProto, model: Model) -> Dict[str, Weight]:
    """Gives a 4-bit product initializers to pack, without which it takes over half as long again.

    It computes in float32, as it does when it is fed, whatever rounding its file allows.
    """
    names = [name for name in node.input[1:] if name]
    is_plain = not any(node.input[4:]) and _integer(node, "bits") in (0, 4)
    if not is_plain or not model.weights.keys() >= set(names):
        return {}
    scales_and_zeros = [model.weights[name].dtype for name in names[1:]]
    if scales_and_zeros not in ([TensorProto.FLOAT], [TensorProto.FLOAT, TensorProto.UINT8]):
        return {}
    node.input[1:] = [name and f"{name}/packed" for name in node.input[1:]]
    _set_integer(node, "accuracy_level", 1)
    return {f"{name}/packed": model.weights[name] for name in names}


def _integer(node: NodeProto, name: str) -> int:
    return next((each.i for each in node.attribute if each.name == name), 0)


def _set_integer(node: NodeProto, name: str, value: int) -> None:
    kept = [each for each in node.attribute if each.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def _transpose_in_gemm(node: NodeProto, matrix: str) -> None:
    """The runtime does this for a MatMul, but not for a Gemm that shares a Transpose with one."""
    _set_integer(node, "transB", 1 - _integer(node, "transB"))
    node.input[1] = matrix


def _gather_columns(node: NodeProto, table: str, width: int) -> List[NodeProto]:
    """Has an embedding that is tied to a head transpose only the rows that it takes."""
    indices, name = node.input[1], f"{node.output[0]}/columns/{{}}".format
    nodes = [
        helper.make_node("Constant", [], [name("flat")], value_ints=[-1]),
        helper.make_node("Constant", [], [name("width")], value_ints=[width]),
        helper.make_node("Reshape", [indices, name("flat")], [name("indices")]),
        helper.make_node("Gather", [table, name("indices")], [name("taken")], axis=1),
        helper.make_node("Transpose", [name("taken")], [name("rows")]),
        helper.make_node("Shape", [indices], [name("outer")]),
        helper.make_node("Concat", [name("outer"), name("width")], [name("shape")], axis=0),
    ]
    inputs = [name("rows"), name("shape")]
    node.CopyFrom(helper.make_node("Reshape", inputs, node.output, node.name, allowzero=1))
    return nodes
