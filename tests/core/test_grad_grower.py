import pytest

from popart_autodiff_py.core import (
    Activity,
    AliasModel,
    BwdGraphInfo,
    Callee,
    GradGrower,
    GraphError,
)

from .graphs import Growers, build, formula, op, tensors


class Growth:
    def __init__(self, text, wrt, of):
        self.fwd = build(text)
        self.bwd = build("g h -> ; l = dLoss", self.fwd.ir, "bwd")
        self.growers, self.aliases = Growers(self.bwd), AliasModel(self.bwd)
        self._ends = tensors(self.fwd, wrt), tensors(self.fwd, of)

    def grow(self, seeded="", losses=(), info=None, grow_op=None):
        found = GradGrower(grow_op or self.growers.op, self.growers.sum).grow_grads(
            Activity(self.fwd, *self._ends),
            self.aliases,
            list(zip(tensors(self.fwd, seeded), self.bwd.inputs)),
            [(op(self.fwd, name), op(self.bwd, "l"), {0: 0}) for name in losses],
            info or {},
        )
        return {tensor.name: formula(gradient) for tensor, gradient in found}


def test_it_starts_from_provided_tensors_and_sums_the_edges():
    growth = Growth("x -> y; s = Mul x x; y = Exp s", "x", "y")
    assert growth.grow("y") == {
        "y": "g",
        "s": "dExp0(g, y)",
        "x": "Sum(dMul0(dExp0(g, y), x), dMul1(dExp0(g, y), x))",
    }
    assert [each.origin for each in growth.bwd.ops()] == ["", "y", "s", "s", "s"]


def test_it_starts_from_a_provided_op():
    growth = Growth("x -> loss; y = Sin x; loss = Loss y", "x", "y")
    assert growth.grow(losses=["loss"]) == {"y": "dLoss()", "x": "dSin0(dLoss(), x)"}
    assert growth.growers.grown == ["y"]


def test_it_starts_from_both():
    growth = Growth("x -> loss y; y = Sin x; loss = Loss y", "x", "y")
    assert growth.grow("y", ["loss"])["x"] == "dSin0(Sum(g, dLoss()), x)"


def test_a_seeded_tensor_also_collects_what_reaches_it():
    growth = Growth("x -> a b; a = Sin x; b = Exp a", "x", "a b")
    assert growth.grow("a b")["a"] == "Sum(g, dExp0(h, b))"


def test_only_active_ops_are_grown_and_a_zero_gradient_grows_nothing():
    text = "x z -> y; a = Sin x; b = Floor a; c = Sin z; d = Sin x; e = Add b c; y = Add e x"
    growth = Growth(text, "x", "y")
    assert growth.grow("y") == {"y": "g", "e": "g", "b": "g", "x": "g"}
    assert growth.growers.grown == ["y", "e", "b"]


def test_the_alias_model_is_kept_current():
    growth = Growth("x -> y; y = View x", "x", "y")
    growth.grow("y")
    assert growth.aliases.buffer_of(growth.bwd.ops()[-1].outputs[0]).name == "g"


def test_the_called_graph_information_covers_the_callees_and_not_the_graph_itself():
    growth = Growth("x -> y; y = Call x", "x", "y")
    op(growth.fwd, "y").callees = [Callee(build("p -> p", growth.fwd.ir, "body"))]
    with pytest.raises(GraphError, match="calls graph 'body', which has no gradient information"):
        growth.grow("y")
    with pytest.raises(GraphError, match="'fwd' is being differentiated"):
        growth.grow("y", info={"body": BwdGraphInfo(), "fwd": BwdGraphInfo()})
    assert growth.grow("y", info={"body": BwdGraphInfo()})["x"] == "dCall0(g)"


def test_a_grower_must_answer_for_each_input():
    with pytest.raises(GraphError, match="has 2 inputs but got 1 gradients"):
        Growth("x -> y; y = Mul x x", "x", "y").grow("y", grow_op=lambda op, given, _: given)


def test_a_growers_exception_comes_through_and_leaves_no_stamp():
    growth = Growth("x -> y; y = Sin x", "x", "y")
    with pytest.raises(ZeroDivisionError):
        growth.grow("y", grow_op=lambda *_: 1 / 0)
    assert growth.bwd.add_op("Later", [], ["later"]).origin == ""
