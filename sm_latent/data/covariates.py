"""The columns that a model is given and does not explain: their levels, and how it gets them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from sm_latent._numbers import Numbers
from sm_latent._types import Given
from sm_latent.data.frames import abridged, is_numeric, numbers
from sm_latent.errors import DataError, ModelError

# Text with more distinct values than this, most of them numbers, is a column that was misread.
_FEW_LEVELS = 10
_EXAMPLES = 21


@dataclass(frozen=True)
class Covariate:
    """One column, known by its label or, in an array, by its position.

    If it has `levels`, its values are coded as their places among them. The `unseen` ones are
    categories that no row had in fitting.
    """

    key: Hashable
    levels: tuple[Hashable, ...] | None = None
    unseen: tuple[Hashable, ...] = ()

    @classmethod
    def of(cls, key: Hashable, column: pd.Series) -> "Covariate":
        """With the levels that `column` has, if it holds categories, booleans or text."""
        if is_numeric(column):
            return cls(key)
        if isinstance(column.dtype, pd.CategoricalDtype):
            return cls(key, tuple(column.cat.categories.tolist()))
        kind = pd.api.types.infer_dtype(column)
        if kind == "boolean":
            return cls(key, (False, True))
        if kind.startswith(("date", "time", "period")) or kind in ("mixed", "mixed-integer"):
            raise DataError(
                f"Covariate {key!r} holds {kind} values, such as {column.dropna().iloc[0]!r}. "
                'Convert it to numbers, or to levels with `.astype("category")`.'
            )
        if kind not in ("string", "bytes"):
            return cls(key)
        levels = pd.Series(sorted(column.dropna().unique()), dtype=object)
        values = pd.to_numeric(levels.astype(str).str.replace(",", "."), errors="coerce")
        if len(levels) > _FEW_LEVELS and values.notna().mean() > 0.5 and (values % 1 != 0).any():
            odd = levels[values.isna()].tolist() or levels.tolist()
            raise DataError(
                f"Covariate {key!r} is text such as {odd[0]!r}, yet most of it looks like numbers. "
                "Convert it (see `decimal` and `na_values` in pandas.read_csv) or, if its values "
                'are levels, use `.astype("category")`.'
            )
        return cls(key, tuple(levels))

    def encode(self, column: pd.Series) -> np.ndarray:
        """The column's numbers or codes, with NaN where it has none."""
        if self.levels is None:
            return numbers(self.key, column)
        known = {level: code for code, level in enumerate(self.levels) if level not in self.unseen}
        places, distinct = pd.factorize(column)
        for place, level in enumerate(distinct.tolist()):
            if level not in known:
                raise DataError(
                    f"Row {column.index[np.argmax(places == place)]}, column {self.key!r} holds "
                    f"{level!r}, a level that was not seen in fitting. The known levels are "
                    f"{abridged(list(known))}."
                )
        return np.array([*map(known.get, distinct.tolist()), np.nan], float)[places]

    def decode(self, values: np.ndarray) -> np.ndarray | pd.Categorical:
        """The inverse of `encode`. The mean of two levels' codes gives the likelier."""
        if self.levels is None:
            return values
        codes = np.nan_to_num(values, nan=-1).round().astype(int)
        return pd.Categorical.from_codes(codes, pd.Index(self.levels, tupleize_cols=False))


@dataclass(frozen=True)
class Argument:
    """The entries of c that a model gets as one scalar or vector, by keyword if it has a name."""

    name: str | None
    places: int | tuple[int, ...]
    integer: bool = False

    def __call__(self, c: Numbers) -> Numbers:
        value = c[..., self.places] if isinstance(self.places, int) else take(c, self.places)
        return value.astype(int) if self.integer else value


