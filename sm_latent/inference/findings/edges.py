"""Columns whose density ends abruptly where the model's support goes on."""

from collections.abc import Iterator

import numpy as np

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import some
from sm_latent.inference.findings.cliffs import LEAST_ROWS, find_cliff, is_own_edge

_BIAS = 0.25  # In standard errors, roughly. A cut that causes less is not reported.
# The density is measured over the outermost rows, its *tip*, and over a wider *side*. These are
# their shares. With 100 rows the tip still holds a few, and a side ends well short of a quartile.
_TIP, _SIDE = 0.03, 0.15
_MIDDLE = np.linspace(0.25, 0.75, 6)  # Quantiles that cut the middle half into equal stretches.
_MARGIN = 2.5  # The standard errors by which a side's density must be too high.
# A density counts as fading if it falls below this share of another. In 500 Gaussian rows, a side
# has a fifth of the middle's density, and a tip has a fifth of that of the rest of its side.
_FADED = 0.4
# Draws spill over the data's range if this share lies beyond it, on top of so many rows' worth.
# A true model puts about one row's worth there, and eight only once in e⁸ tables.
_SPILLED_SHARE, _SPILLED_ROWS = 0.005, 8


def hard_edges(bound: BoundModel, rows: np.ndarray, height: float = 1.0) -> Iterator[Finding]:
    """Unbounded sides with a cliff above `height` times the density's central level."""
    edges = [
        name
        for name, _, values, limit, table in _ends(bound, rows)
        if np.isinf(limit) and _is_piled(values, height) and is_own_edge(values, table)
    ]
    if edges:
        yield Finding(
            "bounded data",
            f"The data pile up at an edge ({some(edges)}), but the model's support goes on past "
            "it. If no value could lie beyond, declare that boundary with `support=`.",
        )


def low_edges(bound: BoundModel, rows: np.ndarray, draws: np.ndarray) -> Iterator[Finding]:
    """Cliffs too low to be sure of from the data alone, which count if the model spills over."""
    beyond = np.stack([draws < np.nanmin(rows, axis=0), draws > np.nanmax(rows, axis=0)]).mean(1)
    allowed = _SPILLED_SHARE + _SPILLED_ROWS / np.isfinite(rows).sum(0)
    if np.isnan(draws).any() or (beyond > allowed).any():
        yield from hard_edges(bound, rows, _FADED)


def cut_data(bound: BoundModel, rows: np.ndarray) -> Iterator[Finding]:
    """Bounded sides with a cliff well inside the bound."""
    cuts = []
    for name, column, values, limit, table in _ends(bound, rows):
        gap = values.min() - limit
        if not 0 < gap < np.inf or not (cliff := find_cliff(values, limit)):
            continue
        # Score matching leaves out a term there, which is its weight times the density.
        reach = bound.columns.reach[column]
        density = cliff.rows / len(values) / cliff.width
        bias = gap**2 / (gap**2 + reach**2) * density * reach * np.sqrt(len(values))
        if bias > _BIAS and is_own_edge(values, table):
            extreme = table.rows()[values.argmin(), column]
            cuts.append(f"{name}, {extreme:.4g}")
    if cuts:
        yield Finding(
            "cut data",
            f"The data stop abruptly well inside the declared support ({some(cuts)}). "
            "If they were cut there, declare that bound with `support=`: the "
            "model needs no other change.",
        )


def _ends(bound: BoundModel, rows: np.ndarray) -> Iterator[tuple]:
    """Both ends of each column that lies on a line and has enough values.

    For each it gives a name, the column, the values and the support's limit, with the sign that
    makes this end the lower one, and the table of the rows that have those values.
    """
    support = bound.columns.support
    for column in np.flatnonzero(support.linear).tolist():
        seen = np.flatnonzero(~np.isnan(rows[:, column]))
        for sign, limits, word in ((1, support.lower, "lowest"), (-1, support.upper, "highest")):
            if len(seen) >= LEAST_ROWS:
                name = f"the {word} value of {bound.layout.describe(column)}"
                values, table = sign * rows[seen, column], bound.sample.take(seen)
                yield name, column, values, sign * limits[column], table


def _is_piled(values: np.ndarray, height: float) -> bool:
    """Whether the density stays above `height` times its central level, up to the lowest value.

    Unlike `find_cliff`, this asks how high the edge is, and so needs fewer rows. It compares
    sparsities, the width for each share of the rows, which stay finite where values are tied.
    """
    least, tip_end, side_end, *middle = np.quantile(values, [0, _TIP, _SIDE, *_MIDDLE])
    tip, side = (tip_end - least) / _TIP, (side_end - least) / _SIDE
    rest = (side_end - tip_end) / (_SIDE - _TIP)
    stretches = np.diff(middle) / np.diff(_MIDDLE)
    central = stretches.clip(max=2 * np.median(stretches)).mean()  # But for a gap between modes.
    most = central / height / (1 + _MARGIN / np.sqrt(_SIDE * len(values)))
    return side <= most and tip <= 2 * most and _FADED * tip <= rest
