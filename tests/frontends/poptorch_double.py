"""A test double for `poptorch`. It is not PopTorch, and compiles nothing.

It follows PopTorch 3.4's source in the calls that the front end makes and in the file's form:
written only on request, as text unless binary is asked for, at opset 11, with inputs called
`input`, `input/1`, ..., weights among the inputs, 32-bit types, placement as node attributes, and
no graph outputs.
"""

from __future__ import annotations

import copy
import inspect
import io
import os
from pathlib import Path
from typing import Any

import onnx
import torch


class Error(RuntimeError):
    pass


class Options:
    def __init__(self) -> None:
        self.frozen = False
        self.use_model = False
        self.offline = False
        # The double's own switch: "trace" fails before the file is written, and "poplar" after.
        self.fail_in: str | None = None

    def clone(self) -> Options:
        clone = copy.deepcopy(self)
        clone.frozen = False
        return clone

    def useIpuModel(self, use_model: bool) -> Options:
        assert not self.frozen
        self.use_model = use_model
        return self

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Options:
        assert not self.frozen
        self.offline = True
        return self


class _Print(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, title: str) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def symbolic(graph: Any, value: Any, title: str) -> Any:
        node = graph.op("ai.graphcore::PrintTensor", value, title_s=title, print_gradient_i=1)
        return node.setType(value.type())


def ipu_print_tensor(tensor: torch.Tensor, title: str = "") -> Any:
    return _Print.apply(tensor, title)


class PoplarExecutor:
    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        options.frozen = True
        self._model, self._options = model, options

    def compile(self, *args: torch.Tensor) -> None:
        if self._options.use_model or not self._options.offline:
            raise Error("Failed to acquire 1 IPU(s)")
        if self._options.fail_in == "trace":
            raise Error("Unsupported ops found in compiled model")
        proto = self._trace(tuple(t.int() if t.dtype == torch.int64 else t for t in args))
        if "POPTORCH_EXPORT_PROTO_FILE" in os.environ:
            file = Path(os.environ["POPTORCH_EXPORT_PROTO_FILE"])
            binary = int(os.environ.get("POPTORCH_EXPORT_PROTO_AS_BINARY", "0"))
            assert file.suffix, "a path with no extension is taken for a folder"
            file.write_bytes(proto.SerializeToString() if binary else str(proto).encode())
        if self._options.fail_in == "poplar":
            raise Error("Out of memory on tile 0")

    def destroy(self) -> None:
        del self._model

    def _trace(self, args: tuple[torch.Tensor, ...]) -> onnx.ModelProto:
        file = io.BytesIO()
        has_dynamo = "dynamo" in inspect.signature(torch.onnx.export).parameters
        torch.onnx.export(
            self._model,
            args,
            file,
            input_names=[f"input/{index}" if index else "input" for index in range(len(args))],
            opset_version=11,
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
            **({"dynamo": False} if has_dynamo else {}),
        )
        proto = onnx.load_from_string(file.getvalue())
        proto.producer_name = ""
        del proto.graph.output[:]
        for node in proto.graph.node:
            node.attribute.append(onnx.helper.make_attribute("__ipu_number", 1))
        return proto


def inferenceModel(model: torch.nn.Module, options: Options | None = None) -> Any:
    return PoplarExecutor(copy.copy(model), options or Options())
