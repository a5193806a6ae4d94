"""The terms of a table's log posterior, each by the most exact method that serves."""

from dataclasses import replace
from functools import partial

import numpy as np
from jax import Array

from sm_latent._jax import stage
from sm_latent._numbers import random_key
from sm_latent.bayes.frames import CLOSELY, place
from sm_latent.bayes.supply import Supply
from sm_latent.bayes.target import Target, Term, effects, totals
from sm_latent.data import Table
from sm_latent.density.density import distinct
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends import BoundModel
from sm_latent.frontends.pooling import pieces
from sm_latent.integrals import Status, masses
from sm_latent.integrals.integrand import log_window, take
from sm_latent.integrals.integrator import is_within_reach
from sm_latent.model.discrete import MAX_STATES

_EXACT = 0.01  # Posterior deviations by which a rule may move a mean or a deviation.
_CHECKS = 64  # Draws at which to compare, beside two for each entry of θ.
_MERGED = 256  # Fewer rows than these stay as they are, so that like tables share compiled code.
_FINEST = 8  # The level of rules at which to give up. It has 16,384 nodes.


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
        self._framed, self.checks = self._place(theta, 0), _CHECKS + 2 * len(theta)
        self.supply = Supply(self.pieces, self.empty, self.rng)
        if self._is_drawn:
            self.supply.sketch(theta[None])

    @property
    def target(self) -> Target:
        return Target(self._closed, self.bound.space.constrain, self._framed + self.supply.terms)

    @property
    def holds_everywhere(self) -> bool:
        """Whether it has no nodes, frames or particles, all of which suit only some θ."""
        return not (self.supply.terms or any(one.integrand.size for one, *_ in self._framed))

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
        return (self._is_drawn and self.supply.improve(some)) or level < self._level

    def follow_closely(self) -> bool:
        """Give the frames of sampled latents more steps. Returns whether any had fewer."""
        loose = [one.integrals.sampled and one.integrals.steps < CLOSELY for one in self._framed]
        for number in np.flatnonzero(loose):
            term = self._framed[number]
            self._framed[number] = term._replace(integrals=replace(term.integrals, steps=CLOSELY))
        return any(loose)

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
        value += log_window((theta - start)[angles]).sum()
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
        finer, own = self._place(centre, self._level + 1), self._framed
        gaps = np.subtract(
            *(totals(one, self.bound.space.constrain, thetas) for one in (finer, own))
        )
        return effects(thetas, gaps).max()
