"""Ready-made models that start themselves from the data, whatever its units."""

from sm_latent.families.autoencoder import DenoisingAutoencoder
from sm_latent.families.boltzmann import GaussianBernoulliRBM
from sm_latent.families.experts import ProductOfExperts
from sm_latent.families.gated import GatedGaussian
from sm_latent.families.graphs import TorusGraph, TruncatedGaussianGraph
from sm_latent.families.rectified import RectifiedGaussian

__all__ = [
    "DenoisingAutoencoder",
    "GatedGaussian",
    "GaussianBernoulliRBM",
    "ProductOfExperts",
    "RectifiedGaussian",
    "TorusGraph",
    "TruncatedGaussianGraph",
]
