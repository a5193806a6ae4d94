"""The denoising autoencoder as a density. Equation numbers are those of Vincent (2011)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from jax import Array
from numpyro.distributions import constraints
from scipy.special import expit

from sm_latent._numbers import precision
from sm_latent.data import Layout
from sm_latent.errors import ModelError, require_count
from sm_latent.families._shared import Standardised, require_family, require_positive
from sm_latent.fitting import Fit
from sm_latent.frontends import Model, describe_log_joint
from sm_latent.geometry import softplus
from sm_latent.model import Description, Params
from sm_latent.objectives import Context, Denoising, Probe
from sm_latent.objectives.base import positive
from sm_latent.density import Density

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

    def encode(self, density: Density, x: Any) -> np.ndarray:
        """The hidden activations sigmoid(Wx + b), as rows × hidden.

        Args:
            density: A `Fit` or `Density` of this family.
            x: The rows to encode.
        """
        _, seen, weights = self._read(density, x)
        return expit(seen @ weights.W.T + weights.b)

    def reconstruct(self, density: Density, x: Any, *, sigma: Any = None) -> np.ndarray:
        """x + σ² ∇ log p(x): the expected clean row, if x holds noise of deviation σ = `sigma`.

        For (4.6) of Vincent (2011) that is decode(encode(x)).

        Args:
            density: A `Fit` or `Density` of this family.
            x: The noisy rows.
            sigma: A number, or one for each column. By default, that of the fit's `Denoising`
                objective or, if it has none, that of this model's default objective.
        """
        _, seen, weights = self._read(density, x)
        bound = density._bound
        if sigma is None:
            objective = density._record.objective if isinstance(density, Fit) else None
            objective = objective if isinstance(objective, Denoising) else self._objective
            relative = isinstance(objective, _RelativeDenoising)
            sigma = objective.sigma * bound.columns.spread if relative else objective.sigma
        context = Context(bound.layout, bound.columns, np.zeros(0), False, lambda: seen)
        clean = seen + context.per_column("sigma", sigma) ** 2 * weights.score(seen)
        return bound.units.decode(clean).reshape(-1, *bound.layout.shape)

    def energy(self, density: Density, x: Any) -> np.ndarray:
        """-log p(x) for each row, up to a constant. The likeliest rows have the least.

        Args:
            density: A `Fit` or `Density` of this family.
            x: The rows to score.
        """
        rows, seen, weights = self._read(density, x)
        log_volume = np.log(density._bound.units.slope(rows)).sum(axis=1)
        return -weights.log_density(seen, lambda a: np.logaddexp(0, a)) - log_volume

    @property
    def _objective(self) -> Denoising:  # type: ignore[override]
        if self.sigma is None:
            return _RelativeDenoising(_RELATIVE_NOISE, scale="data")
        return Denoising(self.sigma)

    @precision()
    def _read(self, density: Density, x: Any) -> tuple[np.ndarray, np.ndarray, "_Weights"]:
        """Checked rows, the same as the model sees them, and the weights that act on those."""
        require_family(self, density)
        bound = density._bound
        rows, form = bound.read(x).rows(), self._form(bound.description.origin, 1.0)
        return rows, bound.units.encode(rows), form.weights(form.restore(density.params))

    def _form(self, origin: Any, unit: Any) -> "_Form":
        temperature = None if self.generalized else np.full(1, self.sigma, float)
        return _Form(origin, np.broadcast_to(unit, np.shape(origin)), temperature)

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        data = Standardised.of(rows, common=self.sigma is not None)
        form = self._form(data.origin, data.unit)
        description = describe_log_joint(
            lambda params, x, _: form.weights(params).log_density(x, softplus),
            self._start(data, np.random.default_rng(0)),
            (layout.width,),
            constraints=dict.fromkeys(("alpha", "sigma") * self.generalized, constraints.positive),
        )
        return replace(
            description,
            origin=data.origin,
            export=form.export,
            restore=form.restore,
            restart=lambda rng: self._start(data, rng),
        )

    def _start(self, data: Standardised, rng: np.random.Generator) -> Params:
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

    def _probes(self, context: Context) -> Callable[[Array, Array], list[Probe]]:
        return Denoising(self.sigma * context.columns.spread, scale=self.scale)._probes(context)

    def __repr__(self) -> str:
        return f"Denoising(sigma={self.sigma} of each column's deviation, scale={self.scale!r})"


@dataclass(frozen=True)
class _Weights:
    """log p̃ = -½‖(x - centre) / sigma‖² + Σ gain (softplus(a) - a/2), with a = Wx + b."""

    W: Any
    b: Any
    centre: Any
    gain: Any
    sigma: Any

    def log_density(self, x: Any, softplus: Callable[[Any], Any]) -> Any:
        a, r = x @ self.W.T + self.b, (x - self.centre) / self.sigma
        return (self.gain * (softplus(a) - a / 2)).sum(axis=-1) - 0.5 * (r**2).sum(axis=-1)

    def score(self, x: np.ndarray) -> np.ndarray:
        pull = (self.gain * (expit(x @ self.W.T + self.b) - 0.5)) @ self.W
        return pull - (x - self.centre) / self.sigma**2


@dataclass(frozen=True)
class _Form:
    """`_Weights` on standardised columns. `temperature` is sigma where that is not learned."""

    origin: np.ndarray
    unit: np.ndarray
    temperature: np.ndarray | None

    def weights(self, params: Params) -> _Weights:
        if self.temperature is None:
            gain, sigma = params["alpha"], params["sigma"] * self.unit
        else:
            gain, sigma = self.temperature**-2, self.temperature
        return _Weights(params["W"] / self.unit, params["b"], params["c"] * self.unit, gain, sigma)

    def export(self, params: Params) -> Params:
        own = self.weights(params)
        c = self.origin + own.centre - own.sigma**2 * (own.gain * own.W.T).sum(axis=1) / 2
        exported = {"W": own.W, "b": own.b - own.W @ self.origin, "c": c}
        if self.temperature is None:
            exported |= {"alpha": own.gain * (own.sigma**2).mean(), "sigma": own.sigma}
        return exported

    def restore(self, params: Params) -> Params:
        W = params["W"]
        restored = {"W": W * self.unit, "b": params["b"] + W @ self.origin}
        if self.temperature is None:
            require_positive(params, "alpha", "sigma")
            gain, sigma = params["alpha"] / (params["sigma"] ** 2).mean(), params["sigma"]
            restored |= {"alpha": gain, "sigma": sigma / self.unit}
        else:
            gain, sigma = self.temperature**-2, self.temperature
        centre = params["c"] - self.origin + sigma**2 * (gain * W.T).sum(axis=1) / 2
        return restored | {"c": centre / self.unit}
