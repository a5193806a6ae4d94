"""Rows on their way from one density to another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sm_latent.data import Layout, read_table
from sm_latent.errors import DataError, ModelError
from sm_latent.inference.total_variation import CONDITIONAL_ROWS
from sm_latent.density import Density

_DRAWS = 40_000


def labelled(density: Density, rows: np.ndarray) -> Any:
    """`rows` under the labels of `density`, if it has any, so that columns are matched by name."""
    labels = density._bound.layout.labels
    return rows if labels is None else pd.DataFrame(rows.reshape(len(rows), -1), columns=labels)


def draws_like(learned: Density, source: Density, count: int, seed: int) -> np.ndarray:
    """Flat draws from `source`, in the order of the modelled columns of `learned`."""
    layout, draws = (
        learned._bound.layout,
        labelled(
            source,
            source._draw(count, seed).told().draws.reshape(count, *source._bound.layout.shape),
        ),
    )
    return read_table(draws, Layout(layout.shape, layout.labels), missing=True).rows()


def named_sources(learned: Any, true: Any, masses: Sequence[float]) -> dict[str, Any]:
    """What a plot of contours shows, by its label in the legend, once its arguments are checked."""
    if not isinstance(learned, Density):
        raise ModelError(f"`learned` must be a Fit or a Density, not {type(learned).__name__}.")
    if not (len(masses) and all(0 < mass < 1 for mass in masses)):
        raise ModelError(f"`masses` must lie between 0 and 1, not {masses!r}.")
    sources = {"learned": learned}
    if true is not None:
        sources = {"true" if isinstance(true, Density) else "data": true} | sources
    return sources


def complete_rows(
    learned: Density, source: Any, true: Any, columns: list[int], seed: int
) -> np.ndarray:
    """Some columns of rows from `source`, with angles on the turn that `learned` uses."""
    bound = learned._bound
    if not isinstance(source, Density):
        rows = bound.read(source, missing=True).rows()
    elif bound.layout.given and not (true is None or isinstance(true, Density)):
        table = bound.read_covariates(true).subset(CONDITIONAL_ROWS)
        rows = learned._replicate(table, -(-_DRAWS // len(table)), seed).told().draws
    else:
        rows = draws_like(learned, source, _DRAWS, seed)
    rows = bound.units.turn(rows.reshape(-1, bound.layout.width))[:, columns]
    rows = rows[~np.isnan(rows).any(axis=1)]
    if len(rows) < 2:
        raise DataError("Contours need rows in which the columns are present, or valid draws.")
    return rows
