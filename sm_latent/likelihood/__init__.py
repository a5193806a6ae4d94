"""The gradient of the likelihood: the mean of g = ∂θ log p̃ over the rows, less the model's."""

from sm_latent.likelihood.gridded import likelihood_sweeps
from sm_latent.likelihood.sweep import LikelihoodSweep

__all__ = ["LikelihoodSweep", "likelihood_sweeps"]
