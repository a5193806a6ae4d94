"""Checked rows of numbers, and what their columns are."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress
from typing import Any

import numpy as np
import pandas as pd

from sm_latent._types import Shape
from sm_latent.data.covariates import Covariates
from sm_latent.data.dependence import RowDependence
from sm_latent.data.groups import Groups
from sm_latent.data.text import TextColumn
from sm_latent.errors import DataError, ModelError

_CHUNK_CELLS = 1 << 20
# A sample has this many rows at most, and no more cells unless that leaves it too few rows.
_SAMPLE_ROWS, _SAMPLE_CELLS, _FEWEST_SAMPLED = 50_000, 5_000_000, 1000

Positions = np.ndarray | slice
# From the value that one process has, that of each. All of them must call it.
Gather = Callable[[Any], list]


@dataclass(frozen=True)
class Layout:
    """The shape of a row's modelled columns, and their labels if the data had any.

    If other columns are `given` as covariates or `ignored`, `header` has the keys of all of them
    in the table's order. A column's key is its label or, in an array, its position. `text` has
    the levels of each modelled column that is read as codes.
    """

    shape: Shape
    labels: tuple[Hashable, ...] | None = None
    given: Covariates = field(default_factory=Covariates)
    ignored: tuple[Hashable, ...] = ()
    header: tuple[Hashable, ...] = ()
    text: tuple[TextColumn, ...] = ()

    @property
    def keys(self) -> Sequence[Hashable]:
        """The key of each modelled column."""
        given = set(self.given.keys)
        return self.labels or [key for key in self.needed if key not in given]

    @property
    def needed(self) -> Sequence[Hashable]:
        """The keys that every table must have, which are those of the covariates too."""
        header = self.header or self.labels or range(self.width)
        return [key for key in header if key not in self.ignored]

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        """A name to show for each column."""
        if self.labels is not None:
            return [str(label) for label in self.labels]
        if self.header:
            return [f"x[{key}]" for key in self.keys]
        return [f"x{list(index)}" if index else "x" for index in np.ndindex(self.shape)]

    @property
    def levels(self) -> dict[int, TextColumn]:
        """The text columns, by their places."""
        return {list(self.keys).index(one.key): one for one in self.text}

    def describe(self, column: int | np.integer) -> str:
        """A column as error messages refer to it."""
        return f"column {self.keys[int(column)]!r}"

    def each(self, setting: Any, default: object, argument: str) -> list:
        """One value for each column, from one for all, a list, or a dict by label or position."""
        if isinstance(setting, Mapping | pd.Series):
            known, named = self.keys, dict(setting)
            if covariates := [key for key in named if key in self.given.keys]:
                raise DataError(
                    f"`{argument}` names the covariates {covariates}, and applies only to modelled "
                    "columns. A model gets its covariates as they are in the table."
                )
            if unknown := [key for key in named if key not in known]:
                raise DataError(f"`{argument}` names {unknown}, but the columns are {list(known)}.")
            return [named.get(key, default) for key in known]
        values = np.array(setting, object)
        if values.shape not in ((), self.shape, (self.width,)):
            raise ModelError(
                f"`{argument}` has the wrong length: {values.size} values for {self.width} columns."
            )
        return np.resize(values, self.width).tolist()


@dataclass(frozen=True)
class Table:
    """Rows of numbers, read a few at a time so that `values` may be larger than memory.

    `values` has the modelled columns, and `given` has the covariates if there are any. Each is an
    array, or gives one when it is indexed by rows.
    """

    values: Any
    layout: Layout
    index: pd.Index
    kept: np.ndarray | None = None  # The positions in `values` that count, if not all do.
    incomplete: bool = False
    given: Any = None
    dependence: RowDependence = field(default_factory=RowDependence)  # Of the rows that count.

    def __len__(self) -> int:
        return len(self.values if self.kept is None else self.kept)

    def rows(self, positions: Positions = slice(None)) -> np.ndarray:
        """The chosen rows, flattened, in double precision."""
        chosen = self.values[positions if self.kept is None else self.kept[positions]]
        return np.array(chosen, np.float64, order="C").reshape(-1, self.layout.width)

    def covariates(self, positions: Positions = slice(None)) -> np.ndarray:
        """The covariates of the chosen rows, with levels as codes. There may be no columns."""
        given = np.empty((len(self.values), 0)) if self.given is None else self.given
        chosen = given[positions if self.kept is None else self.kept[positions]]
        return np.array(chosen, np.float64, order="C", ndmin=2)

    @property
    def row_labels(self) -> pd.Index:
        return self.index if self.kept is None else self.index[self.kept]

    @property
    def total(self) -> int:
        """How many rows these stand for."""
        return self.dependence.total(len(self))

    @cached_property
    def groups(self) -> Groups | None:
        place = self.layout.given.groups
        return None if place is None else Groups.of(self.covariates()[:, place])

    @property
    def group_labels(self) -> pd.Index:
        assert self.groups and self.layout.given.groups is not None
        column = self.layout.given.columns[self.layout.given.groups]
        return pd.Index(column.levels, name=column.key, tupleize_cols=False)[self.groups.codes]

    @cached_property
    def unit_dependence(self) -> RowDependence:
        """That among the groups, if there are any."""
        return self.dependence.take(self.groups.first) if self.groups else self.dependence

    def by_unit(self, values: np.ndarray) -> np.ndarray:
        """The sum of each group's values. Without groups, each row's own."""
        return np.bincount(self.groups.of_row, values) if self.groups else values

    def among_members(self, values: np.ndarray) -> np.ndarray:
        """The reverse: for each row, an even part of its group's value."""
        return (values / self.groups.sizes)[self.groups.of_row] if self.groups else values

    def by_group(self, values: np.ndarray) -> pd.Series:
        """Those sums under their labels, in the order of the codes."""
        assert self.groups
        return pd.Series(self.by_unit(values), self.group_labels).iloc[
            np.argsort(self.groups.codes)
        ]

    def with_its_groups(self, known: "Table") -> "Table":
        """These rows, and then the `known` ones of the same groups."""
        assert self.groups and known.groups
        more = known.groups.rows(np.flatnonzero(np.isin(known.groups.codes, self.groups.codes)))
        x = np.vstack([self.rows(), known.rows(more)])
        c = np.vstack([self.covariates(), known.covariates(more)])
        return Table(x, self.layout, pd.RangeIndex(len(x)), None, True, c)

    def require_constant(self, values: np.ndarray, what: str, advice: str) -> None:
        """Refuse `values`, of which each row has one, that differ within a group."""
        groups = self.groups
        assert groups
        first = values[groups.first[groups.of_row]]
        for row in np.flatnonzero((values != first) & (first == first)):
            raise DataError(
                f"{what} differs within the group {self.group_labels[groups.of_row[row]]}, as in "
                f"row {self.row_labels[row]}. {advice}"
            )

    def chunks(self, covariates: bool = False) -> Iterator[tuple[int, np.ndarray]]:
        """All rows, or else their `covariates`, as pairs of a first position and a block."""
        read = self.covariates if covariates else self.rows
        size = max(_CHUNK_CELLS // len(self.layout.needed), 1)
        for start in range(0, len(self), size):
            yield start, read(slice(start, start + size))

    def digest(self) -> str:
        """A hash of every row."""
        found = hashlib.sha256(np.append(self.dependence.weights, self.dependence.frequencies).data)
        for _, rows in chain(self.chunks(), self.chunks(covariates=True)):
            found.update(np.where(np.isnan(rows), np.nan, rows).tobytes())
        return found.hexdigest()

    def take(self, positions: np.ndarray) -> "Table":
        kept = positions if self.kept is None else self.kept[positions]
        return replace(self, kept=kept, dependence=self.dependence.take(positions))

    def resampled(self, count: int, masses: np.ndarray | float) -> "Table":
        """So many rows, among which each has its share of the `masses`, to within one row."""
        ends = np.broadcast_to(masses, len(self)).cumsum()
        table = self.take(np.searchsorted(ends, (np.arange(count) + 0.5) * (ends[-1] / count)))
        return replace(table, dependence=replace(table.dependence, frequencies=1.0))

    def expanded(self, limit: int) -> "Table":
        """With each row as often as its frequency says or, past the `limit`, in proportion."""
        counts = self.dependence.frequencies
        return self.resampled(min(self.total, limit), counts) if self.dependence.counted else self

    @property
    def typical(self) -> "Table":
        """Rows that need no weights, for means and medians."""
        if not self.dependence.weighted:
            return self
        count = len(self) * max(self.sample_size // len(self), 1)
        table = self.resampled(count, self.dependence.weights)
        return replace(table, dependence=RowDependence())

    def subset(self, limit: int) -> "Table":
        """A fixed random choice of about `limit` rows at most, in whole clusters or in runs."""
        return self if len(self) <= limit else self.take(self.dependence.subset(len(self), limit))

    @property
    def sample_size(self) -> int:
        return min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // len(self.layout.needed), _FEWEST_SAMPLED))

    def sample(self) -> "Table":
        """A copy in memory of all rows or, of a large table, of a fixed random subset.

        It has no frequencies, as those rows are repeated, in a random order.
        """
        table = self.expanded(self.sample_size).subset(self.sample_size)
        if self.dependence.counted:
            table = table.take(np.random.default_rng(0).permutation(len(table)))
        given = table.covariates() if self.layout.given else None
        return replace(table, values=table.rows(), index=table.row_labels, kept=None, given=given)

    def refuse(self, is_bad: Callable, complaint: str | Callable, covariates: bool = False) -> None:
        """Raise a `DataError` for the first cell that `is_bad` marks in a block of rows, if any.

        The `complaint` may be a function of that cell's row and its place there.
        """
        keys = self.layout.given.keys if covariates else self.layout.keys
        for start, rows in self.chunks(covariates):
            for row, column in np.argwhere(is_bad(rows)):
                raise DataError(
                    f"Row {self.row_labels[start + row]}, "
                    f"{'covariate' if covariates else 'column'} {keys[column]!r} holds "
                    f"{rows[row, column]:g}, "
                    + (complaint(rows[row], column) if callable(complaint) else complaint)
                )

    def checked(self, missing: bool) -> "Table":
        """The table, once its values are known to be finite or, with `missing`, NaN."""
        advice = "a missing value. Covariates have no model to fill them: drop such rows."
        self.refuse(np.isnan, advice, covariates=True)
        for covariates in (True, False):
            self.refuse(np.isinf, "which is not finite. Correct it or drop the row.", covariates)
        if missing:
            return replace(self, incomplete=any(np.isnan(x).any() for _, x in self.chunks()))
        advice = 'a missing value (NaN). Drop such rows, or fit with missing="marginalize".'
        self.refuse(np.isnan, advice)
        return replace(self, incomplete=False)

    def for_fitting(
        self, gather: Gather = lambda own: [own], has_priors: Callable = bool
    ) -> "Table":
        """The table without wholly empty rows, once it is known to hold something to learn.

        If it is one of several parts, `gather` gives a value from each. If the model turns out to
        have priors, a column need not vary.
        """
        low, high, filled = np.full(self.layout.width, np.nan), np.nan, []
        for _, rows in self.chunks():
            low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
            filled.append(~np.isnan(rows).all(axis=1))
        # An empty row is still a part of its group's joint.
        kept = self.among_members(self.by_unit(np.concatenate(filled))) > 0
        lows, highs, counts = zip(*gather((low, high, kept.sum())), strict=True)
        low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
        for column in np.flatnonzero(np.isnan(low)):
            raise DataError(f"The data's {self.layout.describe(column)} is empty. Leave it out.")
        if sum(counts) < 2 and not has_priors():
            raise DataError("The data have only one row. A fit needs one row per observation.")
        for column in np.flatnonzero(low == high) if (low < high).all() or not has_priors() else ():
            raise DataError(
                f"The data's {self.layout.describe(column)} is constant at {low[column]:g}, "
                "so it has no density. Leave it out."
            )
        table = self if kept.all() else self.take(np.flatnonzero(kept))
        return table._with_unseen_levels(gather)

    def _with_unseen_levels(self, gather: Gather) -> "Table":
        """The table, with a layout that refuses the levels which none of its rows has."""
        columns = list(self.layout.given.columns)
        for place, column in enumerate(columns):
            if (levels := column.levels) and place != self.layout.given.groups:
                codes = (c[:, place].astype(int) for _, c in self.chunks(covariates=True))
                counts = sum(gather(sum(np.bincount(one, minlength=len(levels)) for one in codes)))
                columns[place] = replace(
                    column, unseen=tuple(compress(levels, np.equal(counts, 0)))
                )
        given = replace(self.layout.given, columns=tuple(columns))
        return replace(self, layout=replace(self.layout, given=given))
