import json
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import popart_autodiff_py as pad
from popart_autodiff_py.cli import main
from popart_autodiff_py.explaining.blocks import blocks_of
from tests.passes.test_memory import ACTIVATION, peak_in_file_order, stack
from tests.support.models import f32, parse

ODD_NAMES = ["$a_1$ <b>&", "[bold]\\frac{", "重み/слой"]


def ones(*shape):
    return np.ones(shape, np.float32)


def mlp():
    return parse(
        """g (float[n,20] x) => (float loss) {
        a = MatMul(x, w1)  h = Tanh(a)  y = MatMul(h, w2)  loss = ReduceSum<keepdims=0>(y) }""",
        w1=ones(20, 30),
        w2=ones(30, 5),
    )


def oddly_named():
    model = mlp()
    for node, name in zip(model.graph.node, ODD_NAMES):
        node.name = name
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = "$h\x1b[31m$"
    return model


def test_the_bytes_are_those_worked_out_by_hand():
    found = pad.explain(mlp(), shapes={"n": 100})
    weights = 4 * (20 * 30 + 30 * 5)
    assert found.bytes == {
        "weights": weights,
        "gradients": weights,
        "optimizer_state": 2 * weights,
        "inputs_and_outputs": 4 * (100 * 20 + 1),
        "peak_activations": peak_in_file_order(pad.grad(mlp(), shapes={"n": 100})),
    }
    assert found.saved_bytes == 4 * 100 * 30
    assert found.largest[0] == ("h", "float32[100, 30]", 12_000, "saved", "")
    assert found.arithmetic["forward"] == 2 * 100 * (20 * 30 + 30 * 5) + 100 * (30 + 5)
    assert found.arithmetic["backward"] >= 2 * 100 * (20 * 30 + 2 * 30 * 5)
    assert pad.explain(mlp(), shapes={"n": 100}, optimizer="SGD").bytes["optimizer_state"] == 0


@pytest.mark.parametrize(
    ("line", "x", "w", "expected"),
    [
        ("y = Conv<group=2>(x, w)", "1,4,5,5", (6, 2, 3, 3), 2 * 6 * 9 * 18),
        ("y = ConvTranspose(x, w)", "1,4,5,5", (4, 2, 3, 3), 2 * 100 * 18),
        ("y = Gemm<transA=1>(x, w)", "7,3", (7, 5), 2 * 3 * 5 * 7),
        # Off the gradient's path an Einsum stays whole. The Mul adds one for each element.
        ('e = Einsum<equation="...ij,...kj->...ik">(x, x) y = Mul(e, w)', "2,3,7", (3,), 15 * 18),
    ],
)
def test_products_count_two_operations_for_each_multiply_add(line, x, w, expected):
    model = parse(f"g (float[{x}] x) => (y) {{ {line} }}", w=ones(*w))
    assert pad.explain(model).arithmetic["forward"] == expected


def test_a_loop_counts_each_iteration():
    model = parse(
        """g (float[10,4] x) => (float[4] y) { y = Scan<num_scan_inputs=1, body =
        b (float[4] h, float[4] row) => (float[4] next) { next = Mul(h, row) }>(w, x) }""",
        w=ones(4),
    )
    assert pad.explain(model).arithmetic["forward"] == 10 * 4


def test_it_says_whether_the_step_fits_an_ipu_and_calls_that_an_estimate():
    small, large = (pad.explain(mlp(), shapes={"n": n}) for n in (100, 3_000_000))
    assert (small.fits_ipu, large.fits_ipu) == (True, False)
    assert "By this estimate the step fits" in str(small)
    assert "does not fit: the activations must be under 660 MB" in str(large)


def test_under_a_budget_it_describes_the_graph_that_grad_gives():
    found = pad.explain(stack(), memory_budget=13 * ACTIVATION)
    fitted = pad.grad(stack(), memory_budget=13 * ACTIVATION)
    assert found.bytes["peak_activations"] == peak_in_file_order(fitted)
    assert found.arithmetic["recomputed"] > 0
    assert found.saved_bytes < pad.explain(stack()).saved_bytes


