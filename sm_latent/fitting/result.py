"""`Fit`: a density, with the record of how it was found."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sm_latent._numbers import precision
from sm_latent._progress import long_work
from sm_latent._types import Data
from sm_latent.bayes.results import posterior_data
from sm_latent.bayes.sampling import sample_posterior
from sm_latent.data import Table
from sm_latent.density import Density
from sm_latent.errors import DataError, FitWarning, ModelError, warn
from sm_latent.fitting.diagnosis import Diagnosis, diagnose, poor_fit
from sm_latent.fitting.record import Record
from sm_latent.fitting.report import Page, describe_distance, fit_page
from sm_latent.fitting.storage import Saved, read_fit, write_fit
from sm_latent.fitting.storage.container import writable
from sm_latent.frontends import BoundModel, ModelLike
from sm_latent.frontends.priors import Laws
from sm_latent.inference.estimates import Estimates, WaldTest
from sm_latent.inference.inference_data import inference_data
from sm_latent.inference.quantities import Quantities
from sm_latent.inference.sandwich import Sandwich
from sm_latent.inference.standard_errors import estimate, stored_estimates
from sm_latent.inference.total_variation import TotalVariation, total_variation_report
from sm_latent.model import Params
from sm_latent.model.parameters import entry_names, flatten, unflatten
from sm_latent.objectives import Likelihood

__all__ = ["Fit", "Record", "load"]

# Printing a fit samples from it only up to this many columns and latents, and this cost.
_QUICK_SIZE, _QUICK_COST = 16, 5000
_QUICK_SIZE_GIVEN = 2  # Each row then has a density of its own, and only quadrature is quick.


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

    @precision()
    def __init__(self, bound: BoundModel, record: Record, progress: bool = True) -> None:
        self._set(bound, bound.space.params(record.theta), record.engine, progress)
        self._record = record
        self.converged, self.history = record.converged, record.history
        self._sandwich: Sandwich | None = None
        self._stored_errors: dict[str, Any] | None = None
        self._distance: TotalVariation | None = None  # The last to its own held-out rows.

    @property
    @long_work
    def standard_errors(self) -> Params:
        """Sandwich standard errors, in a dict like `params`. They are computed on first use.

        They hold whether or not the model is true. An entry with none is NaN, and a `FitWarning`
        says why. Past 6,000 free parameters, ask `derive` for the entries that you need.
        """
        errors = unflatten(self._estimates().errors, self.params)
        return {name: errors[name] for name in self.params}

    @long_work
    def covariance(self, *, labels: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """The covariance of the estimates, labelled like `summary`.

        Args:
            labels: Names for the places along parameters' axes, as in `summary`.
        """
        order, names = _entries(self.params, "parameter", labels)
        covariance = self._estimates().covariance(order)
        return pd.DataFrame(covariance, names, names, copy=False)

    @long_work
    def summary(
        self, level: float = 0.95, *, labels: Mapping[str, Any] | None = None
    ) -> pd.DataFrame:
        """One row for each entry of the parameters, with its errors and a confidence interval.

        `monte_carlo_error` is how far another seed would move the estimate. The interval from
        `lower` to `upper` allows for both errors and keeps within the entry's constraint. `note`
        says why an entry has none. After an L1 penalty, they belong to the column `debiased`.
        With priors they are those of a normal approximation at the mode: see `sample_params`.

        Args:
            level: The chance that an interval covers the true value.
            labels: Names for the places along parameters' axes, so that `W[0, 1]` reads
                `W[age, size]`. For each parameter, a list or None for each axis, or one list
                for all its axes.
        """
        entry_names(self.params, labels)  # Bad labels are refused before the long work.
        return self._table(None, level, "parameter", labels)

    @long_work
    def derive(
        self,
        fn: Callable[[Params], Any],
        level: float = 0.95,
        *,
        labels: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """A table like `summary` for quantities that follow from the parameters.

        The errors are the delta method's. A quantity that the data identify gets one even if the
        parameters in it do not.

        Args:
            fn: A JAX function from a dict like `params` to a number, an array or a dict of them.
            level: The chance that an interval covers the true value.
            labels: Names for the places along the quantities' axes, as in `summary`.
        """
        return self._table(_required(fn), level, "quantity", labels)

    @long_work
    def test(self, fn: Callable[[Params], Any]) -> WaldTest:
        """Wald's test that `fn(params)` is zero, with `.statistic`, `.df` and `.p_value`.

        Where it is not valid, as for a variance of zero, it warns and `p_value` is NaN.

        Args:
            fn: A JAX function from a dict like `params` to a number, an array or a dict of them.
                Entries that repeat others, as in a symmetric matrix, count once.
        """
        found = self._estimates(_required(fn)).test(self._record.rows)
        if found.note:
            verdict = "is not valid" if np.isnan(found.p_value) else "is doubtful"
            warn(f"Wald's test {verdict} here: {found.note}.")
        return found

    @long_work
    def sample_params(
        self,
        draws: int = 1000,
        chains: int = 4,
        seed: int = 0,
        *,
        labels: Mapping[str, Any] | None = None,
    ) -> Any:
        """The posterior of the parameters of a fit with priors, by NUTS, in ArviZ's own container.

        The groups are `posterior`, `sample_stats`, `observed_data`, `posterior_predictive`, and
        `log_likelihood` for each row or group, with the latents integrated out. An improper
        posterior raises `ModelError`, and chains that diverge or disagree give a `FitWarning`.

        Args:
            draws: The number in each chain. The warm-up and any thinning are found as it runs.
            chains: The number of chains.
            seed: Fixes the random draws.
            labels: Names for the places along parameters' axes, as in `summary`.
        """
        entry_names(self.params, labels)
        bound, record = self._bound, self._record
        # Chains cannot leave an edge, or the neck of a funnel in which a search has ended.
        first = bound.space.free(bound.description.params)
        lost = bound.space.bounded | (not isinstance(record.objective, Likelihood))
        theta = np.where(record.at_edge | lost & (not self.converged), first, record.theta)
        posterior, found = sample_posterior(bound, self._known_rows(), theta, draws, chains, seed)
        return posterior_data(posterior, found, labels or {})

    @long_work
    def total_variation(self, held_out: Data | None = None, seed: int = 0) -> TotalVariation:
        """The distance from the model's draws to `held_out`, with the floor that chance gives.

        Args:
            held_out: Rows that were not fitted. By default, those that `fit` was given.
            seed: Fixes the random draws.
        """
        rows = self._record.held_out if held_out is None else held_out
        if rows is None:
            raise DataError("This fit has no held-out rows. Pass some here, or to `fit`.")
        found = total_variation_report(self, rows, seed)
        if held_out is None:
            self._distance = found
        return found

    @long_work
    def diagnose(self, seed: int = 0) -> Diagnosis:
        """Check convergence, the chains, the fit to the data, and each known way to go wrong.

        It draws from the posterior and from the model. What it finds is reported, not warned of.

        Args:
            seed: Fixes the random draws.
        """
        return diagnose(self, self._record, seed)

    @long_work
    def to_arviz(self, rows: int | None = None, draws: int = 200, seed: int = 0) -> Any:
        """Training rows, their latents and draws from the model, in ArviZ's own container.

        The groups are `observed_data`, `posterior_predictive` and, with latents, `posterior` and
        `sample_stats`.

        Args:
            rows: How many to take at random from a large table. By default 2,000, or as many as
                give about 16 million numbers.
            draws: The number of draws in each chain.
            seed: Fixes the random draws.
        """
        return inference_data(self, rows, draws, seed)

    @long_work
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file, which `load` opens. An existing file is replaced atomically.

        It holds training and held-out rows, any standard errors already computed, and no code.
        Of a very long table it holds a subset, so the errors are computed first.

        Args:
            path: The file to write, in a directory that exists.
        """
        writable(path)
        if self._record.whole and not self._sandwich:
            with suppress(ModelError, DataError):  # A fit that has no errors is still saved.
                _ = self._own_estimates
        kept = self._sandwich, self._stored_errors
        write_fit(path, Saved(self._bound, self._record, self.params, *kept))

    def __repr__(self) -> str:
        return (
            f"Fit(params={list(self.params)}, rows={self._record.rows}, converged={self.converged})"
        )

    def __str__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()

    @precision()
    def _page(self) -> Page:
        bound, record, distance = self._bound, self._record, ""
        computed = self._own_estimates.findings if self._sandwich or self._stored_errors else []
        findings = [one for one in computed if one not in record.findings]
        if record.held_out is not None:
            distance = "not computed, as the model is large: call total_variation()"
            most, joint = _QUICK_SIZE_GIVEN if bound.layout.given else _QUICK_SIZE, bound.joint()
            if self._distance or (
                bound.layout.width + joint.size <= most and joint.cost <= _QUICK_COST
            ):
                try:  # What it would warn of is shown as findings.
                    with warnings.catch_warnings(action="ignore", category=FitWarning):
                        found = self._distance or self.total_variation()
                    distance = describe_distance(found, "held-out")
                    findings += [*found.findings, *poor_fit(record, found, "held-out")]
                except (ModelError, DataError) as error:
                    distance = f"unknown. {error}"
        return fit_page(bound, record, self.params, distance, findings)

    def _known_rows(self) -> Table:
        if (table := self._record.fitted_rows(self._bound)).total < self._record.rows:
            raise DataError(
                "This fit holds only some of its rows, as it ran in several processes or was "
                "interrupted. Fit again in one process, with `init=fit.params`. Or, to predict "
                "for a group, put its rows beside the new ones and use `impute`."
            )
        return table

    def _table(
        self, fn: Callable[[Params], Any] | None, level: float, noun: str, labels: Mapping | None
    ) -> pd.DataFrame:
        if not (isinstance(level, float | np.floating) and 0 < level < 1):
            raise ModelError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")
        found = self._estimates(fn)
        lower, upper = found.interval(level)
        usual = "normal approximation at the posterior's mode" * bool(self._bound.prior)
        columns = {
            "estimate": found.values,
            **({} if found.debiased is None else {"debiased": found.debiased}),
            "standard_error": found.errors,
            "lower": lower,
            "upper": upper,
            "monte_carlo_error": found.monte_carlo,
            "note": [
                note or (usual if self.converged else "not converged") for note in found.notes
            ],
        }
        order, names = _entries(found.quantities.like, noun, labels)
        table = pd.DataFrame(columns).iloc[order].set_axis(names)
        table.attrs = {"degrees_of_freedom": found.df, "lags": found.sandwich.lags}
        return table

    def _estimates(self, fn: Callable[[Params], Any] | None = None) -> Estimates:
        """Of the entries of `fn(params)`, or of the parameters. Each call warns of any doubts."""
        found = self._own_estimates if fn is None else self._estimate(Quantities(self._bound, fn))
        if not self.converged:
            warn("The fit did not converge, so its standard errors and intervals do not hold.")
        elif self._record.settled:
            warn("The fit has spare weights, so its standard errors and intervals do not hold.")
        for finding in found.findings:
            warn(finding.message)
        return found

    @cached_property
    def _own_estimates(self) -> Estimates:
        quantities = Quantities(self._bound)
        if self._stored_errors:
            solution = self._record.solution(self._bound, self._bound.sample)
            found = stored_estimates(solution, quantities, self._stored_errors)
        else:
            found = self._estimate(quantities)
        return replace(found, values=flatten(self.params))

    def _estimate(self, quantities: Quantities) -> Estimates:
        # Once there is a sandwich, the table is needed no more.
        table = self._bound.sample if self._sandwich else self._record.fitted_rows(self._bound)
        solution = self._record.solution(self._bound, table)

        def dense() -> Sandwich:
            self._sandwich = self._sandwich or solution.sandwich()
            return self._sandwich

        return estimate(solution, quantities, dense)


