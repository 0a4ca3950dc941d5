"""Runs a model on ONNX Runtime."""

import contextlib
import dataclasses
import functools
import weakref
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence

import numpy as np
import onnx
import onnxruntime

from ...errors import ModelError, SessionError
from ...ir import types
from ...ir.target import target_named
from ...model import DERIVATIVES_KEY, Model, external_tensor
from ...onnx_io.exporting import least_ir_version
from ...passes import export, prepare
from ...storage import reading
from ...storage.walking import names_read
from ..popart.lowering import portable
from ..protocol import Arrays, Device, Options, StepGraphs, Stepper
from ..state import State
from . import arena
from .faults import for_session
from .providers.stepper import DeviceStepper, Tensors
from .providers.table import CPU, Provider, checked_providers, provider_named
from .recomputing import with_products_recomputed
from .sharing import with_weights_fed
from .stepper import HostStepper
from .transposing import with_factors_transposed

#: Smaller weights go in the model itself, where shape inference can read them.
_SMALLEST_SHARED_BYTES = 4096
_FATAL_ONLY = 4
_MOST_THREADS = 4096


def open_device(wanted: str, model: Model, options: Options) -> Device:
    if options.replicas > 1:
        raise SessionError(
            f"replicas are for IPUs; on CPUs, start {options.replicas} ranks with mpirun"
        )
    if options.ipus != 1:
        raise SessionError(
            "ipus= needs IPUs or IPUModel, and this would run on the CPU; leave it out"
        )
    provider = _first_provider(options)
    device = Device(provider.device, "it was asked for")
    device.target = provider.target

    return device


def _first_provider(options: Options) -> Provider:
    return provider_named(checked_providers(options.providers)[0][0])


def compile_model(model: Model, device: Device, options: Options) -> "OnnxRuntimeExecutable":
    return OnnxRuntimeExecutable(
        model, options.providers, options.threads, shares_weights=options.shares_weights
    )


def make_stepper(graphs: StepGraphs, state: State, device: Device, options: Options) -> Stepper:
    options, provider = dataclasses.replace(options, shares_weights=True), _first_provider(options)
    compiled = functools.partial(compile_model, device=device, options=options)
    if provider.memory is None:
        return HostStepper(graphs, state, compiled, options)
    if options.ranks is not None and options.ranks.size > 1:
        raise SessionError(
            f"MPI's ranks add up gradients on the host, and '{device.name}' keeps them in its own "
            "memory; start one process, or leave out providers= (--provider)"
        )
    if state.weights.flat.dtype == np.float64 and not provider.has_float64:
        raise SessionError(
            f"'{device.name}' cannot compute in float64; export the model in float32, or leave "
            "out providers= (--provider)"
        )
    return DeviceStepper(graphs, state, compiled)


