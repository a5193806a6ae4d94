"""How many particles a posterior needs, and where to draw them."""

import numpy as np
import scipy

from sm_latent.bayes.particles import ANCHORS, Particles
from sm_latent.bayes.target import Term, effects, totals
from sm_latent.data import Row
from sm_latent.errors import ModelError
from sm_latent.frontends.pooling import Piece

TOLERANCE = 0.1  # Posterior deviations by which particles may move a mean or a deviation.
_PER_ROW = 2000  # The particles that this usually takes, if the worst error is 3 or 4 typical ones.
# They grow by a margin more than their noise asks for, but only so many times at once. New ones
# also fill gaps, which may be most of its cause.
_MARGIN, _GROWTH = 1.3, 3
_MOST_PARTICLES, _MOST_CELLS = 1 << 23, 1 << 28  # They and their weights then take a few GiB.
# A pool has at least so many particles: in all, for each entry of θ, and for each distinct c.
_POOL, _PER_ENTRY, _PER_COVARIATE = 4096, 128, 64

Empty = tuple[Row, np.ndarray]  # A piece's distinct empty rows, and each unit's place among them.


class Supply:
    """The normalisers of a table's pieces, as `terms` that each have a pool of particles."""

    def __init__(self, pieces: list[Piece], empty: list[Empty], rng: np.random.Generator) -> None:
        self._pieces, self._empty, self._rng = pieces, empty, rng
        self._space, self._per_row = pieces[0].bound.space, 0.0
        self._size = max(_POOL, _PER_ENTRY * len(self._space.owners))
        self._particles = self._none()
        self.terms: list[Term] = []

    def sketch(self, thetas: np.ndarray, size: int = 0) -> None:
        """Pools of their own, from the model at these θ. Their noise is not measured."""
        size, pools = max(size, self._size), []
        for one in self._none():
            one.draw(thetas, _each(one, size), self._rng)
            pools.append(one.pool(_each(one, size)))
        self._use(pools)

    def improve(self, thetas: np.ndarray) -> bool:
        """More particles if their noise is too large, and larger pools if those miss too much.

        Returns whether the pools have changed.
        """
        # A pool's own noise is mostly even in θ. Mirror images keep that out of the odd part.
        both = np.vstack([thetas, 2 * thetas.mean(0) - thetas])
        params = [*map(self._space.params, both)]
        if first := not self._per_row:
            self._draw(thetas, np.abs(scipy.stats.zscore(thetas)).max(1), _PER_ROW)
        while True:
            each = [one.totals(params) for one in self._particles]
            whole = np.sum(each, 0)
            # Each fold shows an error such as the whole may have (Quenouille's jackknife).
            gaps = (whole[:, 1:] - whole[:, :1])[: len(thetas)]
            if (noise := np.sqrt(ANCHORS - 1) * effects(thetas, gaps).max() / TOLERANCE) < 1:
                break
            doubts = (gaps - np.median(gaps, 0)).var(1)
            self._draw(thetas, doubts, self._per_row * np.fmin(_MARGIN * noise**2, _GROWTH))
        if not first:
            pooled = totals(self.terms, self._space.constrain, both)
            if effects(both, whole[:, 0] - pooled).max() < TOLERANCE:
                return False
            self._size *= 2
        pairs = zip(self._particles, each, strict=True)
        self._use([one.adjusted(_each(one, self._size), params, own[:, 0]) for one, own in pairs])
        return True

    def _none(self) -> list[Particles]:
        return [
            Particles(piece.bound.remainder, rows, -1.0 * np.bincount(owners))
            for piece, (rows, owners) in zip(self._pieces, self._empty, strict=True)
        ]

    def _use(self, pools: list) -> None:
        each = zip(pools, self._pieces, self._empty, strict=True)
        self.terms = [Term.of(pool, piece.units, owners, -1.0) for pool, piece, (_, owners) in each]

    def _draw(self, thetas: np.ndarray, doubts: np.ndarray, per_row: float) -> None:
        """Bring the particles up to so many for each row or group.

        They are drawn at the few θ with the greatest `doubts`, and at ever fewer of the others.
        Each has two runs, so that leaving out one shows its noise, and not the gap that it fills.
        """
        size = per_row * sum(len(one.units) for one in self._pieces)
        cells = max(np.hstack(rows).shape[1] for rows, _ in self._empty)
        if not size <= (most := min(_MOST_PARTICLES, _MOST_CELLS // cells)):
            raise ModelError(
                "The normaliser needs draws of the model. Their noise would move the posterior by "
                f"over {TOLERANCE} deviations unless there were at least {size:,.0f}, and the "
                f"limit is {most:,}. The need grows with the rows, and with so many `summary()` is "
                "usually near the posterior. With few rows, narrower priors lessen it."
            )
        count = ANCHORS // 2
        ranks = np.geomspace(1, len(thetas) - count + 1, count).astype(int) + np.arange(count) - 1
        for one in self._particles:
            more = _each(one, int((self._per_row - per_row) * one.counts.sum()))
            one.draw(thetas[np.argsort(-doubts)[ranks.repeat(2)]], more, self._rng)
        self._per_row = per_row


def _each(particles: Particles, size: int) -> int:
    """Of so many particles, those for each distinct value of the covariates."""
    return max(size // len(particles.counts), _PER_COVARIATE)
