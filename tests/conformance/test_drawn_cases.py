"""Ops with random shapes, operands and attributes, judged as ONNX's node tests are."""

import os

import pytest

from tests.conformance import judging
from tests.conformance.drawn import DRAWERS, drawn_case

#: Set this for a longer search.
DRAWS = int(os.environ.get("OPERATOR_DRAWS", "3"))


@pytest.mark.parametrize("op_type", DRAWERS)
def test_drawn_cases(op_type):
    cases = filter(None, (drawn_case(op_type, seed) for seed in range(DRAWS)))
    verdicts = list(map(judging.judge, cases))
    if not verdicts:
        pytest.skip("this ONNX Runtime runs none of them")
    assert judging.failures(verdicts) == []
    assert any(each.outcome == judging.RIGHT for each in verdicts)
