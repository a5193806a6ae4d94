"""A kernel Stein test of fit, with posterior means in place of the score.

With weights hᵢ that vanish on the boundary, Σᵢ (hᵢsᵢ + ∂ᵢhᵢ) fᵢ + hᵢ ∂ᵢfᵢ has mean zero under the
model for every smooth f. The statistic is the largest squared mean over a kernel's unit ball. It
multiplies only the scores of different rows, so their independent noise does not bias it. For the
same reason it leaves out the pairs that share a cluster, or lie within the lags.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from sm_latent._numbers import precision, random_key
from sm_latent._progress import counted, showing
from sm_latent.data import RowDependence, Table
from sm_latent.data.units import mean_and_spread
from sm_latent.errors import DataError, warn
from sm_latent.geometry import Columns
from sm_latent.inference.held_out import read_held_out, settled
from sm_latent.inference.stein_features import RandomFeatures
from sm_latent.density import Density

GROUP_ROWS = 2048  # Pairs are taken within groups of at most this many rows.
_TILE = 128
_SIGNS = 1000  # The observed ones, and 999 resamples.
_LEAST_ROWS = _LEAST_RUNS = 10  # Fewer have too few patterns of signs to reach a small p-value.
_SCORE_TOLERANCE = 0.1
_BANDWIDTH = 0.5  # In units of the median distance between rows.
_LEVEL_GAP = 4 / _BANDWIDTH**2  # Two levels are as far apart as those of a standardised fair coin.


@dataclass(frozen=True)
class GoodnessOfFit:
    """The squared kernel Stein discrepancy, and the chance of one as large under the model."""

    statistic: float
    p_value: float
    rows: int


class _Features(NamedTuple):
    """Rows as the kernel sees them. A column is a point in the plane: on a line or on a circle."""

    point: np.ndarray  # (rows, columns, 2)
    tangent: np.ndarray  # h · d point / dx
    drift: np.ndarray  # (rows, columns): h s + dh/dx
    numbers: np.ndarray  # (rows, numeric covariates), scaled like the points.
    codes: np.ndarray  # (rows, covariates with levels)

    def take(self, rows: Any) -> "_Features":
        return _Features(*(part[rows] for part in self))

    def kernel(self) -> Callable[[slice, slice], np.ndarray]:
        """The Stein kernel between two ranges of these rows."""
        return lambda first, second: stein_kernel(self.take(first), self.take(second))


@precision()
def goodness_of_fit(
    density: Density, held_out: Any, seed: int = 0, *, clusters: Any = None, lags: Any = None
) -> GoodnessOfFit:
    """Test whether rows that were not used in fitting come from `density`.

    This is the kernel Stein test of Kanagawa et al. (2023), with a wild bootstrap. It needs no
    normaliser, and so is nearly blind to the weights of well separated modes. The smallest
    p-value is 0.001. Past 2,048 rows, time grows in proportion to their number. With covariates
    the kernel is over x and c together (Jitkrittum et al. 2020), so it tests p(x | c). Discrete
    columns are tested through their neighbours, and spheres and simplices along their surface.

    Args:
        density: A `Fit` or a `Density`.
        held_out: At least 10 rows. They may have missing cells.
        seed: Fixes the random draws.
        clusters: As in `fit`, for the held-out rows. By default, the column that the fit used.
        lags: Likewise.

    >>> from sm_latent import Model
    >>> model = Model.from_log_joint(lambda p, x, z: -((x - p["m"]) ** 2) / 2, {"m": 0.0})
    >>> rows = np.random.default_rng(0).normal(size=200)
    >>> goodness_of_fit(Density(model, {"m": 1.0}, like=rows), rows).p_value
    0.001
    """
    if not isinstance(density, Density):
        raise TypeError(f"`density` must be a Fit or a Density, not {type(density).__name__}.")
    table = read_held_out(density, held_out, clusters, lags)
    table = table.take(np.flatnonzero(~np.isnan(table.rows()).all(1)))
    if len(table) < _LEAST_ROWS:
        raise DataError(f"The test needs at least {_LEAST_ROWS} rows, and has {len(table)}.")
    with showing("goodness_of_fit", density._progress):
        return _test(density, table, seed)


def _test(density: Density, table: Table, seed: int) -> GoodnessOfFit:
    bound = density._bound
    rows, discrete = bound.columns.snap(bound.units.encode(table.rows())), bound.columns.discrete
    scores = np.nan * rows if discrete.all() else density._scores(table, seed, _SCORE_TOLERANCE)
    if not (np.isfinite(scores) | np.isnan(rows) | discrete).all():
        return GoodnessOfFit(np.nan, np.nan, len(rows))  # The scores have warned of it.

    rng = np.random.default_rng(random_key(seed, 2))
    columns = Columns.measure(rows, bound.columns.support)
    features: _Features | RandomFeatures
    if columns.support.kind.any():
        features = RandomFeatures.of(rng, columns, table, rows, scores, density._given(table, seed))
        if not np.isfinite(features.drift).all():
            warn("Some rows have no density under the model, so the test gives NaN.")
            return GoodnessOfFit(np.nan, np.nan, len(rows))
    else:
        features = _features(rng, columns, table, rows, scores)
    groups = np.array_split(rng.permutation(len(rows)), -(-len(rows) // GROUP_ROWS))
    places, reach, blocks = _blocks(settled(table.dependence, features.drift), len(rows))
    bits = rng.integers(256, size=(blocks.max() + 1, _SIGNS // 8), dtype=np.uint8)
    sums, pairs = np.zeros(_SIGNS), 0
    for group in counted(groups, "group"):
        signs = 1 - 2 * np.unpackbits(bits[blocks[group]], axis=1).astype(np.float32)
        signs[:, 0] = 1
        own = _signed_sums(features.take(group).kernel(), places[group], reach, signs)
        sums, pairs = sums + own[0], pairs + own[1]
    if not pairs:
        raise DataError("No two of the rows are independent. Give more of them, or fewer `lags`.")
    # Signs that are all alike give the statistic itself, which rounding must not hide.
    p_value = np.mean(sums >= sums[0] - 1e-5 * np.abs(sums).max())
    return GoodnessOfFit(float(sums[0] / pairs), float(p_value), len(rows))


def _blocks(dependence: RowDependence, count: int) -> tuple[np.ndarray, int, np.ndarray]:
    """Each row's place, the distance past which rows are independent, and the rows' blocks.

    A block shares one random sign. It is a row, a cluster, or a run twice as long as the lags.
    """
    if dependence.keys is None:
        return np.arange(count), 0, np.arange(count)
    if not isinstance(dependence.lags, int):
        codes = np.unique(dependence.keys, return_inverse=True)[1]
        return codes, 0, codes
    runs = max(count // (2 * dependence.lags + 1), _LEAST_RUNS)
    return dependence.keys, dependence.lags, np.arange(count) * runs // count


def boundary_weights(columns: Columns, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """h and dh/dx in each cell, which are zero in the holes."""
    h, slope = columns.weight(rows, xp=np)
    return np.where(np.isnan(rows), 0, h), np.where(np.isnan(rows), 0, slope)


def _features(
    rng: np.random.Generator, columns: Columns, table: Table, rows: np.ndarray, scores: np.ndarray
) -> _Features:
    """Columns of unit size and rows about a bandwidth apart, so that units do not matter."""
    holes, embedded = np.isnan(rows), columns.embed(np.nan_to_num(rows))
    point, tangent = (np.stack([part.real, part.imag], axis=2) for part in embedded)

    present = np.ma.array(point, mask=np.repeat(holes[..., None], 2, 2))
    c, coded = (
        table.covariates(),
        np.array([bool(one.levels) for one in table.layout.given.columns], bool),
    )
    numbers, codes = c[:, ~coded], c[:, coded]
    numbers = np.divide(numbers - mean_and_spread(numbers)[0], mean_and_spread(numbers)[1])
    if c.size:
        present = _without_trend(present, numbers, codes)
    point = (present - np.ma.median(present, axis=0)).filled(0)
    gaps = np.ma.masked_equal(np.linalg.norm(point, axis=2), 0)
    size = np.ma.median(gaps, axis=0).filled(1)
    first, second = point[rng.integers(len(point), size=(2, 4000))] / size[:, None]
    apart = np.sqrt(((first - second) ** 2).sum((1, 2)))
    size = size * (_BANDWIDTH * np.median(apart[apart > 0]) if apart.any() else 1)

    h, slope = boundary_weights(columns, rows)
    drift = size * (h * np.where(holes, 0, scores) + slope)
    planes = slice(2 if np.iscomplexobj(embedded[0]) else 1)
    point, tangent = (point / size[:, None])[..., planes], (h[..., None] * tangent)[..., planes]
    # Rows are typically about as far apart in all their covariates as in x.
    return _Features(
        point, tangent, drift, numbers / np.sqrt(max(c.shape[1], 1)) / _BANDWIDTH, codes
    )


def _without_trend(points: Any, numbers: np.ndarray, codes: np.ndarray) -> Any:
    """Points less their regression on the covariates, so that the bandwidth suits x given c.

    Any shift that depends on c alone leaves the test valid. Few rows get only a few terms.
    """
    design, most = np.column_stack([np.ones(len(numbers)), numbers]), len(numbers) // _LEAST_ROWS
    for column in codes.T:
        if design.shape[1] + len(levels := np.unique(column)) <= min(most, _TILE):
            design = np.column_stack([design, column[:, None] == levels[1:]])
    points = points.copy()
    for column in range(points.shape[1]) if design.shape[1] <= most else ():
        seen = ~np.ma.getmaskarray(points)[:, column, 0]
        own = points.data[seen, column]
        points[seen, column] = own - design[seen] @ np.linalg.lstsq(design[seen], own)[0]
    return points


def _signed_sums(
    between: Callable[[slice, slice], np.ndarray], places: np.ndarray, reach: int, signs: np.ndarray
) -> tuple[np.ndarray, int]:
    """The Stein kernel's sum over independent pairs for each column of signs, and their number."""
    sums, pairs = np.zeros(_SIGNS), 0
    for start in range(0, len(places), _TILE):
        tile, later = slice(start, start + _TILE), slice(start, None)
        paired = np.triu(np.abs(places[tile, None] - places[later]) > reach)
        kernel = paired * between(tile, later)
        size = np.abs(kernel).max() or 1.0
        products = (kernel / size).astype(np.float32) @ signs[later] * signs[tile]
        sums, pairs = sums + size * products.sum(0, float), pairs + int(paired.sum())
    return sums, pairs


