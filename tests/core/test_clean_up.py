import pytest

from popart_autodiff_py import _core

from .graphs import build, labels, names, op, traits


@pytest.mark.parametrize(("keep_writes", "left"), [(True, "y u"), (False, "y")])
def test_dead_work_goes_and_inputs_stay(keep_writes, left):
    graph = build("x w -> y; y = Exp x; a = Exp w; b = Exp a; u = Overwrite w")
    _core.remove_dead(graph, keep_writes)
    assert labels(graph.ops()) == left
    assert names(graph.tensors()) == f"x w {left}"


def repeats(origin, op_type="Exp"):
    ir = _core.Ir(traits)
    ir.stamp(origin, b"")
    return build(f"x -> y; a = {op_type} x; b = {op_type} x; c = Sin a; d = Sin b; y = Add c d", ir)


def test_repeated_backward_work_is_merged_all_the_way_down():
    graph = repeats("loss")
    _core.merge_repeated(graph)
    assert labels(graph.ops()) == "a c y"
    assert names(op(graph, "y").inputs) == "c c"


def test_forward_work_is_merged_only_where_it_has_no_gradient():
    graph = repeats("")
    _core.merge_repeated(graph)
    assert labels(graph.ops()) == "a b c d y"
    graph.tensor("a").differentiable = graph.tensor("b").differentiable = False
    _core.merge_repeated(graph)
    assert labels(graph.ops()) == "a c d y"


@pytest.mark.parametrize(
    ("op_type", "field", "value"),
    [
        ("Random", "name", ""),
        ("Overwrite", "name", ""),
        ("Exp", "attributes", b"other"),
        ("Exp", "annotations", b"another IPU"),
        ("Exp", "recomputed", True),
    ],
)
def test_work_that_only_looks_the_same_is_not_merged(op_type, field, value):
    graph = repeats("loss", op_type)
    setattr(op(graph, "b"), field, value)
    _core.merge_repeated(graph)
    assert labels(graph.ops()) == "a b c d y"
