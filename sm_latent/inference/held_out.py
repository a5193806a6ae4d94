"""Rows by which a density is judged, and which of them may depend on each other."""

from typing import Any

import numpy as np

from sm_latent.data import RowDependence, Table
from sm_latent.errors import warn
from sm_latent.density import Density
from sm_latent.density.tempering import standard_ranks


def read_held_out(density: Density, data: Any, clusters: Any = None, lags: Any = None) -> Table:
    """By default the rows depend on each other as those of the fit did."""
    table = density._bound.read_dependent(data, clusters, lags)
    table.dependence.require_two_blocks()
    for finding in table.dependence.findings():
        warn(f"Among the held-out rows: {finding.message}")
    return table


def settled(dependence: RowDependence, values: np.ndarray) -> RowDependence:
    """With automatic lags chosen by how long the level and the spread of `values` persist."""
    if dependence.lags != "auto":
        return dependence
    ranks = np.where(np.isnan(values), 0, standard_ranks(values))
    return dependence.settled(np.hstack([ranks, ranks**2]))
