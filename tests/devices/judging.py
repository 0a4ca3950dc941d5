"""Holds a runtime's gradients to the references of the rule table and the conformance cases."""

import collections
import functools

import onnx

import popart_autodiff_py as pad
from tests.conformance import cases, judging
from tests.conformance.cases import node_cases
from tests.conformance.drawn import DRAWERS, drawn_case
from tests.conformance.judging import NOT_RUN, REFUSED, RIGHT, WRONG, Verdict
from tests.conformance.test_drawn_cases import DRAWS
from tests.opdefs import test_table as table
from tests.opdefs.table import NEWEST_OPSET, all_cases
from tests.support.models import assert_close

CRASHED = "crashed"


@functools.lru_cache(maxsize=None)
def cases_of(suite):
    """Gives the cases by name. The table's are its rows, with static and with symbolic sizes."""
    if suite == "conformance":
        return {case.name: case for case in node_cases()}
    if suite == "drawn":
        drawn = (drawn_case(op_type, seed) for op_type in DRAWERS for seed in range(DRAWS))
        return {case.name: case for case in drawn if case}
    rows = [row for row in all_cases() if row.opset <= onnx.defs.onnx_opset_version()]
    return {f"{row}-{how}": (row, how) for row in rows for how in ("static", "symbolic")}


def judge(suite, name, runtime):
    case = cases_of(suite)[name]
    if suite != "table":
        return judging.judge(case, runtime=runtime)
    return _judge_row(name, _check_row, *case, runtime)


def judge_frozen(suite, name, runtime):
    """Runs the case as it is. An op that has no gradient is not decomposed, so its kernel runs."""
    case = cases_of(suite)[name]
    if suite == "table":
        return _judge_row(name, _check_frozen_row, *case, runtime)
    runnable = cases.runnable(case._replace(model=case.twin or case.model))
    if runnable is None:
        return Verdict(name, NOT_RUN)
    if cases.is_random(case.model):
        return Verdict(name, judging.RANDOM)
    return _verdict(name, _check_outputs, *runnable, case.published, runtime)


def _judge_row(name, check, row, variant, runtime):
    if row.opset > NEWEST_OPSET:
        return Verdict(name, NOT_RUN)
    return _verdict(name, check, row, variant, runtime)


def _verdict(name, check, *arguments):
    try:
        check(*arguments)
    except pad.AutodiffError as error:
        return Verdict(name, REFUSED, str(error))
    except AssertionError as error:
        return Verdict(name, WRONG, str(error))
    return Verdict(name, RIGHT)


def _check_outputs(stamped, outputs, published, runtime):
    found = runtime.run(stamped.model, stamped.feeds)
    tolerance = 10 * cases.rounding(stamped)
    assert any(cases.agree(found, y, tolerance) for y in (outputs, published)), "outputs"


def _check_frozen_row(row, variant, runtime):
    found = runtime.run(row.model(variant), row.feeds(variant))
    for name in row.of:
        assert_close(found[name], row.expected[name], what=name)


def _check_row(row, variant, runtime):
    model = pad.vjp(row.model(variant), row.of, row.wrt, target=runtime.target)
    found = runtime.run(model, {**row.feeds(variant), **table.seeded(model, table.cotangents(row))})
    for name in row.of:
        assert_close(found[name], row.expected[name], what=name)
    for name, value in table.expected_vjp(row).items():
        assert_close(found[model.gradients[name]], value, what=model.gradients[name])


def summary(verdicts):
    counts = collections.Counter(dict.fromkeys((RIGHT, REFUSED, WRONG, CRASHED), 0))
    counts.update(each.outcome for each in verdicts)
    return "\n".join(f"{count:5} {outcome}" for outcome, count in counts.items())
