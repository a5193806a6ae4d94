"""The contract between engines and objectives."""

from typing import Protocol

from jax import Array


class Marginal(Protocol):
    """The derivatives of log p̃(x) at one point, with the latents integrated out.

    Every result is exact or unbiased, and so are its derivatives in the parameters. Squares have
    methods of their own because the square of an unbiased estimate is biased.
    """

    def score(self) -> Array:
        """sᵢ = ∂ᵢ log p̃(x)."""

    def squared_error(self, target: Array | float) -> Array:
        """(sᵢ - targetᵢ)²."""

    def curvature(self, directions: Array | None = None) -> Array:
        """cᵢ = ∂ᵢ² log p̃(x), or vᵀ(∇² log p̃)v for each row v of `directions`."""

    def squared_curvature(self) -> Array:
        """cᵢ²."""

    def log_density(self) -> Array:
        """log p̃(x). From draws its value is rough, and only its gradient is unbiased."""
