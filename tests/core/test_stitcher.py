import pytest

from popart_autodiff_py.core import BwdGraphInfo, Callee, GraphError, Stitcher, StitchStrategy

from .graphs import build, formula, helper_for, names, op

#: Its backward graph reads the inner `a`, the input `x` and the output `y`.
TEXT = "x -> y; a = Sin x; b = Sin a; y = Exp b"


def stitched(strategy, graph, indices=None):
    helper, bwd = helper_for(graph)
    stitcher = Stitcher(StitchStrategy.__members__[strategy], graph.add_output)
    info = stitcher.stitch(
        graph, helper.populate_bwd_graph(None, None, {"body": BwdGraphInfo()}), indices
    )
    assert len(info.expected_inputs) == len(bwd.inputs)
    return " ".join(each.fwd_id for each in info.expected_inputs[1:]), bwd


@pytest.mark.parametrize(
    ("strategy", "reads", "outputs", "a", "y"),
    [
        ("AddFwdOutputs", "a x y", "y a", "a", "y"),
        ("SafeAddFwdOutputs", "a x y", "y a", "a", "y"),
        ("RecomputeMinimal", "x y", "y", "Sin(x)", "y"),
        ("RecomputeAllNonInputs", "x", "y", "Sin(x)", "Exp(Sin(Sin(x)))"),
    ],
)
def test_each_strategy_supplies_the_forward_values_in_its_way(strategy, reads, outputs, a, y):
    graph = build(TEXT)
    found, bwd = stitched(strategy, graph)
    assert (found, names(graph.outputs)) == (reads, outputs)
    assert formula(bwd.outputs[0]) == f"dSin0(dSin0(dExp0(y_grad, {y}), {a}), x)"
    assert all(each.recomputed != each.op_type.startswith("d") for each in bwd.ops())


@pytest.mark.parametrize(("direct", "outputs"), [(True, "y a"), (False, "y")])
def test_the_safe_strategy_adds_outputs_only_where_every_caller_can_take_them(direct, outputs):
    graph = build(TEXT)
    op(build("p -> q; q = Call p", graph.ir, "caller"), "q").callees = [
        Callee(graph, direct=direct)
    ]
    stitched("SafeAddFwdOutputs", graph)
    assert names(graph.outputs) == outputs


@pytest.mark.parametrize("strategy", ["RecomputeMinimal", "RecomputeAllNonInputs"])
@pytest.mark.parametrize("source", ["Random", "Call"])
def test_what_is_random_is_kept_even_inside_a_callee(strategy, source):
    graph = build(f"x -> y; r = {source}; s = Sin r; y = Mul x s")
    if source == "Call":
        op(graph, "r").callees = [Callee(build("-> n; n = Random", graph.ir, "body"))]
    reads, bwd = stitched(strategy, graph)
    assert (reads, names(graph.outputs)) == ("r", "y r")
    assert formula(bwd.outputs[0]) == "dMul0(y_grad, Sin(r))"


def test_given_indices_replace_the_strategys_choice():
    reads, bwd = stitched("RecomputeMinimal", build(TEXT), [3])
    assert reads == "a x"
    assert "Exp(Sin(a))" in formula(bwd.outputs[0])


@pytest.mark.parametrize(
    ("index", "message"),
    [(0, "is a gradient"), (2, "already an input"), (3, "already an output"), (4, "has only 4")],
)
def test_an_input_that_cannot_be_stitched_is_an_error(index, message):
    with pytest.raises(GraphError, match=message):
        stitched("AddFwdOutputs", build(TEXT), [index])


def test_information_that_is_out_of_date_is_an_error():
    graph = build(TEXT)
    helper_for(graph)[0].populate_bwd_graph()
    with pytest.raises(GraphError, match="does not describe graph 'bwd'"):
        Stitcher(StitchStrategy.RecomputeMinimal, graph.add_output).stitch(
            graph, BwdGraphInfo("bwd")
        )
