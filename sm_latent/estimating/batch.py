"""One visit to one batch of rows. All of it is pure, and can be traced."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Program, compiled, inlined
from sm_latent._numbers import Numbers, next_key, numbered_keys, random_key
from sm_latent.data import Row
from sm_latent.estimating.problem import Drawn, Linear, Problem
from sm_latent.integrals import Nodes
from sm_latent.objectives import Probe
from sm_latent.posterior.chains import Chains, Draws, Health, visit

GROUPS = 4  # Without a gradient for each row, their variance comes from this many partial sums.


class Batch(NamedTuple):
    """Rows, with a weight of 1 for each and of 0 for padding.

    `signs` asks for a gradient of each row's own, and holds directions for its score: the axes
    or, at less cost, a few random vectors whose outer products have the same mean.
    """

    rows: Row
    weights: Any
    signs: Any = None
    nodes: Nodes | None = None  # If they are known already.
    normaliser: Linear | None = None


class Terms(NamedTuple):
    """Each row's loss, and the gradient of each row or else of each of `GROUPS` sums of rows.

    `responses` are the gradients of `scores`, each along its row's signs. Their mean outer product
    is the Gauss-Newton matrix, the mean of (∂s/∂θ)ᵀ(∂s/∂θ).
    """

    losses: Any
    gradients: Any
    responses: Any
    scores: Any
    drawn: Drawn


def evaluate(
    problem: Problem,
    theta: Numbers,
    batch: Batch,
    chains: Chains | None,
    key: Numbers,
    changed: bool = True,
    warm_up: int = 0,
    still: bool = False,
) -> tuple[Terms, Chains | None, Health | None]:
    """The batch's terms at θ. `changed` is false if the chains were last moved at this θ."""
    drawn, chains, health = draw(problem, theta, batch, chains, key, changed, warm_up)
    drawn = _held_still(drawn) if still else drawn
    return differentiate(problem, theta, drawn, batch.signs), chains, health


def quieter_still(
    problem: Problem, theta: Numbers, batch: Batch, chains: Chains, keys: list
) -> bool:
    """Whether moving frames add noise to the gradient, as in a funnel, by a visit for each key."""
    trial, gradients = chains, []
    for index, key in enumerate(keys):
        terms, trial, _ = evaluate(problem, theta, batch, trial, key, index == 0)  # type: ignore[assignment]
        still = differentiate(problem, theta, _held_still(terms.drawn), batch.signs)
        gradients.append([np.asarray(one.gradients, float) for one in (terms, still)])
    moving, held = np.var(gradients, 0).sum(1)
    return bool(np.nansum(moving / held - held / moving) > 0)


def _held_still(drawn: Drawn) -> Drawn:
    assert drawn.draws is not None
    return drawn._replace(draws=drawn.draws._replace(trusted=drawn.draws.trusted & False))


def draw(
    problem: Problem,
    theta: Numbers,
    batch: Batch,
    chains: Chains | None,
    key: Numbers,
    changed: bool = True,
    warm_up: int = 0,
) -> tuple[Drawn, Chains | None, Health | None]:
    probes, points, params = _prepare(
        problem.probes, problem.constrain, theta, batch.rows, next_key(key)
    )
    drawn = Drawn(probes, None, batch.rows.c, batch.weights, batch.normaliser, theta[:0])
    if problem.place:
        inputs = params, points
        if not isinstance(points.x, jax.core.Tracer):
            inputs = jax.device_get(inputs)
        return drawn._replace(draws=batch.nodes or problem.place(*inputs)), None, None
    if chains is None:
        return drawn, None, None
    settings = np.bool_(changed or problem.noisy), np.int32(warm_up)
    chains, draws, health = visit(
        problem.joint, problem.engine, params, points, chains, key, *settings
    )
    return drawn._replace(draws=draws, bend=chains.tuning.bend), chains, health


def differentiate(problem: Problem, theta: Numbers, drawn: Drawn, signs: Numbers | None) -> Terms:
    if signs is None:
        losses, sums = _by_group(problem.stripped(), theta, drawn)
        return Terms(losses, sums, np.zeros(0), np.zeros(0), drawn)
    losses, scores, gradients, responses = _by_row(problem.stripped(), theta, drawn, signs)
    return Terms(losses, gradients, responses, scores, drawn)


def compile_ahead(problem: Problem, theta: Numbers, batch: Batch, chains: Chains) -> None:
    """Compile the gradient on blank draws, so that it need not wait for the chains' own code."""
    rows = chains.rows
    epsilon = np.repeat(np.asarray(rows.epsilon)[:, :, None], problem.engine.draws, 2)
    blank = draw(problem, theta, batch, None, random_key(0))[0]._replace(
        draws=Draws(rows.frame, epsilon, rows.fits), bend=chains.tuning.bend
    )
    differentiate(problem, theta, blank, batch.signs)


def mean_loss(problem: Problem, drawn: Drawn, theta: Array, order: int = 1) -> Array:
    """The batch's loss as a function of θ, with unbiased derivatives up to `order`."""
    bend = problem.moving_bend(theta, _by_probe(drawn))(theta)
    losses = _terms(problem, theta, bend, _by_probe(drawn), order)[:, 0]
    return losses @ drawn.weights / drawn.weights.sum()


