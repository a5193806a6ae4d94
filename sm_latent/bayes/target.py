"""The log posterior as a sum of terms, and what an error in it does to the posterior."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from sm_latent._jax import Program, compiled


class Term(NamedTuple):
    """The rows or groups at `units` each add the log of the integral at its place in `owners`.

    A normaliser has the `sign` -1.
    """

    integrals: Any  # `Framed`, or a `Pool`.
    units: np.ndarray
    owners: np.ndarray
    sign: float
    counts: np.ndarray  # The factor on each integral.

    @classmethod
    def of(cls, integrals: object, units: np.ndarray, owners: np.ndarray, sign: float) -> "Term":
        return cls(integrals, units, owners, sign, sign * np.bincount(owners))


class Target(NamedTuple):
    """`closed` has the priors, the Jacobian of θ, and any closed form of the normaliser."""

    closed: Callable[[Array], Array | float]
    constrain: Program
    terms: list[Term]

    @property
    def sizes(self) -> list[int]:
        """The number of sampled unknowns in each term."""
        return [one.means.size if one.sampled else 0 for one, *_ in self.terms]

    def __call__(self, theta: Array, epsilon: Array) -> Any:
        total, params = self.closed(theta), self.constrain(theta)
        parts = jnp.split(epsilon, np.cumsum(self.sizes))
        for (integrals, *_, counts), own in zip(self.terms, parts, strict=False):
            log_masses = (integrals.at(own) if own.size else integrals).log_masses(params)
            total += (counts * log_masses).sum()
        return total


@compiled
def totals(terms: list[Term], constrain: Program, thetas: Array) -> Array:
    """The sum of those that are not sampled, at each θ."""
    target = Target(lambda _: 0.0, constrain, [one for one in terms if not one.integrals.sampled])
    return jax.lax.map(lambda theta: target(theta, theta[:0]), thetas)


def effects(thetas: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """How far each entry's mean and deviation would move, were `gaps` added to the log density."""
    scaled = scipy.stats.zscore(thetas)
    return np.abs(np.hstack([scaled, (scaled**2 - 1) / 2]).T @ np.asarray(gaps)) / len(thetas)
