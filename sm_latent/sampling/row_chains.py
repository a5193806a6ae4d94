"""Long chains for the latents of given rows, at fixed parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import compiled, stage
from sm_latent._numbers import as_float, random_key
from sm_latent.estimating import Sampler
from sm_latent.estimating.sampler import r_hat
from sm_latent.frontends import BoundModel
from sm_latent.model import Joint, Params
from sm_latent.posterior import HMC, Engine
from sm_latent.posterior.chains import Draws, move_chain
from sm_latent.posterior.frame import Frame

BLOCK = 16  # Draws of each chain in one compiled call.
_FEW_ROWS, _MANY_ROWS = 32, 256  # With only two sizes of batch, calls share compiled programs.
_BATCH_NUMBERS = 1 << 25
_WARM_UP = 4
_TUNING_BLOCKS = 8
_MAX_THINNING = 8


@dataclass(frozen=True)
class Conditioned:
    """A model at its parameters, with the flat rows `x` on which to condition, in its units."""

    bound: BoundModel
    params: Params
    engine: Engine | None
    x: np.ndarray
    seed: int

    @property
    def joint(self) -> Joint:
        return self.bound.joint(bool(np.isnan(self.x).any()))

    @property
    def chains(self) -> int:
        return max(self.engine.chains, 4) if self.engine else 4

    def batches(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Batches of one size: the places that each covers, and its rows, padded by repeats."""
        joint = self.joint
        numbers = joint.cost * (self.chains * BLOCK + 2 * joint.size if joint.size else 1)
        size = _FEW_ROWS if len(self.x) <= 2 * _FEW_ROWS else _MANY_ROWS
        size = min(size, 1 << max(_BATCH_NUMBERS // numbers, 1).bit_length() - 1)
        for start in range(0, len(self.x), size):
            rows = self.x[start : start + size]
            yield slice(start, start + len(rows)), np.resize(rows, (size, rows.shape[1]))

    def warm(self, places: slice, x: np.ndarray, memory: float = 0.35) -> "RowChains":
        """The warmed chains of one batch, thinned to a correlation of about `memory` or less."""
        engine = replace(self.engine or HMC(), chains=self.chains, draws=1)
        chains = RowChains(self.joint, self.params, engine, x, (self.seed, places.start))
        chains.tune(memory)
        return chains


class RowChains:
    """After the warm-up the frames stand still, and each row keeps a step size of its own."""

    def __init__(
        self, joint: Joint, params: Params, engine: Engine, x: np.ndarray, seeds: tuple[int, int]
    ) -> None:
        self.joint, self.params, self.engine, self.x = joint, as_float(params), engine, x
        self._seeds, self._calls = seeds, 0
        sampler = Sampler(joint, stage(lambda params: params, self.params), engine, len(x))
        for warm_up in (0, 1, _WARM_UP):  # Each visit refines the frames.
            wait = sampler.launch(self.params, np.arange(len(x)), x, self._key(), warm_up)  # type: ignore[arg-type]
            draws, _ = wait()
        self.frame, epsilon, self.trusted = jax.device_get(draws)
        self._epsilon, self.bend = epsilon[:, :, -1], sampler.tuning.bend
        self._step_size, self.thinning = np.full(len(x), sampler.tuning.step_size), 1

    def advance(self) -> Draws:
        """The next `BLOCK` draws of each chain. Their `acceptance` and `diverging` are kept."""
        state = self.frame, self._epsilon, self.bend, as_float(self._step_size)
        settings = self._key(), np.int32(self.thinning)
        epsilon, self.acceptance, self.diverging = jax.device_get(
            _run(self.joint, self.engine, self.params, self.x, *state, *settings)
        )
        self._epsilon = epsilon[:, :, -1]
        return Draws(self.frame, epsilon, self.trusted)

    def positions(self, draws: Draws) -> np.ndarray:
        """u, with the axes (rows, chains, draws, latents)."""
        mean, root = self.frame.mean[:, None, None], self.frame.root[:, None]
        if root.ndim == 3:
            return np.asarray(mean + draws.epsilon * root[:, None])
        return np.asarray(mean + draws.epsilon @ root.swapaxes(-1, -2))

    def _key(self) -> np.ndarray:
        self._calls += 1
        return random_key(*self._seeds, self._calls)

    def tune(self, most_memory: float) -> None:
        """Shorten the steps of rows that reject many, and thin until draws are worth keeping."""
        for _ in range(_TUNING_BLOCKS):
            epsilon = np.asarray(self.advance().epsilon)
            shortfall = self.engine.target_acceptance - self.acceptance.mean((1, 2))
            self._step_size = self._step_size * np.exp(-2 * np.maximum(shortfall - 0.05, 0))
            jumps = (np.diff(epsilon, axis=2) ** 2).mean((1, 2))
            memory = 1 - (jumps / (2 * epsilon.var(2).mean(1) + 1e-12)).mean(0).min()
            if memory > most_memory and self.thinning < _MAX_THINNING:
                self.thinning *= 2
            elif shortfall.max() < 0.3:
                return


class Agreement:
    """Running moments of each chain, for values with the axes (rows, chains, draws, entries)."""

    def __init__(self) -> None:
        self.blocks = 0

    def add(self, values: np.ndarray) -> None:
        if not self.blocks:
            self._origin = values[:, :1, :1].astype(float)
            self._sums = np.zeros((2, *values[:, :, 0].shape))
        centred = values - self._origin
        self._sums += centred.mean(2), (centred**2).mean(2)
        self.blocks += 1

    @property
    def mean(self) -> np.ndarray:
        return self._origin[:, 0, 0] + self._sums[0].mean(1) / self.blocks

    @property
    def error(self) -> np.ndarray:
        """The standard error of `mean`, from the spread between chains."""
        means = self._sums[0] / self.blocks
        return means.std(1, ddof=1) / np.sqrt(means.shape[1])

    @property
    def within(self) -> np.ndarray:
        first, second = self._sums / self.blocks
        return np.maximum(second - first**2, 0).mean(1)

    @property
    def r_hat(self) -> np.ndarray:
        """The worst R-hat of each row."""
        between = self.error**2 * self._sums.shape[2] - self.within / (self.blocks * BLOCK)
        return r_hat(between, self.within).max(1)


@partial(compiled, static="engine")
def _run(
    joint: Joint,
    engine: Engine,
    params: Params,
    x: Array,
    frame: Frame,
    epsilon: Array,
    bend: Array,
    step_size: Array,
    key: Array,
    thinning: Array,
) -> tuple[Array, Array, Array]:
    """ε, the acceptance and whether it diverged, for each row, chain and draw."""
    move: Any = partial(move_chain, joint, engine, lambda x, u: joint(params, x, u, bend))

    def chain(
        step_size: Array, x: Array, frame: Frame, key: Array, start: Array
    ) -> tuple[Array, ...]:
        def draw(epsilon: Array, index: Array) -> tuple[Array, tuple[Array, ...]]:
            def step(count: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
                own = jax.random.fold_in(key, index * _MAX_THINNING + count)
                epsilon, _, acceptance, diverging = move(
                    step_size, x, frame, own, state[0], 1.0, False
                )
                return epsilon, state[1] + acceptance / thinning, state[2] | diverging

            state = jax.lax.fori_loop(0, thinning, step, (epsilon, 0 * step_size, np.False_))
            return state[0], state

        return jax.lax.scan(draw, start, jnp.arange(BLOCK))[1]

    keys = jax.random.split(key, epsilon.shape[:2])
    return jax.vmap(jax.vmap(chain, (None, None, None, 0, 0)))(step_size, x, frame, keys, epsilon)  # type: ignore[return-value]