class OnnxRuntimeExecutable:
    """A model in an `onnxruntime.InferenceSession`.

    Without `optimize` its ops run as they are written, to serve as a reference.
    """

    def __init__(
        self,
        model: Model,
        providers: Optional[Sequence[Any]] = None,
        threads: Optional[int] = None,
        optimize: bool = True,
        shares_weights: bool = False,
    ) -> None:
        model, options, wanted = portable(model), _default_options(), checked_providers(providers)
        names = [name for name, _ in wanted]
        for provider in map(provider_named, names):
            if provider.has_faults and provider.target:
                model = _spelled_for(model, provider.target)
        self._memory = provider_named(names[0]).memory, int(wanted[0][1].get("device_id", 0))
        if optimize:
            model, faulty = for_session(model)
        else:
            faulty = []
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if threads is not None:
            if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
                raise SessionError(f"threads must be from 1 to {_MOST_THREADS}, not {threads!r}")
            options.intra_op_num_threads = threads
        self._weights: Dict[str, np.ndarray] = {}
        if shares_weights and names == [CPU]:
            model, self._weights = with_weights_fed(model)
        is_large = sum(x.nbytes for x in self._weights.values()) >= reading.LARGE_MODEL_BYTES
        budget = _budget_of(model)
        if is_large:
            model = with_products_recomputed(model)
        if is_large or (names == [CPU] and budget >= reading.LARGE_MODEL_BYTES):
            arena.use_shared_arena(options)
            weakref.finalize(self, arena.release_unused).atexit = False
        if shares_weights and names == [CPU] and not budget:
            model = with_factors_transposed(model)
        proto = model.skeleton()
        opset = max((each.version for each in proto.opset_import if not each.domain), default=0)
        proto.ir_version = min(proto.ir_version, least_ir_version(opset))
        #: The runtime reads these buffers, and does not own them.
        self._shared = _attach_weights(model, proto, options)
        try:
            self._session = onnxruntime.InferenceSession(
                proto.SerializeToString(),
                options,
                wanted,
                disabled_optimizers=faulty,
                enable_fallback=False,
            )
        except Exception as error:  # Its errors share no base class.
            where = "" if names == [CPU] else f" on {names[0]}"
            raise SessionError(f"ONNX Runtime cannot load the model{where}: {error}") from None
        self._session.disable_fallback()
        self.providers: List[str] = self._session.get_providers()
        for name in names:
            if name not in self.providers:
                raise SessionError(f"ONNX Runtime could not start {name}; check its libraries")
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str]) -> Dict[str, np.ndarray]:
        try:
            return dict(zip(outputs, self._session.run(list(outputs), {**feeds, **self._weights})))
        except Exception as error:
            raise SessionError(f"ONNX Runtime failed to run the model: {error}") from None

    def bind(self, inputs: Arrays, outputs: Arrays) -> Callable[[Arrays], None]:
        """Gives a function of the other inputs, which runs the model on these arrays in place."""
        binding, names = self._session.io_binding(), self._inputs
        inputs = {**inputs, **self._weights}
        fed = [name for name in names if name not in inputs]
        read = {name: inputs[name] for name in names if name in inputs}
        for bind, arrays in ((binding.bind_input, read), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype.type, list(array.shape), array.ctypes.data)

        def run(feeds: Arrays) -> None:
            try:
                for name in fed:
                    binding.bind_cpu_input(name, feeds[name])
                self._session.run_with_iobinding(binding)
            except Exception as error:
                raise SessionError(f"ONNX Runtime failed to run the model: {error}") from None

        self._shared += [read, outputs]
        return run

    def run_on_device(self, feeds: Mapping[str, Any], fetched: Sequence[str] = ()) -> Tensors:
        """Gives every output, and leaves all but those that are `fetched` on the device."""
        binding, feeds = self._session.io_binding(), {**feeds, **self._weights}
        try:
            for name in self._inputs:
                is_held = isinstance(feeds[name], onnxruntime.OrtValue)
                (binding.bind_ortvalue_input if is_held else binding.bind_cpu_input)(
                    name, feeds[name]
                )
            for name in self._outputs:
                binding.bind_output(name, *(("cpu", 0) if name in fetched else self._memory))
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise SessionError(f"ONNX Runtime failed to run the model: {error}") from None
        binding.clear_binding_inputs()  # The outputs keep the binding alive, and it would these.
        found = zip(self._outputs, binding.get_outputs())
        return {name: value.numpy() if name in fetched else value for name, value in found}


def _budget_of(model: Model) -> int:
    """Gives the memory budget that a model was fitted to, or 0."""
    with contextlib.suppress(ModelError, ValueError, TypeError, KeyError):  # It only tunes the run.
        return int(model.recorded(DERIVATIVES_KEY, {})["memory"]["budget"])
    return 0


def _spelled_for(model: Model, target: str) -> Model:
    program = prepare(model)
    program.target = target_named(target)
    return export(program)


def _default_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # Its errors are raised, and need no second copy.
    # The pattern's one block is allocated beside the first run's buffers, and a buffer that is
    # reserved for reuse stays held until then. The arena alone reuses memory as soon as it is free.
    options.enable_mem_pattern = False
    options.enable_mem_reuse = False
    return options


def _attach_weights(
    model: Model, proto: onnx.ModelProto, options: onnxruntime.SessionOptions
) -> List[Any]:
    """Large weights go around protobuf, and so around its limit of 2 GB."""
    names, values = [], []
    read, listed = names_read(proto.graph), {each.name for each in proto.graph.input}
    for name, weight in model.weights.items():
        # The runtime drops a weight that nothing reads, and then refuses its value.
        if name not in read and name not in listed:
            continue
        is_plain = weight.dtype in types.CONTENT_TYPES and name in read
        if weight.nbytes < _SMALLEST_SHARED_BYTES or not is_plain:
            weight.copy_to(proto.graph.initializer.add(), name)
            continue
        proto.graph.initializer.append(external_tensor(name, weight, "weights", 0))
        names.append(name)
        values.append(onnxruntime.OrtValue.ortvalue_from_numpy(weight.mapped()))
    if names:
        options.add_external_initializers(names, values)
    return values
