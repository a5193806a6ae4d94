"""A Stein kernel for any support, as an inner product of random features.

For a test function f, each column has an operator whose mean is zero under the model:

    continuous   (h s + div) f + h ∂f,    with s and ∂ along the column's field
    discrete     Σ over its neighbours x′ of ⟨σ(ℓ(x′) - ℓ(x))⟩ sign(x′ - x) f((x + x′) / 2)

The second is the net flow of Barker's chain (Shi et al. 2022) between neighbours. Its mean over the
latents keeps the marginal in balance, so draws of them do not bias it. A feature is a random signed
sum of the operators, applied to a random cosine (Rahimi and Recht 2007).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit

from sm_latent.data import Table
from sm_latent.data.units import mean_and_spread
from sm_latent.geometry import Columns
from sm_latent.geometry.integers import Categories
from sm_latent.density.derivatives import neighbour_ratios
from sm_latent.density.row_chains import Conditioned

_FEATURES = 2048
_FREQUENCIES = 0.5, 1, 2, 4  # In radians over the usual distance between two rows.
_STEP = 1e-5  # Of the central differences along a field, in double precision.


@dataclass(frozen=True)
class RandomFeatures:
    """`drift` is h s + div in a continuous column. In a discrete one, the sum of its `rates`."""

    columns: Columns
    rows: np.ndarray
    h: np.ndarray
    drift: np.ndarray
    rates: np.ndarray  # (rows, neighbours)
    context: np.ndarray  # (rows, covariates), standardised.
    scaling: tuple[np.ndarray, np.ndarray]  # The columns' means and deviations.
    seed: int

    @classmethod
    def of(
        cls,
        rng: np.random.Generator,
        columns: Columns,
        table: Table,
        rows: np.ndarray,
        scores: np.ndarray,
        given: Conditioned,
    ) -> "RandomFeatures":
        holes, own = np.isnan(rows), given.bound.columns
        x = np.where(
            holes, columns.centre, np.where(columns.together, own.interior(rows, xp=np), rows)
        )
        h, divergence = (np.where(holes, 0, part) for part in columns.weight(x, xp=np))
        drift, scores = divergence, np.nan_to_num(scores)
        for column in np.flatnonzero(~columns.discrete):
            ahead, behind = (_along(columns, x, column, t) for t in (_STEP, -_STEP))
            drift[:, column] += h[:, column] * ((ahead - behind) * scores).sum(1) / (2 * _STEP)
        places = columns.neighbours(x, np)[0]
        rates = np.zeros((len(x), len(places)))
        for batch, ratios in neighbour_ratios(given) if len(places) else ():
            rates[batch] = expit(ratios).mean(1)
        np.add.at(drift.T, places, rates.T)

        c = table.covariates()
        coded = [one.levels is not None for one in table.layout.given.columns]
        parts = [
            v[:, None] == np.unique(v) if code else v[:, None]
            for v, code in zip(c.T, coded, strict=True)
        ]
        context = np.hstack([c[:, :0], *parts])
        middle, width = mean_and_spread(context)
        context = (context - middle) / width
        centre, spread = mean_and_spread(rows)
        scaling = centre, np.where(columns.support.linear | columns.discrete, spread, 1)
        for block in np.unique(columns.support.block[columns.together]):
            members = columns.support.block == block
            scaling[1][members] = np.sqrt((spread[members] ** 2).mean())
        moved = np.where(holes, np.nan, x)
        return cls(columns, moved, h, drift, rates, context, scaling, int(rng.integers(1 << 32)))

    def take(self, chosen: np.ndarray) -> "RandomFeatures":
        names = "rows", "h", "drift", "rates", "context"
        return replace(self, **{name: getattr(self, name)[chosen] for name in names})

    def kernel(self) -> Callable[[slice, slice], np.ndarray]:
        """The Stein kernel between two ranges of these rows."""
        features = self._features().astype(np.float32)
        return lambda first, second: features[first] @ features[second].T / _FEATURES

    def _features(self) -> np.ndarray:
        columns, rng, holes = self.columns, np.random.default_rng(self.seed), np.isnan(self.rows)
        x, width = np.where(holes, columns.centre, self.rows), self.rows.shape[1]
        points = [self._points(x[:, i], i) * ~holes[:, i, None] for i in range(width)]
        # Half of the distance between rows lies in their covariates, if they have any.
        sizes = rng.choice(_FREQUENCIES, _FEATURES) / np.sqrt(2 * width)
        waves = [sizes * rng.normal(size=(one.shape[1], _FEATURES)) for one in points]
        spare = self.context.shape[1]
        phase = rng.uniform(0, 2 * np.pi, _FEATURES) + np.hstack(points) @ np.vstack(waves)
        others = rng.normal(size=(spare, _FEATURES)) * sizes * np.sqrt(width / max(spare, 1))
        phase += self.context @ others
        signs = rng.choice([-1, 1], (width, _FEATURES))

        def turn(values: np.ndarray, i: int) -> np.ndarray:
            """What these values in column i add to the phase."""
            return (self._points(values, i) - self._points(x[:, i], i)) @ waves[i]

        cosine, sine = np.cos(phase), np.sin(phase)
        places, values, _ = columns.neighbours(x, np)

        def continuous(i: int) -> np.ndarray:
            ahead, behind = (_along(columns, x, i, t) for t in (_STEP, -_STEP))
            moved = np.flatnonzero((ahead != behind).any(0)).tolist()
            slope = sum(turn(ahead[:, j], j) - turn(behind[:, j], j) for j in moved) / (2 * _STEP)
            return self.drift[:, i, None] * cosine - self.h[:, i, None] * sine * slope

        def discrete(i: int) -> np.ndarray:
            term, own = np.zeros(phase.shape), places == i
            for value, rate in zip(values.T[own], self.rates.T[own], strict=True):
                halfway = np.cos((phase + turn(value, i) / 2).astype(np.float32))
                term += (np.sign(value - x[:, i]) * rate)[:, None] * halfway
            return term

        total = np.zeros(phase.shape)
        for i in range(width):
            term = discrete(i) if columns.discrete[i] else continuous(i)
            # Each column gets the same variance, so that none drowns the misfit of another.
            total += signs[i] * term / (np.sqrt(np.mean(term**2)) or 1)
        return total

    def _points(self, values: np.ndarray, column: int) -> np.ndarray:
        """A column's values as points of about unit variance."""
        support = self.columns.support
        if support.circular[column]:
            return np.column_stack([np.cos(values), np.sin(values)])
        line = ((values - self.scaling[0][column]) / self.scaling[1][column])[:, None]
        if support.geometry(column) is Categories:  # Their order may mean something, or nothing.
            return np.hstack([line, values[:, None] == self.columns.values(column)]) / np.sqrt(1.5)
        return line


def _along(columns: Columns, x: np.ndarray, column: Any, t: float) -> np.ndarray:
    return columns.step(x, np.broadcast_to(t * (np.arange(x.shape[1]) == column), x.shape), xp=np)
