"""The four calls of a `Density` that integrate, and how far each lands from an exact answer.

The errors of `log_prob` are in nats. Those of draws and means are errors of moments, in units of
the standard error that as many independent draws would have. So perfect draws have a root mean
square near 1, and a mean that rests on more than the draws has less.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import sm_latent as sml

SAMPLE, DRAWS = 4000, 200  # Asked of `sample`, and for each row of `predict` and `impute`.
EXACT_SAMPLE, EXACT_DRAWS = 50 * SAMPLE, 50 * DRAWS  # The exact draws that they are set against.
RESOLUTION = 1e-4  # In nats. No stated error counts as less, for an exact sum states none.

Rows = np.ndarray | pd.DataFrame
Features = Callable[[np.ndarray], np.ndarray]


class Errors(NamedTuple):
    """Signed errors, and the size that the library stated for each, if it did."""

    actual: np.ndarray
    stated: np.ndarray | None = None


class Check(NamedTuple):
    """A call on a density with a seed, and the errors of each part of its result."""

    name: str
    call: Callable[[sml.Density, int], Any]
    errors: Callable[[Any], dict[str, Errors]]


def log_prob(table: Rows, exact: np.ndarray) -> Check:
    def errors(result: tuple[np.ndarray, np.ndarray]) -> dict[str, Errors]:
        values, stated = result
        return {"nats": Errors(values - exact, np.maximum(stated, RESOLUTION))}

    return Check(
        "log_prob", lambda density, seed: density.log_prob(table, seed, return_error=True), errors
    )


def two_moments(x: np.ndarray) -> np.ndarray:
    """The columns, and the product of each pair of them."""
    first, second = np.triu_indices(x.shape[1])
    return np.hstack([x, x[:, first] * x[:, second]])


def sample(exact: np.ndarray, features: Features = two_moments) -> Check:
    """`exact` has exact draws, whose means of the `features` those of a sample should match."""
    gaps = _gaps(exact, features)
    return Check(
        "sample",
        lambda density, seed: density.sample(SAMPLE, seed),
        lambda draws: {"draws": gaps(draws)},
    )


def predict(table: Rows, mean: np.ndarray, exact: np.ndarray) -> Check:
    """`mean` is exact, with the axes (row, modelled column). `exact` has draws in front of them."""
    return Check(
        "predict", lambda density, seed: density.predict(table, DRAWS, seed), _of_cells(mean, exact)
    )


def impute(table: Rows, mean: np.ndarray, exact: np.ndarray) -> Check:
    """As for `predict`, though only the holes count. Any covariates are the last columns."""
    cells = np.asarray(table, float)[:, : mean.shape[1]]
    mean, exact = (np.where(np.isnan(cells), one, cells) for one in (mean, exact))
    return Check(
        "impute", lambda density, seed: density.impute(table, DRAWS, seed), _of_cells(mean, exact)
    )


def _of_cells(mean: np.ndarray, exact: np.ndarray) -> Callable[[Any], dict[str, Errors]]:
    def features(draws: np.ndarray) -> np.ndarray:
        """Each cell's place and spread, and the spread of a row's sum, which shows dependence."""
        centred = draws - mean
        parts = [centred, np.abs(centred), np.abs(centred.sum(2, keepdims=True))]
        return np.dstack(parts).reshape(len(draws), -1)

    gaps, deviation = _gaps(exact, features), (exact - mean).std(0)
    varies = deviation > 0

    def errors(result: Any) -> dict[str, Errors]:
        means, draws = (np.asarray(one, float)[..., : mean.shape[1]] for one in result)
        off = (means - mean)[varies] / deviation[varies] * np.sqrt(DRAWS)
        return {"draws": gaps(draws), "mean": Errors(off)}

    return errors


def _gaps(exact: np.ndarray, features: Features) -> Callable[[np.ndarray], Errors]:
    """A function from draws to the errors of their features' means. Constants are left out."""
    values = features(exact)
    varies = np.ptp(values, axis=0) > 0
    mean, deviation, count = values.mean(0)[varies], values.std(0)[varies], len(exact)

    def gaps(draws: np.ndarray) -> Errors:
        unit = deviation * np.sqrt(1 / len(draws) + 1 / count)
        return Errors((features(draws).mean(0)[varies] - mean) / unit)

    return gaps
