"""The types of what users pass, in the forms that they write. Each is checked where it is read."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, TypeAlias

import pandas as pd
from numpy.typing import ArrayLike
from numpyro.distributions.constraints import Constraint

Shape = tuple[int, ...]

# A table with a row for each observation. Polars and Arrow tables count as `ArrayLike`.
Data: TypeAlias = ArrayLike | pd.DataFrame | pd.Series

# Below, a column is known by its label or, in an array, by its position.
# The covariates: one column, a list of them, or either of these for each of a model's keywords.
Given: TypeAlias = Hashable | Sequence[Hashable] | Mapping[str, Hashable | Sequence[Hashable]]
# The column that holds each row's cluster, weight or frequency, or those values themselves.
PerRow: TypeAlias = Hashable | Data
Lags: TypeAlias = int | Literal["auto"] | None

# Each of these is one value for all columns, a list with one for each, or a dict by column.
Transform: TypeAlias = str | Sequence[str | None] | Mapping | None
Supports: TypeAlias = Constraint | Sequence[Constraint] | Mapping | None
PerColumn: TypeAlias = ArrayLike | Mapping
