"""Modelled columns of text. They are read as codes, which only a discrete support accepts."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pandas as pd

from sm_latent.data.covariates import Covariate
from sm_latent.data.frames import abridged, is_numeric, is_ordered, is_unnamed, numbers
from sm_latent.errors import DataError


@dataclass(frozen=True)
class TextColumn(Covariate):
    """It is coded as a covariate with levels is. `complaint` says why it is not numbers."""

    levels: tuple[Hashable, ...] = ()
    complaint: str = field(default="", compare=False, repr=False)
    # Whether the order of its levels was declared, and is not merely that of sorting.
    ordered: bool = field(default=True, compare=False, repr=False)

    def holds_codes(self, column: pd.Series) -> bool:
        """A column of numbers does, unless the levels are numbers themselves."""
        return is_numeric(column) and not is_numeric(pd.Series(self.levels))

    def encode(self, column: pd.Series) -> np.ndarray:
        return numbers(self.key, column) if self.holds_codes(column) else super().encode(column)


def text_columns(frame: pd.DataFrame) -> tuple[TextColumn, ...]:
    """The columns that hold categories. Dates and misread numbers are left for `numbers`."""
    found = []
    for key, column in frame.items():
        if (complaint := _why_not_numbers(key, column)) and not is_unnamed(key):
            with suppress(DataError):
                if levels := Covariate.of(key, column).levels:
                    declared = is_ordered(column) or not pd.Index(levels).is_monotonic_increasing
                    found.append(TextColumn(key, levels, complaint=complaint, ordered=declared))
    return tuple(found)


def _why_not_numbers(key: Hashable, column: pd.Series) -> str:
    try:
        numbers(key, column)
    except DataError as complaint:
        return str(complaint)
    levels = column.cat.categories.tolist() if is_ordered(column) else []
    if levels == list(range(len(levels))):
        return ""
    return (
        f"Column {key!r} has the ordered categories {abridged(levels)}. To model them as numbers, "
        "use `.astype(float)`."
    )


def merged(*tables: tuple[TextColumn, ...]) -> tuple[TextColumn, ...]:
    """Each column with the categories that it has in any table."""
    levels: dict[Hashable, dict[Hashable, None]] = {}
    for column in chain(*tables):
        levels.setdefault(column.key, {}).update(dict.fromkeys(column.levels))
    return tuple(TextColumn(key, tuple(own)) for key, own in levels.items())
