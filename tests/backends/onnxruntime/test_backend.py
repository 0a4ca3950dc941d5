"""`Session` on ONNX Runtime."""

import numpy as np
import onnx
import pytest

import popart_autodiff_py as pad
from tests.backends.models import W, X, gradient, w_grad
from tests.support.models import assert_close, f32, parse

pytestmark = pytest.mark.usefixtures("no_sdk")
ADD = "g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"


def test_without_the_sdk_auto_is_the_cpu_and_says_why(recwarn):
    session = pad.Session(gradient())
    assert session.device == "cpu" and "not found" in session.device_reason
    assert_close(session.run({"x": X})["w_grad"], w_grad())
    assert not recwarn.list


@pytest.mark.parametrize("device", ["ipu", "ipu-model"])
def test_a_named_device_never_falls_back(device):
    with pytest.raises(pad.AutodiffError, match="needs the Poplar SDK"):
        pad.Session(gradient(), device)


def test_an_unknown_device():
    with pytest.raises(pad.AutodiffError, match="Did you mean 'ipu-model'"):
        pad.Session(gradient(), "ipu_model")


def test_outputs_can_be_chosen():
    session = pad.Session(gradient())
    assert list(session.run({"x": X})) == ["loss", "w_grad"]
    assert list(session.run({"x": X}, "loss")) == ["loss"]
    assert session.run({"x": X}, []) == {}
    with pytest.raises(pad.AutodiffError, match="Did you mean 'w_grad'"):
        session.run({"x": X}, ["wgrad"])


@pytest.mark.parametrize("x", [X.tolist(), X.astype(np.float64), X.astype(int), X.T.copy().T])
def test_feeds_are_converted(x):
    assert_close(pad.Session(gradient()).run({"x": x})["w_grad"], w_grad())


@pytest.mark.parametrize(
    "feeds, message",
    [
        ({}, r"lacks 'x' \(float32\[3, 2\]\)"),
        ({"x": X, "z": X}, "no input 'z'"),
        ({"x": X[:2]}, r"given shape \[2, 2\]"),
        ({"x": X.ravel()}, r"given shape \[6\]"),
        ({"x": np.full((3, 2), "a")}, "cannot hold"),
        ({"x": [[1, 2], [3]]}, "input 'x'"),
        ([X], "feeds is a dict"),
    ],
)
def test_bad_feeds(feeds, message):
    with pytest.raises(pad.AutodiffError, match=message):
        pad.Session(gradient()).run(feeds)


@pytest.mark.parametrize("value", [[1.5], [1 << 40]])
def test_an_integer_input_is_never_rounded_or_wrapped(value):
    session = pad.Session(parse("g (int32[1] i) => (int32[1] y) { y = Neg(i) }"))
    with pytest.raises(pad.AutodiffError, match="cannot hold"):
        session.run({"i": value})


def test_a_named_dimension_has_one_size():
    session = pad.Session(parse(ADD))
    assert session.run({"a": [1, 2], "b": [3, 4]})["y"].tolist() == [4, 6]
    with pytest.raises(pad.AutodiffError, match="'n' is 2 in input 'a' but 1 in 'b'"):
        session.run({"a": [1, 2], "b": [3]})


def test_shapes_holds_the_feeds_as_it_would_on_an_ipu():
    session = pad.Session(parse(ADD), shapes={"n": 1})
    assert session.run({"a": [1], "b": [3]})["y"].tolist() == [4]
    with pytest.raises(pad.AutodiffError, match=r"float32\[1\]"):
        session.run({"a": [1, 2], "b": [3, 4]})
    with pytest.raises(pad.AutodiffError, match="'m'"):
        pad.Session(parse(ADD), shapes={"m": 1})


def test_providers():
    assert pad.Session(gradient(), providers=["CPUExecutionProvider"], threads=1).device == "cpu"
    with pytest.raises(pad.AutodiffError, match="Did you mean 'CPUExecutionProvider'"):
        pad.Session(gradient(), providers=["CpuExecutionProvider"])
    with pytest.raises(pad.AutodiffError, match="threads must be from 1"):
        pad.Session(gradient(), threads=0)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", ["float", "float16", "double"])
def test_large_and_external_weights(tmp_path, external, dtype):
    w = np.arange(4096).astype({"float": "f4", "float16": "f2", "double": "f8"}[dtype])
    model = parse(f"g (int64[2] i) => ({dtype}[2] y) {{ y = Gather(w, i) }}", w=w)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    assert (tmp_path / "m.data").exists() == external
    assert pad.Session(tmp_path / "m.onnx").run({"i": [7, 2000]})["y"].tolist() == [7, 2000]


@pytest.mark.parametrize("size", [2, 4096])
def test_a_weight_that_is_listed_as_an_input_can_be_fed(size):
    text = f"g (float[1] x, float[{size}] w) => (float[{size}] y) {{ y = Mul(x, w) }}"
    session = pad.Session(parse(text, w=np.ones(size, np.float32)))
    assert session.run({"x": [2]})["y"][0] == 2
    assert session.run({"x": [2], "w": np.full(size, 3)})["y"][0] == 6


def test_graphcore_ops_run_through_their_portable_definitions():
    text = "g (float[2] x) => (float[2] y) { y = ai.graphcore.Scale <scale = 3.0> (x) }"
    session = pad.Session(parse(text, 11, ["ai.graphcore"]))
    assert session.run({"x": f32([1, 2])})["y"].tolist() == [3, 6]


def test_a_lowered_model_runs():
    results = pad.Session(pad.lower_for_popart(gradient())).run({"x": X})
    assert_close(results["w_grad"], w_grad(X, W))


def test_a_failed_load_and_a_failed_run():
    with pytest.raises(pad.AutodiffError, match="cannot load"):
        pad.Session(parse("g (float[1] x) => (float[1] y) { y = my.Op(x) }", domains=["my"]))
    session = pad.Session(parse("g (int64[1] i) => (float[1,1] y) { y = Gather(w, i) }", w=W))
    with pytest.raises(pad.AutodiffError, match="failed to run"):
        session.run({"i": [9]})
    assert session.run({"i": [0]})["y"] == W[0]


def test_closing():
    with pad.Session(gradient()) as session:
        pass
    session.close()
    with pytest.raises(pad.AutodiffError, match="closed"):
        session.run({"x": X})


@pytest.mark.parametrize("inputs", ["", ", float[5000] w"])
def test_a_large_weight_that_nothing_reads(inputs):
    model = parse(f"g (float[2] x{inputs}) => (float[2] y) {{ y = Neg(x) }}", w=np.ones(5000, "f"))
    assert pad.Session(model).run({"x": f32([1, 2])})["y"].tolist() == [-1, -2]
