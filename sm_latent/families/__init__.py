"""Ready-made models that start themselves from the data, whatever its units."""

from sm_latent.families.boltzmann import GaussianBernoulliRBM
from sm_latent.families.rectified import RectifiedGaussian

__all__ = ["GaussianBernoulliRBM", "RectifiedGaussian"]
