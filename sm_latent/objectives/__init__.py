"""Objectives: from a marginal to a row's loss. Equation numbers are those of Vincent (2011)."""

from sm_latent.objectives.base import Context, Objective, Probe
from sm_latent.objectives.denoising import Denoising, ParzenExplicit, ParzenImplicit
from sm_latent.objectives.likelihood import Likelihood
from sm_latent.objectives.matching import Explicit, Implicit, Sliced

__all__ = [
    "Context",
    "Denoising",
    "Explicit",
    "Implicit",
    "Likelihood",
    "Objective",
    "ParzenExplicit",
    "ParzenImplicit",
    "Probe",
    "Sliced",
]
