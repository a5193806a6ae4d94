"""Score matching for latent-variable models whose joint is known only up to a normaliser."""

import importlib
from types import ModuleType

from sm_latent import families
from sm_latent.density import Density
from sm_latent.errors import DataError, FitWarning, ModelError
from sm_latent.fitting import L1, Fit, Stepper, choose_sigma, fit, l1_path, load, value_and_grad
from sm_latent.frontends import Model
from sm_latent.inference.compare import compare
from sm_latent.inference.stein import goodness_of_fit
from sm_latent.inference.total_variation import total_variation
from sm_latent.model import Latent
from sm_latent.model.normalized import Normalized
from sm_latent.objectives import (
    Denoising,
    Explicit,
    Implicit,
    Likelihood,
    ParzenExplicit,
    ParzenImplicit,
    Sliced,
)
from sm_latent.posterior import HMC, NUTS, Engine, Enumerate, Quadrature, Transition

__all__ = [
    "HMC",
    "L1",
    "NUTS",
    "DataError",
    "Denoising",
    "Density",
    "Engine",
    "Enumerate",
    "Explicit",
    "Fit",
    "FitWarning",
    "Implicit",
    "Latent",
    "Likelihood",
    "Model",
    "ModelError",
    "Normalized",
    "ParzenExplicit",
    "ParzenImplicit",
    "Quadrature",
    "Sliced",
    "Stepper",
    "Transition",
    "choose_sigma",
    "compare",
    "families",
    "fit",
    "goodness_of_fit",
    "l1_path",
    "load",
    "total_variation",
    "value_and_grad",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plots":  # Loaded on first use, because Matplotlib is slow to import.
        return importlib.import_module("sm_latent.plots")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
