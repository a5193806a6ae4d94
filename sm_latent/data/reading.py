"""Arrays and data frames as tables, split into modelled columns, covariates and the rest.

Whatever a user passes first becomes a `_Source`, with a key for each column. The first table of a
fit gives a `Layout`. Each later table is matched to that layout: by name if both have labels, and
otherwise by position.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sm_latent._types import Data, Given, Shape
from sm_latent.data.covariates import Covariate, Covariates, find_column, is_one_column
from sm_latent.data.design import Design, read_design
from sm_latent.data.frames import abridged, as_array, as_pandas, check_header
from sm_latent.data.table import Layout, Positions, Table
from sm_latent.data.text import text_columns
from sm_latent.errors import DataError, ModelError

_MOST_EXPANDED = 10**7  # Rows that the frequencies of a table in groups may stand for.


def read_table(
    data: Data | Table,
    like: Layout | None = None,
    *,
    missing: bool = False,
    given: Given = None,
    groups: Hashable = None,
    text: bool = False,
    checked: bool = True,
    **design: Any,
) -> Table:
    """`data` as a table, with its columns in the order of `like`.

    Without `like`, `given` names the covariates, and `groups` one of them. `design` has the fields
    of a `Design`. `text` allows categories in x, which `bind` refuses unless the model has them
    too. If the values are `checked`, they must be finite, except that `missing` allows NaN in x.
    """
    if not isinstance(data, Table):
        source = _Source.like(data, like, like.needed) if like else _Source.of(data)
        if (labels := source.groups(groups, like)) is not None and design.get("clusters") is None:
            design["clusters"] = labels
        dependence = read_design(source.frame, source.labelled, Design(**design))
        aside, key = dependence.columns.values(), None if labels is None else labels.name
        layout = source.with_groups(like) if like else _layout(source, given, key, aside, text)
        coded = {column.key: column for column in layout.text}
        x = source.read([coded.get(key, Covariate(key)) for key in layout.keys])
        c = source.read(layout.given.columns) if layout.given else None
        data = _counted(Table(x, layout, source.frame.index, given=c, dependence=dependence))
    return data.checked(missing) if checked else data


def _counted(table: Table) -> Table:
    """Without the rows that count for nothing. Within a group, each copy is a row of its own."""
    if not np.all(masses := table.dependence.weights * table.dependence.frequencies):
        table = table.take(np.flatnonzero(masses))
    if not table.groups:
        return table
    if table.dependence.counted and table.total > _MOST_EXPANDED:
        raise DataError(f"With `groups`, `frequencies` may add up to {_MOST_EXPANDED:,} at most.")
    dependence = table.dependence
    advice = "Groups may be nested in clusters, but not crossed with them."
    table.require_constant(np.asarray(dependence.keys), "`clusters`", advice)
    advice = "The joint is that of a whole group, so give all its rows the group's own weight."
    table.require_constant(np.broadcast_to(dependence.weights, len(table)), "`weights`", advice)
    return table.expanded(_MOST_EXPANDED)


# For a table that is shared out first, so that each process checks only its own rows.
parse_table = partial(read_table, checked=False)


def read_covariates(data: Data, like: Layout) -> Table:
    """A table with the covariates of `data` and NaN for x, whose columns it need not have.

    An array has all the columns, or only the covariates, in the order in which they were given.
    """
    source = _Source.like(data, like, like.given.keys) if like.given else _Source.of(data)
    like = source.with_groups(like)
    c, index = source.read(like.given.columns), source.frame.index
    holes = np.broadcast_to(np.nan, (len(index), like.width))
    return Table(holes, like, index, given=c).checked(missing=True)


def dependence_like(data: Data | Table, fitted: Table) -> dict[str, Any]:
    """The `Design` that does for `data` what that of the `fitted` table did for it.

    It has only those columns that `data` has too.
    """
    columns, own = fitted.dependence.columns, {}
    if columns and not isinstance(data, Table):
        source = _Source.like(data, fitted.layout, fitted.layout.needed)
        own = dict(zip(source.header, source.frame, strict=True))
    found = {argument: own[column] for argument, column in columns.items() if column in own}
    return found | {"lags": fitted.dependence.lags}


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

        Without labels, it has all the columns of the first table, or all but the design's, or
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

    def groups(self, key: Hashable, like: Layout | None) -> pd.Series | None:
        """Each row's label, from the column that `like` has for that, or else from this one."""
        if like and like.given.groups is not None:
            key = like.given.keys[like.given.groups]
        if key is None:
            return None
        if not is_one_column(key, self.header):
            raise ModelError(
                "`groups` must be the label of one column. Crossed or nested groups cannot be "
                "fitted: make the other effects parameters or, if it is outermost, use `clusters=`."
            )
        key = find_column(key, self.header, self.labelled, "groups")
        return self.frame.iloc[:, self.header.index(key)]

    def with_groups(self, like: Layout) -> Layout:
        """A later table may have new groups."""
        labels = self.groups(None, like)
        return like if labels is None else replace(like, given=like.given.with_groups(labels))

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


def _layout(
    source: _Source, given: Given, groups: Hashable, design: Iterable[Hashable], text: bool
) -> Layout:
    """That of a first table. All columns are modelled, but for `given` and those of the design."""
    covariates = Covariates.parse(given, source.header, source.labelled).learn(source.frame, groups)
    aside = {*covariates.keys, *design}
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
    ignored = tuple(key for key in source.header if key in aside.difference(covariates.keys))
    return Layout(shape, labels, covariates, ignored, tuple(source.header), coded)
