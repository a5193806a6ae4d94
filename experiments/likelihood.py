"""`Likelihood` against exact maximum likelihood, on models that do not state their normaliser.

The problems are those of `tests.likelihood.problems`, each on five tables of 500 rows.
"""

import numpy as np
from scipy import optimize

from tests.likelihood.problems import PROBLEMS, Problem, against_exact, climb

from ._output import save

SEEDS = 5
# From each constrained parameter to the real line, and back.
_MAPS = dict.fromkeys(["s", "t", "sigma", "nu"], (np.log, np.exp)) | {"r": (np.arctanh, np.tanh)}


def flat(params: dict) -> np.ndarray:
    return np.concatenate([np.ravel(value) for value in params.values()]).astype(float)


def maximum(problem: Problem, start: dict, x: np.ndarray) -> dict:
    """By BFGS, which follows a curved ridge where plain Newton steps leave it."""
    maps = {name: _MAPS.get(name, (np.asarray, np.asarray)) for name in start}
    cuts = np.cumsum([np.size(value) for value in start.values()])[:-1]

    def params(free: np.ndarray) -> dict:
        parts = zip(start, np.split(free, cuts), strict=True)
        return {name: maps[name][1](part).reshape(np.shape(start[name])) for name, part in parts}

    free = flat({name: maps[name][0](value) for name, value in start.items()})
    with np.errstate(all="ignore"):
        found = optimize.minimize(
            lambda v: np.nan_to_num(-problem.log_likelihood(params(v), x).sum(), nan=np.inf),
            free,
            jac="3-point",
        )
    return params(found.x)


def judge(problem: Problem, params: dict, x: np.ndarray) -> dict:
    best = maximum(problem, params, x)
    gap = problem.log_likelihood(best, x) - problem.log_likelihood(params, x)
    try:
        errors = against_exact(problem, best, x)[1]
    except (AssertionError, np.linalg.LinAlgError):  # A rising ridge has no peak to measure from.
        errors = np.nan
    away = np.abs((flat(params) - flat(best)) / errors).max()
    return {"standard_errors_away": away, "nats_short": gap.sum()}


def attempt(name: str, seed: int) -> dict:
    problem = PROBLEMS[name]
    x = problem.simulate(np.random.default_rng(seed))
    fit = climb(problem, x, seed=seed)
    return {"converged": fit.converged} | judge(problem, fit.params, x)


def main() -> None:
    results = {name: [attempt(name, seed) for seed in range(SEEDS)] for name in PROBLEMS}
    save("likelihood", None, results)


if __name__ == "__main__":
    main()
