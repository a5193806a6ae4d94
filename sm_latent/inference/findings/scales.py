"""Columns whose units get in the way."""

from collections.abc import Iterator

import numpy as np

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.objectives import Context, Objective

_UNEQUAL = 100  # A ratio of weights, which is that of columns whose spreads differ tenfold.


def unequal_units(bound: BoundModel, objective: Objective, rows: np.ndarray) -> Iterator[Finding]:
    """A column's term in the objective goes as its weight over its variance."""
    context = Context(bound.layout, bound.columns, np.zeros(0), False, lambda: rows)
    pull = context.weights(getattr(objective, "scale", None)) / bound.columns.spread**2
    columns = np.flatnonzero(~bound.columns.discrete)  # A ratio of chances has no unit.
    pull = pull[columns]
    if len(pull) and pull.max() > _UNEQUAL * pull.min():
        narrow, wide = map(bound.layout.describe, columns[[pull.argmax(), pull.argmin()]])
        yield Finding(
            "units",
            f"The columns are in different units: {narrow} weighs {pull.max() / pull.min():,.0f} "
            f"times as much in the objective as {wide}, which is then fitted loosely. Give the "
            'objective scale="data", or use transform="standardize".',
        )
