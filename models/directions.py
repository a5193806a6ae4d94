"""Directions in space, with a latent that swings them from side to side.

    p̃(x, z) = exp((pull + swing · z)·x - z²/2),    |x| = 1

Given z it is a von Mises-Fisher law. With z integrated out it is a Fisher-Bingham law, stretched
along `swing`, whose normaliser has no closed form.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy.stats import vonmises_fisher

import sm_latent as sml

TRUTH = {"pull": np.array([0.0, 6.0, 8.0]), "swing": np.array([3.0, 0.0, 0.0])}


def joint(x):
    pull = numpyro.param("pull", jnp.zeros(3))
    swing = numpyro.param("swing", jnp.array([1.0, 0.5, 0.0]))
    z = numpyro.sample("z", dist.Normal())
    numpyro.factor("direction", (pull + swing * z) @ x)


model = sml.Model.from_numpyro(joint, support=constraints.sphere)


def simulate(rows, seed=0):
    """By rejection: the marginal is the law at z = 0 times exp((swing·x)²/2)."""
    rng, size = np.random.default_rng(seed), np.linalg.norm(TRUTH["pull"])
    x = vonmises_fisher(TRUTH["pull"] / size, size).rvs(100 * rows, random_state=rng)
    log_chance = ((x @ TRUTH["swing"]) ** 2 - TRUTH["swing"] @ TRUTH["swing"]) / 2
    return x[np.log(rng.random(len(x))) < log_chance][:rows]


if __name__ == "__main__":
    print(sml.fit(model, simulate(4000)))
    print("Truth, up to the sign of swing:", TRUTH)
