"""Arrays and data frames as tables, split into modelled columns, covariates and the rest.

Whatever a user passes first becomes a `_Source`, with a key for each column. The first table of a
fit gives a `Layout`. Each later table is matched to that layout: by name if both have labels, and
otherwise by position.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sm_latent._types import Clusters, Data, Given, Lags, Shape
from sm_latent.data.covariates import Covariate, Covariates, find_column, is_one_column
from sm_latent.data.dependence import RowDependence
from sm_latent.data.frames import abridged, as_array, as_pandas, check_header
from sm_latent.data.table import Layout, Positions, Table
from sm_latent.data.text import text_columns
from sm_latent.errors import DataError, ModelError


def read_table(
    data: Data | Table,
    like: Layout | None = None,
    *,
    missing: bool = False,
    given: Given = None,
    clusters: Clusters = None,
    lags: Lags = None,
    text: bool = False,
    checked: bool = True,
) -> Table:
    """`data` as a table, with its columns in the order of `like`.

    Without `like`, `given` names the covariates. `clusters` and `lags` are as in `fit`.
    `text` allows categories in x, which `bind` refuses unless the model has them too. If the
    values are `checked`, they must be finite, except that `missing` allows NaN in x.
    """
    if not isinstance(data, Table):
        source = _Source.like(data, like, like.needed) if like else _Source.of(data)
        dependence = _dependence(source, clusters, lags)
        layout = like or _layout(source, given, dependence.column, text)
        coded = {column.key: column for column in layout.text}
        x = source.read([coded.get(key, Covariate(key)) for key in layout.keys])
        c = source.read(layout.given.columns) if layout.given else None
        data = Table(x, layout, source.frame.index, given=c, dependence=dependence)
    return data.checked(missing) if checked else data


# For a table that is shared out first, so that each process checks only its own rows.
parse_table = partial(read_table, checked=False)


def read_covariates(data: Data, like: Layout) -> Table:
    """A table with the covariates of `data` and NaN for x, whose columns it need not have.

    An array has all the columns, or only the covariates, in the order in which they were given.
    """
    source = _Source.like(data, like, like.given.keys) if like.given else _Source.of(data)
    c, index = source.read(like.given.columns), source.frame.index
    holes = np.broadcast_to(np.nan, (len(index), like.width))
    return Table(holes, like, index, given=c).checked(missing=True)


def dependence_like(data: Data | Table, fitted: Table) -> dict[str, Any]:
    """The `clusters` or `lags` that do for `data` what those of the `fitted` table did for it.

    There are none if `data` lacks the clusters' column.
    """
    column = fitted.dependence.column
    if column is None or isinstance(data, Table):
        return {"lags": fitted.dependence.lags}
    source = _Source.like(data, fitted.layout, fitted.layout.needed)
    own = dict(zip(source.header, source.frame, strict=True))
    return {"clusters": own[column]} if column in own else {}


@dataclass(frozen=True)
class _Columns:
    """Some columns of an array, which are copied only as their rows are asked for."""

    array: np.ndarray
    places: list[int]

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: Positions) -> np.ndarray:
        return self.array[rows][:, self.places]


@dataclass(frozen=True)
class _Source:
    """What a user passed, as rows × columns."""

    frame: pd.DataFrame  # With the user's own labels. An array is wrapped in one, but not copied.
    header: Sequence[Hashable]  # The key by which a layout knows each of its columns.
    shape: Shape  # That of one row, before it was flattened.
    labelled: bool
    array: np.ndarray | None  # The same cells, if they came as an array of numbers.

    @classmethod
    def of(cls, data: Data, one_row: Sequence[Shape] = ()) -> "_Source":
        """An array whose shape is among `one_row` is a row by itself, with no axis for rows."""
        frame, array = as_pandas(data), None
        if isinstance(frame, pd.DataFrame):
            check_header(frame)
            shape, labelled = frame.shape[1:], True
        elif isinstance(frame, pd.Series):
            frame, shape, labelled = frame.to_frame(), (), frame.name is not None
        else:
            cells = as_array(data)
            shape, labelled = cells.shape if cells.shape in one_row else cells.shape[1:], False
            cells = cells.reshape(-1, math.prod(shape)) if cells.size else np.zeros((0, 0))
            frame = pd.DataFrame(cells, copy=False)
            array = cells if cells.dtype.kind in "biuf" else None
        if frame.empty:
            raise DataError("The data have no rows, or no columns.")
        return cls(frame, frame.columns.tolist(), shape, labelled, array)

    @classmethod
    def like(cls, data: Data, layout: Layout, needed: Sequence[Hashable]) -> "_Source":
        """With the keys of `layout` on its columns, among which are the `needed` ones.

        Without labels, it has all the columns of the first table, or all but the clusters', or
        only those needed. No two of these that differ have the same width.
        """
        headers = layout.header, layout.needed, needed
        one_row = [layout.shape, *((len(header),) for header in headers)]
        source = cls.of(data, one_row if len(needed) > 1 else ())
        # The name of a series does not matter to a model that has no other column.
        if source.labelled and layout.labels and (source.shape or layout.header):
            if absent := [key for key in needed if key not in source.frame]:
                raise DataError(f"The data lack the columns {absent}. They have {source.header}.")
            return source
        for header in headers:
            if len(header) == len(source.header) and source.shape in ((), *one_row):
                return replace(source, header=header)
        wanted = f"the model's columns have shape {layout.shape}"
        if layout.header:
            wanted = (
                f"one table with the columns {abridged(layout.header)} is needed. The covariates "
                f"among them are {abridged(layout.given.keys)}"
            )
        raise DataError(
            f"The data have the wrong width: rows of shape {source.shape}, where {wanted}."
        )

    def read(self, columns: Sequence[Covariate]) -> Any:
        """These columns as numbers, to be indexed by rows. An array stays where it is."""
        known = {key: place for place, key in enumerate(self.header)}
        places = [known[column.key] for column in columns]
        if self.array is not None and not any(column.levels for column in columns):
            return self.array if places == [*known.values()] else _Columns(self.array, places)
        values = np.empty((len(self.frame), len(columns)))
        for i, column in enumerate(columns):
            values[:, i] = column.encode(self.frame.iloc[:, places[i]])
        return values


def _layout(source: _Source, given: Given, clusters: Hashable, text: bool) -> Layout:
    """That of a first table. All columns are modelled, but for `given` and that of `clusters`."""
    covariates = Covariates.parse(given, source.header, source.labelled).learn(source.frame)
    aside = {*covariates.keys, clusters} - {None}
    modelled = [key for key in source.header if key not in aside]
    if not modelled:
        raise DataError(
            f"No column is left to model, as the data have only {abridged(source.header)}. Pass "
            "one table, with the covariates and the modelled columns in it."
        )
    labels = tuple(modelled) if source.labelled else None
    coded = text_columns(source.frame[modelled]) if text and source.array is None else ()
    if not aside:
        return Layout(source.shape, labels, text=coded)
    if len(source.shape) > 1:
        raise DataError(f"With `given`, a row must be a vector, not of shape {source.shape}.")
    shape = (len(modelled),) if len(modelled) > 1 else ()
    ignored = tuple(aside.difference(covariates.keys))
    return Layout(shape, labels, covariates, ignored, tuple(source.header), coded)


def _dependence(source: _Source, clusters: Clusters, lags: Lags) -> RowDependence:
    if lags is None:
        return RowDependence() if clusters is None else _clusters(source, clusters)
    if clusters is not None:
        raise ModelError(
            "Give `clusters` or `lags`, not both. Clusters allow for any dependence within them, "
            "so several independent series need only `clusters`."
        )
    times = source.frame.index
    if isinstance(times, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex) and not (
        times.is_monotonic_increasing or times.is_monotonic_decreasing
    ):
        raise DataError(
            "`lags` takes the rows as one series in the table's order, but the times in its index "
            "are out of order. Use `data.sort_index()` or, for several series, `clusters`. If the "
            "order is right, use `data.reset_index(drop=True)`."
        )
    if pd.api.types.is_integer(lags) and int(lags) >= 0:
        lags = int(lags)
    elif str(lags) != "auto":
        raise ModelError(f'`lags` must be "auto" or a whole number of at least 0, not {lags!r}.')
    return RowDependence(np.arange(len(times)), lags)


def _clusters(source: _Source, clusters: Clusters) -> RowDependence:
    frame, labels, column = source.frame, as_pandas(clusters), None
    header = frame.columns.tolist()
    if is_one_column(labels, header):
        column = find_column(labels, header, source.labelled, "clusters")
        labels = frame[column]
    if np.shape(labels) == (len(frame), 1):
        labels = pd.DataFrame(labels).iloc[:, 0]
    if getattr(labels, "ndim", 1) != 1 or len(labels) != len(frame):
        raise DataError(
            f"`clusters` must be the label of one column, or hold a label for each of the "
            f"{len(frame):,} rows, but has the shape {np.shape(labels)}. To cluster by several "
            "columns together, pass `data.groupby(columns).ngroup()`."
        )
    labels = pd.Series(labels if np.ndim(labels) == 1 else list(labels))
    if source.labelled:
        indexed = isinstance(clusters, pd.Series) and labels.index.is_unique
        if indexed and frame.index.isin(labels.index).all():  # Rows are matched as pandas would.
            labels = labels.loc[frame.index]
        if labels.name in header and frame[labels.name].equals(labels):
            column = labels.name  # As in clusters=data["day"]. It is not to be modelled.
    codes, distinct = pd.factorize(labels)
    for row in frame.index[codes < 0]:
        raise DataError(
            f"`clusters` has no label for row {row}. Drop such rows, or give each a label of its "
            "own."
        )
    # A hash of the label means the same in every process.
    hashes = pd.util.hash_array(np.array(list(map(str, distinct)), object)).view(np.int64)
    return RowDependence(hashes[codes], column=column)
