"""`Likelihood` against exact maximum likelihood, on models that do not state their normaliser.

The problems are those of `tests.likelihood.problems`, each on five tables of 500 rows.
"""

import numpy as np

from tests.likelihood.problems import PROBLEMS, against_exact, climb

from ._output import save

SEEDS = 5


def attempt(name: str, seed: int) -> dict:
    problem = PROBLEMS[name]
    x = problem.simulate(np.random.default_rng(seed))
    fit = climb(problem, x, seed=seed)
    distances = against_exact(problem, fit.params, x)[0]
    return {"converged": fit.converged, "standard_errors_away": np.abs(distances).max()}


def main() -> None:
    results = {name: [attempt(name, seed) for seed in range(SEEDS)] for name in PROBLEMS}
    save("likelihood", None, results)


if __name__ == "__main__":
    main()
