"""Small models from ONNX's text form, and running them on stock ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import popart_autodiff_py as pad


def parse(text, opset=18, domains=(), **weights):
    """A model from a graph, and any functions after it, in ONNX's text form."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    version = 10 if opset > 20 else 9 if opset > 18 else 8
    model = onnx.parser.parse_model(f"<ir_version: {version}, opset_import: [{imports}]>\n{text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def f32(values):
    return np.array(values, np.float32)


def run(model, feeds, optimise=True):
    """The outputs by name, from ONNX Runtime itself and not through `pad.Session`."""
    proto = model.to_proto() if isinstance(model, pad.Model) else model
    names = (each.name for each in proto.graph.output)
    return dict(zip(names, _session(proto, optimise).run(None, feeds)))


def _session(proto, optimise):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def checked(model):
    """The `pad.Model`, once the full ONNX checker has passed it."""
    onnx.checker.check_model(model.to_proto(), full_check=True)
    return model


def op_types(model):
    proto = model.to_proto() if isinstance(model, pad.Model) else model
    return [node.op_type for node in proto.graph.node]


def assert_close(found, expected, tolerance=1e-4, what=""):
    """Each element, to a tolerance relative to the largest."""
    expected = np.asarray(expected, np.float64)
    assert np.shape(found) == expected.shape, what
    scale = max(1.0, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(found, expected, 0, tolerance * scale, False, what)


def as_function(model):
    """A float64 model as a function of its feeds, on ONNX Runtime with no optimisation."""
    session = _session(model, optimise=False)
    names = [each.name for each in model.graph.output]
    return lambda feeds: dict(zip(names, session.run(None, feeds)))
