"""The loss and the residuals of rows whose random parts are drawn, as plain functions of θ.

Every derivative that a fit needs is one of `RowTerms`: the gradients in `batch.py`, and the
products in `curvature.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import inlined
from sm_latent._numbers import change
from sm_latent.data import Row
from sm_latent.estimating.problem import Linear, Problem
from sm_latent.integrals import Nodes
from sm_latent.integrals.orthant import log_mass
from sm_latent.model import Marginal
from sm_latent.objectives import Probe
from sm_latent.objectives.base import residuals
from sm_latent.objectives.likelihood import fisher_residuals, member_residuals
from sm_latent.posterior.bend import FAR, log_width
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.marginals import marginal_of
from sm_latent.posterior.motion import Motion


class Drawn(NamedTuple):
    """A batch with all that is random in it drawn.

    Probes have the axes (rows, probes of a row, …), and the draws have those two as one. Padding
    has a weight of 0. The `bend` is that of the chains, which all rows share.
    """

    probes: Probe
    draws: Any  # `Draws`, `Nodes` or None.
    c: Any
    weights: Any
    normaliser: Linear | None
    bend: Any


class RowTerms:
    """Each row's loss and then, with `scores`, its residuals, about the θ at which it was drawn.

    Their derivatives in θ are unbiased up to `order`, but that log Z has only its first. `rows`
    is the batch with one entry for each row in every array, so that it can be mapped or cut up.
    """

    def __init__(
        self, problem: Problem, drawn: Drawn, theta: Array, scores: bool = False, order: int = 1
    ) -> None:
        self._problem, self._scores, self._order = problem, scores, order
        self._bend = _moving_bend(problem, drawn, theta)
        shape = drawn.probes.point.shape[:2]
        draws = jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), drawn.draws)
        self.rows = drawn._replace(draws=draws, bend=None)

    @inlined
    def of_rows(self, theta: Array, rows: Drawn) -> Array:
        """A line for each of some rows. A rough loss takes them together, to share its work."""
        problem = self._problem
        if not problem.rough:
            return jax.vmap(partial(self.of_row, theta))(rows)
        points, weights = Row(rows.probes.point[:, 0], rows.c), rows.probes.weight[0, 0]
        losses, scores = problem.rough(problem.joint, problem.constrain(theta), points, weights)
        return jnp.column_stack([losses, jnp.sqrt(weights) * scores])

    def of_row(self, theta: Array, row: Drawn) -> Array:
        """The mean over the row's probes."""
        problem, linear = self._problem, row.normaliser
        params = problem.constrain(theta)

        def at(probe: Probe, draws: Draws | Nodes | None) -> Array:
            def given(c: Array) -> Marginal:
                if problem.integrand and isinstance(draws, Nodes):
                    nodes = draws._replace(chart=draws.chart._replace(c=c))
                    return problem.integrand.marginal(params, probe.point, nodes)
                chains = draws, self._bend(theta), problem.motion, self._order
                return marginal_of(problem.joint.given(c), params, probe.point, *chains)  # type: ignore[arg-type]

            if problem.integrand and problem.points and isinstance(draws, Nodes):
                own = draws.chart, problem.points, problem.like
                loss = -log_mass(problem.integrand, params, *own)
            else:
                loss = problem.loss(marginal := given(row.c), probe)
            # For each column that has them: its centre, its width, and its standardised offset.
            moments: Any = jnp.zeros((3, 0))
            if problem.likelihood and linear:
                log_z, means = jnp.split(linear.values + linear.gradients @ change(theta), [1])
                offsets = (probe.point[: len(means)] - means) / linear.deviations
                loss, moments = loss + log_z[0], (means, linear.deviations, offsets)
            if not self._scores:
                return loss[None]
            if not problem.likelihood:
                return jnp.append(
                    loss, residuals(marginal, probe, np.array(problem.continuous, int))
                )
            if problem.moments:
                moments = problem.moments(params, probe.point, row.c)
            found = jnp.append(loss, fisher_residuals(loss, problem.usual, *moments))
            if not problem.members:
                return found
            slopes = jax.grad(lambda c: problem.loss(given(c), probe))(row.c)
            own, present = (one.reshape(problem.members, -1)[:, -1] for one in (slopes, row.c))
            return jnp.append(found, member_residuals(own, present))

        each = row.probes, row.draws
        if problem.probes_per_row == 1:  # An axis of one would slow tracing and matrix products.
            return at(*jax.tree.map(lambda leaf: leaf[0], each))
        return jax.vmap(at)(*each).mean(0)


def _moving_bend(problem: Problem, drawn: Drawn, theta: Array) -> Callable[[Array], Array]:
    """The batch's bend as a function of θ, which keeps up with the latents' scale.

    A change of θ that only rescales a latent then leaves the draws' weights unchanged. For a
    rectified Gaussian that takes four fifths or more off the gradient's variance. Any motion is
    unbiased, so the rates of the first row serve for all.
    """
    joint = problem.joint.given(drawn.c[0])
    if not (problem.sampled and any(joint.bent) and problem.motion == Motion.DRAWS):
        return lambda _: drawn.bend

    def width(theta: Array, axis: Array) -> Array:
        log_density = partial(joint, problem.constrain(theta), drawn.probes.point[0, 0])
        mean = drawn.draws.frame.mean[0]
        return log_width(np.array(joint.bent), log_density, mean, drawn.bend, axis, FAR)

    rates = jax.vmap(partial(jax.grad(width), jax.lax.stop_gradient(theta)))(jnp.eye(joint.size))
    rates = jnp.where(jnp.isfinite(rates), rates, 0)
    return lambda moved: drawn.bend * (1 + rates @ change(moved))
