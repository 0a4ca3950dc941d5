"""Choosing weights, precision, exporting, and what `fit` reports."""

import json
import re
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import popart_autodiff_py as pad
from popart_autodiff_py.training import SGD, Adam, AdamW, Loss
from popart_autodiff_py.training.masks import key_of
from tests.support.models import assert_close, checked, f32, op_types, parse, run
from tests.training.samples import (
    LOSS,
    arrays_of,
    assert_same_weights,
    labelled,
    layered,
    mlp,
    trainer,
    wave,
)

DATA = labelled()


def changed(model, **settings):
    training = trainer(model, **settings)
    training.step(DATA)
    before = arrays_of(model)
    return {name for name, array in arrays_of(training).items() if (array != before[name]).any()}


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, {"w1", "b1", "w2", "b2"}),
        ({"wrt": "*"}, {"w1", "b1", "w2", "b2"}),
        ({"freeze": "?1"}, {"w2", "b2"}),
        ({"wrt": "w*", "freeze": "w2"}, {"w1"}),
        ({"wrt": ["gain", "b*"]}, {"gain", "b1", "b2"}),
        ({"stop_gradient": "h2"}, {"w2", "b2"}),
        ({"rules": {"Tanh": lambda op, g: g * 0}, "optimizer": "sgd"}, {"w2", "b2"}),
    ],
)
def test_choosing_weights(settings, expected):
    model = mlp(middle="a = Tanh(h) h2 = Mul(a, gain)", gain=f32(2))
    assert changed(model, **settings) == expected


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"freeze": "w3"}, "freeze names 'w3', which is no float weight"),
        ({"wrt": "x"}, "wrt names 'x'"),
        ({"freeze": "*"}, "no weight to train"),
        ({"wrt": "w1", "stop_gradient": "h"}, "from 'w1' to the loss"),
    ],
)
def test_bad_choices(settings, message):
    with pytest.raises(pad.AutodiffError, match=message):
        trainer(**settings)


def test_export_changes_only_the_weights(tmp_path):
    model = mlp(opset=11)
    model.doc_string, model.producer_name = "kept", "someone"
    helper.set_model_props(model, {"licence": "MIT"})
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, size_threshold=0)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    training = trainer(tmp_path / "in.onnx", freeze="b1")
    training.step(DATA)
    training.export(tmp_path / "out.onnx")
    with pytest.raises(pad.AutodiffError, match="read from"):
        training.export(tmp_path / "in.onnx")
    assert all(path.read_bytes() == data for path, data in before.items())

    source, result = onnx.load(tmp_path / "in.onnx"), onnx.load(tmp_path / "out.onnx")
    assert (arrays_of(result)["w1"] == training.weights["w1"]).all()
    assert list(arrays_of(result)) == list(arrays_of(source))
    for each in (source, result):
        each.graph.ClearField("initializer")
    assert result == source


def test_an_export_is_not_changed_by_later_steps():
    training = trainer()
    early = training.export()
    training.step(DATA)
    assert_same_weights(early, mlp())


def branching(sparse=False):
    model = parse(
        """g (float[n, 1] x) => (float[n, 1] y) {
            top = ReduceMax<keepdims=0>(x) zero = Constant<value = float {0}>() c = Greater(top, zero)
            y = If(c) <then_branch = t () => (float[n, 1] p) { p = MatMul(x, w) },
                       else_branch = e () => (float[n, 1] q) { q = MatMul(x, w) }>
        }"""
    )
    for branch in model.graph.node[-1].attribute:
        if sparse:
            values, at = (onnx.numpy_helper.from_array(a, "w") for a in (f32([1]), np.int64([0])))
            branch.g.sparse_initializer.append(helper.make_sparse_tensor(values, at, [1, 1]))
        else:
            branch.g.initializer.append(onnx.numpy_helper.from_array(f32([[1]]), "w"))
    return model


