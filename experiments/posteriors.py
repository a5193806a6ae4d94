"""`sample_params` at default settings, against posteriors whose normalisers are written out."""

import time
import warnings
from functools import partial

import sm_latent as sml
from tests.bayes import problems

from ._output import FIGURES, write_json

REFERENCE_DRAWS = 20_000
PROBLEMS = {
    "Eight schools, centred": problems.schools,
    "Truncated normal, 25 rows": problems.truncated,
    "Ising ring of 20 items, 200 rows": problems.ring,
    "The poster's model, 200 rows": problems.poster,
    "The same with 40 rows, whose noise may be 0": partial(problems.poster, 40),
    "Mixed model with a Normalized response, 60 rows": problems.mixed,
}


def measure(problem: problems.Problem) -> dict[str, float]:
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=sml.FitWarning):  # Of a mode on an edge.
        fit = problem.fit()
    result, seconds = fit.sample_params(), time.perf_counter() - start
    mean, deviation = problems.errors(result, problem.reference(REFERENCE_DRAWS))
    return {
        "worst mean": mean,
        "worst deviation": deviation,
        "seconds": seconds,
    }


def main() -> None:
    found = {}
    for name, problem in PROBLEMS.items():
        found[name] = measure(problem())
        print(name, found[name], flush=True)
    write_json(FIGURES / "posteriors.json", found)


if __name__ == "__main__":
    main()
