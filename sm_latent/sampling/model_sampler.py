"""Draws from a whole model and its normaliser, by the method that its columns call for."""

from typing import Any

import numpy as np

from sm_latent._numbers import as_float
from sm_latent.data import Row
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.model import Params
from sm_latent.sampling.completion import Completed, Completion
from sm_latent.sampling.row_laws import IN_DOUBT, INFINITE
from sm_latent.sampling.tempered import (
    NORMALISER_ERROR,
    UNRELIABLE,
    Estimate,
    SamplingReport,
    TemperedSampler,
    no_normaliser,
)

__all__ = ["Estimate", "ModelSampler", "SamplingReport"]

_RUNS = 8
_PROBLEMS = {
    INFINITE: no_normaliser("its mass does not fall off far from the data, or it has none"),
    IN_DOUBT: Finding(
        UNRELIABLE,
        "The sampler's weights degenerate, or its chains were still moving when it stopped, so the "
        "draws and the likelihood are unreliable. The density may have many separate modes, or no "
        "finite normaliser. Compare results between seeds.",
    ),
}


class ModelSampler:
    """Everything follows from the seed. `c` is one row's covariates."""

    def __init__(self, bound: BoundModel, params: Params, seed: int, c: Any = None) -> None:
        discrete = bound.columns.discrete.any()
        self._sampler = (_EmptyRow if discrete else TemperedSampler)(bound, params, seed, c)

    @property
    def report(self) -> SamplingReport:
        return self._sampler.report

    def draw(self, count: int) -> np.ndarray:
        """Rows in the model's units. They are NaN if there is no finite normaliser."""
        return self._sampler.draw(count)

    def draws_by_run(self, count: int) -> np.ndarray:
        """At least so many, with the axes (independent runs, rows, columns)."""
        return self._sampler.draws_by_run(count)

    def log_normaliser(self, *, quadrature: bool) -> Estimate:
        return self._sampler.log_normaliser(quadrature=quadrature)


class _EmptyRow:
    """A model with discrete columns, as the completion of a row that has no cells."""

    def __init__(self, bound: BoundModel, params: Params, seed: int, c: Any) -> None:
        x, c = np.full((1, bound.layout.width), np.nan), np.zeros(0) if c is None else c
        self._row, self._completion = as_float(Row(x, c[None])), Completion(bound, params, seed)
        self._status: int | None = None

    @property
    def report(self) -> SamplingReport:
        if self._status is None:
            self.draw(0)
        return SamplingReport(_PROBLEMS.get(self._status or 0), escaped=self._status == INFINITE)

    def draw(self, count: int) -> np.ndarray:
        return self.draws_by_run(count, 1)[0]

    def draws_by_run(self, count: int, runs: int = _RUNS) -> np.ndarray:
        rows, each = Row(*(part.repeat(runs, 0) for part in self._row)), -(-count // runs)
        found = self._noted(self._completion.draws(rows, np.full(runs, each), means=False))
        return self._completion.bound.units.encode(found.draws).reshape(runs, each, rows.x.shape[1])

    def log_normaliser(self, *, quadrature: bool) -> Estimate:
        found = self._noted(self._completion.masses(self._row, NORMALISER_ERROR, quadrature))
        return Estimate(float(found.values[0]), float(found.errors[0]))

    def _noted(self, found: Completed) -> Completed:
        self._status = int(found.status.max())
        return found