def test_weights_of_subgraphs_go_back_where_they_were():
    training = trainer(branching(), "mse(y, t)", SGD(0.5))
    training.step({"x": [[1]], "t": [[3]]})
    training.step({"x": [[-1]], "t": [[-5]]})
    model = checked(training.export())
    assert not model.weights
    assert [run(model, {"x": f32([[x]])})["y"].item() for x in (1, -1)] == [3, -5]


def test_a_weight_that_could_not_go_back_is_refused_at_once():
    with pytest.raises(pad.AutodiffError, match="could not be written back"):
        trainer(branching(sparse=True), "mse(y, t)")


@pytest.mark.parametrize("rows", ["batch", 20])
@pytest.mark.parametrize(
    "optimizer",
    [SGD(0.1), SGD(0.1, 0.9, 0.1, True), Adam(0.01, weight_decay=0.1), AdamW(0.01, weight_decay=1)],
)
def test_the_whole_step_as_one_standard_graph(optimizer, rows):
    training = trainer(layered(rows), LOSS, optimizer, clip_norm=0.3, freeze="b1")
    training.step(DATA)
    step = checked(training.export_step())
    assert [each.domain for each in step.to_proto().opset_import] == [""]
    following, state = json.loads(step.metadata["popart_autodiff.next"]), {}
    for number in range(1, 5):
        results = run(step, {**DATA, **state, "dropout_key": key_of(0, number, 0, 0)})
        state = {name: results[output] for name, output in following.items()}
        assert results["gradient_norm"] > 0.3
        assert results["step_loss"] == pytest.approx(training.step(DATA), abs=1e-5)
    for name in ("w1", "scale", "shift", "mean", "variance", "w2", "b2"):
        assert_close(state[name], arrays_of(training)[name], 1e-5, name)

    bad = {**DATA, **state, "x": DATA["x"] * np.nan, "dropout_key": key_of(0)}
    results = run(step, bad)
    assert all((results[output] == state[name]).all() for name, output in following.items())


def scaling(dtype, value):
    name = {"float16": "float16", "float64": "double"}[dtype]
    return parse(
        f"g ({name}[n, 1] x) => ({name}[n, 1] y) {{ y = MatMul(x, w) }}",
        w=np.full((1, 1), value, dtype),
    )


def test_master_weights_keep_updates_that_float16_would_lose():
    training = trainer(scaling("float16", 1), Loss(lambda y: y, "y", weight=0.25), SGD(4e-4))
    for _ in range(50):
        training.step({"x": [[1]]})
    assert training.weights["w"].dtype == np.float32
    assert arrays_of(training)["w"] == np.float16(0.995)


def test_float64_stays_float64():
    training = trainer(scaling("float64", 1), Loss(lambda y: y, "y"), SGD(1e-12))
    training.step({"x": [[1]]})
    assert arrays_of(training)["w"].item() == 1 - 1e-12


def test_the_loss_scale_saves_small_gradients_and_backs_off_from_large_ones(tmp_path):
    def through_half(weight):
        model = parse(
            """g (float16[n, 1] x) => (float16[n, 1] y) { a = Gather(w, first) y = Mul(a, x) }""",
            w=np.ones((2, 1), np.float16),
            first=np.int64([0]),
        )
        return trainer(model, Loss(lambda y: y, "y", weight=weight), SGD(1 / weight / 8))

    small = through_half(2.0**-30)
    small.step({"x": [[1]]})
    assert small.weights["w"][0] == 0.875

    large = through_half(4)
    large.fit({"x": [[1]]}, steps=4, metrics=tmp_path / "m")
    norms = [r["gradient_norm"] for r in records(tmp_path / "m") if "loss" in r]
    assert norms == [None, None, None, 4]
    assert large.weights["w"][0] == 0.875


