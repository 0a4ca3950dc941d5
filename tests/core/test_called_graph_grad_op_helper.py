import pytest

from popart_autodiff_py.core import (
    BwdGraphInfo,
    CalledGraphGradOpHelper,
    Callee,
    GradInOutMapper,
    GradOpInType,
    GraphError,
)

from .graphs import build, fwd, grad, op

INFO = BwdGraphInfo("bwd", [grad("v"), fwd("q"), fwd("u")], [grad("q"), grad("p")])


def helper_with(info):
    graph = build("c a b -> y z; y z = Call c a b")
    body = build("p q -> u v; h = Mul p q; u = Exp h; v = Sin h", graph.ir, "body")
    graph.ir.create_graph("bwd")
    op(graph, "y").callees = [Callee(body, input_offset=1)]
    helper = CalledGraphGradOpHelper(op(graph, "y"))
    if info is not None:
        helper.set_called_subgraph_grad_info(info)
    return helper


def test_it_holds_the_information_of_its_own_callees():
    helper = helper_with({"body": INFO, "another": BwdGraphInfo()})
    assert helper.get_called_subgraph_grad_info() == {"body": INFO}
    assert helper.get_bwd_graph_info(0) == INFO
    assert helper.get_bwd_graph(0).id == "bwd"


@pytest.mark.parametrize(("shift", "to_grad_op"), [(0, None), (5, lambda index: index + 5)])
def test_it_maps_the_backward_graphs_ends_to_the_ops(shift, to_grad_op):
    helper = helper_with({"body": INFO})
    assert helper.get_called_graph_grad_in_info(0, to_grad_op) == [
        GradInOutMapper(shift, 1, GradOpInType.GradOut),
        GradInOutMapper(shift + 1, 2, GradOpInType.In),
        GradInOutMapper(shift + 2, 0, GradOpInType.Out),
    ]
    assert helper.get_called_graph_grad_out_to_non_grad_in(0, to_grad_op) == {
        shift: 2,
        shift + 1: 1,
    }


@pytest.mark.parametrize(
    ("info", "subgraph", "message"),
    [
        (None, 0, "was never set"),
        ({"body": INFO}, 1, "bad subgraph index 1"),
        ({}, 0, "graph 'body', .* has no gradient information"),
        ({"body": BwdGraphInfo("bwd", [fwd("h")])}, 0, "input 0 .* is not stitched"),
        ({"body": BwdGraphInfo("bwd", [grad("p")])}, 0, "input 0 .* is not stitched"),
        ({"body": BwdGraphInfo("bwd", [], [grad("h")])}, 0, "not the gradient of an input"),
        ({"body": BwdGraphInfo("bwd", [], [fwd("p")])}, 0, "not the gradient of an input"),
    ],
)
def test_each_mistake_has_its_own_error(info, subgraph, message):
    helper = helper_with(info)
    with pytest.raises(GraphError, match=message):
        helper.get_called_graph_grad_in_info(subgraph)
        helper.get_called_graph_grad_out_to_non_grad_in(subgraph)
