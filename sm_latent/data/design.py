"""Reading how the rows were collected: their clusters or lags, weights and frequencies."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from sm_latent._types import Lags, PerRow
from sm_latent.data.covariates import find_column, is_one_column
from sm_latent.data.dependence import RowDependence
from sm_latent.data.frames import as_pandas, numbers
from sm_latent.errors import DataError, ModelError


class Design(NamedTuple):
    """These arguments of `fit`."""

    clusters: PerRow = None
    lags: Lags = None
    weights: PerRow = None
    frequencies: PerRow = None


def read_design(frame: pd.DataFrame, labelled: bool, design: Design) -> RowDependence:
    found, columns = {}, dict[str, Hashable]()
    for argument in ("clusters", "weights", "frequencies"):
        if (given := getattr(design, argument)) is not None:
            values, column = _per_row(frame, labelled, given, argument)
            columns |= {} if column is None else {argument: column}
            found[argument] = (_keys if argument == "clusters" else _amounts)(values, argument)
    dependence = RowDependence(found.pop("clusters", None), None, columns, **found)
    if design.lags is None:
        return dependence
    if dependence.clustered:
        raise ModelError(
            "Give `clusters` or `lags`, not both, and no `lags` with `groups`. Clusters allow for "
            "any dependence within them, so several independent series need only `clusters`."
        )
    if dependence.counted:
        raise ModelError("With `lags`, each row is one time, so it can have no `frequencies`.")
    return replace(dependence, keys=np.arange(len(frame)), lags=_lags(frame.index, design.lags))


def _lags(times: pd.Index, lags: int | str) -> Lags:
    if isinstance(times, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex) and not (
        times.is_monotonic_increasing or times.is_monotonic_decreasing
    ):
        raise DataError(
            "`lags` takes the rows as one series in the table's order, but the times in its index "
            "are out of order. Use `data.sort_index()` or, for several series, `clusters`. If the "
            "order is right, use `data.reset_index(drop=True)`."
        )
    if pd.api.types.is_integer(lags) and int(lags) >= 0:
        return int(lags)
    if str(lags) != "auto":
        raise ModelError(f'`lags` must be "auto" or a whole number of at least 0, not {lags!r}.')
    return "auto"


def _per_row(
    frame: pd.DataFrame, labelled: bool, given: PerRow, argument: str
) -> tuple[pd.Series, Hashable]:
    """An argument's value for each row, and the column that holds those, if one does."""
    values, header, column = as_pandas(given), frame.columns.tolist(), None
    if is_one_column(values, header):
        column = find_column(values, header, labelled, argument)
        return frame[column], column
    if np.shape(values) == (len(frame), 1):
        values = pd.DataFrame(values).iloc[:, 0]
    if getattr(values, "ndim", 1) != 1 or len(values) != len(frame):
        raise DataError(
            f"`{argument}` must be the label of one column, or hold a value for each of the "
            f"{len(frame):,} rows, but has the shape {np.shape(values)}."
            + " To cluster by several columns together, pass `data.groupby(columns).ngroup()`."
            * (argument == "clusters")
        )
    values = pd.Series(values if np.ndim(values) == 1 else list(values))
    if labelled:
        indexed = isinstance(given, pd.Series) and values.index.is_unique
        if indexed and frame.index.isin(values.index).all():  # Rows are matched as pandas would.
            values = values.loc[frame.index]
        if values.name in header and frame[values.name].equals(values):
            column = values.name  # As in clusters=data["day"]. It is not to be modelled.
    return values.set_axis(frame.index), column


def _keys(labels: pd.Series, argument: str) -> np.ndarray:
    codes, distinct = pd.factorize(labels)
    for row in labels.index[codes < 0]:
        raise DataError(
            f"`{argument}` or `groups` has no label for row {row}. Drop such rows, or give each a "
            "label of its own."
        )
    # A hash of the label means the same in every process.
    return pd.util.hash_array(np.array(list(map(str, distinct)), object)).view(np.int64)[codes]


def _amounts(given: pd.Series, argument: str) -> np.ndarray:
    values, whole = numbers(given.name or argument, given), argument == "frequencies"
    valid = np.isfinite(values) & (values >= 0) & ((values == values.round()) | (not whole))
    for row in np.flatnonzero(~valid):
        raise DataError(
            f"In row {given.index[row]}, `{argument}` is {values[row]:g}. It must be a "
            f"{'whole' if whole else 'finite'} number of at least 0, where 0 leaves the row out."
            + " For sampling weights, use `weights=`."
            * whole
        )
    if not values.any():
        raise DataError(f"`{argument}` is 0 in every row, which leaves none.")
    return values
