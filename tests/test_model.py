import errno
import os

import numpy as np
import onnx
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py import model as model_module
from tests.support.models import assert_close, parse

W = np.arange(2048, dtype=np.float32).reshape(2, 1024) / 1024
X = {"x": np.ones((1, 2), np.float32)}


def layer():
    return parse(
        "g (float[1,2] x) => (float y) { h = MatMul(x, w)  y = ReduceSum<keepdims=0>(h) }", w=W
    )


def save_external(folder, location="w.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="w.bin")
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    return path


def assert_is_the_gradient(model):
    assert_close(pad.Session(model, "cpu").run(X)["x_grad"], [W.sum(1)])


def test_every_kind_of_source_gives_the_same_model_and_is_left_unchanged(tmp_path):
    proto, path = layer(), tmp_path / "a model [1] ü模型.onnx"
    data = proto.SerializeToString()
    path.write_bytes(data)
    sources = (proto, data, path, str(path), pad.Model(path))
    assert len({pad.grad(each).to_proto().SerializeToString() for each in sources}) == 1
    assert proto.SerializeToString() == path.read_bytes() == data


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
def test_text_formats(tmp_path, suffix):
    onnx.save(layer(), tmp_path / f"in{suffix}")
    pad.grad(tmp_path / f"in{suffix}", wrt="x").save(tmp_path / f"out{suffix}")
    assert_is_the_gradient(tmp_path / f"out{suffix}")
    (tmp_path / f"in{suffix}").write_text("{ neither")
    with pytest.raises(pad.AutodiffError, match="is not an ONNX model"):
        pad.Model(tmp_path / f"in{suffix}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no graph"),
        (layer().SerializeToString()[:-4000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"PK\x03\x04 a PyTorch checkpoint", "not an ONNX model"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
    ],
    ids=["empty", "truncated", "lfs", "zip", "html"],
)
def test_a_file_that_is_no_model(tmp_path, data, message):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(pad.AutodiffError, match=f"model.onnx.*{message}"):
        pad.Model(tmp_path / "model.onnx")


def test_a_saved_model_stands_alone(tmp_path):
    pad.grad(save_external(tmp_path / "in"), wrt="x").save(tmp_path / "out.onnx")
    (tmp_path / "in" / "w.bin").unlink()
    assert_is_the_gradient(onnx.load(tmp_path / "out.onnx"))


def test_a_large_model_is_saved_with_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(model_module, "_SINGLE_FILE_BYTES", 1000)
    pad.grad(save_external(tmp_path / "in"), wrt="x").save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").read_bytes() == W.tobytes()
    assert_is_the_gradient(tmp_path / "out.onnx")
    assert_is_the_gradient(onnx.load(tmp_path / "out.onnx"))


def test_external_data_is_not_read_to_differentiate(tmp_path):
    unloaded = onnx.load(save_external(tmp_path), load_external_data=False)
    result = pad.grad(unloaded)
    assert list(result.gradients) == ["w"]
    with pytest.raises(pad.AutodiffError, match="pass the model's path"):
        result.save(tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


def test_missing_or_short_external_data(tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "w.bin").write_bytes(b"1234")
    with pytest.raises(pad.AutodiffError, match="'w' is cut short"):
        pad.Model(path)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(pad.AutodiffError, match=r"'w' is missing.*w\.bin"):
        pad.Model(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_never_resolves_outside_the_folder(tmp_path, way):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(W.tobytes())
    location = {"relative": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[way]
    path = save_external(tmp_path / "model", location)
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(pad.AutodiffError, match="outside the model's folder"):
        pad.Model(path)


def test_a_hugging_face_cache_opens_as_it_is(tmp_path):
    repository = tmp_path / "models--some--name"
    path = save_external(repository / "snapshots" / "0123" / "onnx")
    (repository / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.rename(repository / "blobs" / str(number))
        file.symlink_to(f"../../../blobs/{number}")
    assert_is_the_gradient(pad.grad(path, wrt="x"))


@pytest.mark.parametrize("target", ["model.onnx", "w.bin", "link.onnx"])
def test_no_input_is_overwritten(tmp_path, target):
    result = pad.grad(pad.vjp(save_external(tmp_path)), of="y")
    (tmp_path / "link.onnx").symlink_to("model.onnx")
    with pytest.raises(pad.AutodiffError, match="was read from"):
        result.save(tmp_path / target)


@pytest.mark.parametrize("failing_call", [1, 2])
def test_a_full_disk_leaves_the_old_files_whole(tmp_path, monkeypatch, failing_call):
    monkeypatch.setattr(model_module, "_SINGLE_FILE_BYTES", 1000)
    old = {tmp_path / "out.onnx": b"old model", tmp_path / "out.onnx.data": b"old data"}
    for path, data in old.items():
        path.write_bytes(data)
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == failing_call:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(pad.AutodiffError, match="No space left"):
        pad.grad(layer()).save(tmp_path / "out.onnx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == old
