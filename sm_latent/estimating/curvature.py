"""The second-order matrices of an objective on a table, by their products with vectors.

H is the mean Hessian in θ, V the covariance of the rows' gradients, and C the Gauss-Newton matrix.
The public functions here are methods of `Sweep`, which is their first argument.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from scipy.sparse.linalg import LinearOperator

from sm_latent._jax import compiled, inlined
from sm_latent._numbers import as_float, random_key
from sm_latent._progress import counted
from sm_latent.errors import ModelError
from sm_latent.estimating import store
from sm_latent.estimating.batch import mean_loss
from sm_latent.estimating.moments import Shares
from sm_latent.estimating.particles import LEAST, Particles
from sm_latent.estimating.problem import Linear, Problem
from sm_latent.estimating.stats import Products, Request
from sm_latent.estimating.terms import Drawn, RowTerms
from sm_latent.integrals.integrand import take
from sm_latent.posterior.chains import WARM_UP

if TYPE_CHECKING:
    from sm_latent.estimating.sweep import Sweep

_PRODUCTS, _BLOCK = 8, 256  # Vectors that the Hessian multiplies in one call, and in one pass.


def hessians(
    sweep: "Sweep", theta: np.ndarray, basis: np.ndarray, key: np.ndarray, stationary: bool
) -> list:
    """H between the columns of `basis` or, if it is sampled, two draws of it.

    Products along a basis that whitens it keep their digits when parameters are collinear. θ is
    `stationary` if the rows' mean gradient would be zero but for noise.
    """

    def once(key: np.ndarray) -> np.ndarray:
        if not isinstance(sweep.normaliser, Particles):
            return rows_hessian(sweep, theta, basis, key, 0.0 if stationary else None)
        of_rows = rows_hessian(sweep.unnormalised(), theta, basis, key)
        sums = [one.hessian(sweep, theta, basis, key) for one in sweep.normalisers]  # type: ignore[attr-defined]
        return of_rows + sum(sums) / sweep.count

    return [once(random_key(*key, number)) for number in range(2 - sweep.exact)]


def hessian_cost(sweep: "Sweep", columns: int) -> float:
    """That of one of those, in visits to a row. Two products cost about as much as a visit."""
    rows = sweep.count + isinstance(sweep.normaliser, Particles) * LEAST
    return rows * columns * (2 if sweep.general.likelihood else 0.5)


def rows_hessian(
    sweep: "Sweep",
    theta: np.ndarray,
    basis: np.ndarray,
    key: np.ndarray,
    mean: np.ndarray | float | None = None,
) -> np.ndarray:
    """One of those, with no particles: by the sweep's secants or, if it has none, by products.

    Secants have the same random numbers at both ends. H holds the gradient that is left times the
    curvature of the parameters' form, which in a curved valley can swamp the rest. So the rows get
    weights near 1 under which their gradient has the `mean` that it should have, if that is given
    (Deville and Särndal 1992).
    """
    request = Request(theta, sweep.count, 1, by_row=True)
    if not sweep.secant:
        operator = hessian(sweep, request, key)
        blocks = np.split(basis, range(_BLOCK, basis.shape[1], _BLOCK), axis=1)
        parts = [basis.T @ (operator @ one) for one in counted(blocks, "block") if one.size]
        return np.hstack(parts or [np.zeros((0, 0))])
    state = sweep.tuned_state(theta, kept=True)
    chains = sweep.measure(request, state, random_key(*key), WARM_UP)[1]().chains

    def gradients(theta: np.ndarray) -> np.ndarray:
        moved = request._replace(theta=theta)
        batches = sweep.halves(moved, chains, key, sweep.log_normaliser(moved, key)[0])
        found = [one.shares.share[:, None] * np.nan_to_num(one.gradients[0]) for one in batches]
        return np.vstack(found) @ basis

    weights = np.full(sweep.count, 1 / sweep.count)
    if mean is not None:
        g = gradients(theta)
        weights += np.linalg.lstsq((g - g.mean(0)).T, mean - g.mean(0))[0]
    # Along a weak direction a secant would leave that valley, so no entry may move far.
    lengths = sweep.secant / np.abs(basis.T / sweep.reach(theta)).max(1, keepdims=True, initial=1)
    steps = counted(lengths * basis.T, "direction")
    changes = [weights @ (gradients(theta + step) - gradients(theta - step)) for step in steps]
    return np.reshape(changes, (basis.shape[1],) * 2) / (2 * lengths)


def hessian(sweep: "Sweep", request: Request, key: np.ndarray) -> LinearOperator:
    """H from one visit to each row, which every product repeats."""
    if sweep.secant:
        raise ModelError(
            "This likelihood has too many parameters for standard errors, as its latents are "
            "sampled or its density has a kink."
        )
    theta, size = as_float(request.theta), len(request.theta)

    def of_batch(
        problem: Problem, visits: list[Drawn], shares: Shares, vectors: np.ndarray
    ) -> np.ndarray:
        width = 1 if len(vectors) == 1 < size else _PRODUCTS  # Only these two are ever compiled.
        blocks = np.resize(vectors, (-(-len(vectors) // width), width, size))
        products = [_hessian_products(problem, theta, visits[0], block) for block in blocks]
        return len(shares.share) * np.concatenate(products, dtype=float)[: len(vectors)]

    of_rows = _mean_over_rows(of_batch, sweep, request._replace(visits=1), key)

    def times(columns: np.ndarray) -> np.ndarray:
        vectors = columns.reshape(size, -1).T
        sums = [one.products(theta, vectors) for one in sweep.normalisers]
        return (of_rows(vectors) + sum(sums) / len(sweep.shares.share)).T

    return LinearOperator((size, size), times, matmat=times, dtype=float)


def outer_products(sweep: "Sweep", request: Request, of_v: float, of_c: float) -> Products:
    """The sum of these multiples of V and C, which are the rough loss's if there is one.

    Both have the form JᵀJ, where J holds the gradients of the rows' terms. So a product is a pass
    forwards and a pass back, each averaged over the visits.
    """
    theta, key = as_float(request.theta), random_key(0)

    def of_batch(
        problem: Problem, visits: list[Drawn], shares: Shares, vector: np.ndarray
    ) -> np.ndarray:
        def times(vector: np.ndarray, backwards: bool) -> np.ndarray:
            settings = as_float(vector), of_v > 0, backwards
            found = [_jacobian_product(problem, theta, one, *settings) for one in visits]
            return np.mean(found, 0, float)

        changes, rows = times(vector, False), len(shares.share)
        factors = np.zeros_like(changes)
        factors[:rows] = of_c * shares.share[:, None] * changes[:rows]
        if of_v:  # The first column is then the loss, whose gradients V takes about their mean.
            mean = shares.share @ changes[:rows, 0] / (shares.share @ shares.size)
            factors[:rows, 0] = of_v * shares.spread**2 * (changes[:rows, 0] - shares.size * mean)
        return times(factors, True)

    linear = sweep.log_normaliser(request, key)[0]
    return _mean_over_rows(of_batch, sweep.rough or sweep, request, key, linear)


def _mean_over_rows(
    of_batch: Callable,
    sweep: "Sweep",
    request: Request,
    key: np.ndarray,
    linear: Linear | None = None,
) -> Products:
    """The mean of a matrix over the requested rows, from the product of each batch's sum.

    `of_batch` takes a problem, its visits to a batch, its rows' shares, and what is multiplied.
    Every product must see the same draws. They are kept while there is room, and are otherwise
    drawn again from the same key.
    """
    theta, kept = as_float(request.theta), dict[tuple, list]()
    chains = sweep.tuned_state(theta).chains

    def work(vectors: np.ndarray, index: int, key: np.ndarray, places: np.ndarray) -> tuple:
        part, visits = sweep.parts[index], kept.get((index, places[0]))
        if not visits:
            batch, own = part.batch(places, chains[index], normaliser=linear)
            stream = part.visits(theta, batch, own, key, WARM_UP)
            visits = [next(stream)[0] for _ in range(1 if part.problem.exact else request.visits)]
            if len(kept) * sum(leaf.nbytes for leaf in jax.tree.leaves(visits)) < store.BUDGET:
                kept[index, places[0]] = visits
        shares = take(part.shares, part.order[places])
        return of_batch(part.problem.stripped(), visits, shares, vectors), len(places)

    def times(vectors: np.ndarray) -> np.ndarray:
        total, rows, own = 0.0, 0, partial(work, as_float(vectors))
        for product, count in sweep.each_batch(of_batch.__qualname__, own, request, key):
            total, rows = total + product, rows + count
        return np.divide(*sweep.devices.total((total, rows)))

    return times


@compiled
@inlined
def _hessian_products(problem: Problem, theta: Array, drawn: Drawn, vectors: Array) -> Array:
    """The Hessian of the batch's mean loss, times each row of `vectors`. It is unbiased."""
    gradient = jax.grad(partial(mean_loss, problem, drawn, order=2))
    return jax.vmap(lambda v: jax.jvp(gradient, (theta,), (v,))[1])(vectors)


@partial(compiled, static="losses backwards", effort=3)
def _jacobian_product(
    problem: Problem, theta: Array, drawn: Drawn, vector: Array, losses: bool, backwards: bool
) -> Array:
    """The derivatives along `vector` of each row's residuals, after its loss if `losses`.

    `backwards` gives the transpose: the sum of their gradients, each times its entry of `vector`.
    """
    terms = RowTerms(problem, drawn, theta, scores=True)

    def wanted(theta: Array) -> Array:
        return terms.of_rows(theta, terms.rows)[:, 1 - losses :]

    if backwards:
        return jax.vjp(wanted, theta)[1](vector)[0]
    return jax.jvp(wanted, (theta,), (vector,))[1]
