"""Rows on their way from one density to another."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from sm_latent.data import Layout, read_table
from sm_latent.density import Density
from sm_latent.errors import DataError, ModelError
from sm_latent.inference.held_out import Rows
from sm_latent.inference.total_variation import CONDITIONAL_ROWS

_DRAWS = 40_000  # Behind a density's contours. Fewer make the outermost one ragged.


def labelled(density: Density, rows: np.ndarray) -> np.ndarray | pd.DataFrame:
    """`rows` under the labels of `density`, if it has any, so that columns are matched by name."""
    labels = density._bound.layout.labels
    return rows if labels is None else pd.DataFrame(rows.reshape(len(rows), -1), columns=labels)


def draws_like(learned: Density, source: Density, count: int, seed: int) -> np.ndarray:
    """Flat draws from `source`, in the order of the modelled columns of `learned`."""
    draws = source._draw(count, seed).told().draws.reshape(count, *source._bound.layout.shape)
    layout = learned._bound.layout
    plain = Layout(layout.shape, layout.labels)
    return read_table(labelled(source, draws), plain, missing=True).rows()


def named_sources(learned: Density, true: Density | Rows | None) -> dict[str, Density | Rows]:
    """What a plot of contours shows, by its label in the legend."""
    if not isinstance(learned, Density):
        raise ModelError(f"`learned` must be a Fit or a Density, not {type(learned).__name__}.")
    if true is None:
        return {"learned": learned}
    return {"true" if isinstance(true, Density) else "data": true, "learned": learned}


def column_places(layout: Layout, columns: Sequence[Hashable], count: int) -> list[int] | None:
    """The places of columns given by label or by position, if they are `count` different ones."""
    known: dict[Hashable, int] = {i: i for i in range(layout.width)}
    known |= {label: i for i, label in enumerate(layout.labels or ())}
    places = [known[column] for column in columns if column in known]
    return places if len(columns) == len(set(places)) == count else None


def complete_rows(
    learned: Density, sources: dict[str, Density | Rows], columns: list[int], seed: int
) -> dict[str, np.ndarray]:
    """Some columns of rows from each source, with angles on the turn that `learned` uses."""
    bound, found = learned._bound, {}
    for name, source in sources.items():
        if not isinstance(source, Density):
            bound.require_no_atoms("A plot of draws beside rows", hurdles=False)
            rows = bound.read(source, missing=True).rows()
        elif bound.layout.given and "data" in sources:
            table = bound.read_covariates(sources["data"]).subset(CONDITIONAL_ROWS)
            rows = np.concatenate(
                learned._replicate(table, -(-_DRAWS // len(table)), seed).told().draws
            )
        else:
            rows = draws_like(learned, source, _DRAWS, seed)
        rows = bound.units.turn(rows)[:, columns]
        found[name] = rows[~np.isnan(rows).any(axis=1)]
        if len(found[name]) < 2:
            raise DataError("Contours need rows in which the columns are present, or valid draws.")
    return found
