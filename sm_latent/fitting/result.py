"""`Fit`: a density, with the record of how it was found."""

import os
import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from sm_latent._progress import long_work
from sm_latent.errors import DataError, FitWarning, ModelError, warn
from sm_latent.fitting.diagnosis import Diagnosis, diagnose, poor_fit
from sm_latent.fitting.record import Record
from sm_latent.fitting.report import Page, describe_distance, fit_page
from sm_latent.fitting.storage import Saved, read_fit, write_fit
from sm_latent.frontends import BoundModel
from sm_latent.inference.inference_data import inference_data
from sm_latent.inference.standard_errors import (
    Solution,
    Uncertainty,
    require_few_parameters,
    uncertainty,
)
from sm_latent.inference.total_variation import TotalVariation, total_variation_report
from sm_latent.model import Params
from sm_latent.model.parameters import entry_names, flatten, unflatten
from sm_latent.sampling import Density

__all__ = ["Fit", "Record", "load"]

# Printing a fit samples from it only up to this many columns and latents, and this cost.
_QUICK_SIZE, _QUICK_COST = 16, 5000


class Fit(Density):
    """The result of `fit`: a `Density` at the estimate, with its uncertainty and its checks.

    `params` holds the estimate, `converged` says whether to trust it, and `history` has the
    objective and the sampler's health at each step.

    >>> from sm_latent import Model, fit
    >>> model = Model.from_log_joint(lambda p, x, z: -((x - p["mean"]) ** 2) / 2, {"mean": 0.0})
    >>> result = fit(model, [1.0, 2.0, 3.0, 6.0], progress=False)
    >>> result.summary()[["estimate", "standard_error"]].round(2).to_numpy()
    array([[3.  , 1.08]])
    """

    def __init__(self, bound: BoundModel, record: Record, progress: bool = True) -> None:
        self._set(bound, bound.space.params(record.theta), record.engine, progress)
        self._record = record
        self.converged, self.history = record.converged, record.history
        self._uncertainty: Uncertainty | None = None
        self._distances: dict[int, TotalVariation] = {}

    @property
    def standard_errors(self) -> Params:
        """Sandwich standard errors, in a dict like `params`. They are computed on first use.

        They hold whether or not the model is true. An entry with none is NaN, and a `FitWarning`
        says why. A model may have at most 500 free parameters.
        """
        errors = unflatten(self._errors().errors, self.params)
        return {name: errors[name] for name in self.params}

    def covariance(self) -> pd.DataFrame:
        """The covariance of the estimates, labelled like `summary`."""
        order, names = self._entries()
        return pd.DataFrame(self._errors().covariance[np.ix_(order, order)], names, names)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """One row for each entry of the parameters, with its errors and a confidence interval.

        `monte_carlo_error` is how far another seed would move the estimate. The interval from
        `lower` to `upper` allows for both errors, and `note` says why an entry has none.
        """
        if not (isinstance(level, float | np.floating) and 0 < level < 1):
            raise ModelError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")
        found, estimate = self._errors(), flatten(self.params)
        reach = ndtri((1 + level) / 2) * np.hypot(found.errors, found.monte_carlo)
        columns = {
            "estimate": estimate,
            "standard_error": found.errors,
            "lower": estimate - reach,
            "upper": estimate + reach,
            "monte_carlo_error": found.monte_carlo,
            "note": [note or ("" if self.converged else "not converged") for note in found.notes],
        }
        order, names = self._entries()
        return pd.DataFrame(columns).iloc[order].set_axis(names)

    @long_work
    def total_variation(self, held_out: Any = None, seed: int = 0) -> TotalVariation:
        """The distance from the model's draws to `held_out`, with the floor that chance gives.

        By default the rows are those that `fit` was given as `held_out`.
        """
        if held_out is not None:
            return total_variation_report(self, held_out, seed)
        if self._record.held_out is None:
            raise DataError("This fit has no held-out rows. Pass some here, or to `fit`.")
        if seed not in self._distances:
            self._distances[seed] = total_variation_report(self, self._record.held_out, seed)
        else:
            for finding in self._distances[seed].findings:
                warn(finding.message)
        return self._distances[seed]

    @long_work
    def diagnose(self, seed: int = 0) -> Diagnosis:
        """Check convergence, the chains, the fit to the data, and each known way to go wrong.

        It draws from the posterior and from the model. What it finds is reported, not warned of.
        """
        return diagnose(self, self._record, seed)

    @long_work
    def to_arviz(self, rows: int | None = None, draws: int = 200, seed: int = 0) -> Any:
        """Training rows, their latents and draws from the model, in ArviZ's own container.

        The groups are `observed_data`, `posterior_predictive` and, with latents, `posterior` and
        `sample_stats`. Of a large table it takes `rows` at random: by default 2,000, or as many
        as give about 16 million numbers.
        """
        return inference_data(self, rows, draws, seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file, which `load` opens. An existing file is replaced atomically.

        It holds training and held-out rows, any standard errors already computed, and no code.
        """
        write_fit(path, Saved(self._bound, self._record, self.params, self._uncertainty))

    def __repr__(self) -> str:
        return (
            f"Fit(params={list(self.params)}, rows={self._record.rows}, converged={self.converged})"
        )

    def __str__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()

    def _page(self) -> Page:
        distance, findings = None, list(self._uncertainty.findings if self._uncertainty else [])
        if self._record.held_out is not None:
            distance = "not computed, as the model is large: call total_variation()"
            joint = self._bound.joint()
            size = self._bound.layout.width + joint.size
            if 0 in self._distances or (size <= _QUICK_SIZE and joint.cost <= _QUICK_COST):
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore", FitWarning)  # It is shown as a finding.
                        found = self.total_variation()
                    distance = describe_distance(found, "held-out")
                    findings += [*found.findings, *poor_fit(self._record, found, "held-out")]
                except (ModelError, DataError) as error:
                    distance = f"unknown. {error}"
        return fit_page(self._bound, self._record, self.params, distance, findings)

    def _entries(self) -> tuple[np.ndarray, pd.Index]:
        """The places in `flatten(params)` of the entries in the user's order, and their names."""
        names = np.array(entry_names(self.params), object)
        places = unflatten(np.arange(len(names)), self.params)
        order = flatten([places[name] for name in self.params])
        return order, pd.Index(names[order], name="parameter")

    def _errors(self) -> Uncertainty:
        record = self._record
        if self._uncertainty is None:
            require_few_parameters(len(record.theta))
            curvature = record.penalty_curvature()
            if record.stored_curvature is not None and np.isnan(curvature).any():
                raise ModelError(
                    "Standard errors need this fit's penalty, which is code and was not saved. "
                    "Fit again with `init=fit.params`, and call `summary()` before `save`."
                )
            solution = Solution(
                theta=record.theta,
                objective=record.objective,
                engine=record.engine,
                rows=record.rows,
                averaged=record.averaged,
                at_edge=record.at_edge,
                sparse=record.penalty.weights > 0,
                curvature=curvature,
                seed=record.seed,
            )
            self._uncertainty = uncertainty(self._bound, solution)
        if not self.converged:
            warn("The fit did not converge, so its standard errors and intervals do not hold.")
        for finding in self._uncertainty.findings:
            warn(finding.message)
        return self._uncertainty


def load(path: str | os.PathLike[str], model: Any) -> Fit:
    """The `Fit` in a file that `Fit.save` or `checkpoint=` wrote.

    The file holds no code, so it needs the same `model` again. A damaged, foreign or newer file
    raises `DataError`, and a model that differs from the fitted one raises `ModelError`.
    """
    saved = read_fit(path, model)
    result = Fit(saved.bound, saved.record)
    result.params, result._uncertainty = saved.params, saved.uncertainty
    return result
