"""`python -m tests.devices RUNTIME` counts the cases that are right, refused and wrong on it."""

import argparse
import concurrent.futures
import multiprocessing
import random
import re
import sys

from tests.conformance.judging import REFUSED, WRONG, Verdict
from tests.devices import judging
from tests.devices.runtimes import RUNTIMES

_SUITES = ("table", "conformance", "drawn")


def _verdicts(judge, suite, names, runtime):
    """Judges in a worker, so that a case that crashes the runtime is counted like any other."""
    names = list(names)
    while names:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                while names:
                    name = names.pop(0)
                    yield pool.submit(judge, suite, name, runtime).result()
            except concurrent.futures.BrokenExecutor:
                yield Verdict(name, judging.CRASHED)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.devices", description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("--suite", choices=_SUITES, help="by default all")
    parser.add_argument("--match", default="", help="a pattern that a case's name must hold")
    parser.add_argument("--sample", type=int, help="take so many cases of each suite, seeded")
    parser.add_argument("--most-refused", type=int, help="fail if more of a suite are refused")
    parser.add_argument("--frozen", action="store_true", help="run the models, not their gradients")
    given, has_failed = parser.parse_args(), False
    judge = judging.judge_frozen if given.frozen else judging.judge
    for suite in [given.suite] if given.suite else _SUITES:
        names = [name for name in judging.cases_of(suite) if re.search(given.match, name)]
        if given.sample is not None:
            names = random.Random(0).sample(names, min(given.sample, len(names)))
        verdicts = []
        for each in _verdicts(judge, suite, names, RUNTIMES[given.runtime]):
            verdicts.append(each)
            if each.outcome in (REFUSED, WRONG, judging.CRASHED):
                print(f"{each.outcome}: {each.case}: {' '.join(each.detail.split())}", flush=True)
        print(f"{suite} on {given.runtime}:\n{judging.summary(verdicts)}", flush=True)
        outcomes = [each.outcome for each in verdicts]
        has_failed |= WRONG in outcomes or judging.CRASHED in outcomes
        has_failed |= (
            given.most_refused is not None and outcomes.count(REFUSED) > given.most_refused
        )
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
