"""A folder that keeps each case's ONNX file, its feeds and PyTorch's gradients between runs."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Iterator

import numpy as np
import onnx
import torch
from real_model_cases import Case, Feeds


class CachedCase:
    """The files of one case, which are made on first use."""

    def __init__(self, case: Case, cache: Path) -> None:
        self.folder = cache / case.name
        if not self.folder.exists():
            # Renamed when whole, so that an interrupted run leaves nothing that looks finished.
            unfinished = cache / f"{case.name}.unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            _prepare(case, unfinished)
            unfinished.rename(self.folder)
        self.model_path = self.folder / "model.onnx"
        self.copies: dict[str, dict[str, bool]] = json.loads(
            (self.folder / "copies.json").read_text()
        )

    def runs(self) -> Iterator[tuple[Feeds, dict[str, np.ndarray]]]:
        """Each set of feeds, with PyTorch's gradient for every parameter that has one."""
        for index in range(len(list(self.folder.glob("feeds*.npz")))):
            feeds = dict(np.load(self.folder / f"feeds{index}.npz"))
            yield feeds, dict(np.load(self.folder / f"gradients{index}.npz"))


def _prepare(case: Case, folder: Path) -> None:
    module = case.load()
    for index, feeds in enumerate(case.example_feeds()):
        np.savez(folder / f"feeds{index}.npz", **feeds)
        np.savez(folder / f"gradients{index}.npz", **module.gradients(feeds))
    case.export(module, folder / "model.onnx")
    copies = _find_copies(module, onnx.load(folder / "model.onnx"))
    (folder / "copies.json").write_text(json.dumps(copies, indent=1))


def _find_copies(module: torch.nn.Module, model: onnx.ModelProto) -> dict[str, dict[str, bool]]:
    """For each parameter, the initializers that hold it, and whether each is transposed.

    Exporters rename weights, so those with unfamiliar names are recognised by their values.
    """
    values = {name: parameter.detach().numpy() for name, parameter in module.named_parameters()}
    copies: dict[str, dict[str, bool]] = {name: {} for name in values}
    for initializer in model.graph.initializer:
        stored = onnx.numpy_helper.to_array(initializer)
        for name in [initializer.name] if initializer.name in values else values:
            if np.array_equal(stored, values[name]):
                copies[name][initializer.name] = False
            elif stored.ndim == 2 and np.array_equal(stored.T, values[name]):
                copies[name][initializer.name] = True
    return copies
