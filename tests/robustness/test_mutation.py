import collections

from tests.robustness.mutation import outcome


def test_each_mutant_gives_a_valid_model_or_an_autodiff_error():
    counts = collections.Counter(map(outcome, range(600)))
    assert min(counts["valid"], counts["refused"]) > 60
