import logging

import pytest

from popart_autodiff_py.core import GraphError, OpGradRegistry, PathMark, TensorGradRegistry
from popart_autodiff_py.core import graph_from_loss_to_loss_updater as updater

from .graphs import build, op, tensors


@pytest.fixture
def graph():
    graph = build("x g h -> y; s = Mul x x; a b c = Split s; y = Add a b; off = Exp x")
    graph.tensor("y").to_loss = PathMark.Yes
    updater.propagate(graph)
    return graph


@pytest.fixture
def edges(graph):
    registry = TensorGradRegistry(graph)
    registry.initialize(tensors(graph, "y"))
    return registry


@pytest.fixture
def outputs(graph):
    registry = OpGradRegistry(graph)
    registry.initialize()
    return registry


def test_a_tensor_expects_an_edge_for_each_slot_that_leads_to_the_loss(graph, edges):
    expected = list(map(edges.get_number_expected_edges, tensors(graph, "x s a c y off")))
    assert expected == [2, 1, 1, 0, 1, 0]


def test_a_tensor_is_handed_over_once_when_all_its_edges_have_come(graph, edges):
    x, g, h = graph.inputs
    edges.insert(x, g)
    assert edges.pop_complete() is None
    edges.insert(x, h)
    assert edges.pop_complete() == (x, [g, h])
    assert (edges.pop_complete(), edges.pop_failed()) == (None, None)
    with pytest.raises(GraphError, match="too many edges: tensor 'x'"):
        edges.insert(x, g)


def test_giving_up_the_last_missing_edge_completes_a_tensor(graph, edges):
    x, g, _ = graph.inputs
    edges.insert(x, g)
    edges.decrement_number_expected_edges(x)
    assert edges.get_number_expected_edges(x) == 1
    assert (edges.pop_complete(), edges.pop_failed()) == ((x, [g]), None)


def test_a_tensor_fails_when_it_expects_no_edge(graph, edges):
    x = graph.tensor("x")
    edges.decrement_number_expected_edges(x)
    assert edges.pop_failed() is None
    edges.decrement_number_expected_edges(x)
    assert (edges.pop_failed(), edges.pop_failed(), edges.pop_complete()) == (x, None, None)
    with pytest.raises(GraphError, match="too many edges"):
        edges.decrement_number_expected_edges(x)


def test_the_state_is_logged(graph, edges, caplog):
    x, g, s, a = tensors(graph, "x g s a")
    edges.insert(x, g)
    edges.insert(s, g)
    edges.decrement_number_expected_edges(a)
    with caplog.at_level(logging.DEBUG, "popart_autodiff_py"):
        edges.log_dump()
    for line in ("partial: tensor 'x', 1 of 2", "complete: tensor 's'", "failed: tensor 'a'"):
        assert line in caplog.text


def test_an_op_is_complete_with_a_gradient_or_none_for_each_output(graph, outputs):
    split, g = op(graph, "a"), graph.tensor("g")
    assert outputs.get_number_expected_outputs(split) == 2
    outputs.fail_output(split, 0)
    assert (outputs.pop_complete(), outputs.pop_failed()) == (None, None)
    outputs.insert(split, 1, g)
    assert "complete: Split 'a'" in str(outputs)
    assert outputs.pop_complete() == (split, [None, g, None])
    assert (outputs.pop_complete(), outputs.pop_failed()) == (None, None)


def test_an_op_fails_only_when_all_its_outputs_do(graph, outputs):
    split = op(graph, "a")
    outputs.fail_output(split, 1)
    assert outputs.pop_failed() is None
    outputs.fail_output(split, 0)
    assert (outputs.pop_failed(), outputs.pop_failed()) == (split, None)


@pytest.mark.parametrize("output", [0, 2, 3])
def test_a_gradient_that_an_op_does_not_wait_for_is_an_error(graph, outputs, output):
    split, g = op(graph, "a"), graph.tensor("g")
    outputs.insert(split, 0, g)
    with pytest.raises(GraphError, match=f"does not wait for a gradient of its output {output}"):
        outputs.insert(split, output, g)
