"""One tool's side of `speed.py`. It runs in that tool's own environment and process.

It reads one request a line, and answers each with a line of JSON.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any, Callable, Dict

import numpy as np

Arrays = Dict[str, np.ndarray]
#: It runs a step, and returns the gradients by PyTorch's names for the parameters.
Step = Callable[[], Arrays]
OURS, OURS_ON_OPENVINO = "popart-autodiff", "ours on OpenVINO"
MATRIX_SIZE = 2048
#: Small, so that the repeated steps stay with weights like the pretrained ones.
LR = 1e-6


def differentiate(tool: str, model: bytes, wrt: list[str]) -> bytes:
    """From ONNX to ONNX, for the output named `loss`."""
    if tool == OURS:
        import popart_autodiff_py as pad

        return pad.grad(model, wrt=wrt).to_proto().SerializeToString()
    if tool == "onnx-ad":
        import onnx
        import onnx_ad

        found = onnx_ad.reverse(onnx.load_from_string(model), inputs=wrt, outputs=["loss"])
        return found.SerializeToString()
    from onnxruntime.capi._pybind_state import GradientGraphBuilder

    builder = GradientGraphBuilder(model, {"loss"}, set(wrt), "loss")
    builder.build()
    return builder.get_model()


def with_side_outputs(model: bytes) -> bytes:
    """onnxruntime-training's rules read optional outputs, which its own front ends add."""
    import onnx

    proto = onnx.load_from_string(model)
    counts = {"LayerNormalization": 3, "SoftmaxCrossEntropyLoss": 2, "MaxPool": 2}
    for node in proto.graph.node:
        slots = range(len(node.output), counts.get(node.op_type, 0))
        node.output.extend(f"{node.output[0]}_side{slot}" for slot in slots)
    return proto.SerializeToString()


def onnx_step(tool: str, model: bytes, feeds: Arrays, names: dict[str, str], threads: int) -> Step:
    if tool == "onnxruntime-training":
        model = with_side_outputs(model)
    gradient = differentiate(tool, model, list(names))
    outputs = [f"adj_{name}" if tool == "onnx-ad" else f"{name}_grad" for name in names]
    if tool == OURS:
        import popart_autodiff_py as pad

        ours = pad.Session(gradient, "cpu", threads=threads)
        return lambda: dict(zip(names.values(), ours.run(feeds, outputs).values()))
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(gradient, options, ["CPUExecutionProvider"])
    seed = {
        each.name: np.ones([1] * len(each.shape), np.float32)
        for each in session.get_inputs()
        if each.name == "adj_loss"
    }
    return lambda: dict(zip(names.values(), session.run(outputs, {**feeds, **seed})))


def torch_step(case: str, threads: int, precision: str | None, compiled: bool) -> Callable[[], Any]:
    """With a precision it is a whole step with AdamW, which returns the loss."""
    import speed_cases
    import torch

    torch.set_num_threads(threads)
    module = speed_cases.CASES[case].load().to(memory_format=torch.channels_last)
    arguments = [
        x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        for x in module.arguments(speed_cases.CASES[case].example_feeds()[0])
    ]
    forward = torch.compile(module) if compiled else module
    parameters = dict(module.named_parameters())
    optimizer = torch.optim.AdamW(parameters.values(), LR, fused=True) if precision else None

    def step() -> Any:
        for parameter in parameters.values():
            parameter.grad = None
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = forward(*arguments)
        loss.backward()
        if optimizer is None:
            return {name: p.grad for name, p in parameters.items() if p.grad is not None}
        optimizer.step()
        return loss.item()

    return step


def jax_step(case: str, feeds: Arrays, trained: set[str], precision: str) -> Callable[[], float]:
    import speed_cases
    import speed_jax

    module = speed_cases.CASES[case].load()
    weights = {k: p.detach().numpy() for k, p in module.named_parameters() if k in trained}
    buffers = {name: buffer.numpy() for name, buffer in module.named_buffers()}
    return speed_jax.adamw_step(case, weights, buffers, feeds, precision, LR)


