"""The course of a fit."""

from typing import Literal

import pandas as pd
from matplotlib.axes import Axes

from sm_latent.errors import ModelError
from sm_latent.fitting import Fit
from sm_latent.plots._style import BLUE, ORANGE, axes


def history(
    fit: Fit | pd.DataFrame,
    quantity: Literal["objective", "acceptance", "divergences", "r_hat"] = "objective",
    *,
    ax: Axes | None = None,
) -> Axes:
    """The training and held-out objective at each step, or one measure of the sampler's health.

    If score matching went before the likelihood, it shows the log-likelihood that was then gained.

    Args:
        fit: A `Fit` or its `history`.
        quantity: The column of the history to show.
        ax: The axes to draw on. By default, those of a new figure.
    """
    table = getattr(fit, "history", fit)
    if not isinstance(table, pd.DataFrame):
        raise ModelError(f"`fit` must be a Fit or its history, not {type(fit).__name__}.")
    table = table.dropna(axis=1, how="all")
    if quantity not in table:
        raise ModelError(
            f"This fit did not measure {quantity!r}, only {list(table)}. Exact fits run no sampler."
        )
    ax, column, label = axes(ax), str(quantity), quantity.replace("r_hat", "R-hat")
    if quantity == "objective" and "stage" in table and table.stage.nunique() > 1:
        column, label = "likelihood_gain", "log-likelihood gained, a row"
    ax.plot(table[column].dropna(), ".-", markersize=3, color=BLUE, label="training")
    if column == "objective" and "held_out" in table:
        ax.plot(table.held_out.dropna(), ".-", markersize=3, color=ORANGE, label="held out")
        ax.legend(frameon=False)
    ax.set(xlabel="step", ylabel=label)
    return ax
