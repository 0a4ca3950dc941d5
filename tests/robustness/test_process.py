"""Limits, determinism, threads and interrupts. Most need a process of their own."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import popart_autodiff_py as pad
from tests.robustness.mutation import seed_models

ROOT = Path(__file__).parents[2]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and signals")


def python(script, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        text=True,
    )


def capped(text, message):
    """What `pad.vjp` says of the model in `text`, under 4 GB of memory and 60 s of processor."""
    process = python(f"""
        import resource
        import popart_autodiff_py as pad
        from tests.support.models import parse
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        try:
            pad.vjp(parse({text!r}, domains=["local"]))
            print("accepted")
        except pad.AutodiffError as error:
            print(error)
    """)
    assert message in process.communicate()[0]


def tower(depth, body):
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    functions = [
        f"{header} F{k} (a) => (b) {{ {body.format(f'local.F{k + 1}')} }}" for k in range(depth)
    ]
    functions.append(f"{header} F{depth} (a) => (b) {{ b = Sin(a) }}")
    return "\n".join(["g (float[1] x) => (float[?] y) { y = local.F0(x) }", *functions])


@posix_only
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (tower(20, "b = {}(a)"), "accepted"),
        (tower(300, "b = {}(a)"), "nests graphs over"),
        (tower(22, "h = {0}(a)  b = {0}(h)"), "would expand to over"),
        (
            """g (float x) => (float y) { n = Constant<value_ints=[100000, 100000, 100000]>()
            big = ConstantOfShape<value = int64[1] {1}>(n)  s = ReduceSum<keepdims=0>(big)
            f = Cast<to=1>(s)  y = Mul(x, f) }""",
            "accepted",
        ),
    ],
    ids=["deep", "too-deep", "doubling", "huge-constant"],
)
def test_limits(text, message):
    capped(text, message)


def test_the_same_bytes_whatever_the_hash_seed():
    script = """
        import hashlib
        import popart_autodiff_py as pad
        from tests.robustness.mutation import seed_models
        for model in seed_models()[::6]:
            print(hashlib.sha256(pad.jvp(model).to_proto().SerializeToString()).hexdigest())
    """
    processes = [python(script, PYTHONHASHSEED=seed) for seed in ("1", "2")]
    first, second = (process.communicate()[0].split() for process in processes)
    assert first == second
    assert len(first) > 10


def test_threads_differentiate_at_once():
    def derived(model):
        return pad.vjp(model).to_proto().SerializeToString()

    models, interval = seed_models()[::6], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            together = list(pool.map(derived, models))
    finally:
        sys.setswitchinterval(interval)
    assert together == [derived(model) for model in models]


@posix_only
def test_ctrl_c_stops_a_transform_inside_the_core():
    process = python("""
        import signal
        import popart_autodiff_py as pad
        from tests.support.models import parse
        signal.signal(signal.SIGINT, signal.default_int_handler)
        count, grown = 100_000, []
        body = " ".join(f"t{k + 1} = Sin(t{k})" for k in range(count))
        def rule(op, g):
            grown.append(op)
            if len(grown) == 1:
                print("growing", flush=True)
            return g * pad.ops.Cos(op.x)
        try:
            pad.grad(parse(f"g (float t0) => (float t{count}) {{ {body} }}"), rules={"Sin": rule})
        except KeyboardInterrupt:
            print("stopped early" if len(grown) < count else "stopped late")
    """)
    assert process.stdout.readline() == "growing\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate()[0] == "stopped early\n"
