"""Gradients for every node test that the installed onnx ships."""

import sys

from popart_autodiff_py.ir.builder import ops
from tests.conformance import judging
from tests.conformance.cases import node_cases


def _named(name):
    return next(case for case in node_cases() if case.name == name)


def test_all_are_right_and_none_is_refused(capfd):
    verdicts = [judging.judge(case) for case in node_cases()]
    with capfd.disabled():  # Standard error also gets through from a worker of xdist.
        print(f"\n{judging.summary(verdicts)}", file=sys.stderr)
    assert judging.failures(verdicts) == []
    # A broken reference would leave everything out.
    assert sum(each.outcome == judging.RIGHT for each in verdicts) > len(verdicts) / 2


def test_a_slightly_wrong_rule_is_caught():
    rules = {"Tanh": lambda op, g: g * (1.002 - op.y * op.y)}
    assert judging.judge(_named("test_tanh"), rules).outcome == judging.WRONG


def test_a_kink_is_left_out_whatever_the_rule():
    case = _named("test_relu")
    at_kink = case._replace(feeds={"x": case.published["y"]})
    rules = {"Relu": lambda op, g: ops.Neg(g)}
    assert judging.judge(at_kink, rules).outcome == judging.NOT_SMOOTH
    assert judging.judge(case, rules).outcome == judging.WRONG
