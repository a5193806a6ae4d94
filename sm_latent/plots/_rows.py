"""Rows on their way from one density to another."""

from typing import Any

import numpy as np
import pandas as pd

from sm_latent.sampling import Density


def labelled(density: Density, rows: np.ndarray) -> Any:
    """`rows` under the labels of `density`, if it has any, so that columns are matched by name."""
    labels = density._bound.layout.labels
    return rows if labels is None else pd.DataFrame(rows.reshape(len(rows), -1), columns=labels)
