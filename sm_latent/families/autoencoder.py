"""The denoising autoencoder as a density. Equation numbers are those of Vincent (2011)."""

from dataclasses import KW_ONLY, dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from scipy.special import expit

from sm_latent._jax import evaluate
from sm_latent._numbers import precision
from sm_latent._types import Data, PerColumn
from sm_latent.data import Layout, Table
from sm_latent.density import Density
from sm_latent.errors import ModelError, require_count
from sm_latent.families._shared import Form, require_family
from sm_latent.fitting import Fit
from sm_latent.frontends import Model
from sm_latent.geometry import softplus
from sm_latent.model import Description, Params
from sm_latent.objectives import Context, Denoising
from sm_latent.objectives.base import Probes, positive

_RELATIVE_NOISE = 0.3


@dataclass(frozen=True)
class DenoisingAutoencoder(Model):
    """The energy whose score is the residual of an autoencoder with tied weights (Vincent 2011).

        E(x) = -(c·x - ½‖x‖² + Σⱼ alphaⱼ softplus(Wⱼ·x + bⱼ)) / sigma²

    `W` is hidden × columns. The default objective is `Denoising` with noise of deviation `sigma`
    or, if that is None, 0.3 of each column's. It estimates the density of the noisy data.

    By default this is the energy of the paper's section 5, which learns `alpha` and a `sigma` of
    its own. That has one entry for each column, to free the columns' units, and the softplus terms
    are divided by the mean of sigma². `generalized=False` gives (4.6): alpha is 1, sigma is the
    noise's, and the fit is the classical autoencoder's, which depends on the data's unit.

    Args:
        hidden: The number of hidden units.
        sigma: The deviation of the noise, as one number for all columns.
        generalized: Whether the energy has its own `alpha` and `sigma` to learn.

    >>> DenoisingAutoencoder(64, sigma=0.5, generalized=False)
    DenoisingAutoencoder(hidden=64, sigma=0.5, generalized=False)
    """

    hidden: int
    _: KW_ONLY
    sigma: float | None = None
    generalized: bool = True

    def __post_init__(self) -> None:
        require_count("hidden", self.hidden)
        if self.sigma is None and not self.generalized:
            raise ModelError("With generalized=False, `sigma` is part of the energy. Give it.")
        if self.sigma is not None and positive("sigma", self.sigma).ndim:
            raise ModelError(
                "The autoencoder's `sigma` must be one number. For one in each column, fit with "
                "objective=Denoising(sigma)."
            )

    @precision()
    def encode(self, density: Density, x: Data) -> np.ndarray:
        """The hidden activations sigmoid(Wx + b), as rows × hidden.

        Args:
            density: A `Fit` or `Density` of this family.
            x: The rows to encode.
        """
        rows, bound = self._read(density, x).rows(), density._bound
        y = bound.encode(rows) + bound.description.origin  # After any `transform`.
        return expit(y @ density.params["W"].T + density.params["b"])

    @precision()
    def reconstruct(
        self, density: Density, x: Data, *, sigma: PerColumn | None = None
    ) -> np.ndarray:
        """x + σ² ∇ log p(x): the expected clean row, if x holds noise of deviation σ = `sigma`.

        For (4.6) of Vincent (2011) that is decode(encode(x)).

        Args:
            density: A `Fit` or `Density` of this family.
            x: The noisy rows.
            sigma: A number, or one for each column. By default, that of the fit's `Denoising`
                objective or, if it has none, that of this model's default objective.
        """
        table, bound = self._read(density, x), density._bound
        if sigma is None:
            objective = density._record.objective if isinstance(density, Fit) else None
            objective = objective if isinstance(objective, Denoising) else self._objective
            relative = isinstance(objective, _RelativeDenoising)
            sigma = objective.sigma * bound.columns.spread if relative else objective.sigma
        variance = positive("sigma", bound.layout.each(sigma, np.nan, "sigma")) ** 2
        clean = bound.rows(table).x + variance * density._scores(table, seed=0, tolerance=1)
        return bound.units.decode(clean).reshape(-1, *bound.layout.shape)

    @precision()
    def energy(self, density: Density, x: Data) -> np.ndarray:
        """-log p(x) for each row, up to a constant. The likeliest rows have the least.

        Args:
            density: A `Fit` or `Density` of this family.
            x: The rows to score.
        """
        rows, bound, none = self._read(density, x).rows(), density._bound, jnp.zeros(0)
        each = jax.vmap(lambda x: bound.flattened(density._params, x, none, none, none))
        return -evaluate(each, bound.encode(rows)) - np.log(bound.units.slope(rows)).sum(axis=1)

    @property
    def _objective(self) -> Denoising:  # type: ignore[override]
        if self.sigma is None:
            return _RelativeDenoising(_RELATIVE_NOISE, scale="data")
        return Denoising(self.sigma)

    def _read(self, density: Density, x: Data) -> Table:
        require_family(self, density)
        return density._bound.read(x)

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        form = replace(_Form.of(rows, common=self.sigma is not None), sigma=self.sigma)
        learned = ("alpha", "sigma") if self.generalized else ()
        return form.describe(self._start, {}, dict.fromkeys(learned, constraints.positive))

    def _start(self, data: Form, rng: np.random.Generator) -> Params:
        """Units that lie where the data vary, and are together too weak to make a second mode."""
        width = len(data.unit)
        noise = np.full(width, _RELATIVE_NOISE) if self.sigma is None else self.sigma / data.unit
        smoothed = data.covariance + np.diag(noise**2)
        W = rng.normal(size=(self.hidden, width)) @ np.linalg.cholesky(smoothed).T
        W /= np.sqrt((W @ smoothed * W).sum(axis=1, keepdims=True))
        b = rng.normal(size=self.hidden) / 2
        if self.generalized:
            alpha = np.full(self.hidden, 4 / np.linalg.norm(W * noise, 2) ** 2)
            params = {"W": W, "b": b, "alpha": alpha, "sigma": noise}
        else:
            W *= 2 * data.unit / np.linalg.norm(W, 2)
            params, alpha = {"W": W, "b": b}, np.full(self.hidden, (noise[0] * data.unit[0]) ** -2)
        return params | {"c": -(noise**2) * (alpha * (expit(b) - 0.5) @ W)}


