"""`Problem`: a model, an objective and an engine, as pure functions of the free parameters θ."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import dependence
from sm_latent._jax import Program, stage
from sm_latent._numbers import as_float, numbered_keys, random_key, static
from sm_latent.data import Row, Table
from sm_latent.errors import ModelError
from sm_latent.frontends import BoundModel
from sm_latent.model import Joint
from sm_latent.model.marginal import NEEDS_LIKELIHOOD
from sm_latent.objectives import Context, Implicit, Likelihood, Objective, Probe, Sliced
from sm_latent.objectives.base import Loss, implicit_loss, residuals
from sm_latent.posterior import HMC, Engine, Enumerate
from sm_latent.posterior.bend import FAR, STRAIGHT, log_curvature
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.marginals import marginal_of
from sm_latent.posterior.motion import Motion, choose_motion
from sm_latent.posterior.rough import RoughLosses


def choose_objective(bound: BoundModel, given: Objective | None) -> Objective:
    default = Likelihood() if biases_neighbours(bound) else Implicit()
    objective = given or bound.model._objective or default
    if not isinstance(objective, Objective):
        raise ModelError(f"`objective` must be an objective such as Implicit(), not {given!r}.")
    if isinstance(objective, Implicit | Sliced) and biases_neighbours(bound):
        raise ModelError(NEEDS_LIKELIHOOD)
    return objective


def biases_neighbours(bound: BoundModel) -> bool:
    """Whether there are discrete columns, and something continuous to be sampled."""
    discrete = bound.columns.discrete
    return discrete.any() and bool(
        bound.flattened.continuous or np.isnan(bound.sample.rows()[:, ~discrete]).any()
    )


def choose_engine(
    bound: BoundModel, given: Engine | None, objective: Objective, incomplete: bool
) -> Engine:
    discrete, sampled = bound.flattened.discrete, bound.flattened.continuous
    if given is None:
        return (Enumerate if discrete else HMC)(chains=objective._chains)
    if not isinstance(given, Engine):
        raise ModelError(f"`posterior` must be an engine such as HMC(), not {given!r}.")
    if isinstance(given, Enumerate) and sampled and not discrete:
        raise ModelError(
            f"Enumerate cannot sum the continuous latents {list(sampled)}. Use HMC or NUTS."
        )
    if (sampled or incomplete) and given.chains < objective._chains:
        raise ModelError(
            f"{objective} needs at least {objective._chains} chains for an unbiased gradient, and "
            f"the engine has chains={given.chains}."
        )
    return given


def context_of(bound: BoundModel, table: Table) -> Context:
    origin = np.broadcast_to(bound.description.origin, bound.layout.width)
    return Context(
        bound.layout, bound.columns, origin, table.incomplete, lambda: bound.rows(table).x
    )


class Drawn(NamedTuple):
    """A batch with all that is random in it drawn, which makes its loss a plain function of θ.

    Probes and draws have the axes (rows, probes of a row, …). Padding has a weight of 0.
    """

    probes: Probe
    draws: Draws | None
    c: Any
    weights: Any
    bend: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """`probes(key, x)` gives the stacked probes of a row, and `constrain(θ)` the parameters."""

    joint: Joint
    constrain: Program
    probes: Program
    probes_per_row: int = static()
    loss: Loss = static()
    motion: Motion = static()
    engine: Engine = static()
    random: bool = static()  # Whether two visits give a row different probes,
    noisy: bool = static()  # and whether those lie at different points.
    continuous: tuple[int, ...] = static(default=())  # The columns that have a score,
    neighbours: int = static(default=0)  # and the most neighbours that a row has in the others.
    plain: bool = static(default=False)  # Whether it is `Implicit`, on real columns alone.
    rough: RoughLosses | None = static(default=None)  # It stands in for the draws.

    @classmethod
    def of(cls, bound: BoundModel, table: Table, objective: Objective, engine: Engine) -> "Problem":
        context, margin = context_of(bound, table), getattr(objective, "margin", None)
        probes, count = objective._probes(context), 0

        def stacked(key: Array, x: Array) -> Probe:
            nonlocal count
            count = len(each := probes(key, x))
            return jax.tree.map(lambda *leaves: jnp.stack(leaves).astype(x.dtype), *each)

        row = Row(*(part[0] for part in bound.rows(bound.sample, slice(1))))
        key = jax.eval_shape(lambda: numbered_keys(random_key(0), (), 0))
        program, joint = stage(stacked, key, row.x), bound.joint_for(table)
        bound.require_density_at_zeros(table, context.distances("margin", margin))
        if isinstance(objective, Likelihood):
            bound.require_density_on_edges(table)
        motion = choose_motion(joint, as_float(bound.description.params), row, engine.frame)
        settings = objective._loss, motion, engine, objective._random, objective._noisy
        parts = (
            tuple(np.flatnonzero(~bound.columns.discrete).tolist()),
            len(bound.columns.neighbours(row.x, np)[0]),
        )
        plain = objective._loss is implicit_loss and bool(bound.columns.support.real.all())
        return cls(joint, bound.space.constrain, program, count, *settings, *parts, plain)

    @property
    def exact(self) -> bool:
        """Whether the same θ always gives the same loss."""
        return bool(self.rough) or not (self.joint.size or self.random)

    @property
    def directions(self) -> int:
        """The length of a row's `residuals`, and so of its signs."""
        return len(self.continuous) + self.neighbours

    def is_quadratic(self, theta: np.ndarray, row: Row) -> bool:
        """Whether the loss is exact and the score linear in θ, which makes it quadratic."""

        def response(theta: Array, row: Row, v: Array) -> Array:
            def score(theta: Array) -> Array:
                joint, none = self.joint.given(row.c), row.x[:0]
                return jax.grad(joint, 1)(self.constrain(theta), row.x, none, none)

            return jax.jvp(score, (theta,), (v,))[1]

        if self.neighbours:
            return False
        return self.exact and not dependence(response, *as_float((theta, row, theta)), on=(0,))

    def row_terms(
        self, theta: Array, bend: Array, row: Drawn, scores: bool = False, order: int = 1
    ) -> Array:
        """One row's loss and then, with `scores`, its `residuals`.

        Their derivatives in θ are unbiased up to `order`.
        """
        params, joint = self.constrain(theta), self.joint.given(row.c)

        def at(probe: Probe, draws: Draws | None) -> Array:
            marginal = marginal_of(joint, params, probe.point, draws, bend, self.motion, order)
            loss = self.loss(marginal, probe)[None]
            if not scores:
                return loss
            return jnp.append(loss, residuals(marginal, probe, np.array(self.continuous, int)))

        if self.probes_per_row == 1:  # An axis of one would slow both tracing and matrix products.
            return at(*jax.tree.map(lambda leaf: leaf[0], (row.probes, row.draws)))
        return jax.vmap(at)(row.probes, row.draws).mean(0)

    def moving_bend(self, theta: Array, batch: Drawn) -> Callable[[Array], Array]:
        """The batch's bend as a function of θ, which keeps up with the latents' scale.

        A change of θ that only rescales a latent then leaves the draws' weights unchanged.
        """
        if batch.draws is None or not (any(self.joint.bent) and self.motion == Motion.DRAWS):
            return lambda _: batch.bend
        theta, joint = jax.lax.stop_gradient(theta), self.joint.given(batch.c[0])
        x, mean = batch.probes.point[0, 0], batch.draws.frame.mean[0, 0]

        def log_width(theta: Array, axis: Array) -> Array:
            log_density = partial(joint, self.constrain(theta), x)
            curvature = log_curvature(joint, log_density, mean, batch.bend, axis, FAR)
            return -jnp.log(jnp.maximum(curvature, STRAIGHT)) / 2

        rates = jax.vmap(jax.grad(log_width), (None, 0))(theta, jnp.eye(self.joint.size))
        rates = jnp.where(jnp.isfinite(rates), rates, 0)
        return lambda moved: batch.bend * (1 + rates @ (moved - theta))
