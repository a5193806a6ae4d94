"""The problems: their data, the methods that run on each, and how error is measured."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tests import closed_forms as exact
from tests.closed_forms import Array, Params

from . import measures
from .measures import Measure
from .methods import Task

PHASES = ("cold", "warm")
OPTIMA = {"to_minimiser": "exact minimiser of J", "to_maximum": "exact maximum likelihood"}


class Problem(NamedTuple):
    """One problem.

    `measures(data)` names the errors of a fit to that data. Every problem has one called "error",
    which `error_label` describes. `seeds` caps the number of seeds where runs are long.
    A `wide` problem is also timed to near the best error.
    """

    task: Task
    title: str
    simulate: Callable[[np.random.Generator], Array]
    measures: Callable[[Array], dict[str, Measure]]
    error_label: str
    methods: tuple[str, ...] = ("ours", "jax_pcd", "ebmkit_cd")
    seeds: int | None = None
    wide: bool = False

    def data(self, seed: int, phase: str) -> Array:
        """The rows that every method gets; they are independent of the measures' test rows."""
        return self.simulate(np.random.default_rng([1 + seed, PHASES.index(phase)]))


def _plane(name: str, title: str, truth: Params) -> Problem:
    return Problem(
        Task(name, "rectified", 2),
        title,
        partial(exact.rectified_simulate, truth, 2000),
        lambda data: {"error": measures.total_variation(truth)},
        "total variation to the truth",
    )


def _case_a() -> Problem:
    """Case a also has the stock baseline, `Likelihood`, and the distances to both `OPTIMA`."""
    truth = exact.CASES["a"]
    case = _plane("a", "Case a", truth)

    def errors(data: Array) -> dict[str, Measure]:
        minimiser = exact.rectified_minimiser(truth, data)
        maximum = exact.rectified_minimiser(truth, data, likelihood=True)
        return case.measures(data) | {
            "to_minimiser": measures.total_variation(minimiser),
            "to_maximum": measures.total_variation(maximum),
        }

    return case._replace(measures=errors, methods=(*case.methods, "likelihood", "stock"))


def _wide(columns: int, latents: int, rows: int, seeds: int | None = None) -> Problem:
    """Random loadings of about unit length, and latents that are correlated in pairs."""
    W = np.random.default_rng(0).standard_normal((columns, latents)) / np.sqrt(columns)
    Sigma = np.eye(latents)
    for i in range(0, latents - 1, 2):
        Sigma[i, i + 1] = Sigma[i + 1, i] = 0.5 if i % 4 else -0.5
    truth = {"W": W, "Sigma": Sigma, "sigma": 0.25}
    return Problem(
        Task(f"{columns}x{latents}", "rectified", latents),
        f"{columns} columns × {latents} latents",
        partial(exact.rectified_simulate, truth, rows),
        lambda data: {"error": measures.score_error(truth)},
        "relative error of the score",
        seeds=seeds,
        wide=True,
    )


_CHECKERBOARD = Problem(
    Task("checkerboard", "rbm", 4),
    "Checkerboard",
    partial(exact.checkerboard_simulate, 50_000),
    lambda data: {"error": measures.checkerboard_divergence()},
    "log 2 − test log-likelihood",
    methods=("ours", "jax_pcd", "ebmkit_sm"),
)

# With little noise, x and z pin each other, and a sweep of the joint moves them by about σ. Each
# posterior is still close to a round normal. The third column makes σ well identified.
_STIFF = {
    "W": np.array([[1.0, -0.3], [0.2, 1.0], [0.6, 0.5]]),
    "Sigma": exact.CASES["c"]["Sigma"],
    "sigma": 0.03,
}

PROBLEMS = {
    problem.task.name: problem
    for problem in (
        _case_a(),
        _plane("b", "Case b", exact.CASES["b"]),
        _plane("c", "Case c", exact.CASES["c"]),
        _plane("stiff", "Joint mixes badly (σ = 0.03)", _STIFF),
        _wide(20, 5, rows=5000),
        _wide(64, 32, rows=10_000, seeds=1),
        _CHECKERBOARD,
    )
}
