"""`Problem`: a model, an objective and an engine, as pure functions of the free parameters θ."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import dependence
from sm_latent._jax import Program, stage
from sm_latent._numbers import as_float, change, numbered_keys, random_key, static
from sm_latent.data import Row, Table
from sm_latent.errors import ModelError
from sm_latent.frontends import BoundModel
from sm_latent.integrals import Integrand, Integrands, Nodes
from sm_latent.integrals.placing import Rule
from sm_latent.integrals.rule import MOST_AXES
from sm_latent.model import Joint, Params
from sm_latent.model.marginal import NEEDS_LIKELIHOOD
from sm_latent.objectives import Context, Implicit, Likelihood, Objective, Probe
from sm_latent.objectives.base import Loss, implicit_loss, residuals
from sm_latent.objectives.likelihood import control_loss, fisher_residuals
from sm_latent.posterior import HMC, Engine, Enumerate, Quadrature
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
    return objective


def biases_neighbours(bound: BoundModel) -> bool:
    """Whether there are discrete columns, and something continuous that may have to be sampled."""
    discrete = bound.columns.discrete
    return discrete.any() and bool(
        bound.flattened.continuous or np.isnan(bound.sample.rows()[:, ~discrete]).any()
    )


def choose_engine(
    bound: BoundModel, given: Engine | None, objective: Objective, incomplete: bool
) -> Engine:
    discrete, sampled = bound.flattened.discrete, bound.flattened.continuous
    size = len(bound.flattened.blank[0])
    if given is None:
        return (Quadrature if size == 1 else Enumerate if discrete else HMC)(objective._chains)
    if not isinstance(given, Engine):
        raise ModelError(f"`posterior` must be an engine such as HMC(), not {given!r}.")
    if isinstance(given, Enumerate) and sampled and not discrete:
        raise ModelError(
            f"Enumerate cannot sum the continuous latents {list(sampled)}. Use HMC or NUTS."
        )
    if isinstance(given, Quadrature):
        if size > MOST_AXES:
            raise ModelError(
                f"Quadrature is for one or two continuous latents, and {list(sampled)} have {size} "
                "entries in all. Use HMC or NUTS."
            )
        return replace(given, chains=max(given.chains, objective._chains))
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


class Linear(NamedTuple):
    """A row's log Z, and then the means of some first columns, to first order about one θ.

    `slopes` has a line for each of `values`, and `deviations` are those of the columns.
    """

    values: Any
    slopes: Any
    deviations: Any


class Drawn(NamedTuple):
    """A batch with all that is random in it drawn, which makes its loss a plain function of θ.

    Probes and draws have the axes (rows, probes of a row, …). Padding has a weight of 0.
    """

    probes: Probe
    draws: Any  # `Draws`, `Nodes` or None.
    c: Any
    weights: Any
    normaliser: Linear | None
    bend: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """`probes(key, x)` gives the stacked probes of a row, and `constrain(θ)` the parameters.

    With an `integrand`, a row has nodes in place of chains, and `place` finds them.
    """

    joint: Joint
    constrain: Program
    probes: Program
    probes_per_row: int = static()
    loss: Loss = static()
    engine: Engine = static()
    random: bool = static()  # Whether two visits give a row different probes,
    noisy: bool = static()  # and whether those lie at different points.
    curved: bool = static()  # Whether the loss takes a second derivative along each column.
    continuous: tuple[int, ...] = static()  # The columns that have a score,
    neighbours: int = static()  # and the most neighbours that a row has in the others.
    plain: bool = static()  # Whether it is `Implicit`, on real columns alone.
    likelihood: bool = static()
    moments: Program | None = None  # `Known.moments`,
    columns: int = static(default=0)  # and the number of columns that they or a `Linear` cover.
    integrand: Integrand | None = None
    place: Callable[[Params, Row], Nodes] | None = static(default=None)
    motion: Motion = static(default=Motion.NOTHING)
    rough: RoughLosses | None = static(default=None)  # It stands in for the draws.

    @classmethod
    def of(cls, bound: BoundModel, table: Table, objective: Objective, engine: Engine) -> "Problem":
        """It must then be put `on` a joint."""
        context, margin = context_of(bound, table), getattr(objective, "margin", None)
        probes, count = objective._probes(context), 0

        def stacked(key: Array, x: Array) -> Probe:
            nonlocal count
            count = len(each := probes(key, x))
            return jax.tree.map(lambda *leaves: jnp.stack(leaves).astype(x.dtype), *each)

        row, moments = _first_row(bound), None
        program = stage(stacked, jax.eval_shape(lambda: numbered_keys(random_key(0), (), 0)), row.x)
        bound.require_density_at_zeros(table, context.distances("margin", margin))
        if likelihood := isinstance(objective, Likelihood):
            bound.require_density_on_edges(table)
            if bound.known.moments:
                moments = stage(bound.known.moments, bound.description.params, *row)
        return cls(
            joint=None,  # type: ignore[arg-type]
            constrain=bound.space.constrain,
            probes=program,
            probes_per_row=count,
            loss=objective._loss,
            engine=engine,
            random=objective._random,
            noisy=objective._noisy,
            curved=objective._needs_curvature and not objective._random,
            continuous=tuple(np.flatnonzero(~bound.columns.discrete).tolist()),
            neighbours=len(bound.columns.neighbours(row.x, np)[0]),
            plain=objective._loss is implicit_loss and bool(bound.columns.support.real.all()),
            likelihood=likelihood,
            moments=moments,
            columns=len(row.x) if moments else 0,
        )

    def on(
        self,
        bound: BoundModel,
        joint: Joint,
        integrand: Integrand | None = None,
        rule: Rule = Rule(),  # noqa: B008
    ) -> "Problem":
        """For rows with this joint, whose unknowns have chains unless there is an `integrand`."""

        def place(params: Params, rows: Row) -> Nodes:
            return rule.place(Integrands.of(bound, integrand, params, rows))  # type: ignore[arg-type]

        if integrand:
            return replace(self, joint=joint, integrand=integrand, place=place)
        if joint.size and self.neighbours and not self.likelihood:
            raise ModelError(NEEDS_LIKELIHOOD)
        start = as_float(bound.description.params), _first_row(bound)
        return replace(self, joint=joint, motion=choose_motion(joint, *start, self.engine.frame))

    def stripped(self) -> "Problem":
        """Draws are differentiated alike whoever made them, so all engines share compiled code."""
        return replace(self, engine=None, place=None)  # type: ignore[arg-type]

    def control(self) -> "Problem":
        """In place of the likelihood, a loss whose gradient has mean zero under the model."""
        loss = control_loss if self.sampled and self.neighbours else implicit_loss
        return replace(self, loss=loss, likelihood=False)

    @property
    def sampled(self) -> bool:
        """Whether a row has chains."""
        return bool(self.joint.size and not (self.integrand or self.rough))

    @property
    def exact(self) -> bool:
        """Whether the same θ always gives the same loss."""
        return bool(self.rough) or not (self.sampled or self.random)

    @property
    def directions(self) -> int:
        """The length of a row's residuals, and so of its signs."""
        return self.columns + 1 if self.likelihood else len(self.continuous) + self.neighbours

    def is_quadratic(self, bound: BoundModel) -> bool:
        """Whether nothing is integrated and the score is linear in θ, as a quadratic loss has it."""

        def response(theta: Array, row: Row, v: Array) -> Array:
            def score(theta: Array) -> Array:
                joint, none = self.joint.given(row.c), row.x[:0]
                return jax.grad(joint, 1)(self.constrain(theta), row.x, none, none)

            return jax.jvp(score, (theta,), (v,))[1]

        if self.neighbours or self.joint.size or self.random or self.likelihood:
            return False
        theta = as_float(np.zeros(len(bound.floor)))
        return not dependence(response, theta, _first_row(bound), theta, on=(0,))

    def row_terms(
        self, theta: Array, bend: Array, row: Drawn, scores: bool = False, order: int = 1
    ) -> Array:
        """One row's loss and then, with `scores`, its residuals.

        Their derivatives in θ are unbiased up to `order`, but that log Z has only its first.
        """
        params, known = self.constrain(theta), row.normaliser

        def at(probe: Probe, draws: Draws | Nodes | None) -> Array:
            joint = self.integrand.summed(draws) if self.integrand else self.joint  # type: ignore[arg-type]
            own = draws if isinstance(draws, Draws) else None
            marginal = marginal_of(
                joint.given(row.c), params, probe.point, own, bend, self.motion, order
            )
            loss, moments = self.loss(marginal, probe), jnp.zeros((3, 0))
            if self.likelihood and known:
                log_z, means = jnp.split(known.values + known.slopes @ change(theta), [1])
                offsets = probe.point[: len(means)] - means
                loss, moments = (
                    loss + log_z[0],
                    (means, known.deviations, offsets / known.deviations),
                )
            if not scores:
                return loss[None]
            if not self.likelihood:
                return jnp.append(loss, residuals(marginal, probe, np.array(self.continuous, int)))
            if self.moments:
                moments = self.moments(params, probe.point, row.c)
            return jnp.append(loss, fisher_residuals(loss, *moments))

        if self.probes_per_row == 1:  # An axis of one would slow both tracing and matrix products.
            return at(*jax.tree.map(lambda leaf: leaf[0], (row.probes, row.draws)))
        return jax.vmap(at)(row.probes, row.draws).mean(0)

    def moving_bend(self, theta: Array, batch: Drawn) -> Callable[[Array], Array]:
        """The batch's bend as a function of θ, which keeps up with the latents' scale.

        A change of θ that only rescales a latent then leaves the draws' weights unchanged.
        """
        if not (self.sampled and any(self.joint.bent) and self.motion == Motion.DRAWS):
            return lambda _: batch.bend
        theta, joint = jax.lax.stop_gradient(theta), self.joint.given(batch.c[0])
        x, mean = batch.probes.point[0, 0], batch.draws.frame.mean[0, 0]

        def log_width(theta: Array, axis: Array) -> Array:
            log_density = partial(joint, self.constrain(theta), x)
            curvature = log_curvature(
                np.array(joint.bent), log_density, mean, batch.bend, axis, FAR
            )
            return -jnp.log(jnp.maximum(curvature, STRAIGHT)) / 2

        rates = jax.vmap(jax.grad(log_width), (None, 0))(theta, jnp.eye(self.joint.size))
        rates = jnp.where(jnp.isfinite(rates), rates, 0)
        return lambda moved: batch.bend * (1 + rates @ (moved - theta))


def _first_row(bound: BoundModel) -> Row:
    return as_float(Row(bound.typical_rows(slice(1))[0], bound.sample.covariates(slice(1))[0]))
