"""Each fault shows on stock ONNX Runtime where the table says so, and each way round it works."""

import multiprocessing
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.backends.onnxruntime.faults import avoid_faults, for_session
from popart_autodiff_py.backends.onnxruntime.faults.avoiding import INSTALLED
from popart_autodiff_py.backends.onnxruntime.faults.table import FAULTS, NEWEST, OLDEST
from popart_autodiff_py.passes import export, prepare
from tests.support.models import assert_close, checked, f32, op_types, parse, run

from .examples import BYSTANDERS, EXAMPLES, IMAGE, M, V

RACE, CRASH = "scatter_nd_race", "empty_einsum"


def cases(faults):
    return pytest.mark.parametrize(
        ("fault", "example"),
        [
            pytest.param(fault, example, id=f"{fault.name}-{index}")
            for fault in faults
            for index, example in enumerate(EXAMPLES[fault.name])
        ],
    )


def is_right(example, runs=1):
    """On ONNX Runtime as a user would open it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 4, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(example.model.SerializeToString(), options)
        for _ in range(runs):
            assert_close(session.run(None, example.feeds)[0], example.expected, 1e-5)
    except Exception:
        return False
    return True


def _exit_by_result(example):
    sys.exit(not is_right(example))


def is_right_in_a_child(example):
    child = multiprocessing.get_context("spawn").Process(target=_exit_by_result, args=(example,))
    child.start()
    child.join()
    return child.exitcode == 0


@pytest.mark.skipif(INSTALLED not in (OLDEST, NEWEST), reason="the table was not measured on it")
@cases(FAULTS)
def test_the_fault_shows_where_the_table_says(fault, example):
    has_it = fault.is_in(INSTALLED)
    if fault.name == CRASH and has_it:
        assert not is_right_in_a_child(example)
    elif fault.name == RACE:
        if is_right(example, runs=20):
            pytest.skip("the threads did not collide this time")
    else:
        assert is_right(example) != has_it


@cases(fault for fault in FAULTS if fault.rewrite and fault.in_exports)
def test_an_export_is_right_on_stock_onnx_runtime(fault, example):
    exported = checked(export(prepare(example.model)))
    assert is_right(example._replace(model=exported.to_proto()), runs=3)
    # The race seldom shows, so a right value alone would prove little.
    assert "ScatterND" not in op_types(exported)
    assert op_types(export(prepare(exported))) == op_types(exported)


@cases(FAULTS)
def test_a_session_is_right_on_the_model_as_it_is(fault, example):
    session = pad.Session(example.model, "cpu")
    for _ in range(2):
        assert_close(session.run(example.feeds)["y"], example.expected, 1e-5)


@pytest.mark.parametrize("example", BYSTANDERS)
def test_a_rewrite_keeps_the_values_that_were_right(example):
    assert is_right(example._replace(model=export(prepare(example.model)).to_proto()))


def test_a_model_without_a_fault_is_left_alone():
    text = """g (float[2, 2, 2, 2] x) => (float[?, ?, ?, ?] y) {
        t = Transpose<perm = [0, 3, 1, 2]>(x)  p = Pad(t, pads)  c = Conv(p, w)
        r = Resize<mode = "linear">(c, , scales)  d = Dropout(r)  y = MatMul(d, d) }"""
    model = pad.Model(parse(text, pads=[0] * 8, w=IMAGE, scales=f32([1, 1, 2, 2])))
    assert for_session(model) == (model, [])
    program = prepare(model)
    before = program.graph.ops()
    avoid_faults(program.graph, program.inference)
    assert program.graph.ops() == before


@pytest.mark.parametrize("opset", [9, 13])
def test_an_optimisers_fault_needs_no_rewrite_of_an_old_model(opset):
    model = pad.Model(_by_vector(opset))
    assert for_session(model) == (model, ["MatmulTransposeFusion"])
    assert_close(pad.Session(model, "cpu").run({"x": M, "v": V})["y"], M.T @ V)


def test_a_model_that_cannot_be_read_loses_every_suspect_optimiser():
    model = pad.Model(_by_vector(opset=6))
    same, optimizers = for_session(model)
    assert same is model and "MatmulTransposeFusion" in optimizers


def test_an_op_that_onnx_does_not_know_still_runs():
    model = _by_vector(18, "m = MatMul(t, v)  y = com.microsoft.Inverse(x)", "3, 3")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert_close(pad.Session(model, "cpu").run({"x": M, "v": V})["y"], np.linalg.inv(M))


def _by_vector(opset, body="y = MatMul(t, v)", shape="3"):
    text = f"""g (float[3, 3] x, float[3] v) => (float[{shape}] y) {{
        t = Transpose<perm = [1, 0]>(x)  {body} }}"""
    return parse(text, opset)


def test_a_transpose_is_followed_into_a_function_that_the_runtime_inlines():
    text = """g (float[3, 3] x, float[3] v) => (float[3] y) {
        t = Transpose<perm = [1, 0]>(x)  y = my.Product(t, v) }
    <domain: "my", opset_import: ["" : 18]> Product (a, b) => (c) { c = MatMul(a, b) }"""
    exported = export(prepare(parse(text, domains=["my"])))
    assert_close(run(exported, {"x": M, "v": V})["y"], M.T @ V)


def test_a_trained_weight_before_a_cubic_resize():
    """As a constant, the weight is folded before the optimiser can move its Transpose."""
    text = """g (float[1, 2, 2, 3] x) => (float loss) {
        a = Transpose<perm = [0, 3, 1, 2]>(w)  r = Resize<mode = "cubic">(a, , , sizes)
        b = Transpose<perm = [0, 2, 3, 1]>(r)  y = Mul(b, x)  loss = ReduceSum<keepdims = 0>(y) }"""
    w, x = np.random.default_rng(0).normal(size=(2, 1, 5, 5, 3)).astype("f")
    model, feeds = parse(text, w=w, sizes=[1, 3, 2, 2]), {"x": x[:, :2, :2]}
    expected = run(model, feeds, optimise=False)["loss"]
    assert_close(pad.Trainer(model, "loss").step(feeds), expected)


def test_a_session_runs_a_dft_whose_axis_has_an_empty_name():
    model = parse("g (float[1,4,1] x) => (float[1,4,2] y) { y = DFT(x) }", 20)
    model.graph.node[0].input.extend(["", ""])
    x = np.float32([1, 2, 4, 8])
    found = pad.Session(model).run({"x": x.reshape(1, 4, 1)})["y"][0]
    np.testing.assert_allclose(found[:, 0] + 1j * found[:, 1], np.fft.fft(x), atol=1e-5)
