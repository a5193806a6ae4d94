"""The contract between engines and objectives."""

from typing import Protocol

from jax import Array

from sm_latent.errors import ModelError

NEEDS_LIKELIHOOD = (
    "Score matching cannot fit discrete columns beside continuous latents or missing continuous "
    "cells that are sampled, as draws would bias the neighbours' score. Use "
    "objective=Likelihood() or, for one or two that it can resolve, posterior=Quadrature()."
)


class Marginal(Protocol):
    """The derivatives of log p̃(x) at one point, with the latents integrated out.

    Every result is exact or unbiased, and so are its derivatives in the parameters. Squares have
    methods of their own because the square of an unbiased estimate is biased. On a sphere or a
    simplex, ∂ᵢ is the derivative along field i of `Geometry.step`.
    """

    def score(self) -> Array:
        """sᵢ = ∂ᵢ log p̃(x)."""

    def squared_error(self, target: Array | float) -> Array:
        """(sᵢ - targetᵢ)²."""

    def curvature(self, directions: Array | None = None) -> Array:
        """cᵢ = ∂ᵢ² log p̃(x), or vᵀ(∇² log p̃)v for each row v of `directions`."""

    def total_curvature(self, weights: Array) -> Array:
        """Σ wᵢcᵢ."""
        return (weights * self.curvature()).sum()

    def log_ratios(self, others: Array) -> Array:
        """log p̃(x′) - log p̃(x) for each row x′ of `others`. Draws cannot give it without bias."""
        raise ModelError(NEEDS_LIKELIHOOD)

    def joint_log_ratios(self, others: Array) -> Array:
        """ℓ(x′, z) - ℓ(x, z), with an axis in front for draws of z | x that stay as θ moves."""

    def squared_curvature(self) -> Array:
        """cᵢ²."""

    def log_density(self) -> Array:
        """log p̃(x). From draws its value is rough, and only its gradient is unbiased."""
