"""A model at given parameters: its score, posterior, draws and normalised likelihood."""

from sm_latent.sampling.density import Density
from sm_latent.sampling.imputation import Imputation
from sm_latent.sampling.model_sampler import SamplingReport

__all__ = ["Density", "Imputation", "SamplingReport"]
