"""The PopTorch front end."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Iterator, Sequence

import onnx

from ..errors import AutodiffError
from ..model import Model
from .requirements import import_poptorch, require_module

if TYPE_CHECKING:
    import torch

    from .flat_module import FlatModule

# PopTorch's file declares no outputs (they are the session's anchors), so each is marked with the
# one op that carries a string of our choosing into the file: a print, by its title.
_OUTPUT_TITLE = "popart_autodiff output "
# PopTorch computes in 32 bits whatever the module's types say.
_NARROWED_TYPES: dict[int, int] = {
    onnx.TensorProto.INT64: onnx.TensorProto.INT32,
    onnx.TensorProto.DOUBLE: onnx.TensorProto.FLOAT,
}


def from_poptorch(
    module: torch.nn.Module,
    example_inputs: Any,
    *,
    options: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Model:
    """Export a module through PopTorch, which keeps its IPU placement and its `poptorch` ops.

    `options` are those that `poptorch.inferenceModel` would take; the other arguments are as for
    `from_torch`. PopTorch compiles the forward model on the way, for an offline target.
    """
    require_module(module)
    poptorch = import_poptorch()
    from .finishing import finish
    from .flat_module import FlatModule, choose_names, left_unchanged

    def mark_output(index: int, tensor: torch.Tensor) -> Any:
        return poptorch.ipu_print_tensor(tensor, f"{_OUTPUT_TITLE}{index}")

    flat = FlatModule(module, example_inputs, mark_output=mark_output)
    inputs = choose_names(input_names, flat.input_names, "input_names")
    with left_unchanged(module):
        proto = _compile_to_proto(poptorch, flat, options)
    _drop_weights_from_inputs(proto.graph)
    _declare_outputs(proto.graph, flat)
    finish(proto, flat, inputs, output_names)
    return Model(proto)


def _compile_to_proto(poptorch: ModuleType, flat: FlatModule, options: Any) -> onnx.ModelProto:
    offline = poptorch.Options() if options is None else options.clone()
    offline.useIpuModel(False).useOfflineIpuTarget()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        try:
            with _environment(
                POPTORCH_EXPORT_PROTO_FILE=str(file), POPTORCH_EXPORT_PROTO_AS_BINARY="1"
            ):
                executor = poptorch.inferenceModel(flat, offline)
                executor.compile(*flat.examples)
                executor.destroy()
        except AutodiffError:
            raise
        except Exception as error:
            # The file is written before Poplar starts, and is good even if the model does not fit.
            if not file.exists():
                raise AutodiffError(
                    f"PopTorch could not export the module: {error}\nCheck that "
                    "poptorch.inferenceModel compiles it with these inputs and options."
                ) from error
        if not file.exists():
            raise AutodiffError(
                "PopTorch compiled the module and wrote no ONNX file. Use a PopTorch that reads "
                "POPTORCH_EXPORT_PROTO_FILE, such as 3.4, or use from_torch."
            )
        return onnx.load(file)


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _drop_weights_from_inputs(graph: onnx.GraphProto) -> None:
    weights = {initializer.name for initializer in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    del graph.input[:]
    graph.input.extend(inputs)


def _declare_outputs(graph: onnx.GraphProto, flat: FlatModule) -> None:
    from .finishing import onnx_type

    prints = {
        attribute.s.decode(): node
        for node in graph.node
        if node.op_type == "PrintTensor"
        for attribute in node.attribute
        if attribute.name == "title"
    }
    for index, output in enumerate(flat.trace.outputs):
        node = prints.get(f"{_OUTPUT_TITLE}{index}")
        if node is None:
            raise AutodiffError(
                f"The output '{output.name}' is not in PopTorch's file. "
                "Return only tensors that are computed on the IPU."
            )
        placement = [attribute for attribute in node.attribute if attribute.name.startswith("__")]
        node.op_type, node.domain = "Identity", ""
        del node.attribute[:]
        node.attribute.extend(placement)
        dtype = onnx_type(output.dtype, output.name)
        dtype = _NARROWED_TYPES.get(dtype, dtype)
        shape = [int(size) for size in output.shape]
        graph.output.append(onnx.helper.make_tensor_value_info(node.output[0], dtype, shape))
