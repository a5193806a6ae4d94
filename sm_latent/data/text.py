"""Modelled columns of text. They are read as codes, which only a discrete support accepts."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from sm_latent.data.covariates import Covariate
from sm_latent.data.frames import abridged, is_numeric, numbers
from sm_latent.errors import DataError


@dataclass(frozen=True)
class TextColumn:
    """A code is a place among the `levels`. `complaint` says why the column is not numbers."""

    key: Hashable
    levels: tuple[Hashable, ...]
    complaint: str = field(default="", compare=False, repr=False)

    def encode(self, column: pd.Series) -> np.ndarray:
        """The codes, with NaN where there is none. A column of numbers holds codes already."""
        if is_numeric(column):
            return numbers(self.key, column)
        known = {level: code for code, level in enumerate(self.levels)}
        places, distinct = pd.factorize(column)
        for place, level in enumerate(distinct.tolist()):
            if level not in known:
                raise DataError(
                    f"Row {column.index[np.argmax(places == place)]}, column {self.key!r} holds "
                    f"{level!r}, which is not among its categories, {abridged(self.levels)}."
                )
        return np.array([*map(known.get, distinct.tolist()), np.nan], float)[places]

    def decode(self, codes: np.ndarray) -> pd.Categorical:
        """The labels. The mean of two categories' codes gives the likelier."""
        levels = pd.Index(self.levels, tupleize_cols=False)
        return pd.Categorical.from_codes(np.nan_to_num(codes, nan=-1).round().astype(int), levels)


def text_columns(frame: pd.DataFrame) -> tuple[TextColumn, ...]:
    """The columns that hold categories. Dates and misread numbers are left for `numbers`."""
    found = []
    for key, column in frame.items():
        if is_numeric(column) or str(key).startswith("Unnamed: "):
            continue
        try:
            numbers(key, column)
        except DataError as complaint:
            try:
                levels = Covariate.of(key, column).levels
            except DataError:
                continue
            found += [TextColumn(key, levels, str(complaint))] if levels else []
    return tuple(found)


def merged(*tables: tuple[TextColumn, ...]) -> tuple[TextColumn, ...]:
    """Each column with the categories that it has in any table."""
    levels: dict[Hashable, dict[Hashable, None]] = {}
    for column in (one for table in tables for one in table):
        levels.setdefault(column.key, {}).update(dict.fromkeys(column.levels))
    return tuple(TextColumn(key, tuple(own)) for key, own in levels.items())
