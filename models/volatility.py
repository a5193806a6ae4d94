"""Returns that are all scaled by one latent volatility, as a plain NumPyro function.

    p̃(z) = exp(-calm cosh z),    x | z ~ N(0, exp(z) diag(scale²))

The columns are uncorrelated, yet large values come together. The marginal is a generalised
hyperbolic distribution (Barndorff-Nielsen 1977).
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import stats

import sm_latent as sml

TRUTH = {"scale": np.array([0.5, 1.0, 1.5, 1.0]), "calm": 2.0}


def model(x):
    scale = numpyro.param("scale", jnp.ones(len(x)), constraint=constraints.positive)
    calm = numpyro.param("calm", 1.0, constraint=constraints.positive)
    z = numpyro.sample("z", dist.ImproperUniform(constraints.real, (), ()))
    numpyro.factor("prior", -calm * jnp.cosh(z))
    numpyro.sample("x", dist.Normal(0.0, scale * jnp.exp(z / 2)).to_event(1), obs=x)


def simulate(rows, seed=0):
    rng = np.random.default_rng(seed)
    variance = stats.geninvgauss.rvs(0, TRUTH["calm"], size=(rows, 1), random_state=rng)
    return rng.normal(0, TRUTH["scale"] * np.sqrt(variance))


if __name__ == "__main__":
    print(sml.fit(model, simulate(4000)))
    print("Truth:", TRUTH)
