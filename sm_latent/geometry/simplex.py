"""Shares that sum to 1, with densities in all but the last. A free point stands for its softmax."""

from dataclasses import replace
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from scipy.special import log_softmax

from sm_latent._numbers import Numbers, float_type
from sm_latent.geometry.base import Distances, Ends, Pair, resolution
from sm_latent.geometry.surface import Surface, common_spread


class Simplex(Surface):
    noun = "simplex"

    @classmethod
    def read(cls, constraint: Constraint) -> Ends | None:
        return (0, 1) if isinstance(constraint, type(constraints.simplex)) else None

    def size(self, x: np.ndarray) -> np.ndarray:
        return x.sum(-1, keepdims=True)

    def advice(self, x: np.ndarray) -> str:
        if (x < 0).any():
            return "but shares cannot be negative."
        return (
            f"among shares that sum to {x.sum():.4g}, but a simplex's sum to 1. To convert "
            "percentages or counts, divide each row by its total, as in x / x.sum(axis=1, "
            "keepdims=True). Add a column for the remainder if a part has been left out."
        )

    def constrain(self, u: Numbers, bend: Numbers | float) -> Pair:
        return _softmax(u, u)

    def from_free(self, u: Numbers) -> Pair:
        x, log_jacobian = _softmax(jnp.log(self.centre) + self.spread * u, u)
        return x, log_jacobian + jnp.log(self.spread) * (1 - 1 / u.shape[-1])

    def natural(self, x: np.ndarray) -> np.ndarray:
        logs = np.log(x)
        return logs - logs.mean(-1, keepdims=True)

    def unresolved(self, natural: np.ndarray) -> np.ndarray:
        return ~(log_softmax(natural, -1) > np.log(resolution(0)))

    def measured(self, x: np.ndarray) -> Self:
        rows = self.snap(x[~np.isnan(x).any(1)])
        centre = self.snap(rows.sum(0) + 1 / x.shape[1])
        spread = common_spread(self.natural(rows[(rows > 0).all(1)]))
        return replace(self, centre=centre, spread=spread, reach=centre)

    def interior(self, x: Numbers, xp: ModuleType = jnp) -> Numbers:
        """The third derivative of log x is still finite at this floor."""
        return xp.maximum(x, float(np.finfo(float_type()).tiny) ** (1 / 3))

    def step(self, x: Numbers, t: Numbers) -> Numbers:
        """The flow of the field (diag(x) - xxᵀ)t, which adds t to the log shares."""
        moved = x * t.__array_namespace__().exp(t)
        return moved / moved.sum(-1, keepdims=True)

    def tangent(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient - gradient.mean(-1, keepdims=True)

    def weight(self, x: Numbers, margin: Distances = None, cap: Distances = None) -> Pair:
        """The fields vanish at the faces by themselves, so by default h is 1.

        A `cap` divides hᵢ by xᵢ² + cap², so that a share beyond it gains no more weight. A `margin`
        gives every h a factor t²/(1 + t²) for each share, with t = max(x / margin - 1, 0).
        """
        xp = x.__array_namespace__()
        h, rate = xp.ones_like(x), 1 - x.shape[-1] * x  # The divergence of each field, over h.
        if cap is not None:
            rest = xp.where(np.isnan(cap), 0, 1 / (x**2 + np.nan_to_num(cap, nan=1) ** 2))
            h, rate = xp.where(np.isnan(cap), h, rest), rate - 2 * x**2 * (1 - x) * rest
        if margin is not None:
            used, margin = ~np.isnan(margin), np.nan_to_num(margin, nan=1)
            t = xp.maximum(x / margin - 1, 0)
            own = used * 2 * (t + 1) / (1 + t**2) / xp.where(t > 0, t, 1)
            h = h * xp.where(used, t**2 / (1 + t**2), 1).prod(-1, keepdims=True)
            rate = rate + own - x * own.sum(-1, keepdims=True)
        return h, h * rate


def _softmax(logits: Numbers, u: Numbers) -> Pair:
    """The shares and the log Jacobian. The sum of u, which they ignore, is normal."""
    width = u.shape[-1]
    logs = jax.nn.log_softmax(logits)
    spare = float(np.log(width / (2 * np.pi))) - u.sum(-1, keepdims=True) ** 2 / width
    return jnp.exp(logs), logs + spare / (2 * width)
