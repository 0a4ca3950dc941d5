"""The PopTorch front end, against a test double."""

from __future__ import annotations

import os
import sys
from types import ModuleType

import onnx
import pytest
import torch

import popart_autodiff_py as pad

from . import poptorch_double
from .torch_modules import Awkward, Calls, assert_gradients_match, example_tokens

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:You are exporting")

X = torch.ones(3)


@pytest.fixture(autouse=True)
def install_double(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "poptorch", poptorch_double)


def test_gradients_are_the_modules() -> None:
    module, tokens = Awkward().eval(), example_tokens()
    model = pad.grad(pad.from_poptorch(module, tokens), of="loss")
    results = pad.Session(model).run({"tokens": tokens.int().numpy()})
    assert_gradients_match(module, module(tokens)["loss"], model, results)


def test_placement_and_the_modules_own_prints_survive() -> None:
    module = Calls(lambda weight, a, b: (poptorch_double.ipu_print_tensor(a * weight, "mine"), b))
    graph = pad.from_poptorch(module, {"a": X, "b": X.long()}).to_proto().graph
    assert [value.name for value in graph.input] == ["a", "b"]
    assert [(value.name, value.type.tensor_type.elem_type) for value in graph.output] == [
        ("output.0", onnx.TensorProto.FLOAT),
        ("output.1", onnx.TensorProto.INT32),
    ]
    assert [node.op_type for node in graph.node].count("PrintTensor") == 1
    assert all("__ipu_number" in [a.name for a in node.attribute] for node in graph.node)


def test_options_and_environment_are_left_alone(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_AS_BINARY", "0")
    environment = dict(os.environ)
    options = poptorch_double.Options().useIpuModel(True)
    pad.from_poptorch(Calls(torch.mul), X, options=options)
    assert (options.use_model, options.offline, options.frozen) == (True, False, False)
    assert dict(os.environ) == environment


def test_model_that_does_not_fit_is_still_exported() -> None:
    options = poptorch_double.Options()
    options.fail_in = "poplar"
    assert list(pad.from_poptorch(Calls(torch.mul), X, options=options).weights) == ["weight"]


def test_failed_trace() -> None:
    options = poptorch_double.Options()
    options.fail_in = "trace"
    with pytest.raises(pad.AutodiffError, match=r"PopTorch could not export.*Unsupported ops"):
        pad.from_poptorch(Calls(torch.mul), X, options=options)
    assert "POPTORCH_EXPORT_PROTO_FILE" not in os.environ


def test_executor_in_place_of_its_module() -> None:
    with pytest.raises(pad.AutodiffError, match="pass the module inside it"):
        pad.from_poptorch(poptorch_double.inferenceModel(Calls(torch.mul)), X)


@pytest.mark.parametrize(
    ("package", "message"), [(None, "could not be imported"), (ModuleType("x"), "not Graphcore's")]
)
def test_without_poptorch(
    package: ModuleType | None, message: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(sys.modules, "poptorch", package)
    with pytest.raises(pad.AutodiffError, match=f"{message}.*Enable the Poplar SDK"):
        pad.from_poptorch(Calls(torch.mul), X)
