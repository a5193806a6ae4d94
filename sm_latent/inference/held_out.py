"""Rows by which a density is judged, and which of them may depend on each other."""

from collections.abc import Hashable
from typing import Literal

import numpy as np
import scipy
from numpy.typing import ArrayLike

from sm_latent.data import RowDependence, Table
from sm_latent.density import Density
from sm_latent.errors import warn

Rows = ArrayLike | Table  # The tables of pandas, Polars and Arrow are all array-like.
Clusters = Hashable | ArrayLike  # A column's name, a label for each row, or None.
Lags = int | Literal["auto"] | None


def read_held_out(
    density: Density, data: Rows, clusters: Clusters = None, lags: Lags = None
) -> Table:
    """By default the rows depend on each other as those of the fit did."""
    table = density._bound.read_dependent(data, clusters, lags)
    table.dependence.require_two_blocks()
    for finding in table.dependence.findings():
        warn(f"Among the held-out rows: {finding.message}")
    return table


def centred_ranks(values: np.ndarray) -> np.ndarray:
    """Each column's ranks, spread from -½ to ½. Ties share theirs, and a hole gets 0."""
    ranks = scipy.stats.rankdata(values, axis=0, nan_policy="omit") - 0.5
    return np.nan_to_num(ranks / np.isfinite(ranks).sum(0) - 0.5)


def settled(dependence: RowDependence, values: np.ndarray) -> RowDependence:
    """With automatic lags chosen by how long the level and the spread of `values` persist.

    Ranks keep a few outliers from hiding either.
    """
    if dependence.lags != "auto":
        return dependence
    ranks = centred_ranks(values)
    return dependence.settled(np.hstack([ranks, ranks**2]))
