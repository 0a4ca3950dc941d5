"""Pretrained models, each with a loss, small example inputs and a way to become an ONNX file."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Dict

import huggingface_hub
import numpy as np
import torch
import transformers
from torch.nn import functional

Feeds = Dict[str, np.ndarray]
Tensors = Dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    """One ONNX file, and the PyTorch computation whose gradients it must give."""

    name: str
    repository: str
    architecture: str
    loss: Callable[[Any, Tensors], torch.Tensor]
    feeds: Callable[[np.random.Generator], list[Feeds]]
    exporter: str
    dynamic_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    tolerance: float = 1e-4
    # Set for a file with no loss of its own: this output's gradient is among the feeds.
    seeded_output: str | None = None

    def example_feeds(self) -> list[Feeds]:
        return self.feeds(np.random.default_rng(0))

    def load(self) -> WithLoss:
        architecture = getattr(transformers, self.architecture)
        model = architecture.from_pretrained(self.repository, dtype=torch.float32)
        model.config.use_cache = False
        return WithLoss(model, self.loss, list(self.example_feeds()[0])).eval().requires_grad_()

    def export(self, module: WithLoss, path: Path) -> None:
        EXPORTERS[self.exporter](self, module, path)


class WithLoss(torch.nn.Module):
    def __init__(
        self, model: Any, loss: Callable[[Any, Tensors], torch.Tensor], input_names: list[str]
    ) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        self.input_names = input_names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.loss(self.model, dict(zip(self.input_names, inputs)))

    def arguments(self, feeds: Feeds) -> tuple[torch.Tensor, ...]:
        dtype = next(self.parameters()).dtype
        tensors = (torch.from_numpy(feeds[name]) for name in self.input_names)
        return tuple(t.to(dtype) if t.is_floating_point() else t for t in tensors)

    def gradients(self, feeds: Feeds) -> dict[str, np.ndarray]:
        """Autograd's gradient for each parameter that has one."""
        self.zero_grad(set_to_none=True)
        self(*self.arguments(feeds)).backward()
        return {name: p.grad.numpy() for name, p in self.named_parameters() if p.grad is not None}


def _export(case: Case, module: WithLoss, path: Path, **settings: Any) -> None:
    arguments = module.arguments(case.example_feeds()[0])
    torch.onnx.export(
        module, arguments, path, input_names=module.input_names, output_names=["loss"], **settings
    )


def _torchscript(case: Case, module: WithLoss, path: Path) -> None:
    _export(
        case,
        module,
        path,
        dynamo=False,
        opset_version=17,
        dynamic_axes=case.dynamic_axes,
        do_constant_folding=False,
        keep_initializers_as_inputs=True,
        training=torch.onnx.TrainingMode.PRESERVE,
    )


def _dynamo(case: Case, module: WithLoss, path: Path, optimize: bool = False) -> None:
    axes = tuple(case.dynamic_axes.get(name) for name in module.input_names)
    shapes = {"inputs": axes} if case.dynamic_axes else None
    _export(
        case, module, path, dynamo=True, optimize=optimize, dynamic_shapes=shapes, verbose=False
    )


def _optimized_dynamo(case: Case, module: WithLoss, path: Path) -> None:
    _dynamo(case, module, path, optimize=True)


def _stock_minilm(case: Case, module: WithLoss, path: Path) -> None:
    stock = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copyfile(stock, path)


EXPORTERS: dict[str, Callable[[Case, WithLoss, Path], None]] = {
    "TorchScript": _torchscript,
    "dynamo": _dynamo,
    "dynamo, optimized": _optimized_dynamo,
    "stock file": _stock_minilm,
}


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


def _tokens(rng: np.random.Generator, batch: int, length: int) -> np.ndarray:
    return rng.integers(1000, 20000, (batch, length))


def padded_text(rng: np.random.Generator, batch: int, length: int) -> Feeds:
    mask = np.ones((batch, length), np.int64)
    mask[-1, -3:] = 0
    return {"input_ids": _tokens(rng, batch, length), "attention_mask": mask}


def sentence_pairs(rng: np.random.Generator, batch: int, length: int) -> Feeds:
    segments = rng.integers(0, 2, (batch, length))
    return {**padded_text(rng, batch, length), "token_type_ids": segments}


