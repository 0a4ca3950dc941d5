"""Symbolic sizes, held to the integers that they stand for."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from popart_autodiff_py.ir import dims
from tests.ir.evaluating import value_of

A, B = dims.named("a"), dims.named("b")
_SIZES = [{"a": a, "b": b} for a, b in itertools.product([0, 1, 2, 3, 7], repeat=2)]

_polynomials = st.recursive(
    st.sampled_from([A, B, 0, 1, 2, 3, -1]),
    lambda parts: (
        st.builds(lambda x, y: x + y, parts, parts) | st.builds(lambda x, y: x * y, parts, parts)
    ),
    max_leaves=5,
)
_sizes = _polynomials.filter(dims.is_non_negative)
_seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@_seeded
@given(_polynomials, _polynomials, st.integers(1, 5))
def test_arithmetic(x, y, divisor):
    for sizes in _SIZES:
        p, q = value_of(x, sizes), value_of(y, sizes)
        found = [value_of(each, sizes) for each in (x + y, x - y, x * y, x // divisor)]
        assert found == [p + q, p - q, p * q, p // divisor]
        assert p >= 0 or not dims.is_non_negative(x)
        least = dims.minimum(x, y)
        assert least is None or value_of(least, sizes) == min(p, q)


@_seeded
@given(_sizes, _sizes)
def test_quotient(x, y):
    found = dims.quotient(x, y)
    for sizes in _SIZES:
        p, q = value_of(x, sizes), value_of(y, sizes)
        assert found is None or q == 0 or value_of(found, sizes) == p // q


def test_broadcasting_wherever_it_is_valid():
    pool = [0, 1, 3, A, B, A * B, *(dims.minimum(A, cap) for cap in (1, 2, B))]
    for x, y, sizes in itertools.product(pool, pool, _SIZES):
        p, q = value_of(x, sizes), value_of(y, sizes)
        if p == q or 1 in (p, q):
            result, size = dims.broadcast(x, y), q if p == 1 else p
            assert value_of(result, sizes) == size
            assert p == size or dims.may_stretch(x, result)


def test_equal_polynomials_are_equal():
    assert (A + B) * (A - B) == A * A - B * B
    assert dims.quotient(12 * A * B, 4 * B) == 3 * A
    assert A + 1 - A == 1


def test_a_name_is_never_read_as_an_expression():
    assert dims.named("a + b") != A + B
    assert dims.named("a*b") != A * B
    assert dims.named("?0") != dims.fresh(0)
    assert dims.named("a + b").name == "a + b"
    assert (A + 1).name is None


def test_long_expressions_stay_distinct_and_small():
    x = A
    for _ in range(200):
        previous, x = x, (x + 1) // 2
        assert x != previous
    assert len(str(x)) < 400


def test_a_product_that_would_explode_is_given_up():
    with pytest.raises(OverflowError):
        dims.product(dims.named(f"n{k}") + 1 for k in range(40))
