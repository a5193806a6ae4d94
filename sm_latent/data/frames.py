"""Data frames of any library as pandas frames, and their columns as numbers."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from sm_latent.errors import DataError

_SHOWN = 20  # The most labels or levels in one message.


def as_pandas(data: Any) -> Any:
    """A pandas frame or series if `data` has labels, and otherwise `data` itself."""
    if isinstance(data, pd.DataFrame | pd.Series | np.ndarray):
        return pd.DataFrame(data) if isinstance(data, np.ndarray) and data.dtype.names else data
    if isinstance(data, Mapping):
        return pd.DataFrame(data)
    match nw.from_native(data, pass_through=True, allow_series=True):
        case nw.LazyFrame():
            raise DataError("The data are a lazy frame. Collect it first.")
        case nw.DataFrame() as frame:
            return pd.DataFrame({name: _series(frame[name]) for name in frame.columns})
        case nw.Series() as series:
            return _series(series).rename(series.name or None)
    return data


def like_native(frame: pd.DataFrame, data: Any) -> Any:
    """`data` with the columns of `frame`, if it is a frame or series of another library."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return frame
    match nw.from_native(data, pass_through=True, allow_series=True):
        case nw.DataFrame() as own:
            columns = (
                nw.new_series(name, column.to_numpy(), backend=own.implementation)
                for name, column in frame.items()
            )
            return own.with_columns(*columns).to_native()
        case nw.Series() as own:
            values = frame.to_numpy().ravel()
            return nw.new_series(own.name, values, backend=own.implementation).to_native()
    return frame


def _series(series: Any) -> pd.Series:
    if series.dtype.is_integer() or series.dtype.is_float():
        return pd.Series(series.to_numpy())
    values = pd.Series(series.to_list(), dtype=object)
    # The order of a Polars `Categorical` is an accident of what the process has read before.
    if series.dtype == nw.Enum or (
        series.dtype == nw.Categorical and not series.implementation.is_polars()
    ):
        return values.astype(pd.CategoricalDtype(series.cat.get_categories().to_list()))
    return values


def check_header(frame: pd.DataFrame) -> None:
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"More than one column is called {twice!r}. Give each its own name.")
    if len(frame.columns) == 1:
        for separator in {";", "\t"}.intersection(str(frame.columns[0])):
            raise DataError(
                f"The data have one column, {frame.columns[0]!r}, so the file was probably split "
                f'at the wrong mark. Read it with sep={separator!r}, and perhaps decimal=",". '
                "If that is the column's true name, rename it."
            )


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def numbers(label: Hashable, column: pd.Series) -> np.ndarray:
    """A column in double precision, with NaN where it is missing."""
    if str(label).startswith("Unnamed: "):
        raise DataError(
            f"Column {label!r} has no header, so it is probably a saved index or a trailing "
            "separator. Drop it, read the file with index_col=0, or give it a name."
        )
    if column.dtype.kind not in "biuf":
        present = column.dropna().astype(object)
        if pd.api.types.infer_dtype(present) != "boolean":
            unreadable = present[pd.to_numeric(present.astype(str), errors="coerce").isna()]
            text = present[[isinstance(value, str | bytes) for value in present]]
            for row, value in [*unreadable.head(1).items(), *text.head(1).items()]:
                raise DataError(
                    f"Column {label!r} holds {value!r} in row {row}, which is not a number. Leave "
                    "the column out, name it in `given=` if it is text to condition on, or convert "
                    "it: see `sep`, `decimal`, `thousands` and `na_values` in pandas.read_csv."
                )
        column = pd.to_numeric(column.astype(object))
    return column.to_numpy(np.float64, na_value=np.nan)


def abridged(values: Sequence[Any]) -> str:
    more = f" and {len(values) - _SHOWN} more" if len(values) > _SHOWN else ""
    return f"{list(values[:_SHOWN])}{more}"
