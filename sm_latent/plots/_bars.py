"""The total variation between samples, beside its floor."""

from collections.abc import Hashable, Mapping
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from sm_latent._numbers import precision
from sm_latent.density import Density
from sm_latent.errors import DataError, ModelError, require_count
from sm_latent.inference.held_out import Rows
from sm_latent.inference.total_variation import total_variation as distance
from sm_latent.plots._rows import draws_like
from sm_latent.plots._style import BLUE, GREEN, MARGIN, VERBATIM, axes

_ROWS = 2000  # In each sample, by default.
_BAR = 0.4  # The width of a bar, where pairs of them are 1 apart.


@precision()
def repeated_distances(
    learned: Density,
    true: Density | Rows,
    *,
    rows: int | None = None,
    repeats: int = 10,
    kind: Literal["l1", "sup"] = "l1",
    seed: int = 0,
) -> pd.DataFrame:
    """The total variation from a true sample to another (`true`) and to a `learned` one.

    Each repeat takes its two true samples afresh from one pool, so the repeats overlap.

    Args:
        learned: A `Fit` or a `Density`.
        true: A `Density`, or held-out data.
        rows: The size of each sample: 2,000 by default, and at most half of the data.
        repeats: The number of rows in the result.
        kind: As in `total_variation`.
        seed: Fixes the random draws.
    """
    require_count("repeats", repeats)
    require_count("rows", 2 if rows is None else rows, 2)
    rng, bound = np.random.default_rng(seed), learned._bound
    if any(one._bound.layout.given for one in (learned, true) if isinstance(one, Density)):
        raise ModelError(
            "These distances are between whole samples, and would ignore the covariates. Use "
            "`Fit.total_variation(held_out)` or `compare`, which draw at each row's own."
        )
    if isinstance(true, Density):
        pool = draws_like(learned, true, 2 * (rows or _ROWS) * repeats, 2 * seed)
    else:
        pool = bound.read(true).rows()
    rows = rows or min(_ROWS, max(len(pool) // 2, 2))
    if 2 * rows > len(pool):
        raise DataError(f"Two samples of {rows} rows need more than the {len(pool)} given.")
    pairs = [bound.units.turn(rng.choice(pool, (2, rows), False)) for _ in range(repeats)]
    draws = rng.permutation(learned.sample(rows * repeats, seed=2 * seed + 1))
    if np.isnan(draws).any():
        raise ModelError("The learned density could not be sampled, so it has no distance.")
    distances = [
        [distance(first, other, kind=kind) for other in (second, drawn)]
        for (first, second), drawn in zip(pairs, draws.reshape(repeats, rows, -1), strict=True)
    ]
    return pd.DataFrame(distances, columns=["true", "learned"])


def total_variation(
    distances: pd.DataFrame | Mapping[Hashable, pd.DataFrame], *, ax: Axes | None = None
) -> Axes:
    """Bars of true against true beside true against learned, with ± one standard deviation.

    Args:
        distances: A result of `repeated_distances`, or a dict with one for each pair of bars.
        ax: The axes to draw on. By default, those of a new figure.
    """
    cases = {"": distances} if isinstance(distances, pd.DataFrame) else dict(distances)
    for name, case in cases.items():
        if not (isinstance(case, pd.DataFrame) and {"true", "learned"} <= set(case.columns)):
            raise DataError(f"Case {name!r} must be a DataFrame as from `repeated_distances`.")
    ax, places = axes(ax), np.arange(len(cases))
    for width, side, colour in ((-_BAR, "true", BLUE), (_BAR, "learned", GREEN)):
        means, spreads = np.transpose([(c[side].mean(), c[side].std()) for c in cases.values()])
        label = f"true against {side}"
        ax.bar(
            places, means, width, align="edge", yerr=spreads, capsize=3, color=colour, label=label
        )
    ax.set_xticks(places, list(map(str, cases)), **VERBATIM)
    ax.set_ylabel("total variation")
    ax.margins(y=2 * MARGIN)
    ax.legend(frameon=False)
    return ax
