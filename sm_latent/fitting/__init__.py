"""From a model and a table to a `Fit`."""

from sm_latent.fitting.gradient import value_and_grad
from sm_latent.fitting.main import fit
from sm_latent.fitting.result import Fit, load
from sm_latent.fitting.selection import Selection, choose_sigma, l1_path
from sm_latent.fitting.stepper import Stepper
from sm_latent.solvers import L1

__all__ = [
    "L1",
    "Fit",
    "Selection",
    "Stepper",
    "choose_sigma",
    "fit",
    "l1_path",
    "load",
    "value_and_grad",
]
