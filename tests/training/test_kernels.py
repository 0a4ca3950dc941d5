"""The optimisers' C++ kernels, on arrays large enough for several blocks and threads."""

import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py import _core

#: Enough for three threads, and a last block that is not a whole number of vectors.
SIZE = 12 * 2**16 + 37
FACTOR, LR, DECAY, MOMENTUM, BETA2, EPS, COUNT = 0.3, 0.1, 0.2, 0.8, 0.95, 1e-3, 3


def state(dtype, size=SIZE):
    w, g, m, v = np.random.default_rng(0).uniform(-1, 1, (4, size)).astype(dtype)
    return w, g, m, (m * m + v * v) / 2  # No run has a large first moment and no second.


def apply(kind, w, g, m, v, threads=1):
    settings = (FACTOR, LR, DECAY, threads)
    if kind.startswith("adam"):
        _core.adam_update(w, g, m, v, *settings, MOMENTUM, BETA2, EPS, COUNT, kind == "adamw")
    else:
        _core.sgd_update(
            w, g, None if kind == "sgd" else m, *settings, MOMENTUM, kind == "nesterov"
        )


def by_the_book(kind, w, given, m, v):
    g = FACTOR * given + (0 if kind == "adamw" else DECAY * w)
    if kind == "sgd":
        return w - LR * g, given, m, v
    if not kind.startswith("adam"):
        m = MOMENTUM * m + g
        return w - LR * (g + MOMENTUM * m if kind == "nesterov" else m), given, m, v
    m, v = MOMENTUM * m + (1 - MOMENTUM) * g, BETA2 * v + (1 - BETA2) * g**2
    direction = m / (1 - MOMENTUM**COUNT) / (np.sqrt(v / (1 - BETA2**COUNT)) + EPS)
    return w - LR * (direction + (DECAY * w if kind == "adamw" else 0)), given, m, v


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("kind", ["sgd", "momentum", "nesterov", "adam", "adamw"])
def test_updates_are_right_and_the_same_on_any_number_of_threads(kind, dtype, tolerance):
    before = np.stack(state(dtype))
    alone, together = before.copy(), before.copy()
    apply(kind, *alone)
    apply(kind, *together, threads=3)
    assert abs(alone - by_the_book(kind, *before.astype(np.float64))).max() < tolerance
    assert alone.tobytes() == together.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [0, 1, 33, SIZE])
def test_the_sum_of_squares(size, dtype):
    values = state(dtype, size)[0]
    (found,) = {_core.sum_of_squares(values, threads) for threads in (0, 1, 2, 3, 2**40)}
    assert found == pytest.approx((values.astype(np.float64) ** 2).sum(), rel=1e-6)
    for place in range(size)[-1:]:
        values[place] = np.nan
        assert np.isnan(_core.sum_of_squares(values, 2))


def test_moments_that_die_away_reach_zero():
    w, g = np.zeros((2, 40), np.float32)
    velocity, m, v = moments = np.full((3, 40), 2e-38, np.float32)
    for _ in range(20):
        _core.sgd_update(w, g, velocity, 1, 0, 0, 1, 0.9, False)
        _core.adam_update(w, g, m, v, 1, 0, 0, 1, 0.9, 0.9, EPS, 1, True)
    assert not moments.any()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("kind", ["momentum", "adam"])
@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda m, w: m[:-1], "has 7 elements"),
        (lambda m, w: m[::-1], "contiguous"),
        (lambda m, w: m.astype(np.float64), "like the other arrays"),
        (lambda m, w: m.astype(">f4"), "like the other arrays"),
        (lambda m, w: m.astype(object), "like the other arrays"),
        (lambda m, w: np.zeros(33, np.uint8)[1:].view(np.float32), "aligned"),
        (lambda m, w: read_only(m), "read-only"),
        (lambda m, w: w, "overlaps"),
        (lambda m, w: w.base.reshape(-1)[7:15], "overlaps"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_untouched(kind, spoil, message):
    w, g, m, v = state(np.float32, 8)
    with pytest.raises(pad.AutodiffError, match=message):
        apply(kind, w, g, spoil(m, w), v)
    assert (w == state(np.float32, 8)[0]).all()


def test_what_is_not_an_array_of_floats_is_refused():
    with pytest.raises(pad.AutodiffError, match="float32 or float64"):
        _core.sum_of_squares(np.zeros(4, np.float16), 1)
    for given in (None, [1.0]):
        with pytest.raises(TypeError):
            _core.sum_of_squares(given, 1)