def our_settings(tool: str, precision: str, threads: int) -> dict[str, Any]:
    return {
        "device": "cpu",
        "runtime": "openvino" if tool == OURS_ON_OPENVINO else None,
        "precision": None if precision == "float32" else precision,
        "threads": threads,
    }


def trainer_step(
    tool: str, folder: Path, feeds: Arrays, wrt: list[str], precision: str, threads: int
) -> Callable[[], float]:
    import popart_autodiff_py as pad
    from popart_autodiff_py.training import AdamW

    trainer = pad.Trainer(
        folder / "model.onnx",
        optimizer=AdamW(LR),
        wrt=wrt,
        training_mode=False,
        **our_settings(tool, precision, threads),
    )
    return lambda: trainer.step(feeds)


def product_step(tool: str, precision: str, threads: int) -> Callable[[], Any]:
    """One product of large square matrices, for the machine's best rate."""
    matrix = np.random.default_rng(0).standard_normal((MATRIX_SIZE,) * 2, np.float32)
    factors: Any = (matrix, matrix.copy())
    if tool in (OURS, OURS_ON_OPENVINO):
        import onnx.parser

        import popart_autodiff_py as pad

        square = f"float[{MATRIX_SIZE}, {MATRIX_SIZE}]"
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]>'
            f"product ({square} a, {square} b) => ({square} y) {{ y = MatMul(a, b) }}"
        )
        session = pad.Session(model, **our_settings(tool, precision, threads))
        return lambda: session.run(dict(zip("ab", factors)))
    if tool != "NumPy":
        import torch

        torch.set_num_threads(threads)
        factors = [torch.from_numpy(x).to(getattr(torch, precision)) for x in factors]
    return lambda: float((factors[0] @ factors[1])[0, 0])


def make_step(tool: str, job: str, case: str, folder: Path, threads: int) -> Callable[[], Any]:
    """`job` is "transform", "chain", "step" for the gradients, or a whole step's precision."""
    if job in ("transform", "chain"):
        from speed_chain import chain

        model, weights = chain(int(case), weights_as_inputs=True)
        data = model.SerializeToString()
        if job == "transform":
            wrt = list(weights)
            return lambda: differentiate(tool, data, wrt)
        feeds = {"h0": np.ones((2, 4), np.float32), **weights}
        return onnx_step(tool, data, feeds, {name: name for name in weights}, threads)
    precision = None if job == "step" else job
    if case == "product":
        return product_step(tool, job, threads)
    if tool.startswith(("PyTorch", "torch")):
        return torch_step(case, threads, precision, compiled=tool == "torch.compile")
    feeds = dict(np.load(folder / "feeds.npz"))
    names = json.loads((folder / "parameters.json").read_text())
    if tool == "JAX":
        return jax_step(case, feeds, set(names.values()), job)
    if precision:
        return trainer_step(tool, folder, feeds, list(names), precision, threads)
    feeds.update(np.load(folder / "weights.npz"))
    return onnx_step(tool, (folder / "fed.onnx").read_bytes(), feeds, names, threads)


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def answer(step: Callable[[], Any], request: str, argument: Any) -> Any:
    if request == "gradients":
        np.savez(argument, **{name: np.asarray(each) for name, each in step().items()})
    elif request == "loss":
        return step()
    elif request in ("seconds", "CPU seconds"):
        clock = time.perf_counter if request == "seconds" else time.process_time
        start = clock()
        for _ in range(argument):
            step()
        return (clock() - start) / argument
    elif request == "forget peak":
        Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmHWM")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The tools print things of their own.
    tool, job, case, folder, threads = sys.argv[1:]
    # XLA takes every core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
    try:
        step = make_step(tool, job, case, Path(folder), int(threads))
        for line in sys.stdin:
            print(json.dumps({"value": answer(step, *json.loads(line))}), file=answers)
    except Exception as error:
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=answers)


if __name__ == "__main__":
    main()
