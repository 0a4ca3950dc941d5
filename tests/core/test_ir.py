import gc
import random

import pytest

from popart_autodiff_py import _core
from popart_autodiff_py.core import Callee, GraphError, Ir

from .graphs import build, formula, labels, names, op, tensors, traits


def test_graphs_are_found_by_id():
    ir = Ir()
    first, second = ir.create_graph("a"), ir.create_graph(ir.unique_graph_id("a"))
    assert [graph.id for graph in ir.graphs()] == ["a", "a_2"]
    assert (ir.graph("a"), ir.graph("a_2")) == (first, second)
    assert not ir.has_graph("b")
    with pytest.raises(GraphError, match="no graph 'b'"):
        ir.graph("b")
    with pytest.raises(GraphError, match="not free"):
        ir.create_graph("a")


def test_names_are_found_after_many_are_added_renamed_and_erased():
    graph, held, rng = Ir().create_graph("g"), {}, random.Random(0)
    for _ in range(5000):
        name, other = (f"t{rng.randrange(300)}" for _ in range(2))
        assert graph.find(name) is held.get(name)
        if name not in held:
            held[name] = graph.add_tensor(name)
        elif other in held:
            graph.erase_tensor(held.pop(name))
        else:
            graph.rename(held[name], other)
            held[other] = held.pop(name)
    assert all(graph.find(name) is tensor for name, tensor in held.items())


def test_ends_keep_their_order_and_tensors_know_their_ops():
    graph = build("z a -> y h y; h = Mul a a; y _ m = Norm h _ z")
    assert (names(graph.inputs), names(graph.outputs)) == ("z a", "y h y")
    assert (names(op(graph, "y").inputs), names(op(graph, "y").outputs)) == ("h _ z", "y _ m")
    assert graph.tensor("a").producer is None
    assert labels(graph.tensor("a").consumers) == "h h"
    assert op(graph, "m") is op(graph, "y")


def test_the_schedule_puts_producers_first_and_otherwise_keeps_the_order_of_creation():
    graph = build("x -> y; a = Exp x; y = Add b a; c = Exp x; b = Sin x")
    assert labels(graph.ops()) == "a y c b"
    assert labels(graph.schedule()) == "a b y c"
    _core.requeue(op(graph, "a"))
    _core.requeue(op(graph, "y"))
    assert labels(graph.schedule()) == "c b a y"


def test_a_deep_graph_needs_no_deep_stack():
    graph = Ir().create_graph("deep")
    for index in range(100_000, 0, -1):
        graph.add_op("Exp", [f"t{index - 1}"], [f"t{index}"])
    assert graph.schedule()[0].label == "t1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x -> a; a = Add x b; b = Exp a", "has a cycle"),
        ("x -> a; a = Exp x; a = Sin x", "'a' is defined twice"),
        ("x -> x; x = Exp x", "'x' is defined twice"),
        ("x -> a; a a = Split x", "names one output twice"),
    ],
)
def test_a_malformed_graph_is_refused(text, message):
    with pytest.raises(GraphError, match=message):
        build(text).schedule()


def test_edits_keep_producers_and_consumers_true():
    graph = build("x -> y; a = Exp x; b = Sin x; y = Mul a a")
    x, a, b = tensors(graph, "x a b")
    graph.replace_uses(a, b)
    assert (labels(a.consumers), labels(b.consumers)) == ("", "y y")
    op(graph, "y").inputs = [x, b]
    assert labels(b.consumers) == "y"
    graph.transfer_producer(b, graph.add_tensor("c"))
    graph.rename(x, "in")
    assert b.erased
    assert graph.find("x") is None
    assert formula(graph.outputs[0]) == "Mul(in, Sin(in))"


def test_an_erased_handle_raises():
    graph = build("x -> x; a = Exp x")
    tensor, exp = graph.tensor("a"), op(graph, "a")
    with pytest.raises(GraphError, match="still connected"):
        graph.erase_tensor(tensor)
    graph.erase_op(exp)
    assert tensor.producer is None
    graph.erase_tensor(tensor)
    assert exp.erased
    assert not graph.ops()
    assert not graph.inputs[0].consumers
    for use in (
        lambda: exp.inputs,
        lambda: exp.op_type,
        lambda: exp.is_differentiable_input(0),
        lambda: setattr(exp, "name", "again"),
        lambda: graph.erase_op(exp),
        lambda: tensor.name,
        lambda: graph.add_output(tensor),
    ):
        with pytest.raises(GraphError, match=r"'a'.* was erased"):
            use()


def test_a_handle_keeps_its_ir_alive():
    tensor = build("x -> y; y = Exp x").outputs[0]
    gc.collect()
    assert formula(tensor) == "Exp(x)"


def test_a_tensor_of_another_graph_is_captured_once_and_one_of_another_ir_never():
    outer = build("x -> x")
    inner, x = outer.ir.create_graph("inner"), outer.inputs[0]
    inner.emit("Mul", [x, x], [None])
    assert [inner.captured_from(each) for each in inner.inputs] == [x]
    with pytest.raises(GraphError, match="is in graph 'fwd', not in 'inner'"):
        inner.add_output(x)
    with pytest.raises(GraphError, match="another Ir"):
        inner.capture(build("x -> x").inputs[0])


def test_indices_map_between_an_op_and_its_callee():
    graph = build("c a b -> y; y = Call c a b")
    body = build("p q -> q p", graph.ir, "body")
    call = op(graph, "y")
    call.callees = [Callee(body, input_offset=1, output_offset=1)]
    assert [call.subgraph_in_to_op_in(0, index) for index in range(3)] == [1, 2, None]
    assert [call.op_in_to_subgraph_in(0, index) for index in range(4)] == [None, 0, 1, None]
    assert [call.subgraph_out_to_op_out(0, index) for index in range(3)] == [None, 0, None]
    assert [call.op_out_to_subgraph_out(0, index) for index in (0, 1, 2**64 - 1)] == [1, None, None]
    with pytest.raises(GraphError, match="bad subgraph index 1"):
        call.subgraph_in_to_op_in(1, 0)
    assert body.call_sites() == [call]
    assert _core.reachable_graphs(graph) == [body, graph]
    graph.erase_op(call)
    assert not body.call_sites()


def test_recursion_is_refused():
    ir = Ir(traits)
    first, second = (build("x -> y; y = Call x", ir, id) for id in "ab")
    with pytest.raises(GraphError, match="its own graph"):
        op(first, "y").callees = [Callee(first)]
    op(first, "y").callees, op(second, "y").callees = [Callee(second)], [Callee(first)]
    with pytest.raises(GraphError, match="calls itself"):
        _core.reachable_graphs(first)


def test_a_graph_is_cloned_and_inlined():
    graph = build("x w -> y; h = Mul x w; y = Exp h")
    clone = _core.clone_graph(graph, "clone")
    (twice,) = _core.inline_graph(graph, clone, [clone.outputs[0], clone.inputs[0]])
    assert formula(twice) == "Exp(Mul(Exp(Mul(x, w)), x))"
    assert len(graph.ops()) == 2