def _embedding_feeds(rng: np.random.Generator) -> list[Feeds]:
    return [{**sentence_pairs(rng, 2, 16), "target": normal(rng, 2, 384)}]


def _hidden_state_feeds(rng: np.random.Generator) -> list[Feeds]:
    return [
        {
            **sentence_pairs(rng, batch, length),
            "last_hidden_state_grad": normal(rng, batch, length, 384),
        }
        for batch in (1, 3)
        for length in (7, 24)
    ]


def _image_feeds(rng: np.random.Generator) -> list[Feeds]:
    return [{"pixel_values": normal(rng, 2, 3, 224, 224), "labels": rng.integers(0, 1000, 2)}]


def _text_feeds(rng: np.random.Generator) -> list[Feeds]:
    return [padded_text(rng, 2, 16)]


def _speech_feeds(rng: np.random.Generator) -> list[Feeds]:
    return [{"input_features": normal(rng, 1, 80, 3000), "decoder_input_ids": _tokens(rng, 1, 8)}]


def _translation_feeds(rng: np.random.Generator) -> list[Feeds]:
    return [{**padded_text(rng, 2, 16), "decoder_input_ids": _tokens(rng, 2, 8)}]


def _hidden_state(model: Any, inputs: Tensors) -> torch.Tensor:
    text = {name: inputs[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    hidden: torch.Tensor = model(**text).last_hidden_state
    return hidden


def _embedding_loss(model: Any, inputs: Tensors) -> torch.Tensor:
    mask = inputs["attention_mask"].unsqueeze(-1).float()
    embedding = (_hidden_state(model, inputs) * mask).sum(1) / mask.sum(1)
    return functional.mse_loss(embedding, inputs["target"])


def _seeded_loss(model: Any, inputs: Tensors) -> torch.Tensor:
    return (_hidden_state(model, inputs) * inputs["last_hidden_state_grad"]).sum()


def _classification_loss(model: Any, inputs: Tensors) -> torch.Tensor:
    return functional.cross_entropy(model(inputs["pixel_values"]).logits, inputs["labels"])


def _next_token_loss(model: Any, inputs: Tensors) -> torch.Tensor:
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    assert tokens is not None
    logits = model(**inputs).logits[:, :-1]
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_TEXT_AXES = {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "attention_mask")}

CASES = {
    case.name: case
    for case in (
        Case(
            "minilm",
            _MINILM,
            "BertModel",
            _embedding_loss,
            _embedding_feeds,
            "TorchScript",
            {**_TEXT_AXES, "token_type_ids": _TEXT_AXES["input_ids"], "target": {0: "batch"}},
        ),
        Case(
            "minilm-stock",
            _MINILM,
            "BertModel",
            _seeded_loss,
            _hidden_state_feeds,
            "stock file",
            seeded_output="last_hidden_state",
        ),
        Case(
            "resnet-50",
            "microsoft/resnet-50",
            "ResNetForImageClassification",
            _classification_loss,
            _image_feeds,
            "TorchScript",
            {"pixel_values": {0: "batch"}, "labels": {0: "batch"}},
            # PyTorch's own float32 gradients are over 2e-3 from its float64 ones.
            tolerance=5e-3,
        ),
        *(
            Case(
                name,
                "distilbert/distilgpt2",
                "GPT2LMHeadModel",
                _next_token_loss,
                _text_feeds,
                exporter,
                _TEXT_AXES,
            )
            for name, exporter in (
                ("distilgpt2", "dynamo"),
                ("distilgpt2-optimized", "dynamo, optimized"),
            )
        ),
        Case(
            "vit",
            "google/vit-base-patch16-224",
            "ViTForImageClassification",
            _classification_loss,
            _image_feeds,
            "TorchScript",
        ),
        Case(
            "whisper-tiny",
            "openai/whisper-tiny",
            "WhisperForConditionalGeneration",
            _next_token_loss,
            _speech_feeds,
            "dynamo",
        ),
        Case(
            "t5-small",
            "google-t5/t5-small",
            "T5ForConditionalGeneration",
            _next_token_loss,
            _translation_feeds,
            "TorchScript",
        ),
        Case(
            "smollm2",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "LlamaForCausalLM",
            _next_token_loss,
            _text_feeds,
            "dynamo",
        ),
    )
}
