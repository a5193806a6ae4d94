"""Matplotlib pictures of densities and fits. Each takes `ax=` and returns it."""

from sm_latent.plots._bars import repeated_distances, total_variation
from sm_latent.plots._contours import contours
from sm_latent.plots._effects import effects
from sm_latent.plots._graph import graph
from sm_latent.plots._history import history
from sm_latent.plots._predictions import predictions
from sm_latent.plots._surfaces import sphere, ternary

__all__ = [
    "contours",
    "effects",
    "graph",
    "history",
    "predictions",
    "repeated_distances",
    "sphere",
    "ternary",
    "total_variation",
]
