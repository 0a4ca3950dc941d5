"""The cheaper gradients of a training step, against those that the transforms give."""

import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.passes import default_passes
from popart_autodiff_py.passes.shortcuts import TAKE_SHORTCUTS
from tests.support.derivatives import normal
from tests.support.models import assert_close, checked, op_types, parse, run

ROWS = 4096


def floats(**shapes):
    return {name: np.float32(value) for name, value in normal(0, **shapes).items()}


def both(model, **options):
    passes = default_passes()
    passes.insert_before("spell", TAKE_SHORTCUTS)
    return checked(pad.vjp(model, passes=passes, **options)), pad.vjp(model, **options)


def assert_same(short, usual, feeds):
    results = run(short, feeds)
    for name, value in run(usual, feeds).items():
        assert_close(results[name], value, 1e-5, name)


def test_gelu_keeps_its_slopes():
    short, usual = both(parse("g (float[n] x) => (float[n] y) { y = Gelu(x) }", 20))
    assert len(op_types(short)) < len(op_types(usual))
    x = np.float32([-1e30, -30, -14, -9, -4.4, -2, -0.1, 0, 1, 4.4, 9, 14, 30, 1e30])
    feeds = {"x": x, "y_grad": floats(g=len(x))["g"]}
    found, expected = (run(each, feeds)["x_grad"] for each in (short, usual))
    np.testing.assert_allclose(found, expected, 1e-5, 1e-30)


def test_tanh_gelu_keeps_its_tails():
    model = parse('g (float[n] x) => (float[n] y) { y = Gelu<approximate = "tanh">(x) }', 20)
    short, usual = both(model)
    assert len(op_types(short)) < len(op_types(usual))
    x = np.float32([-1e30, -30, -9, -6, -4.4, -2, -0.1, 0, 1, 4.4, 7, 9, 30, 1e19])
    feeds = {"x": x, "y_grad": floats(g=len(x))["g"]}
    np.testing.assert_allclose(run(short, feeds)["x_grad"], run(usual, feeds)["x_grad"], 1e-6)


@pytest.mark.parametrize(
    "kind, ids",
    [
        ("int64[n, s]", np.int64([[0, 7, -1], [7, ROWS - 1, 7]])),
        ("int64[n, s]", np.zeros((0, 3), np.int64)),
        ("int32[3]", np.int32([5, 5, -ROWS])),
        ("int64", np.array(9)),
    ],
)
def test_an_embeddings_gradient_starts_from_no_table_of_zeros(kind, ids):
    sizes = [*map(str, ids.shape)] if "n," not in kind else ["n", "s"]
    text = f"g ({kind} ids) => (float[{', '.join([*sizes, '3'])}] y) {{ y = Gather(table, ids) }}"
    short, usual = both(parse(text, **floats(table=(ROWS, 3))))
    (last,) = (node for node in short.structure.graph.node if "table_grad" in node.output)
    assert last.op_type == "Gather"
    feeds = {"ids": ids, **floats(y_grad=(*ids.shape, 3))}
    np.testing.assert_array_equal(run(short, feeds)["table_grad"], run(usual, feeds)["table_grad"])


def test_a_tied_embedding_still_adds_to_its_heads_gradient():
    text = f"""g (int64[2] ids) => (float[2, {ROWS}] y) {{
        e = Gather(table, ids) y = Gemm<transB = 1>(e, table) }}"""
    short, usual = both(parse(text, **floats(table=(ROWS, 3))))
    assert op_types(short) == op_types(usual)


HEADS = [
    ("logits = MatMul(x, w)", (3, ROWS)),
    ("logits = Gemm<transB = 1, alpha = 0.5>(x, w, bias)", (ROWS, 3)),
    ("t = Transpose(w) logits = MatMul(x, t)", (ROWS, 3)),
    ("t = Transpose(w) logits = Gemm<transB = 1>(x, t)", (3, ROWS)),
    ("t = Transpose<perm = [0, 1]>(w) logits = MatMul(x, t)", (3, ROWS)),
]


def classifier(head, shape):
    text = f"""g (float[n, 3] x, int64[n] labels) => (float[n] y) {{ {head}
        y = SoftmaxCrossEntropyLoss<reduction = "none", ignore_index = -100>(logits, labels) }}"""
    return parse(text, **floats(w=shape, **({"bias": ROWS} if "bias" in head else {})))


BATCH = {"labels": np.array([0, ROWS - 1, -100, 17]), **floats(x=(4, 3), y_grad=4)}


@pytest.mark.parametrize("head, shape", HEADS)
def test_a_frozen_head_scatters_nothing_into_the_logits(head, shape):
    short, usual = both(classifier(head, shape), wrt="x")
    assert "ScatterElements" in set(op_types(usual)) - set(op_types(short))
    assert_same(short, usual, BATCH)


@pytest.mark.parametrize("wrt", [["x", "w"], ["x", "logits"], ["w"]])
def test_logits_whose_gradient_has_another_use_keep_it(wrt):
    short, usual = both(classifier(*HEADS[1]), wrt=wrt)
    assert "ScatterElements" in op_types(short)
    assert_same(short, usual, BATCH)
