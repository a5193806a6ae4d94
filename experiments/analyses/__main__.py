"""Run the analyses that are named, or run all and write figures/analyses.json."""

import sys

from .._output import save
from .run import ANALYSES, outcomes

results = {}
for name in sys.argv[1:] or ANALYSES:
    for form, found in outcomes(ANALYSES[name]):
        results[f"{name}, {form}"] = found
        print(name, form, found, file=sys.stderr, flush=True)
if not sys.argv[1:]:
    save("analyses", None, results)
