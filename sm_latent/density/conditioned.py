"""Given rows at fixed parameters, in batches, each with a stream of draws of its latents."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from sm_latent._jax import compiled
from sm_latent._numbers import as_float, next_key, random_key
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.estimating.part import sort_rows
from sm_latent.frontends import BoundModel
from sm_latent.integrals import Integrand, Integrands, Nodes, Shape
from sm_latent.integrals.integrand import batch_size, take
from sm_latent.integrals.placing import particles
from sm_latent.model import Joint, Params
from sm_latent.posterior import HMC, Engine
from sm_latent.posterior.chains import WARM_UP, Draws, Health, visit, warmed
from sm_latent.posterior.frame import Frame
from sm_latent.posterior.motion import Motion, choose_motion

BLOCK = 16  # Draws of each chain in one compiled call.
_FEW_ROWS, _MANY_ROWS = 32, 256  # With only two sizes of batch, calls share compiled programs.
_CHAINS = 4  # The fewest that show whether they agree.


@dataclass(frozen=True)
class Conditioned:
    """A model at its parameters, with the `rows` on which to condition."""

    bound: BoundModel
    params: Params
    engine: Engine | None
    rows: Row
    seed: int

    @property
    def chains(self) -> int:
        return max(self.engine.chains, _CHAINS) if self.engine else _CHAINS

    def streams(self) -> Iterator["Stream"]:
        """Rows with the same sorts of holes go together."""
        x = self.rows.x
        bound = self.bound.leafless if np.isnan(x).any() else self.bound
        engine = replace(self.engine or HMC(), chains=self.chains, draws=BLOCK)
        found, kinds = sort_rows(bound, x, nodes=False)
        for kind, shape in enumerate(found):
            same = np.flatnonzero(kinds == kind)
            incomplete = shape.continuous > bound.joint().size and not shape.discrete
            joint = bound.joint(incomplete, shape.states)
            numbers = joint.cost * (2 * self.chains + joint.size if joint.size else 1)
            size = batch_size(numbers, _FEW_ROWS if len(same) <= 2 * _FEW_ROWS else _MANY_ROWS)
            for places in counted(np.split(same, range(size, len(same), size)), "batch"):
                rows = take(self.rows, np.resize(places, size))
                key = random_key(self.seed, places[0])
                yield Stream(places, rows, bound, shape, joint, as_float(self.params), engine, key)


class Source(NamedTuple):
    """What gives a batch's marginals: draws with their `bend`, an integrand's nodes, or none."""

    draws: Draws | Nodes | None
    bend: Any
    integrand: Integrand | None = None


class Stream:
    """A padded batch of `rows`, of which the first are those at `places`.

    After the warm-up, the chains' frames and tuning stand still. Rows whose discrete holes are too
    many to sum have no chains, but new particles each time.
    """

    def __init__(
        self,
        places: np.ndarray,
        rows: Row,
        bound: BoundModel,
        shape: Shape,
        joint: Joint,
        params: Params,
        engine: Engine,
        key: np.ndarray,
    ) -> None:
        self.places, self.rows, self.bound, self.shape = places, rows, bound, shape
        self.joint, self.params, self.engine, self._key = joint, params, engine, key
        self.sampled, self.motion = bool(joint.size and not shape.discrete), Motion.NOTHING
        self.health: Health
        if self.sampled:
            self.motion = choose_motion(joint, engine.frame)
            self._chains = warmed(joint, engine, params, rows, key)
            self.advance(WARM_UP)

    def advance(self, warm_up: int = 0) -> Source:
        """The next `BLOCK` draws of each chain, whose `health` is kept."""
        self._key = next_key(self._key)
        if self.shape.discrete:
            integrand, own = Integrand.of(self.bound, self.shape), np.arange(len(self.places))
            rows = Integrands.of(self.bound, integrand, self.params, take(self.rows, own))
            nodes = particles(np.random.default_rng(self._key), rows)
            return Source(take(nodes, np.resize(own, len(self.rows.x))), np.zeros(0), integrand)
        if not self.sampled:
            return Source(None, np.zeros(0))
        settings = self._key, np.bool_(warm_up), np.int32(warm_up)
        self._chains, *found = visit(
            self.joint, self.engine, self.params, self.rows, self._chains, *settings
        )
        draws, self.health = jax.device_get(found)
        return Source(draws, np.asarray(self._chains.tuning.bend))

    def positions(self, source: Source) -> np.ndarray:
        """u, with the axes (rows, chains, draws, latents)."""
        if not isinstance(source.draws, Draws):
            return np.zeros((len(self.rows.x), self.engine.chains, BLOCK, 0))
        return np.asarray(_positions(source.draws.frame, source.draws.epsilon))


@compiled
def _positions(frames: Frame, epsilon: jax.Array) -> jax.Array:
    return jax.vmap(lambda frame, epsilon: frame.position(epsilon))(frames, epsilon)
