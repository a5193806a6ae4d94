"""Rows by which a density is judged, and which of them may depend on each other."""

import numpy as np
import scipy

from sm_latent._types import Data, Lags, PerRow
from sm_latent.data import RowDependence, Table, dependence_like, read_table
from sm_latent.density import Density
from sm_latent.errors import warn

Rows = Data | Table


def read_held_out(
    density: Density, data: Rows, clusters: PerRow = None, lags: Lags = None
) -> Table:
    """By default the rows depend on each other as those of the fit did."""
    bound = density._bound
    options, fitted = dependence_like(data, bound.sample), bound.sample.dependence
    if not (default := clusters is None and lags is None):
        options |= {"clusters": clusters, "lags": lags}
    table = bound.check(read_table(data, bound.layout, missing=True, **options))
    if default and fitted.clustered and table.dependence.independent:
        warn(
            "The fit's rows were in clusters, and these rows have no cluster labels, so they are "
            "taken as independent. Keep the labels in a column, named by `clusters=`."
        )
    for argument in sorted({*fitted.columns, *["weights"] * fitted.weighted} - {"clusters"}):
        if argument not in options and not isinstance(data, Table):
            warn(
                f"The fit had {argument}, and these rows have none, so they all count alike. Keep "
                f"the {argument} in a column of both tables, named by `{argument}=`."
            )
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
