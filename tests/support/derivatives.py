"""Holds every derivative of a float64 model, in every strategy, to differences."""

import numpy as np

import popart_autodiff_py as pad
from popart_autodiff_py.core import StitchStrategy
from tests.support import differences
from tests.support.models import as_function, assert_close, checked, run

STRATEGIES = list(StitchStrategy.__members__)


def normal(seed, **shapes):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.normal(size=shape) * 0.7) for name, shape in shapes.items()}


def seeded(model, seeds):
    return {model.seeds[name]: value for name, value in seeds.items()}


def assert_derivatives(model, *all_feeds, strategies=STRATEGIES, function=None):
    """One derived model serves all the feeds."""
    function = function or as_function(model)
    wrt = [name for name, value in all_feeds[0].items() if value.dtype.kind == "f"]
    trials = []
    for feeds in all_feeds:
        outputs = {k: v for k, v in function(feeds).items() if v.dtype.kind == "f"}
        cotangents = normal(1, **{name: value.shape for name, value in outputs.items()})
        tangents = normal(2, **{name: feeds[name].shape for name in wrt})
        expected = (
            differences.vjp(function, feeds, cotangents, wrt),
            differences.jvp(function, feeds, tangents),
            differences.hvp(function, feeds, cotangents, tangents),
        )
        trials.append((feeds, outputs, cotangents, tangents, expected))

    for stitch in strategies:
        options = {"wrt": wrt, "stitch": stitch, "allow_unused": True}
        reverse, forward = checked(pad.vjp(model, **options)), checked(pad.jvp(model, **options))
        second = checked(pad.vjp(reverse, list(reverse.gradients.values()), **options))
        for feeds, outputs, cotangents, tangents, (pulled, pushed, curved) in trials:
            with_cotangents = {**feeds, **seeded(reverse, cotangents)}
            directions = {reverse.gradients[name]: value for name, value in tangents.items()}
            first = run(reverse, with_cotangents)
            slopes = run(forward, {**feeds, **seeded(forward, tangents)})
            curvature = run(second, {**with_cotangents, **seeded(second, directions)})
            for name in wrt:
                assert_close(first[reverse.gradients[name]], pulled[name], 1e-7, f"{stitch} vjp")
                assert_close(curvature[second.gradients[name]], curved[name], 2e-5, f"{stitch} hvp")
            for name, value in outputs.items():
                assert_close(first[name], value, 1e-12, f"{stitch} forward")
                assert_close(slopes[forward.tangents[name]], pushed[name], 1e-7, f"{stitch} jvp")
            left = sum(np.sum(g * slopes[forward.tangents[k]]) for k, g in cotangents.items())
            right = sum(np.sum(v * first[reverse.gradients[k]]) for k, v in tangents.items())
            assert_close(left, right, 1e-11, "<g, J v> = <J'g, v>")
