"""Engines: from a model and a row to a marginal."""

from sm_latent.posterior.engines import (
    HMC,
    NUTS,
    Engine,
    Enumerate,
    Orthant,
    Quadrature,
    Transition,
)

__all__ = ["HMC", "NUTS", "Engine", "Enumerate", "Orthant", "Quadrature", "Transition"]
