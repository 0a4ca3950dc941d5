"""The language models of the LoRA benchmark, and their ONNX files, which are made on first use."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Case(NamedTuple):
    repository: str
    #: The precision for onnxruntime-genai's builder, or None for `torch.onnx.export`.
    genai: str | None = None


CASES = {
    "distilgpt2-logits": Case("distilbert/distilgpt2"),
    "smollm2-logits": Case(SMOLLM),
    "smollm2-genai-fp32": Case(SMOLLM, "fp32"),
    "smollm2-genai-int4": Case(SMOLLM, "int4"),
}


def load_module(name: str) -> Any:
    """Loads the float32 model, with no dropout."""
    import torch
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(CASES[name].repository, dtype=torch.float32)
    module.config.use_cache = False
    return module.eval()


def model_path(name: str, cache: Path) -> Path:
    folder = cache / name
    if not folder.exists():
        unfinished = cache / f"{name}.unfinished"
        unfinished.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, __file__, name, unfinished], check=True)
        unfinished.rename(folder)
    return folder / "model.onnx"


def _export(name: str, folder: Path) -> None:
    repository, precision = CASES[name]
    if precision:
        from genai_smollm2 import build

        build(["-m", repository], folder, precision)
        return
    import torch

    ids = torch.arange(16).reshape(2, 8)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    torch.onnx.export(
        load_module(name),
        (),
        folder / "model.onnx",
        kwargs=inputs,
        output_names=["logits"],
        dynamic_shapes={name: {0: "batch", 1: "tokens"} for name in inputs},
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    _export(sys.argv[1], Path(sys.argv[2]))