def _required(fn: object) -> Callable[[Params], Any]:
    if not callable(fn):
        raise ModelError(
            '`fn` must be a function of the parameters, such as `lambda p: p["a"] - p["b"]`, not '
            f"{fn!r}."
        )
    return fn


def _entries(like: Params, noun: str, labels: Mapping | None) -> tuple[np.ndarray, pd.Index]:
    """The places in `flatten(like)` of the entries in the user's order, and their names."""
    names = np.array(entry_names(like, labels), object)
    places = unflatten(np.arange(len(names)), like)
    order = flatten([places[name] for name in like])
    return order, pd.Index(names[order], name=noun)


@precision()
def load(path: str | os.PathLike[str], model: ModelLike, *, prior: Laws | None = None) -> Fit:
    """The `Fit` in a file that `Fit.save` or `checkpoint=` wrote.

    A damaged, foreign or newer file raises `DataError`, and a model that differs from the fitted
    one raises `ModelError`.

    Args:
        path: The file.
        model: The model that was fitted, since the file holds no code.
        prior: Only those of its priors that are not NumPyro's own distributions.
    """
    saved = read_fit(path, model, prior)
    result = Fit(saved.bound, saved.record)
    result.params = saved.params
    result._sandwich, result._stored_errors = saved.sandwich, saved.errors
    return result
