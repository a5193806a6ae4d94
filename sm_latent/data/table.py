"""Arrays and data frames as checked rows of numbers."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sm_latent.errors import DataError

_CHUNK_CELLS = 1 << 20
_SAMPLE_ROWS, _SAMPLE_CELLS = 50_000, 5_000_000


@dataclass(frozen=True)
class Layout:
    """The shape of one row, and the columns' labels if the data had any."""

    shape: tuple[int, ...]
    labels: tuple[Hashable, ...] | None = None

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        """A name to show for each column."""
        if self.labels is not None:
            return [str(label) for label in self.labels]
        return [f"x{list(index)}" if index else "x" for index in np.ndindex(self.shape)]

    def describe(self, column: int | np.integer) -> str:
        """A column as error messages refer to it."""
        return f"column {self.labels[column]!r}" if self.labels else f"column {column}"

    def select(self, keys: Mapping[Hashable, Any], default: Any, argument: str) -> list[Any]:
        """One value for each column, from a dict keyed by label, or by position if unlabelled."""
        known = self.labels or range(self.width)
        if unknown := [key for key in keys if key not in known]:
            raise DataError(f"`{argument}` names {unknown}, but the columns are {list(known)}.")
        return [keys.get(key, default) for key in known]


@dataclass(frozen=True)
class Table:
    """Rows of numbers, read a few at a time so that `values` may be larger than memory."""

    values: np.ndarray
    layout: Layout
    index: pd.Index
    kept: np.ndarray | None = None  # The positions in `values` that count, if not all do.
    incomplete: bool = False

    def __len__(self) -> int:
        return len(self.values if self.kept is None else self.kept)

    def rows(self, positions: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The chosen rows, flattened, in double precision."""
        chosen = self.values[positions if self.kept is None else self.kept[positions]]
        return np.array(chosen, np.float64, order="C").reshape(-1, self.layout.width)

    @property
    def row_labels(self) -> pd.Index:
        return self.index if self.kept is None else self.index[self.kept]

    def chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        """All rows, as pairs of a first position and a block."""
        size = max(_CHUNK_CELLS // self.layout.width, 1)
        for start in range(0, len(self), size):
            yield start, self.rows(slice(start, start + size))

    def take(self, positions: np.ndarray) -> "Table":
        return replace(self, kept=positions if self.kept is None else self.kept[positions])

    def sample(self, share: float = 1.0) -> "Table":
        """A copy in memory of all rows or, of a large table, of a fixed random subset."""
        limit = math.ceil(share * min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // self.layout.width, 1000)))
        table = self
        if len(self) > limit:
            table = self.take(np.sort(np.random.default_rng(0).choice(len(self), limit, False)))
        return Table(table.rows(), self.layout, table.row_labels, incomplete=self.incomplete)

    def refuse(self, start: int, rows: np.ndarray, bad: np.ndarray, complaint: str) -> None:
        """Raise a `DataError` for the first cell of a chunk that `bad` marks, if there is one."""
        if bad.any():
            row, column = np.argwhere(bad)[0]
            label = self.row_labels[start + row]
            raise DataError(
                f"Row {label}, {self.layout.describe(column)} holds {rows[row, column]:g}, "
                + complaint
            )

    def checked(self, missing: bool) -> "Table":
        """The table, once its values are known to be finite or, with `missing`, NaN."""
        incomplete = False
        for start, rows in self.chunks():
            self.refuse(
                start, rows, np.isinf(rows), "which is not finite. Correct it or drop the row."
            )
            holes = np.isnan(rows)
            incomplete |= bool(holes.any())
            if not missing:
                advice = 'a missing value (NaN). Drop such rows, or fit with missing="marginalize".'
                self.refuse(start, rows, holes, advice)
        return replace(self, incomplete=incomplete)

    def for_fitting(self, gather: Callable[[Any], list[Any]] = lambda own: [own]) -> "Table":
        """The table without wholly empty rows, once it is known to hold something to learn.

        If it is one of several parts, `gather` gives a value from each.
        """
        low, high, filled = np.full(self.layout.width, np.nan), np.nan, []
        for _, rows in self.chunks():
            low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
            filled.append(~np.isnan(rows).all(axis=1))
        kept = np.concatenate(filled)
        lows, highs, counts = zip(*gather((low, high, kept.sum())), strict=True)
        low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
        for column in np.flatnonzero(np.isnan(low)):
            raise DataError(f"The data's {self.layout.describe(column)} is empty. Leave it out.")
        if sum(counts) < 2:
            raise DataError("The data have only one row. A fit needs one row per observation.")
        for column in np.flatnonzero(low == high):
            raise DataError(
                f"The data's {self.layout.describe(column)} is constant at {low[column]:g}, "
                "so it has no density. Leave it out."
            )
        return self if kept.all() else self.take(np.flatnonzero(kept))


def read_table(data: Any, like: Layout | None = None, *, missing: bool = False) -> Table:
    """Check `data`, and put its columns in the order of `like`. `missing` allows NaN."""
    return parse_table(data, like).checked(missing)


def parse_table(data: Any, like: Layout | None) -> Table:
    """A table of the right shape, whose rows have not yet been read."""
    if isinstance(data, Mapping):
        data = pd.DataFrame(data)
    if isinstance(data, pd.Series):
        named = None if data.name is None else (data.name,)
        table = replace(_from_frame(data.to_frame(), None), layout=Layout((), named))
    elif isinstance(data, pd.DataFrame):
        table = _from_frame(data, like)
    else:
        table = _from_array(data, like)
    if len(table) == 0 or table.layout.width == 0:
        raise DataError(f"The data have no {'columns' if len(table) else 'rows'}.")
    if like is not None:
        if (
            table.layout.shape not in (like.shape, (like.width,))
            and table.layout.width * like.width > 1
        ):
            raise DataError(
                f"The data have the wrong width: rows of shape {table.layout.shape}, where the "
                f"model's columns have shape {like.shape}."
            )
        table = replace(table, layout=like)
    return table


def _from_frame(frame: pd.DataFrame, like: Layout | None) -> Table:
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"More than one column is called {twice!r}. Give each its own name.")
    if like is not None and like.labels is not None:
        if absent := [label for label in like.labels if label not in frame.columns]:
            raise DataError(f"The data lack the columns {absent}. They have {list(frame.columns)}.")
        frame = frame[list(like.labels)]
    values = np.empty(frame.shape)
    for position, (label, column) in enumerate(frame.items()):
        values[:, position] = _numbers(label, column)
    return Table(values, Layout(frame.shape[1:], tuple(frame.columns.tolist())), frame.index)


def _numbers(label: Hashable, column: pd.Series) -> np.ndarray:
    if str(label).startswith("Unnamed: "):
        raise DataError(
            f"Column {label!r} has no header, so it is probably a saved index or a trailing "
            "separator. Drop it, read the file with index_col=0, or give it a name."
        )
    if column.dtype.kind not in "biuf":
        present = column.dropna().astype(object)
        unreadable = present[pd.to_numeric(present.astype(str), errors="coerce").isna()]
        text = present[[isinstance(value, str | bytes) for value in present]]
        for row, value in [*unreadable.head(1).items(), *text.head(1).items()]:
            raise DataError(
                f"Column {label!r} holds {value!r} in row {row}, which is not a number. Leave the "
                "column out or convert it: see `sep`, `decimal`, `thousands` and `na_values` in "
                "pandas.read_csv."
            )
        column = pd.to_numeric(column.astype(object))
    return column.to_numpy(np.float64, na_value=np.nan)


def _from_array(data: Any, like: Layout | None) -> Table:
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(np.float64), np.nan)
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise DataError(f"The data's rows differ in length: {error}") from error
    if values.dtype.names:
        return _from_frame(pd.DataFrame(values), like)
    if values.ndim == 0:
        raise DataError(f"The data must be an array or a DataFrame of rows, not {data!r}.")
    if like is not None and like.width > 1 and values.shape == like.shape:
        values = values[None]
    layout = Layout(values.shape[1:])
    if values.dtype.kind not in "biuf" and values.size:
        values = _from_frame(pd.DataFrame(values.reshape(len(values), -1)), None).values
    return Table(values, layout, pd.RangeIndex(len(values)))
