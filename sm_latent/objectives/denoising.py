"""Objectives that match the score of the data after noise is added.

All three have the same gradient in expectation (Vincent 2011, eq. 5.1), and all estimate the
smoothed density. Symmetric noise is used in pairs, x ± e, which cancels most of its variance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from sm_latent._types import PerColumn
from sm_latent.errors import ModelError
from sm_latent.geometry.support import is_real
from sm_latent.objectives.base import (
    Context,
    Objective,
    Probe,
    Probes,
    Scale,
    check_scale,
    distance_loss,
    implicit_loss,
    positive,
)

_PARZEN_BLOCK = 256
_NOWHERE = 1e15  # Rows that pad a block lie here, where they weigh nothing even in float32.
Noise = Callable[[Array], list[tuple[Array, Array]]]  # From a key, draws and their own scores.


@dataclass(frozen=True)
class Denoising(Objective):
    """½‖s(x + e) - ∇ log q(e)‖² for noise e ~ q (Vincent 2011, eq. 4.3).

    It needs no second derivatives in x, and estimates the density of x + e, not that of x.

    Args:
        sigma: The deviation of Gaussian noise, as a number or one for each column, or any NumPyro
            distribution with a smooth density on all reals.
        levels: Each visit multiplies the noise by one of these, chosen at random.
        scale: As in `Implicit`.

    >>> coarse_and_fine = Denoising(0.1, levels=(1, 3, 10))
    """

    sigma: Any
    levels: Sequence[float] = (1.0,)
    scale: Scale = None
    _random = _noisy = True
    _needs_curvature = False

    def __post_init__(self) -> None:
        check_scale(self.scale)
        positive("levels", self.levels)
        if not isinstance(self.sigma, Distribution):
            positive("sigma", self.sigma)
        elif not is_real(self.sigma.support):
            raise ModelError(
                f"The noise `sigma` has the support {self.sigma.support}. It needs a smooth "
                "density on all reals, such as a Normal, StudentT or Logistic."
            )

    def _probes(self, context: Context) -> Probes:
        _refuse_boundaries(self, context)
        choose = _any_noise if isinstance(self.sigma, Distribution) else _gaussian_noise
        noise, weight = choose(self.sigma, context), context.weights(self.scale)

        def probes(key: Array, x: Array) -> list[Probe]:
            first, second = jax.random.split(key)
            level = jax.random.choice(first, np.ravel(self.levels).astype(float))
            present = jnp.where(jnp.isnan(x), 0, weight)
            return [Probe(x + level * e, present, score / level) for e, score in noise(second)]

        return probes

    _loss = staticmethod(distance_loss)


@dataclass(frozen=True)
class _Parzen(Objective):
    sigma: PerColumn
    _random = _noisy = True

    def __post_init__(self) -> None:
        positive("sigma", self.sigma)


class ParzenImplicit(_Parzen):
    """Hyvärinen's objective under the Parzen estimate of width `sigma` (Vincent 2011, eq. 4.2).

    Args:
        sigma: The kernel's deviation, as a number or one for each column.

    >>> ParzenImplicit(0.1)
    ParzenImplicit(sigma=0.1)
    """

    def _probes(self, context: Context) -> Probes:
        _refuse_boundaries(self, context)
        noise = _gaussian_noise(self.sigma, context)
        return lambda key, x: [Probe(x + e, jnp.ones_like(x), {}) for e, _ in noise(key)]

    _loss = staticmethod(implicit_loss)


class ParzenExplicit(_Parzen):
    """½‖s - ∇ log q‖² under q, the Parzen estimate of width `sigma` (Vincent 2011, eq. 4.1).

    Each visit reads all rows, so a pass takes time quadratic in their number; memory is linear.

    Args:
        sigma: The kernel's deviation, as a number or one for each column.

    >>> ParzenExplicit(0.1)
    ParzenExplicit(sigma=0.1)
    """

    _needs_curvature = False

    def _probes(self, context: Context) -> Probes:
        _refuse_boundaries(self, context)
        if context.incomplete or context.columns.support.circular.any() or context.layout.given:
            raise ModelError(
                "ParzenExplicit needs complete rows, no circular columns and no covariates. Use "
                "Denoising."
            )
        noise, sigma = _gaussian_noise(self.sigma, context), context.per_column("sigma", self.sigma)
        rows = context.rows() / sigma
        padding = np.full((-len(rows) % _PARZEN_BLOCK, len(sigma)), _NOWHERE)
        blocks = np.vstack([rows, padding]).reshape(-1, _PARZEN_BLOCK, len(sigma))

        def probe(point: Array) -> Probe:
            return Probe(point, jnp.ones_like(point), _parzen_score(point / sigma, blocks) / sigma)

        return lambda key, x: [probe(x + e) for e, _ in noise(key)]

    _loss = staticmethod(distance_loss)


def _parzen_score(point: Array, blocks: np.ndarray) -> Array:
    """The score of a mixture of unit normals. It is a weighted mean, taken block by block."""

    def mass_and_score(block: Array) -> tuple:
        offsets = block - point
        log_weights = -(offsets**2).sum(1) / 2
        return jax.nn.logsumexp(log_weights), jax.nn.softmax(log_weights) @ offsets

    log_masses, scores = jax.lax.map(mass_and_score, blocks)
    return jax.nn.softmax(log_masses) @ scores


def _gaussian_noise(sigma: PerColumn, context: Context) -> Noise:
    widths = context.per_column("sigma", sigma)

    def noise(key: Array) -> list[tuple[Array, Array]]:
        unit = jax.random.normal(key, widths.shape)
        return [(sign * unit * widths, -sign * unit / widths) for sign in (1, -1)]

    return noise


def _any_noise(distribution: Distribution, context: Context) -> Noise:
    own, layout = distribution.shape(), context.layout
    if own not in ((), layout.shape, (layout.width,)):
        raise ModelError(f"The noise `sigma` has shape {own}, and a row has {layout.shape}.")

    def noise(key: Array) -> list[tuple[Array, Array]]:
        e = distribution.sample(key, () if own else (layout.width,))
        return [(e.ravel(), jax.grad(lambda e: distribution.log_prob(e).sum())(e).ravel())]

    return noise


def _refuse_boundaries(objective: Objective, context: Context) -> None:
    context.require_plain(objective, "noise leaves its support")
    for column in np.flatnonzero(context.columns.support.bounded):
        raise ModelError(
            f"{type(objective).__name__} is not valid for {context.layout.describe(column)}, which "
            "is bounded: noise leaves its support. Use Implicit() or Likelihood()."
        )
