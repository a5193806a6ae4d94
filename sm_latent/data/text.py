"""Modelled columns of text. They are read as codes, which only a discrete support accepts."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pandas as pd

from sm_latent.data.covariates import Covariate
from sm_latent.data.frames import is_numeric, is_unnamed, numbers
from sm_latent.errors import DataError


@dataclass(frozen=True)
class TextColumn(Covariate):
    """It is coded as a covariate with levels is. `complaint` says why it is not numbers."""

    levels: tuple[Hashable, ...] = ()
    complaint: str = field(default="", compare=False, repr=False)

    def encode(self, column: pd.Series) -> np.ndarray:
        """A column of numbers holds codes already."""
        return numbers(self.key, column) if is_numeric(column) else super().encode(column)


def text_columns(frame: pd.DataFrame) -> tuple[TextColumn, ...]:
    """The columns that hold categories. Dates and misread numbers are left for `numbers`."""
    found = []
    for key, column in frame.items():
        try:
            numbers(key, column)
        except DataError as complaint:
            with suppress(DataError):
                if not is_unnamed(key) and (levels := Covariate.of(key, column).levels):
                    found.append(TextColumn(key, levels, complaint=str(complaint)))
    return tuple(found)


def merged(*tables: tuple[TextColumn, ...]) -> tuple[TextColumn, ...]:
    """Each column with the categories that it has in any table."""
    levels: dict[Hashable, dict[Hashable, None]] = {}
    for column in chain(*tables):
        levels.setdefault(column.key, {}).update(dict.fromkeys(column.levels))
    return tuple(TextColumn(key, tuple(own)) for key, own in levels.items())
