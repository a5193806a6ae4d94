"""An Ising network: binary items that switch each other on or off.

    p̃(x) = exp(Σ thresholdᵢ xᵢ + Σ couplingᵢⱼ xᵢ xⱼ over pairs i < j)

The normaliser is a sum over 2ⁿ states, and the fit never takes it. The default objective is then
Besag's (1975) pseudo-likelihood.
"""

import itertools

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from scipy.special import softmax

import sm_latent as sml

ITEMS = 6
FIRST, SECOND = np.triu_indices(ITEMS, 1)
TRUTH = {"threshold": np.linspace(-1.5, 0, ITEMS), "coupling": 1.0 * (SECOND - FIRST == 1)}


def log_density(params, x, _):
    return x @ params["threshold"] + (x[..., FIRST] * x[..., SECOND]) @ params["coupling"]


model = sml.Model.from_log_joint(
    log_density,
    {"threshold": jnp.zeros(ITEMS), "coupling": jnp.zeros(len(FIRST))},
    support=constraints.boolean,
)


def simulate(rows, seed=0):
    states = np.array(list(itertools.product([0, 1], repeat=ITEMS)))
    chances = softmax(log_density(TRUTH, states, {}))
    return np.random.default_rng(seed).choice(states, rows, p=chances)


if __name__ == "__main__":
    pairs = [f"{i}-{j}" for i, j in zip(FIRST, SECOND, strict=True)]
    print(sml.fit(model, simulate(4000)).summary(labels={"coupling": pairs}))
    print("Truth:", TRUTH)