@dataclass(frozen=True)
class Covariates:
    """The columns of c, in the order in which `given` first names them.

    `examples` has a few rows of c, at which a model can be tried. `groups` is the place of the
    column whose levels share latents.
    """

    columns: tuple[Covariate, ...] = ()
    arguments: tuple[Argument, ...] = ()
    examples: np.ndarray = field(
        default_factory=lambda: np.zeros((0, 0)), compare=False, repr=False
    )
    groups: int | None = None

    @classmethod
    def parse(cls, given: Given, header: Sequence[Hashable], labelled: bool) -> "Covariates":
        """From the user's `given`, for a table with the columns `header`."""
        keys: dict[Hashable, int] = {}  # The place in c of each column that has been named.

        def place(key: object) -> int:
            return keys.setdefault(find_column(key, header, labelled, "given"), len(keys))

        def places(chosen: Any) -> int | tuple[int, ...]:
            if isinstance(chosen, set | frozenset | Mapping):
                raise ModelError(f"`given` needs a list, whose order is fixed, not {chosen!r}.")
            if getattr(chosen, "ndim", 1) > 1 or isinstance(chosen, pd.Series):
                raise ModelError(
                    "`given` takes the labels of columns, not their values. Put the covariates "
                    "in the same table as x."
                )
            if is_one_column(chosen, header):
                return place(chosen)
            return tuple(map(place, chosen))

        if isinstance(given, Mapping):
            if odd := [name for name in given if not isinstance(name, str)]:
                raise ModelError(f"The keys of `given` name the model's arguments, unlike {odd}.")
            arguments = [Argument(name, places(chosen)) for name, chosen in given.items()]
            if empty := [one.name for one in arguments if one.places == ()]:
                raise ModelError(f"`given` names no column for {empty}.")
        else:
            found = () if given is None else places(given)
            arguments = [Argument(None, found if isinstance(found, tuple) else (found,))]
        return cls(tuple(map(Covariate, keys)), tuple(arguments) if keys else ())

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def keys(self) -> list[Hashable]:
        return [column.key for column in self.columns]

    def learn(self, frame: pd.DataFrame, groups: Hashable = None) -> "Covariates":
        """With the levels that `frame` has. An argument that holds only codes is an integer."""
        if groups is not None and groups not in self.keys:
            raise ModelError(
                f"The model needs each row's group, so name {groups!r} in `given=` too. If the "
                "groups share no latents, use `clusters=`."
            )
        columns = tuple(
            Covariate.of(key, frame[key].astype("category") if key == groups else frame[key])
            for key in self.keys
        )
        coded = np.array([column.levels is not None for column in columns])
        place = None if groups is None else self.keys.index(groups)
        return replace(self, columns=columns, groups=place).with_integers(self.within(coded))

    def with_groups(self, labels: pd.Series) -> "Covariates":
        """With codes, after the known ones, for the groups among these that are new."""
        assert self.groups is not None
        columns, own = list(self.columns), labels.astype("category").cat.categories.tolist()
        levels = tuple(dict.fromkeys([*(columns[self.groups].levels or ()), *own]))
        for twin in pd.Series(levels)[pd.Index(map(str, levels)).duplicated()]:
            raise DataError(
                f"The group {twin!r} is written like a known one, but is of another type. Give the "
                "column the type that it had in the fit."
            )
        columns[self.groups] = replace(columns[self.groups], levels=levels)
        return replace(self, columns=tuple(columns))

    def within(self, columns: np.ndarray) -> list[bool]:
        """For each argument, whether all its entries are among the marked `columns`."""
        return [bool(columns[np.array(one.places)].all()) for one in self.arguments]

    def with_integers(self, flags: Sequence[bool]) -> "Covariates":
        pairs = zip(self.arguments, flags, strict=True)
        return replace(self, arguments=tuple(replace(one, integer=flag) for one, flag in pairs))

    def with_examples(self, c: np.ndarray) -> "Covariates":
        """With rows that run through each column's range, from all its least to its greatest."""
        if not self:
            return self
        quantiles = np.linspace(0, 1, _EXAMPLES)
        return replace(self, examples=np.quantile(c, quantiles, axis=0, method="nearest"))

    def unpack(self, c: Numbers, code: Numbers | int | None = None) -> tuple[list, dict]:
        """The positional and the keyword arguments that c stands for. It may have more axes.

        A `code` takes the place of the group's own.
        """

        def value(one: Argument) -> Numbers:
            own = np.asarray(np.array(one.places) == self.groups)
            if code is None or not own.any():
                return one(c)
            # By itself it must not depend on c, so that work which needs only it is done once.
            return jnp.where(own, code, one(c)) if own.ndim else jnp.full(c.shape[:-1], code)

        return (
            [value(one) for one in self.arguments if one.name is None],
            {one.name: value(one) for one in self.arguments if one.name is not None},
        )


def take(array: Numbers, places: Sequence[int]) -> Numbers:
    """Columns of `array`. Neighbours are sliced, as a gather is slow to differentiate."""
    if (np.diff(places) == 1).all():
        return array[..., places[0] : places[-1] + 1]
    return array[..., np.array(places)]


def is_one_column(chosen: object, header: Sequence[Hashable]) -> bool:
    """Whether it is one key and not a list. A tuple may be either."""
    return not pd.api.types.is_list_like(chosen) or (isinstance(chosen, tuple) and chosen in header)


def find_column(key: object, header: Sequence[Hashable], labelled: bool, argument: str) -> Hashable:
    """The entry of `header` that `key` means. In an array, -1 is the last column."""
    if not labelled and isinstance(key, int | np.integer) and -len(header) <= key < 0:
        key += len(header)
    if isinstance(key, bool | np.bool_) or not isinstance(key, Hashable) or key not in header:
        has = f"The data have the columns {abridged(header)}"
        if not labelled:
            has = f"An array's columns go by their positions, here 0 to {len(header) - 1}"
        raise DataError(f"`{argument}` names {key!r}, which is not a column. {has}.")
    return header[header.index(key)]
