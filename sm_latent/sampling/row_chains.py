"""Long chains for the latents of given rows, at fixed parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np

from sm_latent._jax import compiled
from sm_latent._numbers import as_float, next_key, random_key
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.model import Joint, Params
from sm_latent.posterior import HMC, Engine
from sm_latent.posterior.banded import BandedFrame
from sm_latent.posterior.chains import Draws, new_chains, visit

BLOCK = 16  # Draws of each chain in one compiled call.
_FEW_ROWS, _MANY_ROWS = 32, 256  # With only two sizes of batch, calls share compiled programs.
_BATCH_NUMBERS = 1 << 25
_WARM_UPS = 8, 8, 24  # Each visit refines the frames and the tuning.
_positions = compiled(jax.vmap(BandedFrame.position))


@dataclass(frozen=True)
class Conditioned:
    """A model at its parameters, with the `rows` on which to condition."""

    bound: BoundModel
    params: Params
    engine: Engine | None
    rows: Row
    seed: int

    @property
    def x(self) -> np.ndarray:
        return self.rows.x

    @property
    def joint(self) -> Joint:
        return self.bound.joint_at(self.x)

    @property
    def chains(self) -> int:
        return max(self.engine.chains, 4) if self.engine else 4

    def take(self, chosen: np.ndarray) -> "Conditioned":
        return replace(self, rows=Row(*(part[chosen] for part in self.rows)))

    def batches(self) -> Iterator[tuple[slice, Row]]:
        """Batches of one size: the places that each covers, and its rows, padded by repeats."""
        joint = self.joint
        numbers = joint.cost * (self.chains * BLOCK + 2 * joint.size if joint.size else 1)
        size = _FEW_ROWS if len(self.x) <= 2 * _FEW_ROWS else _MANY_ROWS
        size = min(size, 1 << max(_BATCH_NUMBERS // numbers, 1).bit_length() - 1)
        for start in counted(range(0, len(self.x), size), "batch"):
            places = slice(start, min(start + size, len(self.x)))
            yield places, self.take(np.resize(np.arange(start, places.stop), size)).rows

    def warm(self, places: slice, rows: Row) -> "RowChains":
        """The warmed chains of one batch."""
        engine = replace(self.engine or HMC(), chains=self.chains, draws=BLOCK)
        return RowChains(self.joint, self.params, engine, rows, random_key(self.seed, places.start))


class RowChains:
    """A stream of draws. After the warm-up, the frames and the tuning stand still."""

    def __init__(
        self, joint: Joint, params: Params, engine: Engine, rows: Row, key: np.ndarray
    ) -> None:
        self.joint, self.params, self.engine, self.rows = joint, as_float(params), engine, rows
        self._chains, self._key = new_chains(joint, engine, len(rows.x)), key
        for warm_up in _WARM_UPS:
            self.frame = self.advance(warm_up).frame
        self.bend = np.asarray(self._chains.tuning.bend)

    def advance(self, warm_up: int = 0) -> Draws:
        """The next `BLOCK` draws of each chain. Their `health` is kept."""
        self._key, settings = next_key(self._key), (np.bool_(warm_up), np.int32(warm_up))
        self._chains, *found = visit(
            self.joint, self.engine, self.params, self.rows, self._chains, self._key, *settings
        )
        draws, self.health = jax.device_get(found)
        return draws

    def positions(self, draws: Draws) -> np.ndarray:
        """u, with the axes (rows, chains, draws, latents)."""
        if self.joint.band:
            return np.asarray(_positions(self.frame, draws.epsilon))
        mean, root = self.frame.mean[:, None, None], self.frame.root[:, None]
        if root.ndim == 3:
            return np.asarray(mean + draws.epsilon * root[:, None])
        return np.asarray(mean + draws.epsilon @ root.swapaxes(-1, -2))
