"""A model with covariates, at many values of them at once: its normalisers, draws and means.

A row with no x has the model as its posterior and the normaliser as its marginal.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sm_latent._numbers import as_float
from sm_latent.data import Row
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.model import Params
from sm_latent.sampling.completion import Completion
from sm_latent.sampling.row_laws import IN_DOUBT, INFINITE, SOUND, RowLaws
from sm_latent.sampling.row_marginals import ERROR
from sm_latent.sampling.tempered import IMPROPER, NORMALISER_ERROR, UNRELIABLE

__all__ = ["INFINITE", "SOUND", "Conditional", "complaints"]


class Normalisers(NamedTuple):
    """For each row: log Z, its error, its status, and which distinct covariates it has."""

    values: np.ndarray
    errors: np.ndarray
    status: np.ndarray
    groups: np.ndarray


class Predicted(NamedTuple):
    """Flat rows in the user's units, with the axes (draws, rows, columns) and (rows, columns)."""

    draws: np.ndarray
    means: np.ndarray
    status: np.ndarray


@dataclass(frozen=True)
class Conditional:
    bound: BoundModel
    params: Params
    seed: int

    def normalisers(self, rows: Row, *, quadrature: bool) -> Normalisers:
        """Each is so accurate that their mean is about as good as a whole model's normaliser."""
        c, first, groups = np.unique(rows.c, return_index=True, return_inverse=True, axis=0)
        empty, allowed = self._empty(c), min(NORMALISER_ERROR * np.sqrt(len(c)), ERROR)
        if self.bound.columns.discrete.any():
            found = Completion(**vars(self)).masses(empty, allowed, quadrature)[:3]
        else:
            found = RowLaws(**vars(self)).masses(empty, allowed, quadrature, rows.x[first])
        values, errors, status = found
        return Normalisers(values[groups], errors[groups], status[groups], groups)

    def predict(self, c: np.ndarray, draws: int, *, means: bool = True) -> Predicted:
        """Independent draws for each row of c. Without `means`, those are rough and sooner done."""
        return self.complete(self._empty(c), draws, means=means)

    def complete(self, rows: Row, draws: int, *, means: bool = True) -> Predicted:
        """The same for the holes of any rows. Only a model with discrete columns takes cells."""
        bound, width = self.bound, self.bound.layout.width
        keys = np.hstack([np.nan_to_num(rows.x, nan=np.inf), rows.c])
        _, first, groups, counts = np.unique(keys, True, True, True, axis=0)
        distinct = Row(rows.x[first], rows.c[first])
        if bound.columns.discrete.any():
            found = Completion(**vars(self)).draws(distinct, counts * draws, means)
            drawn, centres, status = found.draws, found.centres, found.status
        else:
            drawn, centres, status = RowLaws(**vars(self)).draws(distinct, counts * draws, means)
        by_row = drawn.reshape(-1, draws, width)[np.argsort(np.argsort(groups, kind="stable"))]
        centres = bound.units.turn(bound.columns.project(centres))
        return Predicted(by_row.swapaxes(0, 1), centres[groups], status[groups])

    def _empty(self, c: np.ndarray) -> Row:
        return as_float(Row(np.full((len(c), self.bound.layout.width), np.nan), c))


def complaints(status: np.ndarray) -> list[tuple[np.ndarray, Finding]]:
    """The rows of each bad status, with the end of a sentence about them."""
    known = {
        INFINITE: Finding(
            IMPROPER,
            "have covariates at which the density seems to have no finite normaliser, or no mass, "
            "so the result is NaN there. Write the model so that it decays in every direction for "
            "all covariates, for instance with a positive precision, or declare the support.",
        ),
        IN_DOUBT: Finding(
            UNRELIABLE,
            "have covariates at which draws and the likelihood are unreliable. The density may "
            "have very many modes, mass within rounding of a boundary, or no finite normaliser. "
            "Compare results between seeds.",
        ),
    }
    return [(status == code, one) for code, one in known.items() if (status == code).any()]
