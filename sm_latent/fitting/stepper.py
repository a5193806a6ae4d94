"""Fitting as a pure `init` / `step` pair, to `jit` and `scan` as one likes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sm_latent._jax import compiled, one_matrix_at_a_time, own_settings
from sm_latent._numbers import as_float, numbered_keys, random_key
from sm_latent._types import Data, Given
from sm_latent.data import Row
from sm_latent.errors import require_count
from sm_latent.estimating import (
    Info,
    Request,
    Stats,
    Sweep,
    store,
)
from sm_latent.estimating.batch import Batch, draw, mean_loss
from sm_latent.fitting.setup import set_up
from sm_latent.fitting.state import FitState, step
from sm_latent.frontends import ModelLike
from sm_latent.model import Params
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.posterior.chains import Chains
from sm_latent.solvers.first_order import DEFAULT_OPTIMIZER, Descent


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
        chosen = objective, posterior, missing
        bound, table, objective, engine, *_ = set_up(model, data, *chosen, given=given)
        start, self._bound = bound.space.free(bound.description.params), bound
        self._problem = Sweep.at(start, bound, table, objective, engine, 0).traceable()
        self._descent = Descent(optimizer or DEFAULT_OPTIMIZER, bound.space.free_shapes)
        self._rows, self._size = bound.rows(table), min(batch_size, len(table))
        self._step = compiled(one_matrix_at_a_time(self._advance))

    @own_settings()
    def init(self, seed: int = 0, init: Mapping[str, Any] | None = None) -> FitState:
        """The first state, from the model's starting values or those in `init`."""
        with jax.ensure_compile_time_eval():
            theta = as_float(self._bound.space.free(self._bound.restore(init, "init")))
        chains = store.new_store(self._problem, len(self._rows.x), np.inf)
        state = FitState(self._descent.init(theta), chains, random_key(seed, 1))
        return jax.tree.map(jnp.asarray, state)

    def step(self, state: FitState) -> tuple[FitState, Info]:
        """The next state, and the batch's `objective`, `acceptance` and `divergences`."""
        return self._step(state)

    def params(self, state: FitState) -> Params:
        """The parameters of a `state`, as the model's author wrote them."""
        return self._bound.description.export(self._bound.space.constrain(state.theta))

    def _advance(self, state: FitState) -> tuple[FitState, Info]:
        state = state._replace(search=state.search._replace(accepted=True))
        return step(self._descent.step, self._measure, state)

    def _measure(
        self, request: Request, chains: Chains | None, key: jax.Array
    ) -> tuple[Stats, Callable[[], Chains | None], Info]:
        problem, size = self._problem, self._size
        choice, key = jax.random.split(numbered_keys(key, (), 0))
        places = jax.random.choice(choice, len(self._rows.x), (size,), replace=False)
        batch = Batch(Row(*(jnp.asarray(part)[places] for part in self._rows)), jnp.ones(size))
        slots = store.slots(problem, places)
        drawn, moved, health = draw(
            problem,
            request.theta,
            batch,
            chains and store.take(chains, slots),
            jax.random.key_data(key),
        )
        objective = partial(mean_loss, problem, drawn)
        stats = Stats(*jax.value_and_grad(objective)(request.theta), objective=objective)
        info = Info(stats.loss, *(part.mean() for part in health or ()))
        return stats, lambda: chains and moved and store.put(chains, slots, moved), info
