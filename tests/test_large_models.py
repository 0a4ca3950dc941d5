"""A large model's weights are held once."""

import copy
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.backends.onnxruntime import backend
from popart_autodiff_py.backends.onnxruntime.recomputing import with_products_recomputed
from popart_autodiff_py.backends.onnxruntime.sharing import with_weights_fed
from popart_autodiff_py.storage import reading
from popart_autodiff_py.storage.weights import InlineWeight
from popart_autodiff_py.training import SGD
from tests.support.models import assert_close, op_types, parse, run
from tests.training.samples import PYTHON, environment
from tests.tuning.samples import normal

TIED = """g (int64[n, s] ids) => (float[n, s, 200] y) {
    table = Transpose(w) e = Gather(table, ids)
    turned = Transpose(u) h = MatMul(e, turned) a = Add(h, bias) t = Tanh(a) y = MatMul(t, w)
}"""
WEIGHTS = {"w": normal(128, 200), "bias": normal(128), "u": normal(128, 128) / 4}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LARGE_MODEL_BYTES", 1)
    onnx.save(parse(TIED, **WEIGHTS), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_weights_inside_the_file_are_shared_and_saved_again(path):
    model, original = pad.Model(path), onnx.load(path)
    assert [isinstance(w, InlineWeight) for w in model.weights.values()] == [True, False, True]
    assert np.shares_memory(model.weights["w"].mapped(), pad.vjp(model).weights["w"].mapped())
    path.unlink()
    model.save(path.with_name("again.onnx"))
    assert onnx.load(path.with_name("again.onnx")) == model.to_proto() == original
    assert np.array_equal(copy.deepcopy(model).weights["u"].array(), WEIGHTS["u"])


@pytest.mark.parametrize("is_shorter", [False, True])
def test_saving_over_the_file_changes_nothing_that_was_read_from_it(path, is_shorter):
    original, batch = onnx.load(path), {"ids": np.array([[0, 5]]), "wanted": normal(1, 2, 200)}
    model, session = pad.Model(path), pad.Session(path, "cpu")
    trainer = pad.Trainer(path, "mse(y, wanted)", wrt="bias")
    y, loss = session.run({"ids": batch["ids"]})["y"], trainer.evaluate(batch)["loss"]
    other = parse(TIED, **{name: 2 * weight for name, weight in WEIGHTS.items()})
    path.write_bytes(b"short" if is_shorter else other.SerializeToString())
    assert model.to_proto() == trainer.export().to_proto() == original
    assert np.array_equal(session.run({"ids": batch["ids"]})["y"], y)
    assert trainer.evaluate(batch)["loss"] == loss
    assert_close(trainer.step(batch), loss, 1e-6)


@pytest.mark.parametrize("kept", [3, 400, 70_000, -70_000])
def test_a_file_that_is_cut_short_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(pad.AutodiffError, match="cut short"):
        pad.Model(path)


@pytest.mark.parametrize("shift", range(4))
def test_training_reads_frozen_weights_at_any_alignment(path, shift):
    proto = onnx.load(path)
    proto.producer_name = "p" * shift
    onnx.save(proto, path)
    ids, wanted = np.array([[0, 5, 199], [-1, 7, 7]]), normal(2, 3, 200)
    batch, (w, bias, u) = {"ids": ids, "wanted": wanted}, WEIGHTS.values()
    trainer = pad.Trainer(path, "mse(y, wanted)", SGD(1.0), lora={"targets": "u"}, wrt="bias")
    t = np.tanh(w.T[ids] @ u.T + bias)
    assert_close(trainer.evaluate(batch)["loss"], np.mean((t @ w - wanted) ** 2), 1e-5)
    trainer.step(batch)
    gradient = (2 * (t @ w - wanted) / wanted.size @ w.T * (1 - t * t)).sum((0, 1))
    assert_close(trainer.weights["bias"], bias - gradient, 1e-5)
    trainer.export(path.with_name("tuned.onnx"))
    y = run(onnx.load(path.with_name("tuned.onnx")), {"ids": ids})["y"]
    assert_close(trainer.evaluate(batch)["loss"], np.mean((y - wanted) ** 2), 1e-5)


def test_training_and_evaluation_are_fed_the_same_memory(path, monkeypatch):
    fed = []

    def recorded(model):
        found = with_weights_fed(model)
        fed.extend(found[1].values())
        return found

    monkeypatch.setattr(backend, "with_weights_fed", recorded)
    model = pad.Model(path)
    trainer = pad.Trainer(model, "mse(y, wanted)", wrt="bias")
    trainer.evaluate({"ids": np.array([[0, 5]]), "wanted": normal(1, 2, 200)})
    table = model.weights["w"].mapped()
    assert sum(np.shares_memory(array, table) for array in fed) == 2


def test_recomputed_products_give_the_same_steps(tmp_path, monkeypatch):
    text = """g (float[n, 128] x) => (float[n, 128] y) {
        a = MatMul(x, w) b = MatMul(x, u) s = Sigmoid(a) t = Mul(a, s) p = Mul(t, b)
        h = MatMul(p, v) y = Add(x, h)
    }"""
    model = parse(text, **{name: normal(128, 128, seed=k) / 4 for k, name in enumerate("wuv")})
    batch, made = {"x": normal(3, 128), "wanted": normal(3, 128, seed=1)}, []

    def trained():
        trainer = pad.Trainer(model, "mse(y, wanted)", SGD(1.0), lora=2)
        return [trainer.step(batch) for _ in range(3)], trainer.evaluate(batch)["loss"]

    def recomputed(model):
        made.append(with_products_recomputed(model))
        return made[-1]

    expected = trained()
    monkeypatch.setattr(reading, "LARGE_MODEL_BYTES", 1)
    monkeypatch.setattr(backend, "with_products_recomputed", recomputed)
    assert_close(np.hstack(trained()), np.hstack(expected), 1e-6)
    outputs = {node.output[0] for node in made[0].structure.graph.node}
    assert "t/recomputed" in outputs
    # For old releases a weight's gradient is inside an If, which reads the original.
    assert "p/recomputed" in outputs or "If" in op_types(made[0])


SCRIPT = """
import json, numpy as np, popart_autodiff_py as pad

def kilobytes(key):
    return int(next(line for line in open("/proc/self/status") if key in line).split()[1])

def tune(path, **options):
    trainer = pad.Trainer(path, "mse(y, wanted)", threads=1, **options)
    batch = dict.fromkeys(["x", "wanted"], np.ones((2, int(path.split(".")[0])), "f"))
    trainer.step(batch), trainer.evaluate(batch), trainer.export("tuned.onnx")

tune("8.onnx", lora=2)
before = kilobytes("VmRSS")
tune("1024.onnx", lora=2)
print(json.dumps(kilobytes("VmHWM") - before))
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_external", [False, True])
def test_training_evaluating_and_exporting_hold_the_weights_once(tmp_path, is_external):
    count = 24
    for size in (8, 1024):
        layers = " ".join(
            f"t{k} = Transpose(w{k}) h{k + 1} = MatMul(h{k}, t{k})" for k in range(count)
        )
        body = f"h0 = Neg(x) {layers} y = Neg(h{count})"
        weights = {f"w{k}": np.eye(size, dtype="f") for k in range(count)}
        proto = parse(f"g (float[n, {size}] x) => (float[n, {size}] y) {{ {body} }}", **weights)
        onnx.save(proto, tmp_path / f"{size}.onnx", save_as_external_data=is_external)
    output = subprocess.check_output([PYTHON, "-c", SCRIPT], cwd=tmp_path, env=environment())
    assert json.loads(output) < 1.4 * count * 4096


BUDGETED = """
import json, numpy as np, popart_autodiff_py as pad

def kilobytes(key):
    return int(next(line for line in open("/proc/self/status") if key in line).split()[1])

session = pad.Session(pad.grad("model.onnx", memory_budget="200MB"), threads=1)
feeds = {"x": np.ones((8192, 64), "f")}
before = kilobytes("VmRSS")
session.run(feeds), session.run(feeds)
print(json.dumps(kilobytes("VmHWM") - before))
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_budget_holds_for_resident_bytes(tmp_path):
    layer = "u{k} = MatMul(h{k}, a{k}) t{k} = Tanh(u{k}) d{k} = MatMul(t{k}, b{k}) h{n} = Add(h{k}, d{k})"
    layers = " ".join(layer.format(k=k, n=k + 1) for k in range(32))
    body = f"h0 = Neg(x) {layers} loss = ReduceMean<keepdims=0>(h32)"
    weights = {f"a{k}": np.eye(64, 256, dtype="f") for k in range(32)}
    weights.update({f"b{k}": np.eye(256, 64, dtype="f") for k in range(32)})
    proto = parse(f"g (float[8192, 64] x) => (float loss) {{ {body} }}", **weights)
    onnx.save(proto, tmp_path / "model.onnx")
    output = subprocess.check_output([PYTHON, "-c", BUDGETED], cwd=tmp_path, env=environment())
    assert 100e6 < json.loads(output) * 1024 <= 200e6
