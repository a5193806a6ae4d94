"""From a model and a table to a `Fit`."""

from sm_latent.fitting.gradient import value_and_grad
from sm_latent.fitting.main import fit
from sm_latent.fitting.penalty import L1
from sm_latent.fitting.result import Fit

__all__ = ["L1", "Fit", "fit", "value_and_grad"]
