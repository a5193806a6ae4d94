"""Missing cells put back into the caller's own kind of table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sm_latent._types import Data
from sm_latent.data import Layout
from sm_latent.data.frames import as_pandas, like_native


class Imputation(NamedTuple):
    """`mean` is the table with conditional means in its holes, and `draws` holds completed tables.

    For an array `draws` is an array with one more axis in front, and otherwise it is a list.
    """

    mean: Any
    draws: Any


def with_labels(layout: Layout, rows: np.ndarray) -> Any:
    """Flat rows in a row's shape or, if some columns are text, as a DataFrame with its labels."""
    if not layout.text:
        return rows.reshape(len(rows), *layout.shape)
    frame = pd.DataFrame(rows, columns=pd.Index(list(layout.keys), tupleize_cols=False))
    for place, column in layout.levels.items():
        frame[column.key] = column.decode(rows[:, place])
    return frame


def refill(
    data: Data, layout: Layout, holes: np.ndarray, values: np.ndarray, whole: np.ndarray
) -> Any:
    """A copy of `data` with `values` in its `holes`, which are flat rows in the layout's order.

    The columns that are marked as `whole` keep their type.
    """
    levels = layout.levels

    def filled_column(old: pd.Series, i: int) -> pd.Series:
        if holes[:, i].any() and i in levels and not levels[i].holds_codes(old):
            new = np.asarray(levels[i].decode(values[:, i]), object)
            return old.mask(holes[:, i], new)
        return _refill_column(old, holes[:, i], values[:, i], whole[i])

    if isinstance(data, Mapping):
        frame = refill(pd.DataFrame(data), layout, holes, values, whole)
        return {
            name: frame[name] if isinstance(old, pd.Series) else frame[name].to_numpy()
            for name, old in data.items()
        }
    if isinstance(data, pd.Series):
        return filled_column(data, 0)
    if isinstance(data, pd.DataFrame):
        frame = data.copy()
        for i, label in enumerate(layout.labels or data.columns[list(layout.keys)]):
            frame[label] = filled_column(data[label], i).array
        return frame
    if not isinstance(data, np.ndarray) and (frame := as_pandas(data)) is not data:
        filled = pd.DataFrame(refill(frame, layout, holes, values, whole))
        labels = filled.columns
        if len(labels) > 1:  # A series may have any name.
            labels = pd.Index(layout.labels) if layout.labels else labels[list(layout.keys)]
        return like_native(filled[labels[holes.any(0)]], data, labels[whole])
    array = np.array(data)
    if holes.any():
        array = array if array.dtype.kind in "fO" else array.astype(float)
        if levels and array.dtype.kind == "O":
            values = with_labels(layout, values).to_numpy(object)
        rows, columns = np.nonzero(holes)
        if layout.header and array.shape[-1] == len(layout.header):
            columns = np.array([layout.header.index(key) for key in layout.keys])[columns]
        array.flat[rows * (array.size // len(holes)) + columns] = values[holes]
    return array


def _refill_column(
    column: pd.Series, holes: np.ndarray, values: np.ndarray, whole: bool
) -> pd.Series:
    """Whole numbers with holes become floats of the same family, unless the values are `whole`."""
    if not holes.any():
        return column.copy()
    boolean = pd.api.types.infer_dtype(column) == "boolean"
    if whole and (boolean or column.dtype.kind in "iu") and not np.isnan(values[holes]).any():
        return column.mask(holes, np.nan_to_num(values).astype(bool if boolean else int))
    if column.dtype.kind != "f":
        nullable = column.dtype.kind in "biu"
        column = column.astype("Float64") if nullable else pd.to_numeric(column.astype(object))
    filled = column.to_numpy(float, na_value=np.nan, copy=True)
    filled[holes] = values[holes]
    return pd.Series(filled, column.index, name=column.name).astype(column.dtype)
