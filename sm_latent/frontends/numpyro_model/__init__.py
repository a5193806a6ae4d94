"""Models written in NumPyro. The log joint is NumPyro's own, or the model is refused."""

from sm_latent.frontends.numpyro_model.describing import describe_numpyro

__all__ = ["describe_numpyro"]
