"""Runs a model on a device."""

from typing import Any, Dict, Mapping, Optional, Sequence

import numpy as np

from ..errors import SessionError, did_you_mean
from ..model import Model, ModelSource
from ..passes import gradient_ops
from ..transforms import expand_gradient_ops
from .feeds import FeedChecker
from .onnx_runtime import OnnxRuntimeBackend


class Session:
    """A model that is ready to run. `device` says what runs it.

    Args:
        model: a path, bytes, an `onnx.ModelProto` or a `Model`.
        device: "auto" or "cpu".
        providers: ONNX Runtime's execution providers, by default the CPU's.
        threads: how many ONNX Runtime uses, by default one for each core.
    """

    def __init__(
        self,
        model: ModelSource,
        device: str = "auto",
        *,
        providers: Optional[Sequence[Any]] = None,
        threads: Optional[int] = None,
    ) -> None:
        if device not in ("auto", "cpu"):
            raise SessionError(f"there is no device '{device}'; choose 'auto' or 'cpu'")
        model = Model(model)
        if any(each.domain == gradient_ops.DOMAIN for each in model._proto.opset_import):
            model = expand_gradient_ops(model)
        self._check = FeedChecker(model)
        self._outputs = list(dict.fromkeys(each.name for each in model._proto.graph.output))
        self._backend = OnnxRuntimeBackend(model, providers, threads)
        self.device = "cpu"

    def run(
        self, feeds: Mapping[str, Any], outputs: Optional[Sequence[str]] = None
    ) -> Dict[str, np.ndarray]:
        """The model's outputs by name, or only those named in `outputs`."""
        wanted = (
            self._outputs if outputs is None else [outputs] if isinstance(outputs, str) else outputs
        )
        for name in () if outputs is None else wanted:
            if name not in self._outputs:
                raise SessionError(
                    f"the model has no output '{name}'.{did_you_mean(name, self._outputs)}"
                )
        return self._backend.run(self._check(feeds), wanted)
