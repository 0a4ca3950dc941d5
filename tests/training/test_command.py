import json
import re
import signal
import subprocess
import time

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from popart_autodiff_py.cli import main
from popart_autodiff_py.training import SGD
from popart_autodiff_py.training.reporting import Reporter
from tests.training.samples import (
    LOSS,
    PYTHON,
    ROOT,
    assert_same_weights,
    environment,
    labelled,
    layered,
    trainer,
)

TRAIN = ["train", "model.onnx", "data.npz", "-o", "tuned.onnx", "--device=cpu", "--threads=1"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layered(), "model.onnx")
    np.savez("data.npz", **labelled())


def invoke(*arguments):
    return CliRunner().invoke(main, [*TRAIN, *arguments], catch_exceptions=False)


def test_it_trains_as_the_class_does():
    result = invoke(
        *("--loss", LOSS, "--optimizer=sgd", "--lr=0.1", "--momentum=0.5", "--weight-decay=0.1"),
        *("--epochs=2", "--batch-size=3", "--accumulate=2", "--schedule=linear", "--warmup=1"),
        *("--freeze=b*", "--clip-norm=0.4", "--seed=4", "--validation=data.npz"),
    )
    assert result.exit_code == 0, result.output
    expected = trainer(layered(), LOSS, SGD(0.1, 0.5, 0.1), freeze="b*", clip_norm=0.4, seed=4)
    expected.fit(labelled(), epochs=2, batch_size=3, accumulate=2, schedule="linear", warmup=1)
    assert_same_weights("tuned.onnx", expected)
    for text in ("4 weights of 54 elements on cpu", "(frozen): b1, b2", "validation accuracy"):
        assert text in result.output
    assert "\x1b" not in result.output


def test_a_finished_run_is_not_trained_again():
    first, second = (
        json.loads(invoke("--loss", LOSS, "--checkpoint=run", "--json").output) for _ in "12"
    )
    assert (first["steps"], len(first["epochs"])) == (1, 1)
    assert (second["steps"], second["epochs"]) == (1, [])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "--loss"),
        (["--loss", "cross_entropy(logits, y)"], "'data.npz': the data lacks 'y'"),
        (["--loss", LOSS, "--momentum=0.9"], "adamw takes no --momentum"),
        (["--loss", LOSS, "-o", "model.onnx"], "read from"),
        (["--loss", LOSS, "-o", "data.npz"], "named twice"),
        (["--loss", LOSS, "-o", "absent/tuned.onnx"], "no folder"),
        (["--loss", LOSS, "--shape=batch=0"], "fixed at 0"),
        (["--loss", LOSS, "--memory-budget=1KB"], "--shape"),
    ],
)
def test_errors_are_one_message_and_write_nothing(arguments, message, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = invoke(*arguments)
    assert result.exit_code == 1 and message in result.output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("number, code", [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_saves_a_checkpoint(number, code, tmp_path):
    np.savez("data.npz", **labelled(200_000))
    flags = ["--loss", LOSS, "--batch-size=2", "--checkpoint=run", "--metrics=metrics"]
    metrics = tmp_path / "metrics"
    with subprocess.Popen(
        [PYTHON, "-m", "popart_autodiff_py", *TRAIN, *flags],
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        process.send_signal(number)
        errors = process.communicate()[1]
    assert process.returncode == code and "Traceback" not in errors
    resumed = trainer(layered())
    resumed.load("run")
    assert 0 < resumed.steps == len(metrics.read_text().splitlines()) < 100_000
    assert not (tmp_path / "tuned.onnx").exists()


def test_ctrl_c_saves_a_run_that_named_no_checkpoint(tmp_path, monkeypatch):
    flags, older = ["--loss", LOSS, "--batch-size=4"], tmp_path / "tuned.interrupted.safetensors"
    invoke(*flags, "-o", "unbroken.onnx")
    older.write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(Reporter, "step", lambda *_: signal.raise_signal(signal.SIGINT))
        result = invoke(*flags)
    assert result.exit_code == 130 and "at step 1;" in result.output
    assert older.read_text() == "mine"
    resumed = invoke(*flags, *result.output.split("to resume, add ")[1].split(), "--json")
    assert json.loads(resumed.output)["steps"] == 5
    assert_same_weights("tuned.onnx", "unbroken.onnx")


def test_the_digits_example(tmp_path):
    pytest.importorskip("sklearn")
    command = [PYTHON, str(ROOT / "examples" / "digits.py"), "out"]
    found = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert found.returncode == 0, found.stderr
    assert float(re.search(r"accuracy: ([\d.]+)% .* on \w+", found.stdout)[1]) >= 97
    onnx.checker.check_model(str(tmp_path / "out" / "digits_trained.onnx"), full_check=True)
