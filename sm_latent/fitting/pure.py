"""Fitting as a pure `init` / `step` pair, to `jit` and `scan` as one likes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import Numbers, as_float, numbered_keys, random_key
from sm_latent.data import read_table
from sm_latent.errors import require_count
from sm_latent.estimating import Problem, choose_engine, choose_objective
from sm_latent.estimating.problem import Batch, context_of, merge
from sm_latent.estimating.sampler import NOISY_EXTRA, WARM_UP
from sm_latent.fitting.searches import DEFAULT_OPTIMIZER
from sm_latent.fitting.searches.first_order import check_optimizer, optax_update
from sm_latent.frontends import bind
from sm_latent.model import Params
from sm_latent.model.parameters import unflatten
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.posterior.chains import Chains, Tuning, new_chains, new_tuning, visit


class StepState(NamedTuple):
    """All that is carried from step to step. There are no chains if nothing is sampled."""

    theta: Array
    optimizer: Any
    chains: Chains | None
    tuning: Tuning | None
    key: Numbers


class StepInfo(NamedTuple):
    """The batch's objective, and its chains' mean acceptance and share of divergences."""

    objective: Array
    acceptance: Array
    divergences: Array


class Stepper:
    """One Optax update on a random batch for each `step`. When to stop is up to the caller.

    >>> import optax
    >>> from sm_latent import Model
    >>> gaussian = Model.from_statistics(lambda x, z: -(x**2) / 2, [1.0])
    >>> stepper = Stepper(gaussian, [0.5, -0.5], optimizer=optax.sgd(1.0))
    >>> state, info = jax.lax.scan(lambda s, _: stepper.step(s), stepper.init(), length=100)
    >>> round(float(stepper.params(state)["theta"][0]), 3)
    4.0
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        *,
        objective: Objective | None = None,
        posterior: Engine | None = None,
        optimizer: Any = None,
        batch_size: int = 256,
        missing: str = "error",
    ) -> None:
        require_count("batch_size", batch_size)
        table = read_table(data, missing=missing == "marginalize").for_fitting()
        self._bound = bound = bind(model, table.sample())
        bound.check(table)
        objective = choose_objective(bound, objective)
        self._engine = engine = choose_engine(bound, posterior, objective, table.incomplete)
        self._problem = Problem.of(bound, context_of(bound, table), objective, engine)
        self._optimizer = check_optimizer(optimizer or DEFAULT_OPTIMIZER)
        self._rows, self._size = bound.encode(table.rows()), min(batch_size, len(table))
        self._extra = 1 + NOISY_EXTRA * objective._noisy

    def init(self, seed: int = 0, init: Mapping[str, Any] | None = None) -> StepState:
        """The first state, from the model's starting values or those in `init`."""
        problem, space = self._problem, self._bound.space
        with jax.ensure_compile_time_eval():
            theta = as_float(space.free(self._bound.restore(init, "init")))
        chains = tuning = None
        if problem.joint.size:
            count = len(self._rows) * problem.probes_per_row
            chains, tuning = (
                new_chains(problem.joint, self._engine, count, random_key(seed, 0)),
                new_tuning(problem.joint),
            )
        optimizer = self._optimizer.init(unflatten(theta, space.free_shapes))
        return jax.tree.map(
            jnp.asarray, StepState(theta, optimizer, chains, tuning, random_key(seed, 1))
        )  # type: ignore[arg-type]

    def step(self, state: StepState) -> tuple[StepState, StepInfo]:
        problem, size, theta = self._problem, self._size, state.theta
        keys = jax.random.key_data(jax.random.split(numbered_keys(state.key, (), 0), 4))
        rows = jax.random.choice(
            numbered_keys(keys[0], (), 0), len(self._rows), (size,), replace=False
        )
        probes = jax.vmap(problem.probes)(
            numbered_keys(keys[1], (size,), 0), jnp.asarray(self._rows)[rows]
        )
        batch = Batch(probes, None, theta[:0], jnp.ones(size))
        health = jnp.array(jnp.nan), jnp.array(jnp.nan)

        if state.chains is not None and state.tuning is not None:
            slots = (
                rows[:, None] * problem.probes_per_row + np.arange(problem.probes_per_row)
            ).ravel()
            before = jax.tree.map(lambda stored: stored[slots], state.chains)
            extra = self._extra + WARM_UP * before.fresh.any()
            after, tuning, draws, report = visit(
                problem.joint,
                self._engine,
                problem.constrain(theta),
                merge(probes.point),
                before,
                state.tuning,
                keys[2],
                extra,
            )
            chains = jax.tree.map(
                lambda stored, new: stored.at[slots].set(new), state.chains, after
            )
            state = state._replace(chains=chains, tuning=tuning)
            draws = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:]), draws)
            batch = batch._replace(draws=draws, bend=tuning.bend)
            health = report.acceptance.mean(), report.diverging.mean()

        def loss(theta: Array) -> Array:
            return problem.losses(theta, batch).mean()

        value, gradient = jax.value_and_grad(loss)(theta)
        change, optimizer = optax_update(
            self._optimizer, self._bound.space, theta, gradient, state.optimizer, value, loss
        )
        return state._replace(theta=theta + change, optimizer=optimizer, key=keys[3]), StepInfo(
            value, *health
        )

    def params(self, state: StepState) -> Params:
        """The parameters as the model's author wrote them."""
        return self._bound.description.export(self._bound.space.constrain(state.theta))
