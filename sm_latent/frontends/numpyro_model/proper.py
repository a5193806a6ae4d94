"""The distributions of NumPyro whose `log_prob` is known to need no normaliser.

Anything else may: a user's own class, or a transform that is not known to be one to one.
"""

from collections.abc import Iterator

import jax
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from sm_latent.frontends.numpyro_model.control_flow import Site
from sm_latent.model.normalized import Normalized

# The tests integrate each of these.
SIMPLE = set(
    """AsymmetricLaplace AsymmetricLaplaceQuantile BernoulliLogits BernoulliProbs Beta BetaBinomial
    BetaNegativeBinomial BetaProportion BinomialLogits BinomialProbs CategoricalLogits
    CategoricalProbs Cauchy Chi2 Dagum Dirichlet DiscreteUniform Exponential Gamma GammaPoisson
    GeometricLogits GeometricProbs Gompertz Gumbel HalfCauchy HalfNormal InverseGamma Kumaraswamy
    Laplace Logistic LogNormal LogUniform LowRankMultivariateNormal MultivariateNormal
    MultivariateStudentT NegativeBinomial2 NegativeBinomialLogits NegativeBinomialProbs Normal
    OrderedLogistic Pareto Poisson SoftLaplace StudentT Uniform VonMises Weibull""".split()  # noqa: SIM905
)
# These are proper if the distributions within them are.
_WRAPPERS = set(
    """ExpandedDistribution HurdleGamma HurdleLogits HurdleLogNormal HurdlePoisson HurdleProbs
    Independent LeftTruncatedDistribution LeftTruncatedGamma MaskedDistribution MixtureGeneral
    MixtureSameFamily RightTruncatedDistribution RightTruncatedGamma TwoSidedTruncatedDistribution
    TwoSidedTruncatedGamma ZeroInflatedLogits ZeroInflatedPoisson ZeroInflatedProbs""".split()  # noqa: SIM905
)
_BIJECTIONS = (
    dist.transforms.AffineTransform,
    dist.transforms.ExpTransform,
    dist.transforms.SigmoidTransform,
)
# These give a likelihood as it stands, since what they wrap has a distribution function.
CENSORED = (
    dist.IntervalCensoredDistribution,
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
)


class Entry(Distribution):
    """One group's part of a distribution whose batch has an entry for each, along `axis`."""

    pytree_data_fields, pytree_aux_fields = ("base_dist", "code"), ("axis",)

    def __init__(self, base_dist: Distribution, code: Array, axis: int) -> None:
        self.base_dist, self.code, self.axis = base_dist, code, axis
        shape = [*base_dist.batch_shape]
        shape[axis] = 1
        super().__init__(tuple(shape), base_dist.event_shape)

    @property
    def support(self) -> Constraint:
        return self.base_dist.support

    def log_prob(self, value: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(self.base_dist.log_prob(value), self.code, self.axis)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        drawn = self.base_dist.sample(key, sample_shape)
        return jax.lax.dynamic_index_in_dim(drawn, self.code, self.axis - self.event_dim)


def ingredients(fn: Distribution) -> Iterator[Distribution]:
    """`fn`, and the distributions of which it is made at any depth."""
    yield fn
    if isinstance(fn, dist.MixtureGeneral):
        parts = [*fn.component_distributions, fn.mixing_distribution]
    elif isinstance(fn, dist.MixtureSameFamily):
        parts = [fn.component_distribution, fn.mixing_distribution]
    else:
        whole = is_simple(fn) or isinstance(fn, CENSORED) or not hasattr(fn, "base_dist")
        parts = [] if whole else [fn.base_dist]
    for part in parts:
        yield from ingredients(part)


def is_proper(fn: Distribution) -> bool:
    """Whether it integrates to one, given that any chances sum to one and any mask is fixed."""
    return all(map(_keeps_proper, ingredients(fn)))


def _keeps_proper(fn: Distribution) -> bool:
    if type(fn) is dist.TransformedDistribution:
        return all(type(one) in _BIJECTIONS for one in fn.transforms)
    if type(fn) is dist.MixtureGeneral:  # Chances and densities do not add up.
        return len(set(map(_is_discrete, fn.component_distributions))) == 1
    return is_simple(fn) or _numpyro_name(fn) in _WRAPPERS or type(fn) in (*CENSORED, Entry)


def _is_discrete(fn: Distribution) -> bool:
    """The support of a transformed one may take a computation, which a finished trace forbids."""
    mapped = any(isinstance(one, dist.TransformedDistribution) for one in ingredients(fn))
    return not mapped and fn.support.is_discrete


def is_simple(fn: Distribution) -> bool:
    return type(fn) is Normalized or _numpyro_name(fn).removeprefix("_Hurdle") in SIMPLE


def _numpyro_name(fn: Distribution) -> str:
    return type(fn).__name__ if type(fn).__module__.startswith("numpyro.") else ""


def is_masked(fn: Distribution) -> bool:
    return any(isinstance(one, dist.MaskedDistribution) for one in ingredients(fn))


def is_censored(fn: Distribution) -> bool:
    return any(isinstance(one, CENSORED) for one in ingredients(fn))


def has_atom(fn: Distribution) -> bool:
    """Whether it gives a chance to zero, and a density to other values."""
    hurdles = (one for one in ingredients(fn) if isinstance(one, dist.HurdleProbs))
    return any(not one._is_discrete for one in hurdles)


def elements(site: Site) -> Distribution:
    """A site's distribution, with a batch that holds each independent part of its value."""
    fn = site["fn"]
    while isinstance(fn, dist.Independent):
        fn = fn.base_dist
    shape = np.broadcast_shapes(fn.shape(), np.shape(site["value"]))
    return fn.expand(shape[: len(shape) - fn.event_dim])
