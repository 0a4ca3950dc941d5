"""Backward ops that take over the op after them."""

import numpy as np
import pytest

import popart_autodiff_py as pad
from tests.support.derivatives import assert_derivatives, normal
from tests.support.models import checked, op_types, parse

TIED = """g (double[5, 3] table) => (double[4, 5] y) {
    rows = Gather(table, tokens) turned = Transpose(table) y = MatMul(rows, turned) }"""


def tied():
    return parse(TIED, tokens=np.array([1, 4, 1, -1]))


def test_a_tied_embedding_needs_no_transpose_zeros_or_sum():
    assert_derivatives(tied(), normal(0, table=(5, 3)))
    kinds = op_types(checked(pad.vjp(tied())))
    assert kinds.count("Transpose") == 1
    assert not {"ConstantOfShape", "Add"} & set(kinds)


@pytest.mark.parametrize(
    "flags", ["transA = 0", "transA = 1", "transB = 1", "transA = 1, transB = 1"]
)
def test_transposed_factors(flags):
    text = f"""g (double[3, 3] a, double[3, 3] b) => (double[3, 3] y) {{
        p = Transpose(a) q = Transpose<perm = [1, 0]>(b) y = Gemm<alpha = 2.0, {flags}>(p, q) }}"""
    assert_derivatives(parse(text), normal(0, a=(3, 3), b=(3, 3)))
    assert op_types(pad.vjp(parse(text))).count("Transpose") == 2


@pytest.mark.parametrize("inner", ["turned", "rows"])
def test_a_gradient_that_is_also_an_output_is_left_alone(inner):
    feeds = normal(0, table=(5, 3), y_grad=(4, 5))
    alone, both = (
        pad.Session(pad.vjp(tied(), wrt=wrt), "cpu").run(feeds)
        for wrt in ("table", ["table", inner])
    )
    rows = feeds["table"][[1, 4, 1, -1]]
    expected = {"turned": rows.T @ feeds["y_grad"], "rows": feeds["y_grad"] @ feeds["table"]}
    np.testing.assert_allclose(both[f"{inner}_grad"], expected[inner])
    np.testing.assert_allclose(both["table_grad"], alone["table_grad"])


def test_two_lookups_in_one_table():
    text = """g (double[5, 3] table) => (double[2, 3] y) {
        a = Gather(table, first) b = Gather(table, second) y = Mul(a, b) }"""
    model = parse(text, first=np.array([0, 3]), second=np.array([3, 3]))
    assert_derivatives(model, normal(0, table=(5, 3)))
    assert op_types(pad.vjp(model)).count("ConstantOfShape") == 1
