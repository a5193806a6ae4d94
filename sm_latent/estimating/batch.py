"""One visit to one batch of rows: first `draw`, then `differentiate`. All of it can be traced."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Program, compiled, inlined
from sm_latent._numbers import Numbers, next_key, numbered_keys
from sm_latent.data import Row
from sm_latent.estimating.problem import Linear, Problem
from sm_latent.estimating.terms import Drawn, RowTerms
from sm_latent.integrals import Nodes
from sm_latent.model import Params
from sm_latent.objectives import Probe
from sm_latent.objectives.likelihood import damping
from sm_latent.posterior.chains import Chains, Health, visit

FOLDS = 4  # Without a gradient for each row, their variance comes from this many partial sums.

# What a visit draws, the chains after it, and their health. Rows without chains have neither.
Visit = tuple[Drawn, Chains | None, Health | None]


class Batch(NamedTuple):
    """Rows, with their shares as weights, and 0 for padding.

    `signs` asks for a gradient of each row's own, and holds directions for its score: the axes
    or, at less cost, a few random vectors whose outer products have the same mean.
    """

    rows: Row
    weights: Any
    signs: Any = None
    nodes: Nodes | None = None  # If they are known already.
    normaliser: Linear | None = None


class Terms(NamedTuple):
    """Each row's loss, and the gradient of each row or else of each of `FOLDS` sums of rows.

    `responses` are the gradients of `scores`, each along its row's signs. Their mean outer product
    is the Gauss-Newton matrix, the mean of (∂s/∂θ)ᵀ(∂s/∂θ). Without signs, both are empty.
    """

    losses: Array
    gradients: Array
    responses: Array
    scores: Array


def draw(
    problem: Problem,
    theta: Numbers,
    batch: Batch,
    chains: Chains | None,
    key: Numbers,
    changed: bool = True,
    warm_up: int = 0,
) -> Visit:
    """The rows' probes, with nodes or with draws at each of them.

    `changed` is false if the chains were last moved at this θ, and `warm_up` is the least number
    of transitions that they discard. Such a second visit has nodes between those of the first, so
    that the error of quadrature shows as noise.
    """
    probes, points, params = _prepare(
        problem.probes, problem.constrain, theta, batch.rows, next_key(key)
    )
    drawn = Drawn(probes, None, batch.rows.c, batch.weights, batch.normaliser, theta[:0])
    if problem.place:
        if not isinstance(points.x, jax.core.Tracer):  # Nodes are placed on the host.
            params, points = jax.device_get((params, points))
        nodes = batch.nodes or problem.place(params, points, not changed)
        return drawn._replace(draws=nodes), None, None
    if chains is None:
        return drawn, None, None
    settings = np.bool_(changed or problem.noisy), np.int32(warm_up)
    chains, draws, health = visit(
        problem.joint, problem.engine, params, points, chains, key, *settings
    )
    return drawn._replace(draws=draws, bend=chains.tuning.bend), chains, health


def differentiate(problem: Problem, theta: Numbers, drawn: Drawn, signs: Numbers | None) -> Terms:
    """By row if there are `signs`, and by fold if not."""
    if signs is None:
        return _by_fold(problem.stripped(), theta, drawn)
    return _by_row(problem.stripped(), theta, drawn, signs)


def evaluate(
    problem: Problem, theta: Numbers, batch: Batch, chains: Chains | None, key: Numbers
) -> tuple[Terms, Drawn]:
    """Both steps, for a batch that is visited once."""
    drawn = draw(problem, theta, batch, chains, key)[0]
    return differentiate(problem, theta, drawn, batch.signs), drawn


def mean_loss(problem: Problem, drawn: Drawn, theta: Array, order: int = 1) -> Array:
    """The batch's loss as a function of θ, with unbiased derivatives up to `order`."""
    terms = RowTerms(problem, drawn, theta, order=order)
    return terms.of_rows(theta, terms.rows)[:, 0] @ drawn.weights / (drawn.weights > 0).sum()


def pooled_loss(batches: list[tuple[Problem, Drawn]], theta: Array) -> Array:
    """The same for batches of several parts."""
    losses = jnp.array([mean_loss(*one, theta) for one in batches])
    counts = jnp.array([(drawn.weights > 0).sum() for _, drawn in batches])
    return jnp.average(losses, weights=counts)


@partial(compiled, effort=0)
def _prepare(
    probes: Program, constrain: Program, theta: Array, rows: Row, key: Array
) -> tuple[Probe, Row, Params]:
    """The rows' probes, the same points as one flat batch, and the parameters."""
    found = jax.vmap(probes)(numbered_keys(key, (len(rows.x),), 0), rows)
    each, width = found.point.shape[1:]
    return found, Row(found.point.reshape(-1, width), rows.c.repeat(each, 0)), constrain(theta)


@partial(compiled, effort=3)  # It serves long fits, for which a fifth less time is worth the wait.
def _by_fold(problem: Problem, theta: Array, drawn: Drawn) -> Terms:
    """Row i is in fold i mod `FOLDS`. The size of every batch is a multiple of that."""
    terms = RowTerms(problem, drawn, theta)

    def total(theta: Array, fold: Drawn) -> tuple[Array, Array]:
        losses = terms.of_rows(theta, fold)[:, 0]
        return losses @ fold.weights, losses

    folds = jax.tree.map(
        lambda a: a.reshape(len(a) // FOLDS, FOLDS, *a.shape[1:]).swapaxes(0, 1), terms.rows
    )
    gradients, losses = jax.lax.map(partial(jax.grad(total, has_aux=True), theta), folds)
    return Terms(losses.T.ravel(), gradients, theta[:0], theta[:0])


@compiled
@inlined
def _by_row(problem: Problem, theta: Array, drawn: Drawn, signs: Array) -> Terms:
    # A likelihood that knows no column's centre has its own gradient as its one response.
    itself = problem.likelihood and problem.directions == 1
    scores = bool(signs.shape[1]) and not itself
    terms = RowTerms(problem, drawn, theta, scores)

    def along_signs(theta: Array, row: Drawn, signs: Array) -> tuple[Array, Array]:
        both = terms.of_row(theta, row)
        both = jnp.append(both[0], (signs * both[1:]).sum(1)) if scores else both
        return both, both

    with_gradients = partial(jax.jacrev(along_signs, has_aux=True), theta)
    gradients, values = jax.vmap(with_gradients)(terms.rows, signs)
    responses = (
        damping(values[..., None], problem.usual) * gradients if itself else gradients[:, 1:]
    )
    return Terms(values[:, 0], gradients[:, 0], responses, values[:, 1:])
