"""Choosing a penalty's strength or a noise level on held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sm_latent._numbers import precision, random_key
from sm_latent._types import Data
from sm_latent.data import Table, read_table
from sm_latent.data.design import Design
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
_FIRST_SHARE = 2e-3  # Of the strength at which the penalty would be as large as J.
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
    fits, options = [], {"progress": False} | options
    grid, counts = [0.0] if strengths is None else sorted(strengths), []
    for strength in grid:  # The default grid grows as it is walked.
        last = fit(model, data, penalty=L1(strength, *names), held_out=held_out, **options)
        options |= {"init": last.params, "restarts": 1, "objective": last._record.objective}
        values = flatten([last.params[name] for name in names or last.params])
        fits.append(last)
        counts.append(np.count_nonzero(values))
        finished = strength and not last._record.theta[last._record.l1 > 0].any()
        if strengths is None and not finished and len(grid) < _LONGEST_PATH:
            climbed = isinstance(last._record.objective, Likelihood)  # It has no natural zero.
            even = abs(climbed or last.history.objective.iloc[-1]) / max(
                np.abs(values).sum(), 1e-300
            )
            grid.append(_PATH_RATIO * strength or _FIRST_SHARE * even)
    return Selection(_rank("strength", grid, fits, _losses).assign(nonzero=counts), fits)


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
        reading: dict = {name: options.get(name) for name in ("given", "groups", *Design._fields)}
        sample, transform = (
            read_table(data, missing=True, **reading).sample(),
            options.get("transform"),
        )
        units = Units.learn(transform_names(transform, sample.layout), sample)
        spread = np.median(mean_and_spread(units.encode(sample.rows()))[1])
        sigmas = spread * 0.5 ** np.arange(5, 0, -1)
    options = {"progress": False} | options
    fits = [
        fit(model, data, objective=Denoising(one), held_out=held_out, **options) for one in sigmas
    ]
    table = _rank("sigma", sigmas, fits, lambda one, rows: -one._likelihood(rows, 0).values)
    if len(fits) > 1 and table.held_out.idxmin() == max(sigmas):
        warn("The best σ is the largest that was tried. Pass `sigmas` that go further.")
    return Selection(table, fits)


@precision()
def _losses(one: Fit, rows: Table) -> np.ndarray:
    """Each row's term of the fit's own objective."""
    record, losses = one._record, np.empty(len(rows))
    if isinstance(record.objective, Likelihood):
        return -one._likelihood(rows, record.seed).values
    sweep = Sweep.at(record.theta, one._bound, rows, record.objective, record.engine, record.seed)
    for batch in sweep.once(Request(record.theta, sweep.count, _PASSES), random_key(record.seed)):
        losses[batch.rows] = batch.losses.mean(0)
    return rows.among_members(losses[: sweep.count])


@precision()
def _rank(
    name: str, values: Sequence[float], fits: list[Fit], score: Callable[[Fit, Table], np.ndarray]
) -> pd.DataFrame:
    """Each mean held-out loss, with the standard error of its paired difference from the least."""
    if not (fits and (rows := fits[0]._record.held_out)):
        raise ModelError(f"There is no {name} to try, or no held-out row to judge it by.")
    losses = np.array([score(one, rows) for one in fits])
    differences = losses - losses[np.nanargmin(means := rows.dependence.mean(losses.T))]
    columns = {
        "held_out": means,
        "difference_se": np.sqrt(rows.dependence.variance(differences.T)) / len(rows),
        "converged": [one.converged for one in fits],
    }
    return pd.DataFrame(columns, pd.Index(values, name=name))
