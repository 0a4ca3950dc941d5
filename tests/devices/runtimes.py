"""The runtimes that gradients can be judged on, each as a user would ask for it."""

import importlib.util
from typing import Any, Dict, NamedTuple, Optional

import onnxruntime
import pytest

import popart_autodiff_py as pad

WEBGPU = "WebGpuExecutionProvider"
on_webgpu = pytest.mark.skipif(
    WEBGPU not in onnxruntime.get_available_providers(), reason="needs onnxruntime-webgpu"
)
on_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs OpenVINO")

#: WebGPU gives up its device, and the shaders that it has compiled, with its last session.
_LATEST = []


class Runtime(NamedTuple):
    target: Optional[str]
    #: The arguments of `Session`.
    options: Dict[str, Any]

    def run(self, model, feeds):
        _LATEST[:] = [pad.Session(model, threads=1, **self.options)]
        return _LATEST[0].run(feeds)


RUNTIMES = {
    "cpu": Runtime(None, {"device": "cpu"}),
    "webgpu": Runtime("webgpu", {"providers": [WEBGPU]}),
    "cuda": Runtime("cuda", {"providers": ["CUDAExecutionProvider"]}),
    "openvino": Runtime("openvino", {"runtime": "openvino"}),
    # These show that a target's graphs are right, and nothing about its device.
    "webgpu-target-on-cpu": Runtime("webgpu", {"device": "cpu"}),
    "cuda-target-on-cpu": Runtime("cuda", {"device": "cpu"}),
}
