"""The chains of a whole table, kept on the host and visited a batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from sm_latent._jax import Program, compiled
from sm_latent._numbers import random_key
from sm_latent.model import Joint
from sm_latent.posterior import Engine
from sm_latent.posterior.chains import Chains, Draws, Health, Tuning, new_chains, new_tuning, visit

STATE_BUDGET = 256 << 20  # Bytes. The chains of rows past it are warmed anew at each visit.
WARM_UP = 8  # The fewest transitions that new chains discard, once they have settled.
NOISY_EXTRA = 4  # Those with which chains catch up with a point that noise has moved.
_MAX_EXTRA = 24


@partial(compiled, static="engine")
def advance(
    joint: Joint, constrain: Program, engine: Engine, theta: Array, x: Array, *state: Any
) -> tuple[Chains, Tuning, Draws, Health]:
    return visit(joint, engine, constrain(theta), x, *state)


def r_hat(between: np.ndarray, within: np.ndarray) -> np.ndarray:
    """R-hat from the variance between chains, net of its noise, and that within them."""
    return np.sqrt(1 + np.maximum(between, 0) / np.maximum(within, 1e-12))


@dataclass
class Sampler:
    """Chains for the first `capacity` slots. `extra` adapts so that a visit forgets the last."""

    joint: Joint
    constrain: Program
    engine: Engine
    capacity: int
    least_extra: int = 0
    extra: float = field(init=False)
    tuning: Tuning = field(init=False)
    stored: Chains = field(init=False)

    def __post_init__(self) -> None:
        one = new_chains(self.joint, self.engine, 1, random_key(0))
        self.capacity = min(
            self.capacity, STATE_BUDGET // sum(a.nbytes for a in jax.tree.leaves(one))
        )
        self.stored = jax.tree.map(lambda a: np.zeros((self.capacity, *a.shape[1:]), a.dtype), one)
        self.extra = self.least_extra + 1.0
        self.forget()

    def launch(
        self,
        theta: np.ndarray,
        slots: np.ndarray,
        x: Any,
        key: np.ndarray,
        warm_up: int = 0,
        place: Any = None,
    ) -> Callable[[], tuple[Draws, Health]]:
        """Set the chains of the points x going. The result waits for their draws.

        They take at least `warm_up` transitions first. A slot of -1 is padding. `place` puts
        arrays with one entry a point on the devices.
        """
        chains = self._fetch(slots, key)
        cold = chains.fresh.any()
        extra = max(warm_up, round(self.extra) if not cold else max(4 * round(self.extra), WARM_UP))
        x, chains = (x, chains) if place is None else place((x, chains))
        arguments = self.joint, self.constrain, self.engine, theta, x
        running = advance(*arguments, chains, self.tuning, key, np.int32(extra))
        return partial(self._collect, slots, not cold and not warm_up, *running)

    def _collect(
        self,
        slots: np.ndarray,
        ordinary: bool,
        chains: Chains,
        tuning: Tuning,
        draws: Draws,
        health: Health,
    ) -> tuple[Draws, Health]:
        held = (slots >= 0) & (slots < self.capacity)
        chains, tuning, health = jax.device_get((chains, tuning, health))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tuning)):
            return draws, health

        self.tuning = tuning
        for store, new in zip(jax.tree.leaves(self.stored), jax.tree.leaves(chains), strict=True):
            store[slots[held]] = new[held]
        if ordinary:
            change = 1.3 if health.memory.mean() > 0.25 else 0.9
            self.extra = np.clip((self.extra + 1) * change - 1, self.least_extra, _MAX_EXTRA)
        return draws, health

    def forget(self) -> None:
        """Start all chains again, as after a leap in θ."""
        self.stored.fresh[:] = True  # type: ignore[index]
        self.tuning = new_tuning(self.joint)

    def _fetch(self, slots: np.ndarray, key: np.ndarray) -> Chains:
        """The stored chains. Padding copies them cyclically, as it does the points."""
        slots = np.resize(slots[slots >= 0], len(slots))
        held = slots < self.capacity
        held[held] = ~self.stored.fresh[slots[held]]
        if held.all():
            return jax.tree.map(lambda store: store[slots], self.stored)
        chains = new_chains(self.joint, self.engine, len(slots), key)
        for new, store in zip(jax.tree.leaves(chains), jax.tree.leaves(self.stored), strict=True):
            new[held] = store[slots[held]]
        return chains
