"""The distributions of NumPyro that are known to integrate to one over their support.

Anything else may not: a user's own class, a mask, a censored or a folded distribution.
"""

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution

from sm_latent.frontends.numpyro_model.control_flow import Site

# The tests integrate each of these.
KINKED = {"AsymmetricLaplace", "AsymmetricLaplaceQuantile", "Laplace"}  # At their location.
SIMPLE = KINKED | set(
    """BernoulliLogits BernoulliProbs Beta BetaBinomial BetaProportion BinomialLogits BinomialProbs
    CategoricalLogits CategoricalProbs Cauchy Chi2 Dirichlet DiscreteUniform Exponential Gamma
    GammaPoisson GeometricLogits GeometricProbs Gumbel HalfCauchy HalfNormal InverseGamma
    Kumaraswamy Logistic LogNormal LogUniform LowRankMultivariateNormal MultivariateNormal
    MultivariateStudentT NegativeBinomial2 NegativeBinomialLogits NegativeBinomialProbs Normal
    OrderedLogistic Pareto Poisson SoftLaplace StudentT Uniform VonMises Weibull
    ZeroInflatedPoisson""".split()  # noqa: SIM905
)
# These are proper if the distribution within them is.
_WRAPPERS = (
    dist.ExpandedDistribution,
    dist.Independent,
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
_BIJECTIONS = (
    dist.transforms.AffineTransform,
    dist.transforms.ExpTransform,
    dist.transforms.SigmoidTransform,
)


def ingredients(fn: Distribution) -> list[Distribution]:
    """The distributions of which `fn` is made, in ways that keep them proper. Or itself."""
    kind = type(fn)
    mapped = kind is dist.TransformedDistribution and all(
        type(one) in _BIJECTIONS for one in fn.transforms
    )
    if mapped or kind in _WRAPPERS:
        return ingredients(fn.base_dist)
    # A component with ends of its own has a formula that does not vanish beyond them.
    if kind is dist.MixtureSameFamily and not jax.tree.leaves(fn.support):
        return [*ingredients(fn.component_distribution), fn.mixing_distribution]
    return [fn]


def is_simple(fn: Distribution) -> bool:
    name = type(fn).__name__
    return name in SIMPLE and type(fn) is getattr(dist, name)


def elements(site: Site) -> Distribution:
    """A site's distribution, with a batch that holds each independent part of its value."""
    fn = site["fn"]
    while isinstance(fn, dist.Independent):
        fn = fn.base_dist
    shape = np.broadcast_shapes(fn.shape(), np.shape(site["value"]))
    return fn.expand(shape[: len(shape) - fn.event_dim])