def stein_kernel(x: _Features, y: _Features) -> np.ndarray:
    """The Stein operator applied to both arguments of k = (1 + r²)^(-½), for each pair of rows.

    With t the tangents, a the drifts and Δ = point(x) - point(y), it is Σᵢ over the columns of
    k aᵢ(x)aᵢ(y) + k³[aᵢ(x) tᵢ(y)·Δᵢ - aᵢ(y) tᵢ(x)·Δᵢ + tᵢ(x)·tᵢ(y)] - 3k⁵ (tᵢ(x)·Δᵢ)(tᵢ(y)·Δᵢ).
    Covariates only add to r².
    """

    def inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left.reshape(len(left), -1) @ right.reshape(len(right), -1).T

    def factors(one: _Features) -> tuple[np.ndarray, np.ndarray]:
        """p and q such that p(x) · q(y) = t(x) · Δ in each column."""
        along = (one.tangent * one.point).sum(2, keepdims=True)
        return np.dstack([along, -one.tangent]), np.dstack([np.ones_like(along), one.point])

    (px, qx), (py, qy) = factors(x), factors(y)
    norms = (x.point**2).sum((1, 2))[:, None] + (y.point**2).sum((1, 2))
    radii = np.maximum(norms - 2 * inner(x.point, y.point), 0)
    if count := x.numbers.shape[1] + x.codes.shape[1]:
        radii += cdist(x.numbers, y.numbers, "sqeuclidean")
        for first, second in zip(x.codes.T, y.codes.T, strict=True):
            radii += (first[:, None] != second) * _LEVEL_GAP / count
    square = 1 / (1 + radii)
    first = inner(
        np.dstack([x.tangent, -x.drift[..., None] * qx, -px]),
        np.dstack([y.tangent, py, y.drift[..., None] * qy]),
    )
    second = inner(px[..., None] * qx[..., None, :], qy[..., None] * py[..., None, :])
    return np.sqrt(square) * (x.drift @ y.drift.T + square * (first + 3 * square * second))
