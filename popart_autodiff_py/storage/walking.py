"""Walks the nodes and subgraphs of ONNX's messages."""

from typing import Iterable, Iterator, List, Set

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto


def subgraphs(node: NodeProto) -> List[GraphProto]:
    """The graphs that one node holds."""
    return [each.g for each in node.attribute if each.type == AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, each followed by those of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_graphs(graph: GraphProto) -> List[GraphProto]:
    """This graph, and every graph nested in it."""
    return [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))]


def names_read(graph: GraphProto) -> Set[str]:
    """The names that a node reads or a graph returns, at any depth."""
    returned = {each.name for inner in all_graphs(graph) for each in inner.output}
    return returned.union(*(node.input for node in all_nodes(graph.node)))


def model_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """The nodes of a model's graph and functions, at any depth."""
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        yield from all_nodes(nodes)
