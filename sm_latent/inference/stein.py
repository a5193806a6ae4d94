"""A kernel Stein test of fit, with posterior means in place of the score.

The Stein operators of `stein_features` have mean zero under the model for every test function. The
statistic is the largest squared mean over a kernel's unit ball. It multiplies only the scores of
different rows, so their independent noise does not bias it. For the same reason it leaves out the
pairs that share a cluster, or lie within the lags.
"""

from dataclasses import dataclass

import numpy as np

from sm_latent._numbers import precision, random_key
from sm_latent._progress import counted, showing
from sm_latent._types import Lags, PerRow
from sm_latent.data import RowDependence, Table
from sm_latent.density import Density
from sm_latent.errors import DataError, ModelError, warn
from sm_latent.inference.held_out import Rows, read_held_out, settled
from sm_latent.inference.stein_features import SteinKernel

_GROUP_ROWS = 2048  # Pairs are taken within groups of at most this many rows.
_SIGNS = 1000  # The observed ones, and 999 resamples.
_LEAST_BLOCKS = 10  # Fewer have too few patterns of signs to reach a small p-value.
_SCORE_TOLERANCE = 0.1  # A relative error, which adds only 1% to the variance of a score.
_TIED = 1e-5  # Sums in single precision that differ by less than this share are equal.


@dataclass(frozen=True)
class GoodnessOfFit:
    """The squared kernel Stein discrepancy, and the chance of one as large under the model."""

    statistic: float
    p_value: float
    rows: int


@precision()
def goodness_of_fit(
    density: Density, held_out: Rows, seed: int = 0, *, clusters: PerRow = None, lags: Lags = None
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
    density._bound.require_no_atoms("A test by scores")
    bound = density._bound
    if bound.grouped and bound.columns.discrete.any() and not bound.known.normalised:
        raise ModelError(
            "Discrete columns in groups can be tested only if the model is normalised. Use "
            "`total_variation`, or write the response as a `Normalized`."
        )
    table = read_held_out(density, held_out, clusters, lags)
    table = table.expanded(table.sample_size)
    table = table.take(np.flatnonzero(~np.isnan(table.rows()).all(1)))
    if len(table) < _LEAST_BLOCKS:
        raise DataError(f"The test needs at least {_LEAST_BLOCKS} rows, and has {len(table)}.")
    with showing("goodness_of_fit", density._progress):
        return GoodnessOfFit(*_test(density, table, seed), len(table))


def _test(density: Density, table: Table, seed: int) -> tuple[float, float]:
    """The statistic and its p-value."""
    bound, count = density._bound, len(table)
    rows, discrete = bound.encode(table.rows()), bound.columns.discrete
    scores = np.nan * rows if discrete.all() else density._scores(table, seed, _SCORE_TOLERANCE)
    if not (np.isfinite(scores) | np.isnan(rows) | discrete).all():
        return np.nan, np.nan  # The scores have warned of it.
    kernel = SteinKernel(density._given(table, seed), table, rows, scores)
    if not np.isfinite(kernel.drift).all():
        warn("Some rows have no density under the model, so the test gives NaN.")
        return np.nan, np.nan

    rng = np.random.default_rng(random_key(seed, 2))
    places, reach, blocks = _blocks(settled(table.dependence, kernel.drift), count)
    # The wild bootstrap flips the sign of each block at random. A bit for each keeps it small.
    bits = rng.integers(256, size=(blocks.max() + 1, _SIGNS // 8), dtype=np.uint8)
    sums, pairs = np.zeros(_SIGNS), 0
    for group in counted(np.array_split(rng.permutation(count), -(-count // _GROUP_ROWS)), "group"):
        signs = np.float32(1) - 2 * np.unpackbits(bits[blocks[group]], axis=1)
        signs[:, 0] = 1
        signs *= table.dependence.shares(count)[group, None]
        paired = places[group, None] + reach < places[group]  # Each independent pair, once.
        sums += (paired * kernel.among(group, rng) @ signs * signs).sum(0, float)
        pairs += paired.sum()
    if not pairs:
        raise DataError("No two of the rows are independent. Give more of them, or fewer `lags`.")
    # Signs that are all alike give the statistic itself, which rounding must not hide.
    return float(sums[0] / pairs), float(np.mean(sums >= sums[0] - _TIED * np.abs(sums).max()))


def _blocks(dependence: RowDependence, count: int) -> tuple[np.ndarray, int, np.ndarray]:
    """Each row's place, the distance past which rows are independent, and the rows' blocks.

    A block shares one random sign. It is a row, a cluster, or a run twice as long as the lags.
    """
    keys = np.arange(count) if dependence.keys is None else dependence.keys
    if not isinstance(dependence.lags, int):
        codes = np.unique(keys, return_inverse=True)[1]
        return codes, 0, codes
    runs = max(count // (2 * dependence.lags + 1), _LEAST_BLOCKS)
    return keys, dependence.lags, np.arange(count) * runs // count
