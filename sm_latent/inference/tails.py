"""Whether a density's tails hold far more or far fewer values than those of the data.

A score-matching objective gives little weight to the tails, and so do equally full bins.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import betainc

from sm_latent.data import RowDependence
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import FALSE_ALARMS
from sm_latent.inference.held_out import settled
from sm_latent.inference.total_variation import Samples

# Findings of which wrong tails are only a symptom.
EXPLAIN_TAILS = "bounded data", "cut data", "separated modes"

_TAIL = 0.1  # The largest share of the values that is called a tail. Each next one is half of it.
_FACTOR = 2.5  # Shares must differ by this factor too, as an estimate's own error moves the tails.


class _Tail(NamedTuple):
    """The shares of rows and of draws in a tail, and the chance of so large a difference."""

    chance: float
    rows: float
    draws: float
    side: str
    column: int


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
    for column in np.flatnonzero(support.linear & (np.isfinite(rows).sum(0) > 1)).tolist():
        seen = np.flatnonzero(~np.isnan(rows[:, column]))
        values = np.append(rows[seen, column], draws[..., column])
        place = (values.argsort().argsort() + 0.5) / len(values)
        below, above = np.isinf([support.lower[column], support.upper[column]])
        for side, depth, exists in (
            ("lower tail", place, below),
            ("upper tail", 1 - place, above),
            ("tails", 1 - abs(2 * place - 1), below and above),
        ):
            if exists:
                shares = _shares(depth[: len(seen)], depth[len(seen) :], dependence.take(seen))
                found += [_Tail(*one, side, column) for one in shares]
    far = [
        one
        for one in found
        if one.chance * len(found) < FALSE_ALARMS
        and max(one.rows, one.draws) > _FACTOR * min(one.rows, one.draws)
    ]
    if far:
        tail, others = min(far), len({one.column for one in far}) - 1
        yield Finding(
            "tails",
            f"The model has too {'much' if tail.draws > tail.rows else 'little'} mass in the "
            f"{tail.side} of {bound.layout.describe(tail.column)}"
            f"{f' (and is off in {others} more)' * bool(others)}: a region with {tail.rows:.2%} "
            f"of the rows holds {tail.draws:.2%} of its draws. Do not trust its extreme quantiles. "
            + matched * "Score matching gives the tails little weight, so try Likelihood() first. "
            + "Choose a model whose tails suit the data.",
        )


def _standardised(rows: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row and its own draws, by the quartiles of them all, so that both are treated alike."""
    both = np.concatenate([np.where(np.isnan(rows), draws[0], rows)[None], draws[1:]])
    middle, spread = np.median(both, axis=0), scipy.stats.iqr(both, axis=0)
    spread[spread == 0] = 1
    return (rows - middle) / spread, (draws[1:] - middle) / spread


def _shares(
    own: np.ndarray, drawn: np.ndarray, dependence: RowDependence
) -> Iterator[tuple[float, float, float]]:
    """The numbers of a `_Tail`, for ever narrower ones.

    For each row and each draw, `own` and `drawn` hold the share of all values that lie further out.
    """
    count, ranks = len(own), own.argsort().argsort()
    for share in _TAIL / 2 ** np.arange(np.log2(_TAIL * (count + len(drawn)))):
        rows, draws = dependence.shares(count) @ (own < share), np.sum(drawn < share)
        # Rows that come in bursts count for less. They are measured in a tail of the size that
        # the model expects, if that is larger, as a tail that the bursts missed shows none.
        outer = 1.0 * (ranks <= max(rows - 1, draws * count / len(drawn)))
        inflation = np.fmax(dependence.variance(outer) / (count * outer.var(ddof=1) or np.nan), 1)
        worth, expected = rows / inflation, count / (count + inflation * len(drawn))
        many = betainc(worth, draws + 1, expected) if rows else 1  # Binomial tails.
        few = betainc(draws, worth + 1, 1 - expected) if draws else 1
        yield 2 * min(many, few), rows / count, draws / len(drawn)
