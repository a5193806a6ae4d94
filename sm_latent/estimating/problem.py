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
from sm_latent._numbers import Numbers, as_float, numbered_keys, random_key, static
from sm_latent.data import Row, Table
from sm_latent.errors import ModelError
from sm_latent.frontends import BoundModel
from sm_latent.frontends.pooling import PooledModel
from sm_latent.integrals import Integrand, Integrands, Nodes, Shape
from sm_latent.integrals.integrand import Chart, take
from sm_latent.integrals.orthant import FEWEST
from sm_latent.integrals.placing import PARTICLES, Rule
from sm_latent.integrals.rule import MOST_AXES
from sm_latent.model import Params
from sm_latent.model.marginal import NEEDS_LIKELIHOOD
from sm_latent.objectives import Context, Implicit, Likelihood, Objective, Probe
from sm_latent.objectives.base import Loss, Neighbours, implicit_loss, neighbours_of
from sm_latent.objectives.likelihood import control_loss
from sm_latent.posterior import HMC, Engine, Enumerate, Orthant, Quadrature
from sm_latent.posterior.motion import Motion, choose_motion
from sm_latent.posterior.refinement import probe_count

CHAINS = Rule(modes=0)  # In place of a rule, where none is fine enough.
_SURPRISE = 10.0  # Nats, in units of its spread, that a cell costs when it is four deviations off.
_ROW_NUMBERS = 1 << 27  # Chains are refused if one row would compute more numbers than these.


def choose_objective(bound: BoundModel, given: Objective | None) -> Objective:
    """The one that is `given`, or else the model's own, or else the first that has no bias."""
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
    """The one that is `given`, once it is known to suit the model, or else the default."""
    discrete, sampled = bound.flattened.discrete, bound.flattened.continuous
    size, most = len(bound.flattened.blank[0]), MOST_AXES if bound.grouped else 1
    if bound.grouped and sampled.keys() - bound.description.shared:
        size *= len(bound.sample)  # Each row of a group adds latents of its own.
    if given is None and size > MOST_AXES and has_one_orthant(bound):
        return Orthant(objective._chains)
    if given is None:
        return (Quadrature if 0 < size <= most else Enumerate if discrete else HMC)(
            objective._chains
        )
    if not isinstance(given, Engine):
        raise ModelError(f"`posterior` must be an engine such as HMC(), not {given!r}.")
    if isinstance(given, Enumerate) and sampled and not discrete:
        raise ModelError(
            f"Enumerate cannot sum the continuous latents {list(sampled)}. Use HMC or NUTS."
        )
    if isinstance(given, Quadrature):
        if size > MOST_AXES:
            raise ModelError(
                f"Quadrature is for one or two continuous latents, and {list(sampled)} have more "
                "entries in a row or a group. Use HMC or NUTS."
            )
        return replace(given, chains=max(given.chains, objective._chains))
    if (sampled or incomplete) and given.chains < objective._chains:
        raise ModelError(
            f"{objective} needs at least {objective._chains} chains for an unbiased gradient, and "
            f"the engine has chains={given.chains}."
        )
    return given


def has_one_orthant(bound: BoundModel) -> bool:
    """Whether the model is Gaussian, and has the same normaliser for all rows."""
    if not (bound.gaussian and bound.layout.given) or bound.known.normalised:
        return bound.gaussian
    joint, (x, c) = bound.remainder.joint(), _first_row(bound)
    point = bound.description.params, x, *[np.ones(joint.size)] * 2, c
    return not dependence(joint.program, *as_float(point), on=(4,))


def context_of(bound: BoundModel, table: Table) -> Context:
    """What an objective may know of the data."""
    origin = np.broadcast_to(bound.description.origin, bound.layout.width)
    return Context(
        bound.layout, bound.columns, origin, table.incomplete, lambda: bound.rows(table).x
    )


