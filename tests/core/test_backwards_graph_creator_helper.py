import warnings

import pytest

from popart_autodiff_py.core import BackwardsGraphCreatorHelper, BwdGraphInfo, GraphError

from .graphs import build, formula, fwd, grad, helper_for, labels, names

TEXT = "x w unused -> y z; h = Mul x w; y = Exp h; z = Sin w"


def test_by_default_each_output_is_provided_and_each_input_that_can_is_given():
    graph = build(TEXT)
    helper, bwd = helper_for(graph)
    info = helper.populate_bwd_graph()
    assert info == helper.make_grad_info()
    assert info == BwdGraphInfo(
        "bwd", [grad("y"), grad("z"), fwd("w"), fwd("x"), fwd("y")], [grad("x"), grad("w")]
    )
    assert formula(bwd.outputs[0]) == "dMul0(dExp0(y_grad, y), w)"
    assert labels(graph.ops()) == "h y z"


def test_the_given_orders_are_kept_and_a_provided_gradient_stays_even_if_unread():
    helper, _ = helper_for(build(TEXT))
    info = helper.populate_bwd_graph(["z", "y"], ["h", "x"])
    assert info.expected_inputs == [grad("z"), grad("y"), fwd("w"), fwd("y")]
    assert info.expected_outputs == [grad("h"), grad("x")]


def test_a_gradient_that_is_zero_is_still_an_output():
    helper, bwd = helper_for(build("x -> y; y = Floor x"))
    assert helper.populate_bwd_graph().expected_outputs == [grad("x")]
    assert formula(bwd.outputs[0]) == "Zeros()"


@pytest.mark.parametrize(
    ("provided", "required", "message"),
    [
        (None, [], "is empty"),
        (None, ["unused"], "'unused' .* cannot be made"),
        (["z"], ["x"], "'x' .* cannot be made"),
        (["y", "y"], None, "provided twice"),
        (["nothing"], None, "no tensor 'nothing'"),
    ],
)
def test_what_cannot_be_made_is_an_error(provided, required, message):
    with pytest.raises(GraphError, match=message):
        helper_for(build(TEXT))[0].populate_bwd_graph(provided, required)


def test_it_fills_its_graph_once():
    helper, _ = helper_for(build(TEXT))
    with pytest.raises(GraphError, match="not filled yet"):
        helper.make_grad_info()
    helper.populate_bwd_graph()
    with pytest.raises(GraphError, match="already filled"):
        helper.populate_bwd_graph()


def test_a_write_in_place_is_refused_only_on_the_path():
    text = "x k -> y; v = View x; u = Overwrite v; y = Mul x k"
    with pytest.raises(GraphError, match=r"Overwrite 'u' .* overwrites tensor 'x'"):
        helper_for(build(text))[0].populate_bwd_graph()
    assert helper_for(build(text))[0].populate_bwd_graph(None, ["k"]).expected_outputs == [
        grad("k")
    ]


def test_ids_convert_both_ways_even_where_names_collide():
    helper, bwd = helper_for(build("y_grad x -> y; h = Mul x y_grad; y = Exp h"))
    helper.populate_bwd_graph(None, ["x"])
    assert helper.fwd_id_to_bwd_id("y_grad") != helper.fwd_id_to_bwd_grad_id("y")
    for name in ("y_grad", "y"):
        assert helper.bwd_id_to_fwd_id(helper.fwd_id_to_bwd_id(name)) == fwd(name)
    for name in ("y", "h", "x"):
        assert helper.bwd_id_to_fwd_id(helper.fwd_id_to_bwd_grad_id(name)) == grad(name)
    assert helper.fwd_id_to_bwd_grad_id("x") == bwd.outputs[0].name
    with pytest.raises(GraphError, match="does not read tensor 'h'"):
        helper.fwd_id_to_bwd_id("h")
    with pytest.raises(GraphError, match="no gradient of tensor 'y_grad'"):
        helper.fwd_id_to_bwd_grad_id("y_grad")


@pytest.mark.parametrize("warn", [False, True])
def test_pruning_removes_what_is_dead_but_for_protected_inputs(warn):
    graph = build("a b c -> y; y = Exp a; d = Mul b c; e = Exp d")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        BackwardsGraphCreatorHelper.do_prune(graph, [0, 2], warn)
    assert (names(graph.tensors()), labels(graph.ops())) == ("a c y", "y")
    assert [str(each.message).split(" of ")[0] for each in caught] == ["input 'c'"] * warn
    with pytest.raises(GraphError, match="no input 2 to protect"):
        BackwardsGraphCreatorHelper.do_prune(graph, [2])
