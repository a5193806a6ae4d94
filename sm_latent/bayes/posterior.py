"""The log posterior of θ and of any sampled latents, and the check that it is accurate enough."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from sm_latent._jax import Program, compiled, stage
from sm_latent._numbers import random_key
from sm_latent.bayes.frames import CLOSELY, Framed, place
from sm_latent.bayes.particles import ANCHORS, Particles, Pool
from sm_latent.data import Table
from sm_latent.density.density import distinct
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends import BoundModel
from sm_latent.frontends.pooling import pieces
from sm_latent.integrals import Status, masses
from sm_latent.integrals.integrand import take, window
from sm_latent.integrals.integrator import is_within_reach
from sm_latent.model.discrete import MAX_STATES

TOLERANCE = 0.1  # Posterior deviations by which particles may move a mean or a deviation.
_EXACT = 0.01  # The same for a rule, which must be as good as exact.
_PER_ROW = 2000  # The particles that this usually takes, if the worst error is 3 or 4 typical ones.
# They grow by a margin more than their noise asks for, but only so many times at once. New ones
# also fill gaps, which may be most of its cause.
_MARGIN, _GROWTH = 1.3, 3
_MOST_PARTICLES, _MOST_CELLS = 1 << 23, 1 << 28  # They and their weights then take a few GiB.
# A pool has at least so many particles: in all, for each entry of θ, and for each distinct c.
_POOL, _PER_ENTRY, _PER_COVARIATE = 4096, 128, 64
_CHECKS = 64  # Draws at which to compare, beside two for each entry of θ.
_MERGED = 256  # Fewer rows than these stay as they are, so that like tables share compiled code.
_FINEST = 8  # The level of rules at which to give up. It has 16,384 nodes.


class Term(NamedTuple):
    """The rows or groups at `units` each add the log of the integral at its place in `owners`.

    A normaliser has the `sign` -1.
    """

    integrals: Any  # `Framed`, or a `Pool`.
    units: np.ndarray
    owners: np.ndarray
    sign: float
    counts: np.ndarray  # The factor on each integral.

    @classmethod
    def of(
        cls, integrals: Framed | Pool, units: np.ndarray, owners: np.ndarray, sign: float
    ) -> "Term":
        return cls(integrals, units, owners, sign, sign * np.bincount(owners))


class Target(NamedTuple):
    """`closed` has the priors, the Jacobian of θ, and any closed form of the normaliser."""

    closed: Callable[[Array], Array | float]
    constrain: Program
    terms: list[Term]

    @property
    def sizes(self) -> list[int]:
        """The number of sampled unknowns in each term."""
        return [one.means.size if one.sampled else 0 for one, *_ in self.terms]

    def __call__(self, theta: Array, epsilon: Array) -> Any:
        total, params = self.closed(theta), self.constrain(theta)
        parts = jnp.split(epsilon, np.cumsum(self.sizes))
        for (integrals, *_, counts), own in zip(self.terms, parts, strict=False):
            total += (
                counts * (integrals.at(own) if own.size else integrals).log_masses(params)
            ).sum()
        return total


class Posterior:
    """It begins as good as it can be about θ, and `improve` makes it so over a sample.

    Each of its `pieces` has its distinct `empty` rows, with each unit's place among those.
    """

    def __init__(self, bound: BoundModel, table: Table, theta: np.ndarray, seed: int) -> None:
        self.bound, self.table, self.pieces = bound, table, pieces(bound, table)
        self.empty = [distinct(own.empty(rows.covariates())) for own, rows, *_ in self.pieces]
        self.rng = np.random.default_rng(random_key(seed, 5))
        self._closed, self._level = stage(partial(self._closed_terms, theta), theta), 0
        if not (self._is_known or self._is_drawn):
            self._require_normaliser(theta)
        self._pooled, self.checks = max(_POOL, _PER_ENTRY * len(theta)), _CHECKS + 2 * len(theta)
        self._particles: list[Particles] = []
        self._framed, self._per_row = self._place(theta, 0), 0.0
        self.pools = self.new_pools(theta[None], self._pooled) if self._is_drawn else []

    @property
    def target(self) -> Target:
        pooled = zip(self.pools, self.pieces, self.empty, strict=False)
        terms = [Term.of(pool, piece.units, empty[1], -1.0) for pool, piece, empty in pooled]
        return Target(self._closed, self.bound.space.constrain, self._framed + terms)

    @property
    def holds_everywhere(self) -> bool:
        """Whether it has no nodes, frames or particles, all of which suit only some θ."""
        return not (self.pools or any(one.integrand.size for one, *_ in self._framed))

    def improve(self, thetas: np.ndarray, pilot: bool) -> bool:
        """Whether it had to change to suit these draws. A `pilot`'s always move the frames."""
        some = self.rng.permutation(thetas)[: self.checks]
        centre, level = np.median(thetas, 0), self._level
        if pilot:
            self._framed = self._place(centre, level)
        while not self._rule_effect(centre, some) <= _EXACT:
            self._level += 1
            if self._level > _FINEST:
                raise ModelError(
                    "Quadrature cannot resolve some integral over the whole posterior. A latent "
                    "may have narrow modes that move with the parameters. Narrow their priors."
                )
            self._framed = self._place(centre, self._level)
        return (self._is_drawn and self._improve_pools(some)) or level < self._level

    def follow_closely(self) -> bool:
        """Give the frames of sampled latents more steps. Returns whether any had fewer."""
        loose = [one.integrals.sampled and one.integrals.steps < CLOSELY for one in self._framed]
        for number in np.flatnonzero(loose):
            term = self._framed[number]
            self._framed[number] = term._replace(integrals=replace(term.integrals, steps=CLOSELY))
        return any(loose)

    def new_pools(self, thetas: np.ndarray, size: int) -> list[Pool]:
        """For each piece, about so many particles of the model at these θ."""
        found = self._no_particles()
        for one in found:
            one.draw(thetas, _each(one, size), self.rng)
        return [one.pool(_each(one, size)) for one in found]

    def _require_normaliser(self, theta: np.ndarray) -> None:
        for piece, (rows, _) in zip(self.pieces, self.empty, strict=True):
            status = masses(piece.bound, self.bound.space.params(theta), take(rows, [0]), 0).status
            if status[0] == Status.INFINITE:
                raise ModelError(
                    "The density has no finite normaliser at the start, so there is no posterior. "
                    "Every factor is normalised over x, so declare the columns' `support`."
                )

    def _closed_terms(self, start: np.ndarray, theta: Array) -> Array:
        """An angle is free, under a window whose copies a turn apart add up to 1."""
        space, closed_form = self.bound.space, self.bound.description.log_normaliser
        value = self.bound.log_prior(theta) + space.log_volume(theta)
        angles = np.isin(space.owners, self.bound.description.angles)
        value += jnp.log(window((theta - start)[angles])).sum()
        if closed_form:  # As an array, another number of rows needs no new compilation.
            value -= (np.full(1, len(self.table)) * closed_form(space.constrain(theta)))[0]
        return value

    @property
    def _is_known(self) -> bool:
        return bool(self.bound.description.log_normaliser or self.bound.known.normalised)

    @property
    def _is_drawn(self) -> bool:
        """Whether the normaliser needs particles, as a rule would be too long."""
        ruled = (is_within_reach(one.bound.remainder, self._level) for one in self.pieces)
        return not (self._is_known or all(ruled))

    def _place(self, theta: np.ndarray, level: int) -> list[Term]:
        params, terms = self.bound.space.params(theta), []
        for (bound, table, units, _), empty in zip(self.pieces, self.empty, strict=True):
            rows, model = bound.rows(table), bound.leafless if table.incomplete else bound
            if model.gaps().count(rows.x).max() > MAX_STATES:
                raise DataError(
                    f"The missing cells of some rows can be filled in over {MAX_STATES:,} ways, "
                    "which is too many to sum for a posterior. Leave out those that lack the most."
                )
            # Rows that are alike count together, unless each may need unknowns of its own.
            alone = model.flattened.continuous or (np.isnan(rows.x) & model.filled).any()
            alone = alone or len(units) < _MERGED
            kinds: list = [
                (model, *((rows, np.arange(len(units))) if alone else distinct(rows)), 1.0)
            ]
            if not (self._is_known or self._is_drawn):
                kinds.append((bound.remainder, *empty, -1.0))
            for model, rows, owners, sign in kinds:
                for places, framed in place(model, params, rows, level, may_sample=sign > 0):
                    own = np.isin(owners, places)
                    terms.append(
                        Term.of(framed, units[own], places.searchsorted(owners[own]), sign)
                    )
        return terms

    def _rule_effect(self, centre: np.ndarray, thetas: np.ndarray) -> float:
        """That of using these rules and lists, and not the next finer ones."""
        ruled = [one.integrand for one, *_ in self._framed if not one.sampled]
        if not any(one.size or one.shape.states > 1 for one in ruled):
            return 0.0
        finer = self._totals(self._place(centre, self._level + 1), thetas)
        return np.abs(_effects(thetas, finer - self._totals(self._framed, thetas))).max()

    def _totals(self, terms: list[Term], thetas: np.ndarray) -> np.ndarray:
        """The sum of those that are not sampled, at each θ."""
        own = [one for one in terms if not one.integrals.sampled]
        return np.asarray(_totals(own, self.bound.space.constrain, thetas))

    def _improve_pools(self, thetas: np.ndarray) -> bool:
        """More particles if their noise is too large, and larger pools if those miss too much."""
        # A pool's own noise is mostly even in θ. Mirror images keep that out of the odd part.
        both = np.vstack([thetas, 2 * thetas.mean(0) - thetas])
        params = [*map(self.bound.space.params, both)]
        if first := not self._particles:
            self._particles = self._no_particles()
            self._draw(thetas, np.abs(scipy.stats.zscore(thetas)).max(1), _PER_ROW)
        while True:
            totals = [one.totals(params) for one in self._particles]
            whole = np.sum(totals, 0)
            # Each fold shows an error such as the whole may have (Quenouille's jackknife).
            gaps = (whole[:, 1:] - whole[:, :1])[: len(thetas)]
            errors = _effects(thetas, gaps)
            if (noise := np.sqrt(ANCHORS - 1) * np.abs(errors).max() / TOLERANCE) < 1:
                break
            doubts = (gaps - np.median(gaps, 0)).var(1)
            self._draw(thetas, doubts, self._per_row * np.fmin(_MARGIN * noise**2, _GROWTH))
        if not first:
            pooled = self._totals(self.target.terms[len(self._framed) :], both)
            if np.abs(_effects(both, whole[:, 0] - pooled)).max() < TOLERANCE:
                return False
            self._pooled *= 2
        self.pools = [
            one.adjusted(_each(one, self._pooled), params, own[:, 0])
            for one, own in zip(self._particles, totals, strict=True)
        ]
        return True

    def _no_particles(self) -> list[Particles]:
        return [
            Particles(piece.bound.remainder, rows, -1.0 * np.bincount(owners))
            for piece, (rows, owners) in zip(self.pieces, self.empty, strict=True)
        ]

    def _draw(self, thetas: np.ndarray, doubts: np.ndarray, per_row: float) -> None:
        """Bring the particles up to so many for each row or group.

        They are drawn at the few θ with the greatest `doubts`, and at ever fewer of the others.
        Each has two runs, so that leaving out one shows its noise, and not the gap that it fills.
        """
        count = ANCHORS // 2
        ranks = np.geomspace(1, len(thetas) - count + 1, count).astype(int) + np.arange(count) - 1
        size = per_row * sum(len(one.units) for one in self.pieces)
        most = min(
            _MOST_PARTICLES,
            _MOST_CELLS
            // max(one.bound.layout.width + len(one.bound.layout.given) for one in self.pieces),
        )
        if not size <= most:
            raise ModelError(
                "The normaliser needs draws of the model. Their noise would move the posterior by "
                f"over {TOLERANCE} deviations unless there were at least {size:,.0f}, and the "
                f"limit is {most:,}. The need grows with the rows, and with so many `summary()` is "
                "usually near the posterior. With few rows, narrower priors lessen it."
            )
        for one in self._particles:
            more = _each(one, int((self._per_row - per_row) * one.counts.sum()))
            one.draw(thetas[np.argsort(-doubts)[ranks.repeat(2)]], more, self.rng)
        self._per_row = per_row


def _each(particles: Particles, size: int) -> int:
    """Of so many particles, those for each distinct value of the covariates."""
    return max(size // len(particles.counts), _PER_COVARIATE)


def _effects(thetas: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """How far each entry's mean and deviation would move, were `gaps` added to the log density."""
    scaled = scipy.stats.zscore(thetas)
    return np.hstack([scaled, (scaled**2 - 1) / 2]).T @ gaps / len(thetas)


@compiled
def _totals(terms: list[Term], constrain: Program, thetas: Array) -> Array:
    return jax.lax.map(
        lambda theta: Target(lambda _: 0.0, constrain, terms)(theta, theta[:0]), thetas
    )
