"""Whether a density's tails hold far more or far fewer values than those of the data.

A score-matching objective gives little weight to the tails, and so do equally full bins.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from sm_latent.data import RowDependence
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.held_out import settled
from sm_latent.inference.total_variation import Samples

# Findings of which wrong tails are only a symptom.
EXPLAIN_TAILS = "bounded data", "cut data", "separated modes"

_WIDEST = 0.1  # The largest share of the values that is called a tail. Each next one is half of it.
_LEVEL = 0.001  # The chance of a false alarm, over all columns and tails.
_FACTOR = 2.5  # Shares must differ by this factor too, as an estimate's own error moves the tails.


class _Tail(NamedTuple):
    """The shares of rows and of draws in a tail, and the chance of so large a difference."""

    chance: float
    rows: float
    draws: float
    side: str


def tail_findings(bound: BoundModel, samples: Samples, matched: bool = True) -> Iterator[Finding]:
    """From the draws that measured the total variation. An end with a boundary has no tail.

    `matched` says that the fit is by score matching.
    """
    if np.isnan(samples.draws).any():
        return
    table, draws, support = bound.sample, samples.draws, bound.columns.support
    rows = table.rows()
    if bound.layout.given:
        table = samples.table
        rows, draws = _standardised(*map(bound.units.encode, (table.rows(), draws)))
    dependence, found = settled(table.dependence, rows), []
    for column in np.flatnonzero(support.linear):
        seen = np.flatnonzero(~np.isnan(rows[:, column]))
        values = np.append(rows[seen, column], draws[..., column])
        place = (np.argsort(np.argsort(values)) + 0.5) / len(values)
        ends = {"lower": (support.lower, place), "upper": (support.upper, 1 - place)}
        depths = {f"{side} tail": at for side, (end, at) in ends.items() if np.isinf(end[column])}
        if len(depths) == 2:
            depths["tails"] = 2 * np.minimum(place, 1 - place)
        for side, depth in depths.items() if len(seen) > 1 else ():
            found += [
                (one, column) for one in _tails(depth, len(seen), dependence.take(seen), side)
            ]
    far = [
        (one, column)
        for one, column in found
        if one.chance * len(found) < _LEVEL
        and max(one.rows, one.draws) > _FACTOR * min(one.rows, one.draws)
    ]
    if far:
        tail, column = min(far)
        others = len({column for _, column in far}) - 1
        yield Finding(
            "tails",
            f"The model has too {'much' if tail.draws > tail.rows else 'little'} mass in the "
            f"{tail.side} of {bound.layout.describe(column)}"
            f"{f' (and is off in {others} more)' * bool(others)}: a region with {tail.rows:.2%} "
            f"of the rows holds {tail.draws:.2%} of its draws. Do not trust its extreme quantiles. "
            + matched * "Score matching gives the tails little weight, so try Likelihood() first. "
            + 'Choose a model whose tails suit the data, or try transform="log".',
        )


def _standardised(rows: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row and its own draws, by the quartiles of them all, so that both are treated alike."""
    both = np.concatenate([np.where(np.isnan(rows), draws[0], rows)[None], draws[1:]])
    low, middle, high = np.quantile(both, [0.25, 0.5, 0.75], axis=0)
    spread = np.where(high > low, high - low, 1)
    return (rows - middle) / spread, ((draws[1:] - middle) / spread)


def _tails(depth: np.ndarray, count: int, dependence: RowDependence, side: str) -> Iterator[_Tail]:
    """`depth` is the share of all values that lie further out, for `count` rows and then draws."""
    own, drawn = np.split(depth, [count])
    ranks = np.argsort(np.argsort(own))
    for share in _WIDEST / 2 ** np.arange(np.log2(_WIDEST * len(depth))):
        rows, draws = np.count_nonzero(own < share), np.count_nonzero(drawn < share)
        # Rows that come in bursts count for less. They are measured in a tail of the size that
        # the model expects, if that is larger, as a tail that the bursts missed shows none.
        outer = 1.0 * (ranks <= max(rows - 1, draws * count / len(drawn)))
        inflation = np.fmax(dependence.variance(outer) / (count * outer.var(ddof=1) or np.nan), 1)
        worth, expected = rows / inflation, count / (count + inflation * len(drawn))
        many = betainc(worth, draws + 1, expected) if rows else 1  # Binomial tails.
        few = betainc(draws, worth + 1, 1 - expected) if draws else 1
        yield _Tail(2 * min(many, few), rows / count, draws / len(drawn), side)
