"""The course of a fit."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from sm_latent.errors import ModelError
from sm_latent.plots._style import BLUE, ORANGE, axes

_LABELS = {
    "objective": "objective",
    "acceptance": "acceptance",
    "divergences": "divergences",
    "r_hat": "R-hat",
}


def history(
    fit: Any,
    quantity: Literal["objective", "acceptance", "divergences", "r_hat"] = "objective",
    *,
    ax: Axes | None = None,
) -> Axes:
    """The training and held-out objective at each step, or one measure of the sampler's health.

    Under `Likelihood`, the objective is shown as the log-likelihood that the second stage gained.

    Args:
        fit: A `Fit` or its `history`.
        quantity: The column of the history to show.
        ax: The axes to draw on. By default, those of a new figure.
    """
    table = getattr(fit, "history", fit)
    if not isinstance(table, pd.DataFrame):
        raise ModelError(f"`fit` must be a Fit or its history, not {type(fit).__name__}.")
    if quantity not in _LABELS:
        raise ModelError(f"`quantity` must be one of {list(_LABELS)}, not {quantity!r}.")
    if quantity not in table or table[quantity].isna().all():
        raise ModelError(f"This fit did not measure {quantity!r}. Exact fits run no sampler.")

    ax = axes(ax)
    label = _LABELS[quantity]
    if quantity == "objective" and "stage" in table and table["likelihood_gain"].notna().any():
        table = pd.DataFrame({quantity: table["likelihood_gain"]})
        label = "log-likelihood gained, a row"
    lines: list[tuple[str, str, str]] = [(quantity, "training", BLUE)]
    if quantity == "objective" and "held_out" in table and table["held_out"].notna().any():
        lines.append(("held_out", "held out", ORANGE))
    for column, name, colour in lines:
        values = table[column].dropna()
        marker = "." if len(values) <= 40 else None
        ax.plot(values.index, values.to_numpy(np.float64), marker=marker, color=colour, label=name)
    ax.set(xlabel="step", ylabel=label)
    if len(lines) > 1:
        ax.legend(frameon=False)
    return ax