def pooled_loss(batches: list[tuple[Problem, Drawn]], theta: Array) -> Array:
    """The same for batches of several parts."""
    total = sum(mean_loss(*one, theta) * one[1].weights.sum() for one in batches)
    return total / sum(drawn.weights.sum() for _, drawn in batches)


def hessian_products(problem: Problem, theta: Numbers, drawn: Drawn, vectors: Numbers) -> Array:
    """The Hessian of the batch's mean loss, times each row of `vectors`. It is unbiased."""
    return _hessian_products(problem.stripped(), theta, drawn, vectors)


def slopes(
    problem: Problem, theta: Numbers, drawn: Drawn, vector: Numbers, losses: bool, backwards: bool
) -> Array:
    """The derivatives along `vector` of each row's scores, after its loss if `losses`.

    `backwards` gives the transpose: the sum of their gradients, each times its entry of `vector`.
    """
    return _slopes(problem.stripped(), theta, drawn, vector, losses, backwards)


@partial(compiled, effort=0)
def _prepare(
    probes: Program, constrain: Program, theta: Array, rows: Row, key: Array
) -> tuple[Probe, Row, Any]:
    """The rows' probes, the same points as one flat batch, and the parameters."""
    found = jax.vmap(probes)(numbered_keys(key, (len(rows.x),), 0), rows.x)
    each, width = found.point.shape[1:]
    return found, Row(found.point.reshape(-1, width), rows.c.repeat(each, 0)), constrain(theta)


def _by_probe(drawn: Drawn) -> Drawn:
    """The chains' flat batch of points, as rows × probes."""
    shape = drawn.probes.point.shape[:2]
    return drawn._replace(draws=jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), drawn.draws))


@inlined
def _terms(
    problem: Problem, theta: Array, bend: Array, rows: Drawn, order: int = 1, scores: bool = False
) -> Array:
    """`row_terms` for each row."""
    if problem.rough:
        points, weights = Row(rows.probes.point[:, 0], rows.c), rows.probes.weight[0, 0]
        losses, plain = problem.rough(problem.joint, problem.constrain(theta), points, weights)
        return jnp.column_stack([losses, *[jnp.sqrt(weights) * plain] * scores])

    def terms(row: Drawn) -> Array:
        if problem.plain:  # All rows have the same weights, so their products with A are shared.
            row = row._replace(probes=row.probes._replace(weight=rows.probes.weight[0]))
        return problem.row_terms(theta, bend, row, scores, order)

    return jax.vmap(terms)(rows._replace(bend=None))


@partial(compiled, static="losses backwards", effort=3)
def _slopes(
    problem: Problem, theta: Array, drawn: Drawn, vector: Array, losses: bool, backwards: bool
) -> Array:
    drawn = _by_probe(drawn)
    bend = problem.moving_bend(theta, drawn)

    def terms(theta: Array) -> Array:
        return _terms(problem, theta, bend(theta), drawn, scores=True)[:, 1 - losses :]

    if backwards:
        return jax.vjp(terms, theta)[1](vector)[0]
    return jax.jvp(terms, (theta,), (vector,))[1]


@partial(compiled, effort=3)  # It serves long fits, for which a fifth less time is worth the wait.
def _by_group(problem: Problem, theta: Array, drawn: Drawn) -> tuple[Array, Array]:
    drawn = _by_probe(drawn)
    bend = problem.moving_bend(theta, drawn)

    def total(theta: Array, group: Drawn) -> tuple[Array, Array]:
        losses = _terms(problem, theta, bend(theta), group)[:, 0]
        return losses @ group.weights, losses

    groups = GROUPS if len(drawn.weights) % GROUPS == 0 else 1
    split = jax.tree.map(
        lambda a: a.reshape(len(a) // groups, groups, *a.shape[1:]).swapaxes(0, 1),
        drawn._replace(bend=None),
    )
    gradients, losses = jax.lax.map(partial(jax.grad(total, has_aux=True), theta), split)
    return losses.T.ravel(), gradients


@compiled
@inlined
def _by_row(problem: Problem, theta: Array, drawn: Drawn, signs: Array) -> tuple[Array, ...]:
    drawn = _by_probe(drawn)
    bend = problem.moving_bend(theta, drawn)
    # A likelihood that knows no column's centre has its own gradient as its one response.
    itself = problem.likelihood and not problem.columns
    scores = bool(signs.shape[1]) and not itself

    def terms(theta: Array, row: Drawn, signs: Array) -> tuple[Array, Array]:
        both = problem.row_terms(theta, bend(theta), row, scores)
        both = jnp.append(both[0], (signs * both[1:]).sum(1)) if scores else both
        return both, both

    jacobians, values = jax.vmap(jax.jacrev(terms, has_aux=True), (None, 0, 0))(
        theta, drawn._replace(bend=None), signs
    )
    return values[:, 0], values[:, 1:], jacobians[:, 0], jacobians[:, 1 - itself :]


@compiled
@inlined
def _hessian_products(problem: Problem, theta: Array, drawn: Drawn, vectors: Array) -> Array:
    gradient = jax.grad(partial(mean_loss, problem, drawn, order=2))
    return jax.vmap(lambda v: jax.jvp(gradient, (theta,), (v,))[1])(vectors)
