"""A model at given parameters: its score, posterior, draws and normalised likelihood."""

from sm_latent.density.density import Density

__all__ = ["Density"]