def test_float16_products_track_float32():
    half, full = (trainer(optimizer=SGD(0.3), precision=each) for each in ("float16", None))
    for training in (half, full):
        training.fit(DATA, steps=10)
    assert_same_weights(half, full, 5e-3)
    step = onnx.shape_inference.infer_shapes(half.export_step().to_proto()).graph
    dtypes = {each.name: each.type.tensor_type.elem_type for each in step.value_info}
    products = {dtypes[node.output[0]] for node in step.node if node.op_type in ("Gemm", "MatMul")}
    assert products == {onnx.TensorProto.FLOAT16}


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_schedules_validation_and_metrics(tmp_path):
    training, path = (
        trainer(optimizer=SGD(lambda step: 0.5 if step else 0.25)),
        tmp_path / "m.jsonl",
    )
    summaries = training.fit(
        DATA, epochs=2, batch_size=7, schedule="linear", warmup=2, validation=DATA, metrics=path
    )
    steps = [record for record in records(path) if "loss" in record]
    assert [r["lr"] for r in steps] == pytest.approx([0.125, 0.5, 0.5, 0.375, 0.25, 0.125])
    assert [(r["step"], r["epoch"]) for r in steps] == list(zip(range(1, 7), [1, 1, 1, 2, 2, 2]))
    assert summaries == [record for record in records(path) if "mean_loss" in record]
    assert summaries[1] == {
        "step": 6,
        "epoch": 2,
        "mean_loss": pytest.approx(np.mean([r["loss"] for r in steps[3:]])),
        **{
            f"validation_{name}": value
            for name, value in training.evaluate(DATA, batch_size=7).items()
        },
    }
    assert [each["epoch"] for each in training.fit(DATA)] == [3]
    with pytest.warns(pad.AutodiffWarning, match="nothing to do"):
        training.fit(DATA, epochs=3)


def test_a_line_of_metrics_that_was_cut_short_is_dropped(tmp_path):
    path, training = tmp_path / "metrics", trainer()
    training.fit(DATA, metrics=path)
    path.write_text(path.read_text() + '{"step": 2, "ep')
    training.fit(DATA, metrics=path)
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [1, 1, 2, 2]


def test_the_plot_and_the_bar(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    trainer().fit(DATA, epochs=2, validation=DATA, plot=tmp_path / "loss.svg")
    assert "validation" in (tmp_path / "loss.svg").read_text()
    assert capsys.readouterr() == ("", "")
    trainer().fit(DATA, epochs=2, progress=True)
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"checkpoint_every": 2}, "needs a file"),
        ({"checkpoint": "absent/run"}, "no folder 'absent'"),
        ({"plot": "loss.txt"}, "name a .png"),
        ({"metrics": "notes.txt"}, "is not a file of metrics"),
        ({"checkpoint": "notes.txt"}, "is not a checkpoint"),
    ],
)
def test_bad_arguments_are_found_first(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    training = trainer()
    with pytest.raises(pad.AutodiffError, match=message):
        training.fit(DATA, **arguments)
    assert training.steps == 0 and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "module, extra, settings, arguments",
    [("matplotlib", "plot", {}, {"plot": "a.png"}), ("mpi4py", "mpi", {"distributed": True}, {})],
)
def test_a_missing_extra_is_named(module, extra, settings, arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(pad.AutodiffError, match=rf'needs {module}.*pip install "\.\[{extra}]"'):
        trainer(**settings).fit(labelled(), **arguments)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a folder that even root cannot write to")
def test_a_folder_that_takes_no_file_is_found_first():
    training = trainer()
    with pytest.raises(pad.AutodiffError, match="cannot write"):
        training.fit(DATA, checkpoint="/proc/run")
    assert training.steps == 0


def test_weights_cannot_be_written_through_their_view():
    with pytest.raises(ValueError, match="read-only"):
        trainer().weights["w1"][:] = wave(4, 6)


def test_a_memory_budget_recomputes_and_gives_the_same_weights():
    model, shapes, data = layered(hidden=64), {"batch": 256}, labelled(300)
    with pytest.raises(pad.AutodiffError, match="least that is possible") as refusal:
        trainer(model, shapes=shapes, memory_budget=1000)
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    tight, free = (
        trainer(model, LOSS, SGD(0.1), shapes=shapes, memory_budget=b) for b in (least, None)
    )
    for training in (tight, free):
        training.fit(data, steps=4)
    assert_same_weights(tight, free, 1e-6)
    assert len(op_types(checked(tight.export_step()))) > len(op_types(free.export_step()))
