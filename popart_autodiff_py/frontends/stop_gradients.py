"""Keeps the places where PyTorch stops a gradient, which its exporters forget.

They are `detach`, `no_grad` blocks and an embedding's `padding_idx`. ONNX has no op for this, so
each becomes PopART's `Detach`.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode

from ..errors import AutodiffWarning
from .flat_module import map_tensors

DETACH_DOMAIN = "ai.graphcore"
_DETACH = f"{DETACH_DOMAIN}::Detach"
_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class _TracedDetach(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.clone()
        context.mark_non_differentiable(result)
        return result

    @staticmethod
    def symbolic(graph: Any, value: Any) -> Any:
        return graph.op(_DETACH, value).setType(value.type())


class StopGradients(TorchFunctionMode):
    """While active, makes every stopped gradient an op in the trace."""

    def __init__(self, dynamo: bool) -> None:
        super().__init__()
        self._dynamo = dynamo

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func in _DETACHING and args and args[0].requires_grad:
            return self._detach(args[0])
        if not torch.is_grad_enabled() and name != "__get__":
            if _inside_custom_function():
                map_tensors(_warn_of_custom_backward, (args, kwargs))
            else:
                # An in-place op has to write to the tensor itself, not to a copy.
                written = int(_is_in_place(name))
                rest, kwargs = map_tensors(self._detach, (args[written:], kwargs))
                args = (*args[:written], *rest)
        result = func(*args, **kwargs)
        if func is torch.nn.functional.embedding and kwargs.get("padding_idx") is not None:
            indices, table = args[:2]
            padding = indices == kwargs["padding_idx"] % table.shape[0]
            return torch.where(padding.unsqueeze(-1), self._detach(result), result)
        return result

    def _detach(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad:
            return tensor
        if self._dynamo:
            return torch.onnx.ops.symbolic(
                _DETACH, (tensor.detach(),), dtype=tensor.dtype, shape=tensor.shape, version=1
            )
        detached: torch.Tensor = _TracedDetach.apply(tensor)
        return detached


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _inside_custom_function() -> bool:
    # Autograd turns forward mode off too for a Function's forward, and `no_grad` does not.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _warn_of_custom_backward(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.requires_grad:
        warnings.warn(
            "The module calls a torch.autograd.Function, whose backward cannot be exported. "
            "Its forward is differentiated instead. If the two differ, write it with detach.",
            AutodiffWarning,
            stacklevel=1,
        )
    return tensor
