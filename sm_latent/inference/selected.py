"""The sandwich of a few quantities, for more parameters than a dense matrix can hold.

Each quantity with the slopes j needs u = H⁻¹j, which conjugate gradients find from products with
the Hessian. A row's influence on it is then the derivative of the row's loss along u.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse.linalg import LinearOperator, cg

from sm_latent._jax import compiled
from sm_latent._numbers import as_float, random_key
from sm_latent._progress import counted
from sm_latent.estimating import Request, Sweep, commit
from sm_latent.estimating.batch import draw, mean_loss
from sm_latent.estimating.problem import Drawn, Problem
from sm_latent.estimating.sweep import nudged
from sm_latent.inference.replicates import WARM_UP, cross_moment, cross_square, products
from sm_latent.inference.sandwich import Sandwich, describe, finite
from sm_latent.posterior.chains import Chains

_RESIDUAL, _ITERATIONS = 1e-3, 500
_VISITS = 8  # To each row, in each replicate, if its gradient is noisy.
_BALANCING = 3, 8  # Rounds, and random vectors in each, that bring H's rows to one size.

Products = Callable[[np.ndarray], np.ndarray]


def selected_sandwich(
    sweep: Sweep,
    theta: np.ndarray,
    free: np.ndarray,
    penalty: Products,
    slopes: np.ndarray,
    key: np.ndarray,
) -> Sandwich:
    """One whose entries are the quantities themselves, with the `slopes` quantities × θ.

    Two replicates, as in `Replicates`, each solve with a Hessian of their own. A quantity that is
    not identified has no solution, and counts as uncurved.
    """
    count, rows, exact = len(slopes), sweep.count, sweep.problem.exact
    solutions, solved, stores = np.zeros((2, count, len(theta))), np.ones(count, bool), []
    for index, at in enumerate((theta, nudged(theta))):
        request, chains = Request(at, rows), sweep.new_chains()
        if chains is not None:
            update = sweep.measure(request, chains, random_key(*key, index), WARM_UP)[1]
            chains = commit(chains, update)
        stores.append(chains)
        hessian = sweep.hessian(request, chains, random_key(*key, 2 + index))
        whole = LinearOperator(hessian.shape, penalty, matmat=penalty, dtype=float) + hessian
        solutions[index][:, free], converged = _solve(whole, free, slopes[:, free])
        solved &= converged

    visits, along = 1 if exact else _VISITS, solutions.reshape(2 * count, -1)
    steps = np.zeros((2, rows, 2 * count))
    for index, visit in np.ndindex(2, visits):
        own = random_key(*key, 4, index, visit)
        steps[index] += finite(row_slopes(sweep, theta, along, stores[index], own)) / visits / rows
    dependence = sweep.table.dependence.settled(steps.mean(0))
    (aa, ab), (ba, bb) = (np.split(dependence.sums(one), 2, axis=1) for one in steps)
    first, second = (aa + ab) / 2, (ba + bb) / 2
    variance, doubt = cross_square(first, second)
    bread = np.abs((aa * ba - ab * bb).sum(0)) / 2
    visit = (steps[0] - steps[1]).reshape(rows, 2, count).mean(1) * np.sqrt(rows * visits / 2)
    return Sandwich(
        theta=np.zeros(count),
        free=np.ones(count, bool),
        covariance=cross_moment(first, second),
        step=np.zeros(count),
        noise=visit.T @ visit,
        error=np.sqrt(doubt + bread**2) / (2 * np.maximum(variance, 1e-150)),
        uncurved=np.eye(count)[:, ~solved],
        uncurved_tolerance=np.zeros((count, 1)),
        **describe(dependence, steps.mean(0)),
    )


def _solve(
    hessian: LinearOperator, free: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """H⁻¹j for each row j of `slopes`, and whether it was found."""
    size, rng = int(free.sum()), np.random.default_rng(0)
    units = np.ones((size, 1))

    def times(vectors: np.ndarray) -> np.ndarray:
        return units * finite(products(hessian, free, units * vectors.reshape(size, -1)))

    for _ in range(_BALANCING[0]):  # Ruiz's (2001) scaling, with random estimates of the norms.
        norms = np.sqrt((times(rng.normal(size=(size, _BALANCING[1]))) ** 2).mean(1))
        units /= np.sqrt(np.where(norms > 0, norms, 1))[:, None]
    operator = LinearOperator((size, size), times, dtype=float)
    solutions, solved = np.zeros(slopes.shape), np.zeros(len(slopes), bool)
    for index in counted(range(len(slopes)), "quantity"):
        target = units[:, 0] * slopes[index]
        try:
            with np.errstate(all="ignore"):
                found, failed = cg(operator, target, rtol=_RESIDUAL, maxiter=_ITERATIONS)
        except ArithmeticError:  # Along a flat direction the steps grow without bound.
            continue
        if not failed and found @ target > 0:
            solutions[index], solved[index] = units[:, 0] * found, True
    return solutions, solved


def row_slopes(
    sweep: Sweep, theta: np.ndarray, vectors: np.ndarray, chains: Chains | None, key: np.ndarray
) -> np.ndarray:
    """Rows × vectors: the derivative of each row's loss along each of `vectors`, at one visit."""
    result, theta = np.empty((sweep.count, len(vectors))), as_float(theta)
    for start in counted(range(0, sweep.count, sweep.size), "batch"):
        places = np.arange(start, min(start + sweep.size, sweep.count))
        batch, own = sweep.batch(places, chains)
        drawn = draw(sweep.problem, theta, batch, own, random_key(*key, start))[0]
        found = [_along(sweep.problem, theta, drawn, vector) for vector in as_float(vectors)]
        result[sweep.order[places]] = np.array(found).T[: len(places)]
    return result


@compiled
def _along(problem: Problem, theta: Array, drawn: Drawn, vector: Array) -> Array:
    """The weighted sum of the rows' derivatives has each of them as its slope in that weight."""

    def total(weights: Array) -> Array:
        def loss(theta: Array) -> Array:
            return mean_loss(problem, drawn._replace(weights=weights), theta) * weights.sum()

        return jax.jvp(loss, (theta,), (vector,))[1]

    return jax.grad(total)(jnp.asarray(drawn.weights))
