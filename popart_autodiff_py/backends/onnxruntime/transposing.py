"""Transposes the left factor of a wide product once, where ONNX Runtime would many times.

Its kernel transposes that factor anew for each block of the result's columns. A weight's gradient
is such a product, and takes a fifth less time so.
"""

from onnx import NodeProto, helper

from ...model import Model

#: A narrower result has too few blocks to pay for the copy.
_LEAST_COLUMNS = 768


def with_factors_transposed(model: Model) -> Model:
    graph = model.structure.graph
    shapes = {x.name: x.type.tensor_type.shape.dim for x in graph.output}
    for node in reversed(graph.node):
        # A tied embedding adds its rows to the gradient of the head.
        if node.op_type in ("Identity", "ScatterElements") and node.output[0] in shapes:
            shapes[node.input[0]] = shapes[node.output[0]]

    def is_wide(node: NodeProto) -> bool:
        if (node.domain, node.op_type) != ("", "Gemm"):
            return False
        columns = [size.dim_value for size in shapes.get(node.output[0], ())][1:]
        is_turned = any(each.name == "transA" and each.i for each in node.attribute)
        return is_turned and len(columns) == 1 and columns[0] >= _LEAST_COLUMNS

    if not any(map(is_wide, graph.node)):
        return model
    proto, nodes = model.skeleton(), []
    for node in proto.graph.node:
        if is_wide(node):
            name = f"{node.output[0]}/left/{{}}".format
            # The runtime would fold the Transpose of a matrix back into the product.
            nodes += [
                helper.make_node("Constant", [], [name("axes")], value_ints=[0]),
                helper.make_node("Unsqueeze", [node.input[0], name("axes")], [name("one")]),
                helper.make_node("Transpose", [name("one")], [name("turned")], perm=[0, 2, 1]),
                helper.make_node("Flatten", [name("turned")], [name("rows")], axis=2),
            ]
            node.input[0] = name("rows")
            next(each for each in node.attribute if each.name == "transA").i = 0
        nodes.append(node)
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    return model.derive(proto, model.weights)
