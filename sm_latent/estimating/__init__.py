"""From a problem and θ to a loss, a gradient and a curvature: for one batch, and over a table."""

from sm_latent.estimating.part import Method
from sm_latent.estimating.problem import Problem, choose_engine, choose_objective
from sm_latent.estimating.stats import Info, Products, Request, Stats
from sm_latent.estimating.sweep import Carried, Sweep

__all__ = [
    "Carried",
    "Info",
    "Method",
    "Problem",
    "Products",
    "Request",
    "Stats",
    "Sweep",
    "choose_engine",
    "choose_objective",
]
