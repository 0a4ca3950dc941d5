"""Graphs of made-up ops, and growers that record what they are asked. The core knows no op."""

from popart_autodiff_py.core import (
    BackwardsGraphCreatorHelper,
    ExpectedConnection,
    ExpectedConnectionType,
    Ir,
    OpTraits,
)

_TRAITS = {
    "Random": {"deterministic": False},
    "View": {"view_of": 0},
    "Overwrite": {"view_of": 0, "modifies": 0},
    "Pick": {"non_differentiable_inputs": [1]},
    "Call": {"follows_callees": True},
}


def traits(domain, op_type):
    return OpTraits(**{"deterministic": True, **_TRAITS.get(op_type, {})})


def build(text, ir=None, id="fwd"):
    """A graph from text such as "x w -> y; h = Mul x w; y = Exp h". `_` is an absent tensor."""
    graph = (ir or Ir(traits)).create_graph(id)
    ends, *lines = text.split(";")
    inputs, outputs = (part.split() for part in ends.split("->"))
    for name in inputs:
        graph.add_input(name)
    for line in lines:
        written, (op_type, *read) = (
            ["" if name == "_" else name for name in part.split()] for part in line.split("=")
        )
        graph.add_op(op_type, read, written)
    graph.outputs = tensors(graph, " ".join(outputs))
    return graph


def tensors(graph, text):
    return [graph.tensor(name) for name in text.split()]


def op(graph, output):
    return graph.tensor(output).producer


def names(items):
    return " ".join("_" if tensor is None else tensor.name for tensor in items)


def labels(ops):
    return " ".join(each.label for each in ops)


def formula(tensor):
    """How a tensor is computed from its graph's inputs."""
    if tensor.producer is None:
        return tensor.name
    return f"{tensor.producer.op_type}({', '.join(map(formula, tensor.producer.inputs))})"


def fwd(name):
    return ExpectedConnection(name, ExpectedConnectionType.Fwd)


def grad(name):
    return ExpectedConnection(name, ExpectedConnectionType.FwdGrad)


class Growers:
    """An edge gradient is `d<Op><slot>` of the output gradients and of what the op's rule reads."""

    def __init__(self, bwd):
        self.bwd, self.grown = bwd, []

    def op(self, op, gradients, wanted):
        self.grown.append(op.label)
        given = [each for each in gradients if each is not None]
        if op.op_type in ("Add", "Floor"):
            return [given[0] if op.op_type == "Add" else None for _ in wanted]
        if op.op_type == "View":
            return self.bwd.emit("View", given, [None])
        edges = []
        for slot, is_wanted in enumerate(wanted):
            read = {"Exp": op.outputs, "Sin": op.inputs, "Mul": op.inputs[::-1][slot:][:1]}
            inputs = given + read.get(op.op_type, [])
            edges += self.bwd.emit(f"d{op.op_type}{slot}", inputs, [None]) if is_wanted else [None]
        return edges

    def sum(self, tensor, edges):
        return self.bwd.emit("Sum" if edges else "Zeros", edges, [None])[0]


def helper_for(graph):
    bwd = graph.ir.create_graph(graph.ir.unique_graph_id("bwd"))
    growers = Growers(bwd)
    return BackwardsGraphCreatorHelper(graph, bwd, growers.op, growers.sum), bwd
