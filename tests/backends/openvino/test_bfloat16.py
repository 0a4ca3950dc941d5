"""Products round as bfloat16 does, and nothing else rounds.

A CPU with AVX-512 and no bfloat16 instructions runs these on OpenVINO's emulation of them.
"""

import subprocess
import warnings

import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.backends.openvino import bfloat16, runtime
from popart_autodiff_py.training import SGD, AdamW
from tests.backends.openvino.test_backend import cnn, images
from tests.support.models import f32, parse, run
from tests.training.samples import PYTHON, arrays_of, environment, labelled, mlp, trainer
from tests.training.test_bfloat16_files import model as stored_as
from tests.training.test_bfloat16_files import values

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:this CPU has no bfloat16")]


@pytest.fixture
def rounds():
    if "computes in float32" in (bfloat16.shortfall() or ""):
        pytest.skip(bfloat16.shortfall())


def rounded(x):
    bits = f32(x).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_product_sums_in_float32_and_the_rest_is_not_rounded(rounds, is_constant):
    # Sums of these are exact in float32, in any order, once the factors are rounded.
    a, b = (f32(np.random.default_rng(k).integers(1, 16, (40, 40))) * 1.001 for k in (0, 1))
    inputs = "float[40,40] a" + ("" if is_constant else ", float[40,40] b")
    text = f"g ({inputs}) => (float[40,40] y) {{ p = MatMul(a, b) \n y = Add(p, a) }}"
    model, feeds = (parse(text, b=b), {"a": a}) if is_constant else (parse(text), {"a": a, "b": b})
    opened = pad.Session(model, precision="bfloat16")
    assert opened.runtime == "openvino"
    np.testing.assert_array_equal(opened.run(feeds)["y"], rounded(rounded(a) @ rounded(b)) + a)


def test_positions_are_not_rounded():
    model = parse(
        """g (int64[2,2] at, float[2,1] column) => (float[2,2] y, float[2,2] z) {
            positions = Cast <to = 1> (at)
            y = MatMul(positions, eye)
            z = MatMul(column, row)
        }""",
        eye=f32(np.eye(2)),
        row=f32([[1, 0.001]]),
    )
    feeds = {"at": np.array([[257, 1001], [3, 4095]]), "column": f32([[257], [4095]])}
    np.testing.assert_equal(pad.Session(model, precision="bfloat16").run(feeds), run(model, feeds))


def test_every_product_of_a_step_is_bfloat16(rounds, monkeypatch):
    compiled, compile_model = [], runtime.compiled
    monkeypatch.setattr(
        runtime, "compiled", lambda *x: compiled.append(compile_model(*x)) or compiled[-1]
    )
    narrow, wide = (trainer(cnn(), optimizer=SGD(1.0), precision=p) for p in ("bfloat16", None))
    assert narrow.step(images()) == pytest.approx(wide.step(images()), rel=0.01)
    assert set(runtime.product_types(compiled[-1]).values()) == {"bf16"}
    for name, start in arrays_of(cnn()).items():
        error = np.linalg.norm(narrow.weights[name] - wide.weights[name])
        assert 1e-4 < error / np.linalg.norm(wide.weights[name] - start) < 0.1


def test_master_weights_take_steps_too_small_for_bfloat16():
    training = trainer(optimizer=AdamW(1e-6, weight_decay=0), precision="bfloat16")
    training.step(labelled())
    np.testing.assert_allclose(
        abs(training.weights["w2"] - arrays_of(mlp())["w2"]), 1e-6, rtol=0.05
    )


def test_training_ends_at_the_accuracy_of_float32():
    found = []
    for precision in ("bfloat16", None):
        training = trainer(mlp(hidden=32), optimizer=AdamW(0.02), precision=precision)
        training.fit(labelled(512), epochs=8)
        found.append(training.evaluate(labelled(1000, seed=1))["accuracy"])
    assert found[0] == pytest.approx(found[1], abs=0.01) and found[0] > 0.9


def test_a_bfloat16_file_trains_and_then_runs():
    training = trainer(stored_as(16), optimizer=SGD(0.5), precision="bfloat16")
    training.fit(labelled(), epochs=5)
    written, feeds = training.export(), {"x": labelled()["x"]}
    for each in written.to_proto().graph.initializer:
        np.testing.assert_array_equal(values(each), rounded(training.weights[each.name]))
    found = pad.Session(written, runtime="openvino").run(feeds)["logits"]
    assert found.dtype.name == "bfloat16"
    np.testing.assert_allclose(f32(found), training.predict(feeds)["logits"], atol=0.03)


def test_it_warns_only_where_the_instructions_are_lacking(rounds, monkeypatch):
    for has_them, count in ((True, 0), (False, 1)):
        monkeypatch.setattr(runtime, "has_bfloat16_instructions", lambda said=has_them: said)
        monkeypatch.setattr(bfloat16, "shortfall", bfloat16.shortfall.__wrapped__)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer(precision="bfloat16")
        assert sum("no bfloat16 instructions" in str(each.message) for each in caught) == count
        monkeypatch.undo()


def test_it_says_when_it_cannot_even_emulate_them():
    code = "from tests.training.samples import *; trainer(precision='bfloat16').step(labelled())"
    env = environment(ONEDNN_MAX_CPU_ISA="AVX2")
    done = subprocess.run([PYTHON, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "OpenVINO computes in float32" in done.stderr
