"""Data frames of any library as pandas frames, and their columns as numbers."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from sm_latent._types import Data
from sm_latent.errors import DataError

_SHOWN = 20  # The most labels or levels in one message.


def as_pandas(data: object) -> Any:
    """A pandas frame or series if `data` has labels, and otherwise `data` itself."""
    if isinstance(data, pd.Series):
        return _with_categories(data)
    if isinstance(data, pd.DataFrame):
        coded = any(isinstance(one, pd.ArrowDtype) for one in data.dtypes)
        return data.apply(_with_categories) if coded else data
    if isinstance(data, Mapping):
        return pd.DataFrame(data)
    match _wrapped(data):
        case nw.LazyFrame():
            raise DataError("The data are a lazy frame. Collect it first.")
        case nw.DataFrame() as frame:
            return pd.DataFrame({name: _series(frame[name]) for name in frame.columns})
        case nw.Series() as series:
            return _series(series).rename(series.name or None)
    return data


def _wrapped(data: object) -> Any:
    """Narwhals' view of it, if there is one. It knows Arrow's tables, but not their batches."""
    found = nw.from_native(data, pass_through=True, allow_series=True)
    batch = found is data and hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema")
    return nw.from_arrow(data, backend="pyarrow") if batch else found  # type: ignore[arg-type]


def _with_categories(column: pd.Series) -> pd.Series:
    """An Arrow dictionary as pandas' own categories."""
    if not hasattr(getattr(column.dtype, "pyarrow_dtype", None), "index_type"):
        return column
    return column.array.__arrow_array__().to_pandas().set_axis(column.index).rename(column.name)


def as_array(data: Data) -> np.ndarray:
    """Data without labels, as an array with at least one axis."""
    if np.ma.isMaskedArray(data):
        raise DataError(
            "The data are a masked array. Mark the missing cells with NaN instead, as in "
            "`data.astype(float).filled(np.nan)`."
        )
    try:
        cells = np.asarray(data)
    except ValueError as error:
        raise DataError(f"The data's rows differ in length: {error}") from error
    if cells.dtype.names:
        raise DataError("The data are a structured array. Pass `pandas.DataFrame(data)`.")
    if not cells.ndim:
        raise DataError(f"The data must be an array or a DataFrame of rows, not {data!r}.")
    # NumPy turns a list that mixes text and numbers into text.
    return np.asarray(data, object) if cells.dtype.kind in "SU" else cells


def like_native(frame: pd.DataFrame, data: Data, whole: Collection[Hashable]) -> Data:
    """A frame or series of another library, with the columns of `frame` in place of its own.

    Each keeps its type, but that whole numbers become floats unless their label is among `whole`.
    """
    own = _wrapped(data)

    def column(old: nw.Series, new: pd.Series) -> nw.Series:
        values = new.astype(object).where(new.notna(), None).tolist()
        found = nw.new_series(old.name, values, backend=own.implementation)
        kept = old.dtype.is_float() or old.dtype in (nw.Enum, nw.Categorical) or new.name in whole
        return found.cast(old.dtype) if kept else found

    if isinstance(own, nw.Series):
        return column(own, frame.iloc[:, 0]).to_native() if frame.shape[1] else data
    return own.with_columns(*(column(own[name], new) for name, new in frame.items())).to_native()


def _series(series: nw.Series) -> pd.Series:
    if series.dtype.is_integer() or series.dtype.is_float():
        return pd.Series(series.to_numpy())
    values = pd.Series(series.to_list(), dtype=object)
    # The order of a Polars `Categorical` is an accident of what the process has read before.
    if series.dtype == nw.Enum or (
        series.dtype == nw.Categorical and not series.implementation.is_polars()
    ):
        levels = series.cat.get_categories().to_list()
        return values.astype(pd.CategoricalDtype(levels, nw.is_ordered_categorical(series)))
    return values


def check_header(frame: pd.DataFrame) -> None:
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"More than one column is called {twice!r}. Give each its own name.")
    for separator in ";\t":
        if len(frame.columns) == 1 and separator in str(frame.columns[0]):
            raise DataError(
                f"The data have one column, {frame.columns[0]!r}, so the file was probably split "
                f'at the wrong mark. Read it with sep={separator!r}, and perhaps decimal=",". '
                "If that is the column's true name, rename it."
            )


def is_unnamed(label: Hashable) -> bool:
    """Whether pandas, Polars or Arrow made this label up, as for an index that was saved."""
    return label == "" or str(label).startswith(("Unnamed: ", "__index_level_"))


def is_ordered(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) and bool(column.dtype.ordered)


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def numbers(label: Hashable, column: pd.Series) -> np.ndarray:
    """A column in double precision, with NaN where it is missing."""
    if is_unnamed(label):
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
                    "the column out, name it in `given=` or `clusters=`, or convert "
                    "it: see `sep`, `decimal`, `thousands` and `na_values` in pandas.read_csv."
                )
        column = pd.to_numeric(column.astype(object))
    return column.to_numpy(np.float64, na_value=np.nan)


def abridged(values: Sequence[object]) -> str:
    more = f" and {len(values) - _SHOWN} more" if len(values) > _SHOWN else ""
    return f"{list(values[:_SHOWN])}{more}"
