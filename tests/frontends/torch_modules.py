"""Modules for the front ends' tests, and the comparison with autograd."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np
import torch
from torch import nn

import popart_autodiff_py as pad


class Awkward(nn.Module):
    """Everything that an exporter's defaults merge, fold, rename or drop."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(11, 8)
        self.first_norm = nn.LayerNorm(8)
        self.linear = nn.Linear(8, 8)
        self.second_norm = nn.LayerNorm(8)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.conv = nn.Conv1d(8, 8, 3, padding=1, bias=False)
        self.batch_norm = nn.BatchNorm1d(8)
        self.dropout = nn.Dropout(0.25)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("offset", torch.randn(8))

    def forward(self, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = self.first_norm(self.embedding(tokens) + self.offset)
        hidden = self.frozen(self.second_norm(torch.tanh(self.linear(hidden))))
        hidden = self.batch_norm(self.conv(hidden.transpose(1, 2))).transpose(1, 2)
        dropped = self.dropout(hidden)
        logits = self.head(dropped) * self.temperature
        return {"loss": torch.sin(logits).sum(), "dropped": dropped}


class Calls(nn.Module):
    """A module with one weight, made from a function of that weight and the inputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5, -1.0, 2.0]))
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.weight, *args, **kwargs)


def example_tokens(batch: int = 2, length: int = 5) -> torch.Tensor:
    return torch.randint(0, 11, (batch, length), generator=torch.Generator().manual_seed(1))


def assert_gradients_match(
    module: nn.Module, loss: torch.Tensor, model: pad.Model, results: Mapping[str, np.ndarray]
) -> None:
    """`model` has a gradient for just the parameters that autograd gives one, and the same."""
    module.zero_grad(set_to_none=True)
    loss.backward()
    expected = {n: p.grad.numpy() for n, p in module.named_parameters() if p.grad is not None}
    assert set(model.gradients) == set(expected)
    for name, gradient in expected.items():
        actual = results[model.gradients[name]]
        assert actual.shape == gradient.shape, name
        assert np.linalg.norm(actual - gradient) <= 1e-4 * np.linalg.norm(gradient), name
