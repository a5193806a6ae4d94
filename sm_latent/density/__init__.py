"""A model at given parameters: its score, posterior, draws and normalised likelihood."""

from sm_latent.density.density import Density
from sm_latent.density.imputation import Imputation

__all__ = ["Density", "Imputation"]
