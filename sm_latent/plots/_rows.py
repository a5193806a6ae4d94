"""Rows on their way from one density to another."""

from typing import Any

import numpy as np
import pandas as pd

from sm_latent.data import Layout, read_table
from sm_latent.sampling import Density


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
