"""A model that OpenVINO has compiled for one set of shapes, and the passing of arrays to and from it."""

import contextlib
import re
from types import SimpleNamespace
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ...errors import SessionError
from ...ir import types
from ...model import Model
from ...onnx_io.loading import Shapes
from ..protocol import Arrays, Options
from . import bfloat16, runtime
from .dropped_transposes import compile_safely
from .preparing import OTHER_RUNTIME, prepared

_INT32 = np.iinfo(np.int32)


class Compiled:
    """A model in an `openvino.InferRequest`, which reads its feeds where they lie."""

    def __init__(self, model: Model, shapes: Shapes, options: Options) -> None:
        ready = prepared(model, shapes)
        self._checks, self._defaults = ready.checks, ready.fed
        self._outputs = {
            each.name: (place, types.from_proto(each.type))
            for place, each in enumerate(ready.proto.graph.output)
        }
        #: OpenVINO reads these buffers, and does not own them.
        self._tensors = {name: _tensor(name, x) for name, x in ready.large.items()}
        #: The bound outputs whose shapes OpenVINO finds only as it runs.
        self._copied: Arrays = {}
        with _blaming("load"):
            graph = runtime.core().read_model(ready.proto.SerializeToString())
            if not options.shares_weights:
                _make_constant(graph, self._tensors)
            if options.precision == "bfloat16":
                bfloat16.autocast(graph)
            self.model = compile_safely(graph, lambda x: runtime.compiled(x, options.threads))
            self._request = self.model.create_infer_request()
        # OpenVINO drops an input that is not read, and gives the rest further names.
        names = {each.name for each in ready.proto.graph.input}
        self._inputs = {
            name: place for place, x in enumerate(self.model.inputs) for name in x.names & names
        }
        self._set_inputs(ready.large)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str]) -> Arrays:
        self._infer({**self._defaults, **feeds})
        return {name: self._result(name).copy() for name in outputs}

    def bind(self, inputs: Arrays, outputs: Arrays) -> None:
        """Has every `run_bound` read and write these arrays in place."""
        self._set_inputs({**self._defaults, **inputs})
        for name, array in outputs.items():
            place, _ = self._outputs[name]
            if self.model.output(place).get_partial_shape().is_static:
                self._request.set_output_tensor(place, _tensor(name, array))
            else:
                self._copied[name] = array

    def run_bound(self, feeds: Arrays) -> None:
        self._infer(feeds)
        for name, array in self._copied.items():
            array[...] = self._result(name)

    def _set_inputs(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name in arrays.keys() & self._inputs.keys():
            self._tensors[name] = _tensor(name, arrays[name])
            self._request.set_input_tensor(self._inputs[name], self._tensors[name])

    def _infer(self, feeds: Mapping[str, Any]) -> None:
        with _blaming("run"):
            self._set_inputs(feeds)
            self._request.infer(share_outputs=True)
        for name, problem in self._checks.items():
            if self._result(name).any():
                raise SessionError(problem)

    def _result(self, name: str) -> np.ndarray:
        place, declared = self._outputs[name]
        array = self._request.get_output_tensor(place).data
        if declared.dtype == types.BFLOAT16:
            array = array.view(types.numpy_dtype(types.BFLOAT16))
        shape = array.shape if declared.shape is None else declared.shape
        if len(shape) != array.ndim or any(
            isinstance(dim, int) and dim != size for dim, size in zip(shape, array.shape)
        ):
            raise SessionError(
                f"OpenVINO gave '{name}' the shape {list(array.shape)}, but it is {declared}; "
                + OTHER_RUNTIME
            )
        return array


def _make_constant(graph: Any, weights: Mapping[str, Any]) -> None:
    """Lets OpenVINO fold these inputs, and copy them into faster layouts."""
    for parameter in graph.get_parameters():
        for name in parameter.output(0).names & weights.keys():
            constant = runtime.openvino().op.Constant(weights[name], shared_memory=True)
            for reader in parameter.output(0).get_target_inputs():
                reader.replace_source_output(constant.output(0))
            graph.remove_parameter(parameter)


def _tensor(name: str, array: np.ndarray) -> Any:
    """Wraps an array, with no copy if it is contiguous."""
    ov, array = runtime.openvino(), np.asarray(array, order="C")
    is_wide = array.dtype.kind in "iu" and not np.can_cast(array.dtype, np.int32)
    if is_wide and array.size and not _INT32.min <= array.min() <= array.max() <= _INT32.max:
        raise SessionError(
            f"'{name}' has values beyond int32, in which OpenVINO holds integers; {OTHER_RUNTIME}"
        )
    if array.dtype.name == "bfloat16":
        return ov.Tensor(_writable(array.view(np.uint16)), ov.Shape(array.shape), ov.Type.bf16)
    return ov.Tensor(_writable(array), shared_memory=array.size > 0)


def _writable(array: np.ndarray) -> np.ndarray:
    """OpenVINO shares only an array that claims to be writable, though it writes to no input."""
    if array.flags.writeable:
        return array
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


@contextlib.contextmanager
def _blaming(action: str) -> Iterator[None]:
    """Gives OpenVINO's errors as ours, without the places in its source that they list."""
    try:
        yield
    except SessionError:
        raise
    except Exception as error:  # Its errors share no base class.
        text = str(error)
        lacking = re.search(r"No conversion rule found for operations: (.*)", text)
        if lacking:
            raise SessionError(f"OpenVINO has no {lacking[1]}; {OTHER_RUNTIME}") from None
        text = re.sub(r"(?s).*Failed operations detailed log:|Summary:.*", "", text)
        text = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:", "", text)
        said = " ".join(text.split())
        raise SessionError(f"OpenVINO cannot {action} the model: {said}; {OTHER_RUNTIME}") from None
