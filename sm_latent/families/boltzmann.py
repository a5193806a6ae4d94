"""The Gaussian-Bernoulli restricted Boltzmann machine."""

import itertools
from dataclasses import dataclass

import numpy as np
from jax import Array
from numpyro.distributions import constraints

from sm_latent.data import Layout
from sm_latent.errors import require_count
from sm_latent.families._shared import Form, array_module
from sm_latent.frontends import Model
from sm_latent.model import Description, Latent, Params
from sm_latent.objectives import Implicit

_MOST_UNITS_SUMMED = 16


@dataclass(frozen=True)
class GaussianBernoulliRBM(Model):
    """Real columns coupled to `hidden` binary units h, which are summed exactly.

        log p̃(x, h) = -½ Σ((x - b) / sigma)² + c·h + (x / sigma²)ᵀ W h

    `W` is columns × hidden. It is a mixture of 2^hidden Gaussians with means b + W h. Score
    matching barely sees the weights of separated modes, so `fit` tries several starts. With up to
    16 units, `log_prob` is exact.

    Args:
        hidden: The number of binary units.

    >>> GaussianBernoulliRBM(4)
    GaussianBernoulliRBM(hidden=4)
    """

    hidden: int
    _objective = Implicit(scale="data")
    _restarts = 4

    def __post_init__(self) -> None:
        require_count("hidden", self.hidden)

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        form = _Form.of(rows)
        return form.describe(
            self._start,
            {"h": Latent((self.hidden,), constraints.boolean)},
            {"sigma": constraints.positive},
            log_normaliser=form.log_normaliser if self.hidden <= _MOST_UNITS_SUMMED else None,
        )

    def _start(self, data: Form, rng: np.random.Generator) -> Params:
        width = len(data.unit)
        W = 2 * rng.normal(size=(width, self.hidden)) / np.sqrt(width)
        return {
            "W": W,
            "b": np.zeros(width),
            "c": np.zeros(self.hidden),
            "sigma": np.full(width, 0.5),
        }


class _Form(Form):
    """The model with centred units: log p̃ = -½‖r‖² + (c + rᵀW)·(h - ½), r = (x - b) / sigma.

    b and sigma then move and stretch the mixture without changing its weights, and c = 0 makes it
    symmetric whatever W is.
    """

    def log_joint(self, params: Params, x: Array, latents: dict) -> Array:
        r = (x / self.unit - params["b"]) / params["sigma"]
        return -0.5 * (r**2).sum() + ((params["c"] + r @ params["W"]) * (latents["h"] - 0.5)).sum()

    def export(self, params: Params) -> Params:
        sigma, centre = self.unit * params["sigma"], self.origin + self.unit * params["b"]
        W = sigma[:, None] * params["W"]
        c = params["c"] - (centre / sigma) @ params["W"]
        return {"W": W, "b": centre - W.sum(axis=1) / 2, "c": c, "sigma": sigma}

    def restore(self, params: Params) -> Params:
        sigma, centre = params["sigma"], params["b"] + params["W"].sum(axis=1) / 2
        W = params["W"] / sigma[:, None]
        c = params["c"] + (centre / sigma) @ W
        return {"W": W, "b": (centre - self.origin) / self.unit, "c": c, "sigma": sigma / self.unit}

    def log_normaliser(self, params: Params) -> Array:
        W, c, xp = params["W"], params["c"], array_module(params)
        h = np.array(list(itertools.product((-0.5, 0.5), repeat=len(c))))
        log_weights = h @ c + 0.5 * (h @ (W.T @ W) * h).sum(axis=1)
        volume = xp.log(np.sqrt(2 * np.pi) * params["sigma"] * self.unit).sum()
        return xp.logaddexp.reduce(log_weights) + volume