class _RelativeDenoising(Denoising):
    """`Denoising` with `sigma` as a fraction of each column's deviation."""

    def _probes(self, context: Context) -> Probes:
        return Denoising(self.sigma * context.columns.spread, scale=self.scale)._probes(context)

    def __repr__(self) -> str:
        return f"Denoising(sigma={self.sigma} of each column's deviation, scale={self.scale!r})"


@dataclass(frozen=True)
class _Form(Form):
    """The model with centred units on standardised columns, where a = Wx + b:

        log p̃ = -½‖(x - c) / sigma‖² + Σ alpha (softplus(a) - a/2)

    Where "alpha" and "sigma" are not learned, they follow from the family's `sigma`.
    """

    sigma: float | None = None

    def log_joint(self, params: Params, x: Array, latents: dict) -> Array:
        gain, sigma = self._own_scales(params)
        a = x @ (params["W"] / self.unit).T + params["b"]
        r = (x - params["c"] * self.unit) / sigma
        return (gain * (softplus(a) - a / 2)).sum() - 0.5 * (r**2).sum()

    def export(self, params: Params) -> Params:
        (gain, sigma), W = self._own_scales(params), params["W"] / self.unit
        c = self.origin + params["c"] * self.unit - sigma**2 * (gain * W.T).sum(axis=1) / 2
        exported = {"W": W, "b": params["b"] - W @ self.origin, "c": c}
        if "alpha" in params:
            exported |= {"alpha": gain * (sigma**2).mean(), "sigma": sigma}
        return exported

    def restore(self, params: Params) -> Params:
        variance = params.get("sigma", np.full(1, self.sigma, float)) ** 2
        gain, W = params.get("alpha", 1) / variance.mean(), params["W"]
        c = params["c"] - self.origin + variance * (gain * W.T).sum(axis=1) / 2
        restored = {"W": W * self.unit, "b": params["b"] + W @ self.origin, "c": c / self.unit}
        if "alpha" in params:
            restored |= {"alpha": gain, "sigma": params["sigma"] / self.unit}
        return restored

    def _own_scales(self, params: Params) -> tuple:
        """The gain, and sigma in the data's units."""
        if "alpha" in params:
            return params["alpha"], params["sigma"] * self.unit
        sigma = np.full(1, self.sigma, float)
        return sigma**-2, sigma