class Linear(NamedTuple):
    """A row's log Z, and then the means of some first columns, to first order about one θ.

    `gradients` has a line for each of `values`, and `deviations` are those of the columns.
    """

    values: Any
    gradients: Any
    deviations: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """What is compiled for rows of one `shape`: all that their loss needs but θ and themselves.

    `probes(key, row)` gives the stacked probes of a row, and `constrain(θ)` the parameters. With an
    `integrand`, a row has nodes in place of chains, and `place` finds them. Static fields are part
    of the compiled code, so they hold only what changes that code.
    """

    constrain: Program
    probes: Program
    loss: Loss = static()
    engine: Engine = static()
    random: bool = static()  # Whether two visits give a row different probes,
    noisy: bool = static()  # and whether those lie at different points.
    continuous: tuple[int, ...] = static()  # The columns that have a score,
    neighbours: int = static()  # and the most neighbours that a row has in the others.
    plain: bool = static()  # Whether it is `Implicit`, on real columns alone.
    likelihood: bool = static()
    moments: Program | None = None  # `Known.moments`,
    columns: int = static(default=0)  # and the number of columns that they or a `Linear` cover.
    usual: Numbers | float = (
        np.inf
    )  # The most that a row's loss is near the fit, where that is known.
    members: int = static(default=0)  # Those of a group, if each gives a likelihood a residual.
    # The rest are set by `on`.
    joint: Any = None  # A `Joint`.
    shape: Any = static(default=None)  # A `Shape`.
    integrand: Integrand | None = None
    place: Callable[[Params, Row, bool], Nodes] | None = static(default=None)
    motion: Motion = static(default=Motion.NOTHING)
    rough: Callable | None = static(default=None)  # Losses that stand in for the draws.
    points: int = static(default=0)  # Of a row's integral, if that is of a Gaussian,
    like: Chart | None = None  # and one row with the same holes as all, if there is one.

    @classmethod
    def of(cls, bound: BoundModel, table: Table, objective: Objective, engine: Engine) -> "Problem":
        """What all the rows of a table share. It must then be put `on` those of one shape."""
        context, row, moments = context_of(bound, table), _first_row(bound), None
        probes = objective._probes(context)

        def stacked(key: Array, row: Row) -> Probe:
            found = probes(key, row.x)
            return jax.tree.map(lambda *leaves: jnp.stack(leaves).astype(row.x.dtype), *found)

        program = _staged(stacked, row)
        margin = context.distances("margin", getattr(objective, "margin", None))
        bound.require_density_at_zeros(table, margin)
        if likelihood := isinstance(objective, Likelihood):
            bound.require_density_on_edges(table)
            if bound.known.moments:
                moments = stage(partial(_moments, bound), bound.description.params, *row)
        usual = (np.log(bound.columns.spread) + _SURPRISE).sum()
        return cls(
            constrain=bound.space.constrain,
            probes=program,
            loss=objective._loss,
            engine=engine,
            random=objective._random,
            noisy=objective._noisy,
            continuous=tuple(np.flatnonzero(~bound.columns.discrete).tolist()),
            neighbours=len(bound.columns.neighbours(row.x, np)[0]),
            plain=objective._loss is implicit_loss and bool(bound.columns.support.real.all()),
            likelihood=likelihood,
            moments=moments,
            columns=len(row.x) if moments else 0,
            usual=as_float(usual if likelihood and bound.known.normalised else np.inf),
        )

    def pooled(self, bound: PooledModel, few: bool) -> "Problem":
        """For wide rows, whose probes are their members' side by side. The groups may be `few`."""
        width, size = bound.flattened.width, bound.member.layout.width

        def probes(key: Array, row: Row) -> Probe:
            x, c, present = bound.flattened.members(*row)
            found = jax.vmap(self.probes)(jax.random.split(key, width), Row(x, c))
            counts, starts = present[:, None, None], size * np.arange(width)[:, None, None]
            if near := neighbours_of(found):
                near = Neighbours(near.column + starts, near.value, near.weight * counts)
                found.inputs["neighbours"] = near
            found = found._replace(weight=found.weight * counts)
            return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1), found)

        return replace(
            self,
            probes=_staged(probes, _first_row(bound)),
            continuous=tuple(np.flatnonzero(~bound.columns.discrete).tolist()),
            neighbours=width * self.neighbours,
            moments=None,
            columns=0 if self.moments else self.columns,
            usual=np.maximum(self.usual, width * self.usual),
            members=width * few,
        )

    def on(self, bound: BoundModel, shape: Shape, rule: Rule) -> "Problem":
        """For rows whose unknowns have this shape.

        Discrete holes that are too many to sum get particles, which serve as nodes. Continuous
        unknowns get the nodes of the `rule` if they are few, and chains if not.
        """
        joint, points = bound.joint(), self.has_points(rule) * FEWEST << rule.level
        if points or shape.discrete or (self.has_nodes(rule) and 0 < shape.continuous <= MOST_AXES):
            integrand = Integrand.of(bound, shape)

            def place(params: Params, rows: Row, between: bool) -> Nodes:
                own = Integrands.of(bound, integrand, params, rows)
                return Nodes(own.chart, None, None) if points else rule.place(own, between)

            found = replace(self, joint=joint, shape=shape, points=points)
            if points and not bound.peeled and shape.continuous == joint.size:
                first = Row(*(one[None] for one in _first_row(bound)))
                found = replace(
                    found, like=take(Integrands.of(bound, integrand, {}, first).chart, 0)
                )
            return replace(found, integrand=integrand, place=place)
        joint, engine = bound.joint(shape.continuous > joint.size, shape.states), self.engine
        if joint.size and self.neighbours and not self.likelihood:
            raise ModelError(NEEDS_LIKELIHOOD)
        if joint.size and engine.chains * engine.draws * joint.cost > _ROW_NUMBERS:
            raise ModelError(
                f"{engine} would compute over {_ROW_NUMBERS:,} numbers at once for one row of "
                "this model. Use fewer `draws` or `chains`: `fit` averages noise away by itself."
            )
        usual = as_float(np.inf) if joint.size else self.usual  # Draws give no value of the loss.
        motion = choose_motion(joint, engine.frame)
        return replace(self, joint=joint, shape=shape, motion=motion, usual=usual)

    def has_nodes(self, rule: Rule) -> bool:
        """Whether rows with few continuous unknowns get the nodes of this rule."""
        return isinstance(self.engine, Quadrature) and rule != CHAINS

    def has_points(self, rule: Rule) -> bool:
        """Whether rows get the weighted points of an orthant, as many as this rule's level says."""
        return isinstance(self.engine, Orthant) and self.likelihood and rule != CHAINS

    def cost(self, rule: Rule) -> int:
        """Roughly how many numbers a visit to one row computes."""
        joint, shape, points = self.joint, self.shape, 1
        if self.sampled:
            points = self.engine.chains * self.engine.draws + probe_count(joint)
        elif self.points:
            return shape.continuous**2 * (self.points + 2 * FEWEST) + joint.cost
        elif shape.discrete:
            points = PARTICLES
        elif self.integrand:
            points = rule.modes * rule.count(shape.continuous) ** shape.continuous * shape.states
        if not (self.random or self.likelihood or joint.split):  # A pass for each curvature.
            points += joint.stride * points or len(self.continuous)
        return points * joint.cost

    def stripped(self) -> "Problem":
        """Draws are differentiated alike whoever made them, so all engines share compiled code."""
        return replace(self, engine=None, place=None)  # type: ignore[arg-type]

    def control(self) -> "Problem":
        """In place of the likelihood, a loss whose gradient has mean zero under the model."""
        loss = control_loss if self.sampled and self.neighbours else implicit_loss
        return replace(self, loss=loss, likelihood=False)

    @property
    def probes_per_row(self) -> int:
        return len(self.probes.shapes.point)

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
        if self.likelihood:
            return self.columns + 1 + self.members
        return len(self.continuous) + self.neighbours

    def is_quadratic(self, bound: BoundModel) -> bool:
        """Whether nothing is integrated and the score is linear in θ, so the loss is quadratic."""

        def response(theta: Array, row: Row, v: Array) -> Array:
            def score(theta: Array) -> Array:
                joint, none = self.joint.given(row.c), row.x[:0]
                return jax.grad(joint, 1)(self.constrain(theta), row.x, none, none)

            return jax.jvp(score, (theta,), (v,))[1]

        if self.neighbours or self.joint.size or self.random or self.likelihood or bound.grouped:
            return False
        theta = as_float(np.zeros(len(bound.floor)))
        return not dependence(response, theta, _first_row(bound), theta, on=(0,))


def _moments(bound: BoundModel, params: Params, x: Array, c: Array) -> Array:
    """Those that the model knows. They rest on a cell's parents, so a row with holes has none.

    Nor has one with a width of 0 or ∞, whose derivatives would spoil all others.
    """
    assert bound.known.moments
    held, point = jax.lax.stop_gradient(params), (bound.padded(x), c)
    first = bound.known.moments(held, *point)
    lost = jnp.isnan(x).any() | jnp.isinf(first).any() | (first[1] == 0).any()
    gated = jax.tree.map(partial(jnp.where, lost), held, params)
    return jnp.where(lost, np.nan, bound.known.moments(gated, *point))


def _staged(probes: Callable[[Array, Row], Probe], row: Row) -> Program:
    return stage(probes, jax.eval_shape(lambda: numbered_keys(random_key(0), (), 0)), row)


def _first_row(bound: BoundModel) -> Row:
    return as_float(Row(bound.typical_rows(slice(1))[0], bound.sample.covariates(slice(1))[0]))
