"""A batch's loss and its derivatives, as pure functions of the free parameters θ."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Program, compiled, inlined, stage
from sm_latent._numbers import as_float, numbered_keys, random_key, static
from sm_latent.data import Table
from sm_latent.errors import ModelError
from sm_latent.frontends import BoundModel
from sm_latent.model import Joint, Marginal
from sm_latent.objectives import Context, Implicit, Objective, Probe
from sm_latent.objectives.base import Loss
from sm_latent.posterior import HMC, Engine, Enumerate
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.frame import FAR, sharpness
from sm_latent.posterior.marginals import ExactMarginal, SampledMarginal
from sm_latent.posterior.motion import moves


def choose_objective(bound: BoundModel, given: Objective | None) -> Objective:
    objective = given or bound.model._objective or Implicit()
    if not isinstance(objective, Objective):
        raise ModelError(f"`objective` must be an objective such as Implicit(), not {given!r}.")
    return objective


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
        bound.layout, bound.columns, origin, table.incomplete, lambda: bound.encode(table.rows())
    )


class Batch(NamedTuple):
    """Probes and their draws, with axes (rows, probes of a row, …). Padding has `counts` of 0."""

    probes: Probe
    draws: Draws | None
    bend: Any
    counts: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """`probes(key, x)` gives the stacked probes of a row, and `constrain(θ)` the parameters."""

    joint: Joint
    constrain: Program
    probes: Program
    loss: Loss = static()
    moving: bool = static()  # Whether the frame is to move. All engines share the rest.

    @classmethod
    def of(
        cls, bound: BoundModel, context: Context, objective: Objective, engine: Engine
    ) -> "Problem":
        probes = objective._probes(context)

        def stacked(key: Array, x: Array) -> Probe:
            return jax.tree.map(lambda *leaves: jnp.stack(leaves).astype(x.dtype), *probes(key, x))

        program = stage(
            stacked,
            jax.eval_shape(lambda: numbered_keys(random_key(0), (), 0)),
            as_float(context.origin),
        )
        joint = bound.joint(context.incomplete)
        return cls(joint, bound.space.constrain, program, objective._loss, engine.frame)

    @property
    def probes_per_row(self) -> int:
        return self.probes.code.jaxpr.outvars[0].aval.shape[0]

    def marginal(
        self, params: Any, x: Array, draws: Draws | None, bend: Array, order: int = 1
    ) -> Marginal:
        if draws is None:
            return ExactMarginal(self.joint, params, x)
        return SampledMarginal(self.joint, params, x, draws, bend, moving=self.moving, order=order)

    def moving_bend(self, theta: Array, batch: Batch) -> Callable[[Array], Array]:
        """The batch's bend as a function of θ, which keeps pace with the latents' scale.

        A change of θ that only rescales a latent then leaves the draws' weights unchanged.
        """
        if batch.draws is None or not (any(self.joint.bent) and moves(self.joint, self.moving)):
            return lambda _: batch.bend
        theta, x, mean = (
            jax.lax.stop_gradient(theta),
            batch.probes.point[0, 0],
            batch.draws.frame.mean[0, 0],
        )

        def log_width(theta: Array, axis: Array) -> Array:
            log_density = partial(self.joint, self.constrain(theta), x)
            return (
                -jnp.log(
                    jnp.maximum(
                        sharpness(self.joint, log_density, mean, batch.bend, axis, FAR), 1e-4
                    )
                )
                / 2
            )

        rates = jax.vmap(jax.grad(log_width), (None, 0))(theta, jnp.eye(self.joint.size))
        rates = jnp.where(jnp.isfinite(rates), rates, 0)
        return lambda moved: batch.bend * (1 + rates @ (moved - theta))

    @inlined
    def losses(self, theta: Array, batch: Batch, order: int = 1) -> Array:
        """Each row's loss, with unbiased derivatives up to `order`."""
        params, bend = self.constrain(theta), self.moving_bend(theta, batch)(theta)

        def at(probe: Probe, draws: Draws | None) -> Array:
            return self.loss(self.marginal(params, probe.point, draws, bend, order), probe)

        probes, draws = jax.tree.map(merge, (batch.probes, batch.draws))
        return jax.vmap(at)(probes, draws).reshape(len(batch.counts), -1).mean(1)


def merge(array: Any) -> Any:
    """An array with its first two axes made one."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


@compiled
def make_probes(probes: Program, key: Array, x: Array) -> Probe:
    return jax.vmap(probes)(numbered_keys(key, (len(x),), 0), x)


@compiled
def row_losses(problem: Problem, theta: Array, batch: Batch) -> Array:
    return problem.losses(theta, batch)


@partial(compiled, static="groups")
def group_gradients(
    problem: Problem, theta: Array, batch: Batch, groups: int
) -> tuple[Array, Array]:
    """Each row's loss, and the gradient of their sum in each of `groups` interleaved groups."""

    def total(theta: Array, group: Batch) -> tuple[Array, Array]:
        losses = problem.losses(theta, group._replace(bend=batch.bend))
        return losses @ group.counts, losses

    split = jax.tree.map(lambda a: a.reshape(-1, groups, *a.shape[1:]), batch._replace(bend=None))  # type: ignore[arg-type]
    gradients, losses = jax.vmap(jax.grad(total, has_aux=True), (None, 1))(theta, split)
    return losses.T.ravel(), gradients


@compiled
@inlined
def row_gradients(
    problem: Problem, theta: Array, batch: Batch, signs: Array
) -> tuple[Array, Array, Array]:
    """Each row's loss, its gradient, and the gradient of its weighted score along `signs`.

    The mean outer product of the last is the Gauss-Newton metric, the mean of (∂s/∂θ)ᵀ(∂s/∂θ).
    """
    moving_bend = problem.moving_bend(theta, batch)

    def row(theta: Array, probes: Probe, draws: Draws | None, signs: Array) -> tuple[Array, Array]:
        params, bend = problem.constrain(theta), moving_bend(theta)

        def at(probe: Probe, draws: Draws | None) -> Array:
            marginal = problem.marginal(params, probe.point, draws, bend)
            projected = (signs * jnp.sqrt(probe.weight) * marginal.score()).sum()
            return jnp.stack([problem.loss(marginal, probe), projected])

        both = jax.vmap(at)(probes, draws).mean(0)
        return both, both[0]

    jacobians, losses = jax.vmap(jax.jacrev(row, has_aux=True), (None, 0, 0, 0))(
        theta, batch.probes, batch.draws, signs
    )
    return losses, jacobians[:, 0], jacobians[:, 1]


@compiled
def hessian_products(problem: Problem, theta: Array, batch: Batch, vectors: Array) -> Array:
    """The Hessian of the batch's summed loss, times each row of `vectors`. It is unbiased."""
    gradient = jax.grad(lambda theta: problem.losses(theta, batch, order=2) @ batch.counts)
    return jax.vmap(lambda v: jax.jvp(gradient, (theta,), (v,))[1])(vectors)
