"""The optimisers, and the rule that picks one for a problem."""

from typing import Any

import jax
import optax

from sm_latent._analysis import dependence
from sm_latent._numbers import as_float
from sm_latent.estimating import Evaluator
from sm_latent.fitting.penalty import Penalty
from sm_latent.fitting.searches.base import Search, State, Status
from sm_latent.fitting.searches.first_order import FirstOrder
from sm_latent.fitting.searches.gauss_newton import GaussNewton
from sm_latent.fitting.searches.quasi_newton import LimitedMemory, LinearSolve

__all__ = ["DENSE_LIMIT", "Search", "State", "Status", "choose_search"]

DENSE_LIMIT = 500  # The most parameters for which a search keeps a full matrix.
DEFAULT_OPTIMIZER = optax.adam(0.01)


def choose_search(evaluator: Evaluator, penalty: Penalty, optimizer: Any) -> Search:
    if optimizer is not None:
        return FirstOrder(evaluator, penalty, optimizer)
    if len(penalty.weights) > DENSE_LIMIT:
        if evaluator.exact:
            return LimitedMemory(evaluator, penalty)
        return FirstOrder(evaluator, penalty, DEFAULT_OPTIMIZER)
    if evaluator.exact and penalty.program is None and _is_linear(evaluator):
        return LinearSolve(evaluator, penalty)
    return GaussNewton(evaluator, penalty)


def _is_linear(evaluator: Evaluator) -> bool:
    """Whether the score is linear in θ, which makes each objective quadratic."""
    problem, bound = evaluator.problem, evaluator.bound

    def response(theta: jax.Array, x: jax.Array, v: jax.Array) -> jax.Array:
        def score(theta: jax.Array) -> jax.Array:
            return jax.grad(problem.joint, 1)(problem.constrain(theta), x, x[:0], x[:0])

        return jax.jvp(score, (theta,), (v,))[1]

    theta, x = as_float((1.0 * bound.space.bounded, bound.columns.centre))
    return not dependence(response, theta, x, theta, on=(0,))
