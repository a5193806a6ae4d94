"""What an analysis is, and the pieces of which several are made."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpyro
import pandas as pd
from numpyro.distributions import constraints

import sm_latent as sml

from .references import Answer


class Analysis(NamedTuple):
    """`bare` is the same model without its normaliser, where leaving that out changes nothing."""

    model: Callable
    table: pd.DataFrame
    options: dict[str, Any]
    reference: Callable[[], Answer]
    bare: sml.Model | None = None


def design(table: pd.DataFrame, columns: str) -> pd.DataFrame:
    """An intercept, the numbers as they are, and dummies for text."""
    X = pd.get_dummies(table[columns.split()], drop_first=True, dtype=float)
    return X.assign(intercept=1.0).astype(float)


def regression(
    law: Callable, y: Any, X: pd.DataFrame, reference: Callable, bare: tuple = (), **more: Any
) -> Analysis:
    """`law(X, **more)` is the response's distribution. `bare` is a kernel, and a support."""

    def model(X, y=None, **more):
        numpyro.sample("y", law(X, **more), obs=y)

    def without(X, y=None, **more):
        numpyro.factor("y", bare[0](y, X, **more))

    table, given = X.assign(y=y, **more), {"X": list(X), **{name: name for name in more}}
    twin = sml.Model.from_numpyro(without, support=bare[1]) if bare else None
    return Analysis(model, table, {"given": given}, reference, twin)


def linear(X: Any, name: str = "b") -> Any:
    return X @ numpyro.param(name, np.zeros(X.shape[-1]))


def positive(name: str, start: Any = 1.0) -> Any:
    return numpyro.param(name, start, constraint=constraints.positive)
