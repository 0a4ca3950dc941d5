"""`python -m tests.conformance [PATTERN]` gives each case's verdict, and then the counts."""

import re
import sys

from tests.conformance.cases import node_cases
from tests.conformance.judging import failures, judge, summary

verdicts = []
for case in node_cases():
    if re.search("|".join(sys.argv[1:]), case.name):
        verdicts.append(judge(case))
        print(f"{case.name}: {' '.join(verdicts[-1][1:])}", flush=True)
print(summary(verdicts))
sys.exit(bool(failures(verdicts)))
