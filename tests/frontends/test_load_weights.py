from __future__ import annotations

import copy
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import popart_autodiff_py as pad

from .torch_modules import Awkward, Calls, example_tokens


def trained() -> Awkward:
    module = Awkward().train()
    module(example_tokens())["loss"].backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    module.batch_norm.num_batches_tracked.zero_()
    return module


def test_weights_and_statistics_come_back_from_a_file(tmp_path: Path, dynamo: bool) -> None:
    source, module = trained(), Awkward()
    pad.from_torch(source, example_tokens(), dynamo=dynamo).save(tmp_path / "trained.onnx")
    assert not torch.equal(module.batch_norm.running_mean, source.batch_norm.running_mean)
    pad.load_weights(module, tmp_path / "trained.onnx")
    torch.testing.assert_close(module.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert module.head.weight is module.embedding.weight


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_module_keeps_its_type(dtype: torch.dtype) -> None:
    model = pad.from_torch(Calls(torch.mul).to(dtype), torch.ones(3, dtype=dtype))
    module = Calls(torch.mul)
    nn.init.zeros_(module.weight)
    pad.load_weights(module, model)
    assert module.weight.dtype == torch.float32
    assert module.weight.tolist() == [0.5, -1, 2]


def test_bfloat16_from_external_data(tmp_path: Path) -> None:
    source = nn.Linear(2, 2).bfloat16()
    proto = pad.from_torch(source, torch.ones(1, 2).bfloat16()).to_proto()
    onnx.save(proto, str(tmp_path / "model.onnx"), save_as_external_data=True, size_threshold=0)
    module = nn.Linear(2, 2).bfloat16()
    pad.load_weights(module, tmp_path / "model.onnx")
    torch.testing.assert_close(module.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_wrong_shape_changes_nothing() -> None:
    model = pad.from_torch(trained(), example_tokens())
    module = Awkward()
    module.batch_norm = nn.BatchNorm1d(4)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(pad.AutodiffError, match=r"'batch_norm.weight' has the shape \(8,\)"):
        pad.load_weights(module, model)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_wrong_module() -> None:
    model = pad.from_torch(nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2))
    with pytest.raises(pad.AutodiffError, match=r"module has no parameter '0\.weight'"):
        pad.load_weights(nn.Linear(2, 2), model)


def test_other_files_must_hold_every_parameter() -> None:
    proto = pad.from_torch(nn.Linear(2, 2, bias=False), torch.ones(1, 2)).to_proto()
    onnx.helper.set_model_props(proto, {})
    pad.load_weights(nn.Linear(2, 2, bias=False), proto)
    with pytest.raises(pad.AutodiffError, match="model has no weight 'bias'"):
        pad.load_weights(nn.Linear(2, 2), proto)
