"""Independent answers: an estimate and its robust standard errors, for each parameter."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import optimize
from statsmodels.tools.numdiff import approx_fprime, approx_hess

Answer = dict[str, tuple[np.ndarray, np.ndarray]]


def glm(y: object, X: pd.DataFrame, family: sm.families.Family, **options: object) -> Answer:
    model = sm.GLM(y, X, family, **options)
    found = model.fit(model.fit().params, method="newton", cov_type="HC0")
    return {"b": (found.params.to_numpy(), found.bse.to_numpy())}


def counts(model: object, *names: tuple[str, int]) -> Answer:
    """A count model of statsmodels, whose parameters come in blocks of these names and sizes."""
    start = model.fit(method="bfgs", maxiter=2000, disp=False).params
    found = model.fit(start, method="newton", cov_type="HC0", disp=False)
    return _blocks(np.asarray(found.params), np.asarray(found.bse), names)


def by_scipy(log_likelihoods: Callable, start: dict, units: dict | None = None) -> Answer:
    """The maximum of `log_likelihoods(**params)`, which has an entry for each row.

    `units` has a matrix for any parameter whose entries are collinear or differ in size.
    """
    names = [(name, np.size(value)) for name, value in start.items()]
    basis = np.diag(np.abs(np.hstack([*start.values()])).clip(1.0))
    ends = np.cumsum([0, *(size for _, size in names)])
    for (name, _), low, high in zip(names, ends, ends[1:], strict=False):
        basis[low:high, low:high] = (units or {}).get(name, basis[low:high, low:high])

    def rows(v: np.ndarray) -> np.ndarray:
        parts = _blocks(basis @ v, v, names)
        with np.errstate(all="ignore"):
            return log_likelihoods(**{name: one[0] for name, one in parts.items()})

    def loss(v: np.ndarray) -> float:
        return np.nan_to_num(-rows(v).mean(), nan=1e10, posinf=1e10)

    v = np.linalg.solve(basis, np.hstack([*start.values()]))
    v = optimize.minimize(loss, v, method="Nelder-Mead", options={"maxfev": 500}).x
    v = optimize.minimize(loss, v, method="BFGS", jac="3-point", tol=1e-9).x
    gradients = approx_fprime(v, rows, centered=True)
    influence = basis @ np.linalg.solve(approx_hess(v, loss), gradients.T) / len(gradients)
    return _blocks(basis @ v, np.linalg.norm(influence, axis=1), names)


def whitening(X: pd.DataFrame) -> np.ndarray:
    return np.linalg.inv(np.linalg.qr(X / len(X) ** 0.5)[1])


def _blocks(values: np.ndarray, errors: np.ndarray, names: object) -> Answer:
    cuts = np.cumsum([size for _, size in names])
    parts = zip(np.split(values, cuts), np.split(errors, cuts), strict=True)
    return {name: part for (name, _), part in zip(names, parts, strict=False)}
