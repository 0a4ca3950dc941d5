"""`Trainer(lora=)`, its exports, `summary`, and their commands."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from click.testing import CliRunner

import popart_autodiff_py as pad
from popart_autodiff_py.cli import main
from popart_autodiff_py.opdefs import packed_weights
from popart_autodiff_py.training import SGD, Adam
from tests.support.models import assert_close, op_types, parse, run
from tests.tuning.samples import (
    MICROSOFT,
    adapted_layers,
    change,
    dynamic_int8,
    four_bits,
    named,
    network,
    normal,
)

A, B, LOSS = "body.fc.lora_A.weight", "body.fc.lora_B.weight", "mse(y, wanted)"
BATCH = {"x": normal(5, 16), "wanted": normal(5, 3)}
FEED = {"x": BATCH["x"]}
needs_adapter_format = pytest.mark.skipif(
    not hasattr(onnxruntime, "AdapterFormat"), reason="needs ONNX Runtime 1.20"
)


def trained(steps=3, model=None, **options):
    trainer = pad.Trainer(model or network(), LOSS, SGD(0.5), **{"lora": 4, **options})
    for _ in range(steps):
        trainer.step(BATCH)
    return trainer


def test_steps_match_the_gradients_worked_by_hand():
    trainer = trained(0)
    assert list(trainer.weights) == [A, B]
    a, b = (trainer.weights[name].astype("d") for name in (A, B))
    x, w, v = BATCH["x"], normal(16, 16), normal(16, 3)
    for _ in range(3):
        trainer.step(BATCH)
        t = np.tanh(x @ w + 4 * x @ a.T @ b.T)
        g = 4 * (2 * (t @ v - BATCH["wanted"]) / 15 @ v.T) * (1 - t * t)
        a, b = a - 0.5 * b.T @ g.T @ x, b - 0.5 * g.T @ x @ a.T
    assert_close(trainer.weights[A], a, 1e-5)
    assert_close(trainer.weights[B], b, 1e-5)


def test_the_transforms_take_the_adapters_by_default():
    assert list(pad.vjp(pad.add_lora(network())).gradients) == [A, B]


@pytest.mark.parametrize("make", [dynamic_int8, lambda _: four_bits()])
def test_qlora_trains_a_branch_beside_the_same_integers(make, tmp_path):
    model = pad.Model(make(tmp_path))
    trainer = pad.Trainer(model, LOSS, Adam(0.02), lora=4, straight_through=True)
    losses = [trainer.step(BATCH) for _ in range(20)]
    tuned = trainer.export()
    assert list(trainer.weights) == [A, B]
    assert all(tuned.weights[name] is weight for name, weight in model.weights.items())
    assert np.mean((run(tuned, FEED)["y"] - BATCH["wanted"]) ** 2) < losses[0] / 2


def test_a_large_packed_weight_is_dequantised_in_parts(monkeypatch):
    whole = pad.vjp(four_bits(), wrt="x")
    monkeypatch.setattr(packed_weights, "_MOST_DEQUANTISED", 16 * 6)
    parts = pad.vjp(four_bits(), wrt="x")
    feeds = {**FEED, "y_grad": BATCH["wanted"]}
    assert op_types(parts).count("Gemm") == op_types(whole).count("Gemm") + 2
    assert_close(run(parts, feeds)["x_grad"], run(whole, feeds)["x_grad"], 1e-6)


def test_a_frozen_exponent_gets_the_short_gradient():
    model = network("u = MatMul(x, w) h = Pow(u, p)", w=normal(16, 16), p=np.float32(2))
    squared = network("u = MatMul(x, w) h = Mul(u, u)")
    trainer = trained(1, model)
    assert_close(trainer.weights["w.lora_B.weight"], trained(1, squared).weights["w.lora_B.weight"])
    nodes = trainer.export_step().structure.graph.node
    assert sum(node.op_type == "Pow" for node in nodes) == 1


def test_export_merges_unless_told_not_to():
    trainer = trained()
    merged, branched = trainer.export(), trainer.export(merge=False)
    assert op_types(merged) == op_types(network())
    assert_close(merged.weights["w"].array(), normal(16, 16) + change(branched, "body.fc", 4).T)
    assert_close(run(merged, FEED)["y"], run(branched, FEED)["y"], 1e-5)
    again = pad.Trainer(branched, LOSS)
    assert list(again.weights) == [A, B]
    assert adapted_layers(again.export()) == ["body.fc"]


def test_a_checkpoint_holds_only_the_adapters_and_resumes(tmp_path):
    trained(2).save(tmp_path / "run")
    assert set(safetensors.numpy.load_file(tmp_path / "run")) == {f"weight/{A}", f"weight/{B}"}
    resumed = trained(0)
    resumed.load(tmp_path / "run")
    resumed.step(BATCH)
    assert resumed.weights[A].tobytes() == trained(3).weights[A].tobytes()
    with pytest.raises(pad.AutodiffError, match="another model"):
        trained(0, lora={"rank": 4, "alpha": 1}).load(tmp_path / "run")


def test_a_new_head_and_wrt_are_trained_beside_the_adapters():
    assert list(trained(0, wrt="head.*").weights) == ["v", A, B]
    headed = pad.add_head(network(), "t", 3, name="y")
    assert list(trained(0, headed).weights) == ["y.weight", "y.bias", A, B]


def test_running_statistics_stay_as_the_base_model_has_them():
    layer = "u = MatMul(x, w) h = BatchNormalization(u, s, c, m, r)"
    ones = np.ones(16, "f")
    model = network(layer, w=normal(16, 16), s=ones, c=ones, m=ones, r=ones)
    assert (trained(2, model).export().weights["m"].array() == 1).all()


def test_a_folder_for_peft(tmp_path):
    trainer = trained()
    trainer.export_adapter(tmp_path / "peft")
    config = json.loads((tmp_path / "peft/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (4, 16, ["body.fc"])
    saved = safetensors.numpy.load_file(tmp_path / "peft/adapter_model.safetensors")
    assert {k: v.tolist() for k, v in saved.items()} == {
        f"base_model.model.{k}": v.tolist() for k, v in trainer.weights.items()
    }
    with pytest.warns(pad.AutodiffWarning, match="'v'.*PEFT's folder lacks them"):
        trained(0, wrt="v").export_adapter(tmp_path / "peft")


def test_fused_attention_is_split_for_peft(tmp_path):
    layer = "h = com.microsoft.Attention <num_heads = 2> (x, w, c)"
    model = named(network(layer, rows="n, s", w=normal(16, 48), c=normal(48)), h="attention.self")
    trainer = pad.Trainer(model, LOSS, lora=2)
    trainer.step({"x": normal(2, 3, 16), "wanted": normal(2, 3, 3)})
    trainer.export_adapter(tmp_path)
    saved = safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")
    modules = [f"base_model.model.attention.self.{x}" for x in ("query", "key", "value")]
    parts = [8 * saved[f"{x}.lora_B.weight"] @ saved[f"{x}.lora_A.weight"] for x in modules]
    merged, feed = trainer.export(), {"x": normal(2, 3, 16)}
    assert all(np.abs(part).max() > 1e-3 for part in parts)
    assert len({saved[f"{x}.lora_A.weight"].tobytes() for x in modules}) == 3
    assert list(merged.weights) == ["w", "c", "v"]
    assert_close(merged.weights["w"].array(), normal(16, 48) + np.concatenate(parts).T, 1e-6)
    assert_close(run(merged, feed)["y"], run(trainer.export(merge=False), feed)["y"], 1e-5)


@needs_adapter_format
def test_onnx_runtime_takes_the_adapter(tmp_path):
    trainer = trained(wrt="v")
    for _ in range(2):  # It may replace its own files.
        trainer.export_adapter(tmp_path / "mine.onnx_adapter")
    session = onnxruntime.InferenceSession(str(tmp_path / "mine.onnx"))
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(tmp_path / "mine.onnx_adapter"))
    options.add_active_adapter(adapter)
    assert_close(session.run(None, FEED, options)[0], run(trainer.export(), FEED)["y"], 1e-5)
    assert_close(session.run(None, FEED)[0], run(network(), FEED)["y"], 1e-6)


@needs_adapter_format
def test_an_adapters_model_overwrites_no_other(tmp_path):
    trainer = trained(0)
    trainer.export(tmp_path / "tuned.onnx")
    with pytest.raises(pad.AutodiffError, match="there is no folder"):
        trainer.export_adapter(tmp_path / "missing" / "mine.onnx_adapter")
    with pytest.raises(pad.AutodiffError, match=r"tuned\.onnx. is a file"):
        trainer.export_adapter(tmp_path / "tuned.onnx" / "peft")
    with pytest.raises(pad.AutodiffError, match="would overwrite"):
        trainer.export_adapter(tmp_path / "tuned.onnx_adapter")
    assert [path.name for path in tmp_path.iterdir()] == ["tuned.onnx"]


@pytest.mark.parametrize("options", [{}, {"freeze": "body.*"}, {"lora": 2}, {"wrt": "body.fc"}])
def test_summary_says_what_the_trainer_trains(options):
    found = pad.summary(network(), **options)
    assert sorted(found.trained) == sorted(pad.Trainer(network(), LOSS, **options).weights)


def test_summary_shows_layers_shapes_and_sizes():
    lines = [" ".join(line.split()) for line in str(pad.summary(network(), freeze="w")).split("\n")]
    assert "body.fc float32[n, 16] w float32[16, 16] 1.02 kB no: frozen" in lines
    assert "head float32[n, 3] v float32[16, 3] 192 B yes" in lines
    assert lines[-1] == "Trained: 1 weight, 48 elements, 192 B"


def test_summary_lists_a_model_that_cannot_be_trained():
    text = "g (float[2] x) => (float[2] y) { y = com.microsoft.Unheard(x, w) }"
    found = pad.summary(parse(text, 18, MICROSOFT, w=normal(2)))
    assert [weight.name for weight in found.weights] == ["w"]
    assert "cannot be trained" in str(found)


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "m.onnx")
    np.savez("d.npz", **BATCH)

    def command(line, *more):
        result = CliRunner().invoke(main, [*line.split(), *more, "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    assert command("add-head m.onnx --after body --outputs 2 -o h.onnx")["outputs"] == [
        "y",
        "logits",
    ]
    assert command("add-lora m.onnx --targets head --rank 2 -o l.onnx")["layers"] == ["head"]
    assert command("merge-lora l.onnx -o back.onnx")["merged"] == ["head"]
    assert command("summary m.onnx --lora 2 --lora-target fc")["trained"] == [A, B]
    line = "train m.onnx d.npz -o t.onnx --lora 2 --lora-alpha 3 --adapter peft --no-merge --loss"
    assert command(line, LOSS)["trained"] == [A, B]
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["lora_alpha"] == 3
    assert adapted_layers("t.onnx") == ["body.fc"]
