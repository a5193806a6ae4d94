"""A Stein kernel for any support, as an inner product of random features.

For a test function f, each column has an operator whose mean is zero under the model:

    continuous   (h s + div) f + h ∂f,    with s and ∂ along the column's field
    discrete     Σ over its neighbours x′ of ⟨σ(ℓ(x′) - ℓ(x))⟩ sign(x′ - x) f((x + x′) / 2)

In the first, s is the score and the weight h vanishes on the boundary. The second is the net flow
of Barker's chain (Shi et al. 2022) between neighbours. Its mean over the latents keeps the marginal
in balance, so draws of them do not bias it.

With ∂f as a central difference, both are weighted sums of f at a few points around the row. A
feature is a random signed sum of the operators, applied to a random cosine (Rahimi and Recht 2007).
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit, ndtri

from sm_latent.data import Table
from sm_latent.density.conditioned import Conditioned
from sm_latent.density.derivatives import neighbour_ratios
from sm_latent.geometry import Columns
from sm_latent.inference._shared import WIDEST, standardised
from sm_latent.inference.findings.regression import covariate_basis, residuals

# In radians over the usual distance between two rows. Slow waves see a wrong mean or scale, and
# quick ones a wrong shape.
_FREQUENCIES = 0.75, 1.5, 3, 6
_WAVES = 512  # Of each frequency.
_STEP = 0.01  # Of a central difference, in units of the rows' spread. It errs by about its square.


class _Term(NamedTuple):
    """The test function at each row's point plus its `shift`, times its `weight`."""

    weight: np.ndarray
    shift: sparse.csr_array


