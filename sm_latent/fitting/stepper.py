"""Fitting as a pure `init` / `step` pair, to `jit` and `scan` as one likes."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sm_latent._jax import compiled, one_matrix_at_a_time, own_settings
from sm_latent._numbers import as_float, next_key, numbered_keys, random_key
from sm_latent._types import Data, Given
from sm_latent.data import Row
from sm_latent.errors import require_count
from sm_latent.estimating import Info, Stats, store
from sm_latent.estimating.batch import Batch, draw, mean_loss
from sm_latent.fitting.setup import set_up
from sm_latent.frontends import ModelLike
from sm_latent.model import Params
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.posterior.chains import Chains
from sm_latent.solvers.first_order import DEFAULT_OPTIMIZER, on_vectors


class FitState(NamedTuple):
    """All that a `Stepper` changes. `theta` is the estimate, as one unconstrained vector."""

    theta: jax.Array
    optimizer: optax.OptState
    chains: Chains | None
    key: jax.Array


class Stepper:
    """One Optax update on a random batch for each `step`. When to stop is up to the caller.

    Args:
        model, data, given, objective, posterior, missing: As in `fit`.
        optimizer: Any Optax transformation. By default, `optax.adam(0.01)`.
        batch_size: The rows in each step. All rows and their chains stay on the device.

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
        model: ModelLike,
        data: Data,
        *,
        given: Given = None,
        objective: Objective | None = None,
        posterior: Engine | None = None,
        optimizer: optax.GradientTransformation | None = None,
        batch_size: int = 256,
        missing: str = "error",
    ) -> None:
        require_count("batch_size", batch_size)
        setup = set_up(model, data, objective, posterior, missing, given)
        self._bound = bound = setup.bound
        self._problem = setup.sweep_at(bound.space.free(bound.description.params)).traceable()
        self._descent = on_vectors(optimizer or DEFAULT_OPTIMIZER, bound.space.free_shapes)
        self._rows, self._size = bound.rows(setup.table), min(batch_size, len(setup.table))
        self._step = compiled(one_matrix_at_a_time(self._advance))

    @own_settings()
    def init(self, seed: int = 0, init: Mapping[str, Any] | None = None) -> FitState:
        """The first state, from the model's starting values or those in `init`."""
        with jax.ensure_compile_time_eval():
            theta = as_float(self._bound.space.free(self._bound.restore(init, "init")))
        chains = store.new_store(self._problem, len(self._rows.x), np.inf)
        state = theta, self._descent.init(theta), chains, random_key(seed, 1)
        return FitState(*jax.tree.map(jnp.asarray, state))

    def step(self, state: FitState) -> tuple[FitState, Info]:
        """The next state, and the batch's `objective`, `acceptance` and `divergences`."""
        return self._step(state)

    def params(self, state: FitState) -> Params:
        """The parameters of a `state`, as the model's author wrote them."""
        return self._bound.description.export(self._bound.space.constrain(state.theta))

    def _advance(self, state: FitState) -> tuple[FitState, Info]:
        problem, size, (theta, optimizer, chains, key) = self._problem, self._size, state
        choosing, drawing = jax.random.split(numbered_keys(key, (), 0))
        places = jax.random.choice(choosing, len(self._rows.x), (size,), replace=False)
        batch = Batch(Row(*(jnp.asarray(part)[places] for part in self._rows)), jnp.ones(size))
        slots = store.slots(problem, places)
        own = chains and store.take(chains, slots)
        drawn, moved, health = draw(problem, theta, batch, own, jax.random.key_data(drawing))

        objective = partial(mean_loss, problem, drawn)
        stats = Stats(*jax.value_and_grad(objective)(theta), objective=objective)
        change, optimizer = self._descent.update(stats, optimizer, theta)
        chains = chains and moved and store.put(chains, slots, moved)
        info = Info(stats.loss, *(part.mean() for part in health or ()))
        return FitState(theta + change, optimizer, chains, next_key(key)), info