def test_each_weight_without_a_gradient_has_its_reason():
    model = parse(
        """g (float[2] x) => (float loss) {
        i = Cast<to=7>(rounded)  r = Cast<to=1>(i)  q = Cast<to=1>(table)  t = ReduceSum(q)
        a = Mul(x, w)  b = Mul(a, two)  c = Sum(b, r, t, other)  loss = ReduceSum<keepdims=0>(c) }""",
        **{name: ones(2) for name in ("w", "other", "rounded", "idle")},
        two=f32(2),
        table=np.ones(200, np.int8),
    )
    assert pad.explain(model).no_gradient == {
        "rounded": "its path ends at Cast 'i' in graph 'main'",
        "idle": "the output does not depend on it at all",
        "two": "a scalar constant",
        "table": "it is int8, not floating-point",
    }
    assert pad.explain(model, wrt=["w", "idle"]).no_gradient["other"] == "it is not in wrt"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "--shape n=8"), ({"shapes": {"n": 1}, "optimizer": "adamm"}, "Did you mean 'adam'")],
)
def test_bad_arguments_get_a_remedy(arguments, message):
    with pytest.raises(pad.AutodiffError, match=message):
        pad.explain(mlp(), **arguments)


def texts_of(path):
    return [each.text for each in ElementTree.parse(path).iterfind(".//{*}text")]


def test_names_stay_text_in_pictures_and_in_the_summary(tmp_path):
    pytest.importorskip("matplotlib")
    found = pad.explain(oddly_named(), shapes={"n": 100})
    found.draw_graph(tmp_path / "graph.svg")
    assert {*ODD_NAMES, "$h\\x1b[31m$"} <= set(texts_of(tmp_path / "graph.svg"))
    assert "$h\\x1b[31m$" in str(found)
    found.draw_graph(tmp_path / "graph.png")
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")


def test_wide_characters_keep_the_columns_straight():
    model = mlp()
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "重み"
    rows = [row for row in str(pad.explain(model, shapes={"n": 100})).split("\n") if "[" in row]
    assert any("重み" in row for row in rows)
    assert len({len(row) + 2 * ("重み" in row) for row in rows}) == 1


def classifier():
    return parse(
        """g (float[50,4] x, int64[50] labels) => (float loss) {
        a = MatMul(x, w)  b = Identity(a)  loss = SoftmaxCrossEntropyLoss(b, labels) }""",
        w=ones(4, 30),
    )


def test_a_tensor_with_a_made_up_name_is_traced_to_the_models_op():
    found = pad.explain(classifier())
    origins = {each.name: each.origin for each in found.largest if each.bytes == 4 * 50 * 30}
    assert origins.pop("a") == ""
    assert set(origins.values()) == {"loss"}
    assert "(for loss)" in str(found)


def test_a_decomposed_op_is_one_block_and_the_gradient_passes_an_op_with_no_backward_work():
    blocks = blocks_of(pad.explain(classifier())._step)
    assert [(block.name, block.gradient_targets) for block in blocks] == [
        ("a", set()),
        ("b", {0}),
        ("loss", {0}),
    ]


def test_a_large_graph_is_drawn_by_module(tmp_path):
    pytest.importorskip("matplotlib")
    model = stack()
    for index, node in enumerate(model.graph.node[1:-2]):
        node.name = f"/layer.{index // 3}/{node.op_type}"
    found = pad.explain(model, memory_budget="27kB")
    found.draw_graph(tmp_path / "graph.svg")
    found.draw_memory(tmp_path / "memory.svg")
    assert {f"layer.{index}" for index in range(12)} <= set(texts_of(tmp_path / "graph.svg"))
    legend = {"Recomputed activations", "Budget for activations, 27 kB"}
    assert legend <= set(texts_of(tmp_path / "memory.svg"))


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "model.onnx")
    return lambda line: CliRunner().invoke(
        main, ["explain", "model.onnx", "--shape", "n=100", *line.split()], catch_exceptions=False
    )


def test_the_command_prints_text_or_json(command):
    expected = pad.explain(mlp(), shapes={"n": 100}, optimizer="momentum")
    assert command("--optimizer momentum").output == f"{expected}\n"
    assert json.loads(command("--optimizer momentum --json").output) == expected.to_dict()


def test_the_command_draws(command, tmp_path):
    pytest.importorskip("matplotlib")
    assert command("--draw-memory m.pdf --draw-graph g.svg").exit_code == 0
    assert (tmp_path / "m.pdf").read_bytes().startswith(b"%PDF")
    assert "Backward" in texts_of(tmp_path / "g.svg")


@pytest.mark.parametrize(
    ("line", "message"),
    [("--draw-graph model.onnx", ".png, .svg or .pdf"), ("--draw-graph g.png", "[plot]")],
)
def test_a_picture_that_cannot_be_drawn_is_an_error(command, tmp_path, monkeypatch, line, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = command(line)
    assert result.exit_code == 1
    assert message in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