class SteinKernel:
    """The kernel between the rows of a table, which are given in the model's units.

    Each row is a point in a Euclidean space, where rows are typically at distance 1. Any map into
    it leaves the test valid, so this one is chosen for power, and so that units do not matter.
    """

    def __init__(
        self, given: Conditioned, table: Table, rows: np.ndarray, scores: np.ndarray
    ) -> None:
        own, holes = given.bound.columns, np.isnan(rows)
        self._columns = columns = Columns.measure(rows, own.support)
        x = np.where(columns.together, own.interior(rows, xp=np), rows)
        x = np.where(holes, columns.centre, x)
        self._context = _context(table)

        # Each column has a coordinate. An angle has a second, for its sine, and each category has
        # an indicator, as their order may mean something or nothing.
        extra: list = [(column, np.nan) for column in np.flatnonzero(own.support.circular)]
        for column in np.flatnonzero(own.categories).tolist():
            levels = own.support.lower[column] + np.arange(own.reach[column])
            extra += [(column, level) for level in levels]
        owners, self._levels = np.array(extra).reshape(-1, 2).T
        self._owners = owners.astype(int)
        owners = np.append(np.arange(x.shape[1]), self._owners)

        origin = self._embedded(x)
        # What the covariates explain is taken off, so that the waves suit x given c, but an angle
        # stays on its circle. The median is taken off too, and holes are put there.
        points = residuals(covariate_basis(table), origin) if table.layout.given else origin
        points = np.where(own.support.circular[owners], origin, points)
        points = np.ma.array(points, mask=holes[:, owners])
        points = (points - np.ma.median(points, axis=0)).filled(0)
        # The median deviation, scaled to match a Gaussian's standard one, suits any tails. The
        # coordinates of an angle, a sphere or a simplex share theirs, so that they keep its shape.
        parts = np.where(columns.together[owners], own.support.block[owners], owners)
        deviations = np.sqrt(points**2 @ (parts[:, None] == parts))
        unit = np.where(columns.discrete[owners], 1, _typical(deviations) / ndtri(0.75))
        pairs = (points - np.random.default_rng(0).permutation(points)) / unit
        unit = unit * _typical(np.linalg.norm(pairs, axis=1))
        self._points = points / unit

        def shift(moved: np.ndarray) -> sparse.csr_array:
            """What it does to the points if the rows are replaced by these."""
            return sparse.csr_array((self._embedded(moved) - origin) / unit)

        # A continuous column has two terms, and a discrete one has a term for each neighbour.
        h, divergence = boundary_weights(columns, np.where(holes, np.nan, x))
        self._operators: list[list[_Term]] = [[] for _ in x.T]
        for column in np.flatnonzero(~columns.discrete).tolist():
            step = np.zeros(x.shape)
            step[:, column] = size = _STEP * columns.spread[column]
            ahead, behind = columns.step(x, step), columns.step(x, -step)
            weight = h[:, column] / (2 * size)
            drift = divergence[:, column] + weight * np.nansum((ahead - behind) * scores, 1)
            tangent = (shift(ahead) - shift(behind)) * weight[:, None]
            # The difference of f is taken along a straight line, and is short for every row.
            short = _STEP / (abs(tangent).max() or 1)
            for side in (-short, short):
                term = _Term((drift + 1 / side) / 2, (side * tangent).tocsr())
                self._operators[column].append(term)
        places, neighbours, _ = columns.neighbours(x, np)
        rates = np.zeros(neighbours.shape)  # Barker's, of moving to each.
        for batch, ratios in neighbour_ratios(given) if len(places) else ():
            rates[batch] = expit(ratios).mean(1)
        for column, values, rate in zip(places, neighbours.T, rates.T, strict=True):
            moved = x.copy()
            moved[:, column] = values
            term = _Term(np.sign(values - x[:, column]) * rate, shift(moved) / 2)
            self._operators[column].append(term)

    @property
    def drift(self) -> np.ndarray:
        """Rows × columns: each operator applied to f = 1."""
        return np.transpose([sum(term.weight for term in terms) for terms in self._operators])

    def among(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The kernel's matrix for the rows at these positions, from new random features."""
        features = np.hstack([self._features(rows, one, rng) for one in _FREQUENCIES])
        return features @ features.T * (len(rows) / len(_FREQUENCIES))

    def _features(self, rows: np.ndarray, frequency: float, rng: np.random.Generator) -> np.ndarray:
        """Rows × waves, in single precision, whose cosines are several times quicker."""
        points = np.hstack([self._points[rows], self._context[rows]])
        waves = rng.normal(0, frequency, (points.shape[1], _WAVES))
        phase = rng.uniform(0, 2 * np.pi, _WAVES) + points @ waves
        total = np.zeros(phase.shape, np.float32)
        for terms in self._operators:
            applied = sum(
                weight[rows, None]
                * np.cos(phase + shift[rows] @ waves[: shift.shape[1]], dtype=np.float32)
                for weight, shift in terms
            )
            # Each column gets the same variance, so that none drowns the misfit of another.
            total += applied * (rng.choice([-1, 1], _WAVES) / (linalg.norm(applied) or 1))
        return total

    def _embedded(self, x: np.ndarray) -> np.ndarray:
        """The coordinates of rows: one for each column, and then the extra ones."""
        first, repeated = (
            np.cos(x, out=x.copy(), where=self._columns.support.circular),
            x[:, self._owners],
        )
        extra = np.where(np.isnan(self._levels), np.sin(repeated), repeated == self._levels)
        return np.hstack([first, extra])


def boundary_weights(columns: Columns, rows: np.ndarray) -> np.ndarray:
    """h and its divergence in each cell, which are zero in the holes."""
    return np.where(np.isnan(rows), 0, columns.weight(rows))


def _context(table: Table) -> np.ndarray:
    """The covariates as coordinates, in which rows are about as far apart as they are in x.

    All covariates count alike, and two levels are as far apart as those of a standardised coin.
    """
    c = table.covariates()
    coded = np.array([bool(one.levels) for one in table.layout.given.columns], bool)
    levels = [np.sqrt(2) * (one[:, None] == np.unique(one)) for one in c[:, coded].T % WIDEST]
    return np.hstack([standardised(c[:, ~coded]), *levels]) / np.sqrt(2 * c.shape[1] or 1)


def _typical(values: np.ndarray) -> np.ndarray:
    """The median of each column's values other than zero, or 1 if there are none."""
    return np.ma.filled(np.ma.median(np.ma.masked_equal(values, 0), axis=0), 1)
