"""The loss-path updater, `Activity` and `AliasModel`."""

import pytest

from popart_autodiff_py.core import Activity, AliasModel, Callee, GraphError, PathMark
from popart_autodiff_py.core import graph_from_loss_to_loss_updater as updater

from .graphs import build, labels, names, op, tensors

FORK = "x z -> c d e; a = Exp x; b = Mul a z; c = Exp b; d = Exp a; e = Exp z"


def marked(nodes, mark, value=PathMark.Yes):
    return [node for node in nodes if getattr(node, mark) == value]


def test_to_loss_spreads_to_ancestors_and_from_loss_to_descendants():
    graph = build(FORK)
    graph.tensor("b").to_loss = graph.tensor("a").from_loss = PathMark.Yes
    updater.propagate(graph)
    assert names(marked(graph.tensors(), "to_loss")) == "x z a b"
    assert labels(marked(graph.ops(), "to_loss")) == "a b"
    assert labels(marked(graph.ops(), "to_loss", PathMark.No)) == "c d e"
    assert names(marked(graph.tensors(), "from_loss")) == "a b c d"
    assert labels(marked(graph.ops(), "from_loss")) == "b c d"
    assert names(marked(graph.tensors(), "from_loss", PathMark.No)) == "x z e"


def test_marks_spread_from_ops_too_and_can_be_unset():
    graph = build(FORK)
    op(graph, "b").to_loss = op(graph, "b").from_loss = PathMark.Yes
    updater.propagate(graph)
    assert names(marked(graph.tensors(), "to_loss")) == "x z a"
    assert names(marked(graph.tensors(), "from_loss")) == "b c"
    updater.unset_all(graph)
    nodes = graph.ops() + graph.tensors()
    assert {(node.to_loss, node.from_loss) for node in nodes} == {(PathMark.Undefined,) * 2}


def activity_of(graph, wrt, of):
    return Activity(graph, tensors(graph, wrt), tensors(graph, of))


def test_what_is_both_varied_and_useful_is_active():
    graph = build(FORK)
    activity = activity_of(graph, "x", "c")
    assert names(filter(activity.is_varied, graph.tensors())) == "x a b c d"
    assert names(filter(activity.is_useful, graph.tensors())) == "x z a b c"
    assert names(filter(activity.is_active, graph.tensors())) == "x a b c"
    assert labels(activity.active_ops()) == "a b c"
    assert activity.wanted_inputs(op(graph, "b")) == [True, False]
    assert not activity.is_active_op(op(graph, "d"))


def test_no_gradient_passes_an_integer_a_stop_or_an_index():
    graph = build("x -> y; i = Exp x; s = Exp x; k = Exp x; p = Pick x k; y = Sum i s p")
    graph.tensor("i").differentiable = False
    graph.tensor("s").stops_gradient = True
    assert labels(activity_of(graph, "x", "y").active_ops()) == "p y"


@pytest.mark.parametrize(
    ("feedback", "active", "use"),
    [([], "a y", ([0], [0])), ([(0, 0), (1, 1)], "a b y z", ([0, 1], [0, 1]))],
)
def test_activity_follows_a_callee_and_its_iterations(feedback, active, use):
    graph = build("a b c -> y z; y z = Call a b c")
    body = build("p q r -> u v; u = Exp p; v = Exp q", graph.ir, "body")
    op(graph, "y").callees = [Callee(body, feedback=[(1 - i, j) for i, j in feedback])]
    activity = activity_of(graph, "a b c", "y")
    assert names(filter(activity.is_active, graph.tensors())) == active.replace(" z", "")
    assert activity.callee_use(op(graph, "y"), 0) == use


def test_views_share_a_buffer():
    graph = build("x -> c; a = View x; b = View a; c = Exp b")
    aliases = AliasModel(graph)
    x, a, b, c = tensors(graph, "x a b c")
    assert (aliases.buffer_of(b), aliases.buffer_of(c)) == (x, c)
    assert names(aliases.aliases_of(a)) == "x a b"
    assert aliases.are_aliased(a, b)
    assert not aliases.are_aliased(b, c)
    (d,) = graph.emit("View", [c], [None])
    aliases.update()
    assert aliases.buffer_of(d) is c


def test_a_write_comes_after_every_reader_of_the_old_value():
    graph = build(
        "w -> n; v = View w; r = Exp v; u = Overwrite w; s = View u; n = Exp s; q = Sin w"
    )
    aliases = AliasModel(graph)
    assert labels(aliases.writers_of(graph.tensor("v"))) == "u"
    assert not aliases.writers_of(graph.tensor("r"))
    assert labels(aliases.readers_before(op(graph, "u"))) == "v r q"
    with pytest.raises(GraphError, match="overwrites nothing"):
        aliases.readers_before(op(graph, "r"))
