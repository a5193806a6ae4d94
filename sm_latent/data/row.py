"""A row as the joint takes it."""

from typing import Any, NamedTuple


class Row(NamedTuple):
    """The modelled columns, with NaN in their holes, and the covariates, which may be none.

    Both are flat and in the model's units. A batch of rows has more axes in front.
    """

    x: Any
    c: Any
