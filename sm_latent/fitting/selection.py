"""Choosing a penalty's strength or a noise level on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sm_latent._numbers import precision, random_key
from sm_latent._types import Data
from sm_latent.data import read_table
from sm_latent.data.units import Units, mean_and_spread, transform_names
from sm_latent.errors import ModelError, warn
from sm_latent.estimating import Request, Sweep
from sm_latent.fitting.main import fit
from sm_latent.fitting.result import Fit
from sm_latent.frontends import ModelLike
from sm_latent.model.parameters import flatten
from sm_latent.objectives import Denoising, Likelihood
from sm_latent.solvers import L1

_PATH_RATIO, _LONGEST_PATH = 1.6, 40
_PASSES = 8  # Over the held-out rows, when their losses are noisy.


@dataclass(frozen=True)
class Selection:
    """`table` has a line for each of `fits`, and `best` is the fit with the least held-out loss."""

    table: pd.DataFrame
    fits: list[Fit]

    @property
    def best(self) -> Fit:
        return self.fits[int(self.table["held_out"].argmin())]

    def __repr__(self) -> str:
        return (
            f"{self.table}\nBest: {self.table.index.name} = {self.table['held_out'].idxmin():.4g}"
        )


def l1_path(
    model: ModelLike,
    data: Data,
    *names: str,
    held_out: Data,
    strengths: Sequence[float] | None = None,
    **options: Any,
) -> Selection:
    """Fits under `L1(strength, *names)`, judged by the objective on `held_out`.

    By default the strength grows from 0 until all those parameters are zero. Each fit starts from
    the last.

    Args:
        model, data: As in `fit`.
        *names: The parameters to penalise. By default, all.
        held_out: Rows that are not fitted.
        strengths: The strengths to try, in place of the default path.
        **options: Further arguments of `fit`.
    """
    options = {"progress": False} | options
    fits: list[Fit] = []
    grid = [0.0] if strengths is None else sorted(strengths)
    counts = []
    for strength in grid:  # The default grid grows as it is walked.
        start: dict[str, Any] = {"init": fits[-1].params, "restarts": 1} if fits else {}
        fits.append(
            fit(model, data, penalty=L1(strength, *names), held_out=held_out, **options | start)
        )
        values = flatten([fits[-1].params[name] for name in names or fits[-1].params])
        counts.append(np.count_nonzero(values))
        sparse = fits[-1]._record.penalty.sparse
        finished = strength and not fits[-1]._record.theta[sparse].any()
        if strengths is None and not finished and len(grid) < _LONGEST_PATH:
            first = (
                2e-3
                * abs(fits[0].history["objective"].iloc[-1])
                / max(np.abs(values).sum(), 1e-300)
            )
            grid.append(_PATH_RATIO * strength or first)
    table = _rank("strength", grid, [_held_out_losses(one) for one in fits], fits)
    return Selection(table.assign(nonzero=counts), fits)


def choose_sigma(
    model: ModelLike,
    data: Data,
    *,
    held_out: Data,
    sigmas: Sequence[float] | None = None,
    **options: Any,
) -> Selection:
    """Fits under `Denoising(sigma)`, judged by minus the log-likelihood of the clean `held_out`.

    The objectives themselves cannot be compared, as each has a target of its own. By default σ
    runs from 3% to 50% of the columns' typical deviation.

    Args:
        model, data: As in `fit`.
        held_out: Rows that are not fitted.
        sigmas: The noise levels to try.
        **options: Further arguments of `fit`.
    """
    if "objective" in options:
        raise ModelError("`choose_sigma` sets the objective itself, to Denoising(sigma).")
    if sigmas is None:
        aside: dict[str, Any] = {name: options.get(name) for name in ("given", "clusters")}
        sample = read_table(data, missing=True, **aside).sample()
        units = Units.learn(transform_names(options.get("transform"), sample.layout), sample)
        sigmas = np.median(mean_and_spread(units.encode(sample.rows()))[1]) * 0.5 ** np.arange(
            5, 0, -1
        )
    options = {"progress": False} | options
    fits = [
        fit(model, data, objective=Denoising(sigma), held_out=held_out, **options)
        for sigma in sigmas
    ]
    selection = Selection(
        _rank("sigma", sigmas, [-one.log_prob(one._record.held_out) for one in fits], fits), fits
    )
    if len(fits) > 1 and selection.table["held_out"].idxmin() == max(sigmas):
        warn("The best σ is the largest that was tried. Pass `sigmas` that go further.")
    return selection


@precision()
def _held_out_losses(one: Fit) -> np.ndarray:
    record = one._record
    assert record.held_out is not None
    if isinstance(record.objective, Likelihood):
        return -one._likelihood(record.held_out, record.seed).values
    settings = one._bound, record.held_out, record.objective, record.engine, record.seed
    sweep, losses = Sweep.at(record.theta, *settings), np.empty(len(record.held_out))
    for batch in sweep.once(Request(record.theta, sweep.count, _PASSES), random_key(record.seed)):
        losses[batch.rows] = batch.losses.mean(0)
    return losses


def _rank(
    name: str, values: Sequence[float], losses: list[np.ndarray], fits: list[Fit]
) -> pd.DataFrame:
    """Each mean loss, with the standard error of its paired difference from the least."""
    if not fits:
        raise ModelError(f"There is no {name} to try.")
    rows = np.array(losses)
    differences = rows - rows[np.nanargmin(rows.mean(1))]
    held_out = fits[0]._record.held_out
    assert held_out is not None
    columns = {
        "held_out": rows.mean(1),
        "difference_se": np.sqrt(held_out.dependence.variance(differences.T)) / rows.shape[1],
        "converged": [one.converged for one in fits],
    }
    return pd.DataFrame(columns, pd.Index(values, name=name))
