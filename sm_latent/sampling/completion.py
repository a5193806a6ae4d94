"""Rows that lack discrete cells: their marginals, and draws and means of all that they lack.

Where the completions of a row's discrete cells are few enough, they are listed and summed. A
count's list grows until its far end has no mass. Other rows are annealed, by `Walks`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sm_latent._numbers import as_float, random_key
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.model import Params
from sm_latent.sampling.exploration import TAIL_DECAY
from sm_latent.sampling.imputation import weighted_centres
from sm_latent.sampling.row_laws import IN_DOUBT, INFINITE, SOUND, RowLaws
from sm_latent.sampling.row_marginals import ERROR, at_zero, log_marginals
from sm_latent.sampling.walks import Walks

# A list is used if it has no more than the first number of states, which is about what annealing
# a row costs, or if all the lists together have no more than the second. The second pair is for
# states that each need an integral.
_LISTED, _INTEGRATED = (4096, 1 << 18), (8, 2048)
_CHUNK = 1 << 18  # States that are held at once.
_UNSEEN = 1e-6  # The most mass in the last quarter of a count's list.
_MASS_NOISE = 0.25  # The error of a state's mass, over the chance scatter of its number of draws.
_SLIGHT = 1e-4  # A state with less mass is left out of a continuous mean, and raises no doubt.
_FAR = np.array([1e5, 1e6])  # Counts at which tails are probed. float32 is exact up to 1.6e7.
_RAYS = 32  # Random sets of counts that grow together, beside each one alone.
_WALKED = 256  # Rows whose particles are held at once.


class Completed(NamedTuple):
    """Each row's log marginal with its error and status, and its mean as `Columns.embed` has it.

    `draws` are flat rows in the user's units: all those of the first row, then the second's.
    """

    values: np.ndarray
    errors: np.ndarray
    status: np.ndarray
    centres: np.ndarray
    draws: np.ndarray


class _Listed(NamedTuple):
    """Completions, in runs that belong to one `owner`. `shares` sum to 1 in each run."""

    states: Row
    owner: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True)
class Completion:
    bound: BoundModel
    params: Params
    seed: int

    def masses(self, rows: Row, allowed: float, exact: bool) -> Completed:
        """The marginals, each within about `allowed`. Unless `exact`, all are annealed."""
        return self._complete(rows, np.zeros(len(rows.x), int), allowed, exact, False)

    def draws(self, rows: Row, counts: np.ndarray, means: bool) -> Completed:
        """So many independent draws for each row. The marginals are only rough."""
        return self._complete(rows, counts, None, True, means)

    @np.errstate(all="ignore")
    def _complete(
        self, rows: Row, counts: np.ndarray, allowed: float | None, exact: bool, means: bool
    ) -> Completed:
        rng, (count, width) = np.random.default_rng(random_key(self.seed, 6)), rows.x.shape
        result = Completed(
            values=np.full(count, np.nan),
            errors=np.full(count, np.nan),
            status=np.where(self._unbounded(rng, rows), INFINITE, SOUND),
            centres=np.full((count, width), np.nan, complex),
            draws=np.full((counts.sum(), width), np.nan),
        )
        starts, waiting = counts.cumsum() - counts, result.status == SOUND

        def keep(chosen: np.ndarray, centres: np.ndarray, draws: np.ndarray) -> None:
            own = counts[chosen]
            places = np.repeat(starts[chosen] - own.cumsum() + own, own) + np.arange(own.sum())
            result.centres[chosen], result.draws[places], waiting[chosen] = centres, draws, False

        for chosen, listed in self._lists(rows, counts, result, allowed or ERROR) if exact else ():
            keep(chosen, *self._from_list(rng, listed, counts[chosen], means))
        left = np.flatnonzero(waiting & (result.status != INFINITE))
        for start in counted(range(0, len(left), _WALKED), "batch"):
            chosen = left[start : start + _WALKED]
            walks = Walks(rng, self.bound, self.params, _take(rows, chosen), len(left))
            result.status[chosen] = walks.status
            result.values[chosen], result.errors[chosen] = walks.masses(allowed)
            keep(chosen, *walks.draws(counts[chosen], means))
        lost = result.status == INFINITE
        result.values[lost] = result.errors[lost] = result.centres[lost] = np.nan
        result.draws[np.repeat(lost, counts)] = np.nan
        return result

    def _lists(
        self, rows: Row, counts: np.ndarray, result: Completed, allowed: float
    ) -> Iterator[tuple[np.ndarray, _Listed]]:
        """The rows that can be summed, with their completions. It fills in their marginals."""
        columns = self.bound.columns
        holes, whole = np.isnan(rows.x), columns.support.upper - columns.support.lower + 1
        gaps = holes & columns.discrete
        sizes = np.where(gaps, columns.reach, 1)
        integrated = (holes & ~gaps).any(1) | bool(self.bound.joint().size)
        each, together = np.where(integrated[:, None], _INTEGRATED, _LISTED).T
        waiting, limit = result.status == SOUND, np.maximum(each, together / len(holes))
        while len(places := np.flatnonzero(waiting & (sizes.prod(1) <= limit))):
            total = sizes[places].prod(1).cumsum()
            chosen = places[: max(np.searchsorted(total, _CHUNK, "right"), 1)]
            owner, digits = _digits(sizes[chosen].astype(int))
            own = _take(rows, chosen[owner])
            x = np.where(gaps[chosen][owner], columns.support.lower + digits, own.x)
            states, first = Row(as_float(x), own.c), np.flatnonzero(np.diff(owner, prepend=-1))
            empty = holes[chosen].all()
            values, errors, status = self._masses(states, empty, allowed)
            # A state's mass must be known better than the number of its draws would tell it.
            shares = np.exp(values - np.logaddexp.reduceat(values, first)[owner])
            needed = _MASS_NOISE / np.sqrt(counts[chosen][owner] * shares)
            if empty and (rough := errors > needed).any():
                better = self._masses(_take(states, rough), empty, needed[rough])
                values[rough], errors[rough], status[rough] = better

            totals = np.logaddexp.reduceat(values, first)
            shares = np.nan_to_num(np.exp(values - totals[owner]))
            status[(status == IN_DOUBT) & (shares < _SLIGHT)] = SOUND
            status = np.where(np.isfinite(totals), np.maximum.reduceat(status, first), INFINITE)
            outer = shares[:, None] * (digits >= 0.75 * sizes[chosen][owner])
            short = (np.add.reduceat(outer, first) > _UNSEEN) | np.isneginf(totals)[:, None]
            short &= gaps[chosen] & (sizes[chosen] < whole)
            sizes[chosen] = np.where(short, np.minimum(2 * sizes[chosen], whole), sizes[chosen])

            done = ~short.any(1)
            error = np.sqrt(np.add.reduceat(np.nan_to_num(shares * errors) ** 2, first))
            for part, found in zip(result, (totals, error, status), strict=False):
                part[chosen[done]] = found[done]
            waiting[chosen[done]] = False
            if (sound := done & (status != INFINITE)).any():
                kept = sound[owner]
                owners = (sound.cumsum() - 1)[owner[kept]]
                yield chosen[sound], _Listed(_take(states, kept), owners, shares[kept])

    def _masses(self, states: Row, empty: bool, allowed: Any) -> tuple[np.ndarray, ...]:
        """log p̃ of rows without discrete holes. Those of `empty` rows may have no finite value."""
        values = at_zero(self.bound, self.params, states)
        errors, status = np.zeros(len(values)), np.full(len(values), SOUND)
        holes = np.isnan(states.x).any()
        if (holes or self.bound.joint().size) and (possible := ~np.isneginf(values)).any():
            some = _take(states, possible)
            if holes and empty:
                allowed = np.broadcast_to(allowed, len(values))[possible]
                found = RowLaws(**vars(self)).masses(some, allowed, True, some.x)
            else:
                plain = log_marginals(self.bound, self.params, some, self.seed, quadrature=True)
                doubtful = plain.unfinished | (plain.errors > 3 * ERROR)
                found = plain.values, plain.errors, np.where(doubtful, IN_DOUBT, SOUND)
            values[possible], errors[possible], status[possible] = found
        return values, errors, status

    def _from_list(
        self, rng: np.random.Generator, listed: _Listed, counts: np.ndarray, means: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The means and the draws. Continuous holes are drawn given the discrete cells."""
        bound, (states, owner, shares) = self.bound, listed
        drawn_for = np.repeat(np.arange(len(counts)), counts)
        chosen = np.searchsorted(shares.cumsum(), drawn_for + rng.random(len(drawn_for)))
        chosen = chosen.clip(*(np.searchsorted(owner, drawn_for + i) - i for i in (0, 1)))
        x = bound.units.decode(states.x.astype(float))
        points, draws = bound.columns.embed(x)[0].astype(complex), x[chosen]

        copies, partial = np.bincount(chosen, minlength=len(x)), np.isnan(x).any(1)
        wanted = partial & ((copies > 0) | (means & (shares > _SLIGHT)))
        if wanted.any():
            some = np.maximum(copies, 1)[wanted]
            laws = RowLaws(**vars(self))
            filled, points[wanted], _ = laws.draws(_take(states, wanted), some, means)
            order = np.argsort(chosen, kind="stable")
            draws[order[wanted[chosen[order]]]] = filled[np.repeat(copies[wanted] > 0, some)]
        counted = wanted | ~partial
        centres = weighted_centres(
            bound, points[counted], shares[counted], owner[counted], len(counts)
        )
        return centres, draws

    def _unbounded(self, rng: np.random.Generator, rows: Row) -> np.ndarray:
        """Whether the mass within a factor of a distance stops shrinking, as some counts grow."""
        columns = self.bound.columns
        endless = np.isnan(rows.x) & columns.discrete & np.isinf(columns.support.upper)
        places, result = np.flatnonzero(endless.any(0)), np.zeros(len(endless), bool)
        if not len(places):
            return result
        # Pairs find one positive interaction among negative ones.
        ranks = rng.random((_RAYS, len(places))).argsort(1)
        sets = np.vstack([np.eye(len(places)), ranks < 2, ranks < rng.integers(1, 9, (_RAYS, 1))])
        sets = np.unique(np.vstack([sets, np.ones(len(places))]), axis=0) > 0
        radii, some = _FAR * max(columns.reach[places].max() / 1000, 1), np.any(endless, 1)
        typical = np.where(np.isnan(rows.x) & columns.discrete, columns.centre, rows.x)[some]
        for members in sets:
            grown = endless[some] & np.isin(np.arange(endless.shape[1]), places[members])
            near, far = (
                at_zero(self.bound, self.params, Row(np.where(grown, r, typical), rows.c[some]))
                + grown.sum(1) * np.log(r)
                for r in radii
            )
            result[some] |= grown.any(1) & np.isfinite(near) & (far > near - TAIL_DECAY)
        return result


def _take(rows: Row, chosen: np.ndarray) -> Row:
    return Row(rows.x[chosen], rows.c[chosen])


def _digits(bases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All numbers in each row's mixed `bases`: the row of each, and its digits."""
    counts = bases.prod(1)
    owner = np.repeat(np.arange(len(bases)), counts)
    index = np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
    return owner, index[:, None] // (bases.cumprod(1) // bases)[owner] % bases[owner]
