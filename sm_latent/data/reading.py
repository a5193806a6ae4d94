"""Arrays and data frames as tables, split into modelled columns, covariates and the rest."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sm_latent.data.covariates import Covariates, find_column
from sm_latent.data.dependence import RowDependence
from sm_latent.data.frames import abridged, as_pandas, check_header, numbers
from sm_latent.data.table import Layout, Table
from sm_latent.data.text import TextColumn, text_columns
from sm_latent.errors import DataError, ModelError


def read_table(
    data: Any,
    like: Layout | None = None,
    *,
    missing: bool = False,
    given: Any = None,
    clusters: Any = None,
    lags: Any = None,
    text: bool = False,
) -> Table:
    """Check `data`, and put its columns in the order of `like`. `missing` allows NaN in x.

    Without `like`, `given` names the covariates. `clusters` and `lags` are as in `fit`.
    `text` allows categories in x, which `bind` refuses unless the model has them too.
    """
    return parse_table(data, like, given, clusters, lags, text).checked(missing)


def dependence_like(data: Any, fitted: Table) -> dict[str, Any]:
    """The `clusters` or `lags` that do for `data` what those of the `fitted` table did for it.

    There are none if `data` lacks the clusters' column.
    """
    column, layout = fitted.dependence.column, fitted.layout
    if column is None or isinstance(data, Table):
        return {"lags": fitted.dependence.lags}
    source = _source(data)
    if isinstance(source, pd.DataFrame) and layout.labels is not None:
        return {"clusters": column} if column in source.columns else {}
    if source.shape[1:] != (len(layout.header),):
        return {}
    return {"clusters": pd.DataFrame(source).iloc[:, layout.header.index(column)].to_numpy()}


def read_covariates(data: Any, like: Layout) -> Table:
    """A table with the covariates of `data` and NaN for x, whose columns it need not have.

    An array has all the columns, or only the covariates, in the order in which they were given.
    """
    if isinstance(data, Table):
        c, index = data.covariates(), data.row_labels
    else:
        source, keys = _source(data), like.given.keys
        if isinstance(source, pd.Series):
            source = source.to_numpy() if source.name is None else source.to_frame()
        if isinstance(source, np.ndarray) and source.ndim == 1:
            source = source[:, None] if len(keys) <= 1 else source[None]
        if keys:
            source = _label(source, like, keys)
        c, index = _covariates(source, like.given), _index(source)
    if not len(index):
        raise DataError("The data have no rows.")
    holes = np.broadcast_to(np.nan, (len(index), like.width))
    return Table(holes, like, index, given=c).checked(missing=True)


def parse_table(
    data: Any,
    like: Layout | None,
    given: Any = None,
    clusters: Any = None,
    lags: Any = None,
    text: bool = False,
) -> Table:
    """A table of the right shape, whose rows have not yet been read."""
    if isinstance(data, Table):
        return data
    source = _source(data)
    if not len(source):
        raise DataError("The data have no rows.")
    dependence = _dependence(source, clusters, lags)
    ignored = () if dependence.column is None else (dependence.column,)
    if like is None and (given is not None or ignored):
        like = _split(source, given, ignored, text)
    table = _in_parts(source, like) if like and like.header else _whole(source, like, text)
    if not dependence.independent:
        if len(table) != len(source):
            raise DataError("`clusters` and `lags` need a table of rows, and this is one row.")
        table = replace(table, dependence=dependence)
    if table.layout.width == 0:
        raise DataError("The data have no columns.")
    if like is None:
        return table
    if (
        table.layout.shape not in (like.shape, (like.width,))
        and table.layout.width * like.width > 1
    ):
        raise DataError(
            f"The data have the wrong width: rows of shape {table.layout.shape}, where the "
            f"model's columns have shape {like.shape}."
        )
    return replace(table, layout=like)


@dataclass(frozen=True)
class _Columns:
    """Some columns of an array, which are copied only as their rows are asked for."""

    array: np.ndarray
    places: list[int]

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.array[rows][:, self.places]


@dataclass(frozen=True)
class _Labelled:
    """An array of numbers, and the key of each of its columns."""

    array: np.ndarray
    header: Sequence[Hashable]

    def __len__(self) -> int:
        return len(self.array)

    def columns(self, keys: Sequence[Hashable]) -> _Columns:
        return _Columns(self.array, [self.header.index(key) for key in keys])


def _source(data: Any) -> Any:
    """A pandas frame or series, or an array with at least one axis."""
    source = as_pandas(data)
    if isinstance(source, pd.DataFrame):
        check_header(source)
    if isinstance(source, pd.DataFrame | pd.Series):
        return source
    if np.ma.isMaskedArray(source):
        source = np.ma.filled(source.astype(np.float64), np.nan)
    try:
        values = np.asarray(source)
    except ValueError as error:
        raise DataError(f"The data's rows differ in length: {error}") from error
    if values.ndim == 0:
        raise DataError(f"The data must be an array or a DataFrame of rows, not {data!r}.")
    # NumPy turns a list that mixes text and numbers into text.
    return np.asarray(source, object) if values.dtype.kind in "SU" else values


def _dependence(source: Any, clusters: Any, lags: Any) -> RowDependence:
    if lags is None:
        return RowDependence() if clusters is None else _clusters(source, clusters)
    if clusters is not None:
        raise ModelError(
            "Give `clusters` or `lags`, not both. Clusters allow for any dependence within them, "
            "so several independent series need only `clusters`."
        )
    times = getattr(source, "index", None)
    if isinstance(times, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex) and not (
        times.is_monotonic_increasing or times.is_monotonic_decreasing
    ):
        raise DataError(
            "`lags` takes the rows as one series in the table's order, but the times in its index "
            "are out of order. Use `data.sort_index()` or, for several series, `clusters`. If the "
            "order is right, use `data.reset_index(drop=True)`."
        )
    if isinstance(lags, str) and lags == "auto":
        return RowDependence(np.arange(len(source)), "auto")
    if isinstance(lags, bool) or not isinstance(lags, int | np.integer) or lags < 0:
        raise ModelError(f'`lags` must be "auto" or a whole number of at least 0, not {lags!r}.')
    return RowDependence(np.arange(len(source)), int(lags))


def _clusters(source: Any, clusters: Any) -> RowDependence:
    source = source.to_frame() if isinstance(source, pd.Series) else source
    labelled, column = isinstance(source, pd.DataFrame), None
    header = tuple(source.columns.tolist() if labelled else range(source[0].size))
    labels = as_pandas(clusters)
    if not pd.api.types.is_list_like(labels) or (isinstance(labels, tuple) and labels in header):
        column = find_column(labels, header, labelled, "clusters")
        labels = source[column] if labelled else source.reshape(len(source), -1)[:, column]
    if np.shape(labels) == (len(source), 1):
        labels = pd.DataFrame(labels).iloc[:, 0]
    if getattr(labels, "ndim", 1) != 1 or len(labels) != len(source):
        raise DataError(
            f"`clusters` must be the label of one column, or hold a label for each of the "
            f"{len(source):,} rows, but has the shape {np.shape(labels)}. To cluster by several "
            "columns together, pass `data.groupby(columns).ngroup()`."
        )
    if labelled and isinstance(labels, pd.Series):
        index = labels.index
        if not index.equals(source.index) and index.is_unique and source.index.isin(index).all():
            labels = labels.loc[source.index] if isinstance(clusters, pd.Series) else labels
        if labels.name in header and source[labels.name].equals(labels):
            column = labels.name  # As in clusters=data["day"]. It is not to be modelled.
    codes, distinct = pd.factorize(pd.Series(labels if np.ndim(labels) == 1 else list(labels)))
    if (codes < 0).any():
        raise DataError(
            f"`clusters` has no label for row {_index(source)[np.argmax(codes < 0)]}. Drop such "
            "rows, or give each a label of its own."
        )
    # A hash of the label means the same in every process.
    hashes = pd.util.hash_array(np.array(list(map(str, distinct)), object)).view(np.int64)
    return RowDependence(hashes[codes], column=column)


def _whole(source: Any, like: Layout | None, text: bool) -> Table:
    """A table whose columns are all modelled."""

    def table(frame: pd.DataFrame, layout: Layout) -> Table:
        if text and like is None:
            layout = replace(layout, text=text_columns(frame))
        return Table(_numbers(frame, like or layout), layout, frame.index)

    if isinstance(source, pd.Series):
        return table(source.to_frame(), Layout((), None if source.name is None else (source.name,)))
    if isinstance(source, pd.DataFrame):
        if like is not None and like.labels is not None:
            source = _select(source, like.labels)
        return table(source, Layout(source.shape[1:], tuple(source.columns.tolist())))
    if like is not None and like.width > 1 and source.shape == like.shape:
        source = source[None]
    layout = Layout(source.shape[1:])
    if source.dtype.kind not in "biuf" and source.size:
        return table(pd.DataFrame(source.reshape(len(source), -1)), layout)
    return Table(source, layout, _index(source))


def _split(source: Any, given: Any, ignored: Sequence[Hashable], text: bool) -> Layout | None:
    """The layout of a table, if some of its columns are not modelled."""
    source = source.to_frame() if isinstance(source, pd.Series) else source
    labelled = isinstance(source, pd.DataFrame)
    header = tuple(source.columns.tolist() if labelled else range(source[0].size))
    covariates = Covariates.parse(given, header, labelled)
    if not (covariates or ignored):
        return None
    if source.ndim > 2:
        raise DataError(f"With `given`, the data must be rows × columns, not {source.shape}.")
    aside = {*covariates.keys, *ignored}
    modelled = tuple(key for key in header if key not in aside)
    if not modelled:
        raise DataError(
            f"No column is left to model, as the data have only {abridged(header)}. Pass one "
            "table, with the covariates and the modelled columns in it."
        )
    coded: tuple[TextColumn, ...] = ()
    if labelled or source.dtype.kind not in "biuf":
        covariates = covariates.learn(pd.DataFrame(source))
        coded = text_columns(pd.DataFrame(source)[list(modelled)]) if text else ()
    shape = (len(modelled),) if len(modelled) > 1 else ()
    ignored = [key for key in ignored if key not in covariates.keys]
    return Layout(shape, modelled if labelled else None, covariates, tuple(ignored), header, coded)


def _in_parts(source: Any, like: Layout) -> Table:
    if isinstance(source, pd.Series):
        source = source.to_frame()
    needed = [key for key in like.header if key not in like.ignored]
    if source.ndim == 1:
        source = source[:, None] if len(needed) == 1 else source[None]
    source = _label(source, like, needed)
    if isinstance(source, _Labelled):
        values: Any = source.columns(like.keys)
    else:
        values = _numbers(source[list(like.keys)], like)
    return Table(values, like, _index(source), given=_covariates(source, like.given))


def _label(source: Any, like: Layout, needed: list[Hashable]) -> pd.DataFrame | _Labelled:
    """`source` with the keys of `like` on its columns, among which are the `needed` ones."""
    if isinstance(source, pd.DataFrame) and like.labels is not None:
        return _select(source, needed)
    kept = [key for key in like.header if key not in like.ignored]
    fitting = [keys for keys in (like.header, kept, needed) if source.shape[1:] == (len(keys),)]
    if not fitting:
        raise DataError(
            f"The data have the wrong width: rows of shape {source.shape[1:]}, where one table "
            f"with the columns {abridged(like.header)} is needed. The covariates among them are "
            f"{abridged(like.given.keys)}."
        )
    coded = any(column.levels is not None for column in like.given.columns)
    if isinstance(source, np.ndarray) and source.dtype.kind in "biuf" and not coded:
        return _Labelled(source, fitting[0])
    return pd.DataFrame(source).set_axis(pd.Index(fitting[0], tupleize_cols=False), axis=1)


def _covariates(source: Any, given: Covariates) -> Any:
    if not given:
        return None
    return source.columns(given.keys) if isinstance(source, _Labelled) else given.encode(source)


def _index(source: Any) -> pd.Index:
    return source.index if isinstance(source, pd.DataFrame) else pd.RangeIndex(len(source))


def _select(frame: pd.DataFrame, labels: Sequence[Hashable]) -> pd.DataFrame:
    if absent := [label for label in labels if label not in frame.columns]:
        raise DataError(f"The data lack the columns {absent}. They have {list(frame.columns)}.")
    return frame[list(labels)]


def _numbers(frame: pd.DataFrame, like: Layout) -> np.ndarray:
    values, levels = np.empty(frame.shape), like.levels
    for position, (label, column) in enumerate(frame.items()):
        coded = levels.get(position)
        values[:, position] = coded.encode(column) if coded else numbers(label, column)
    return values
