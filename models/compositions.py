"""Shares of a whole, of which some pairs attract or repel each other.

    p̃(x) = Π xᵢ^(shapeᵢ - 1) · exp(Σ interactionᵢⱼ xᵢ xⱼ over pairs i < j),    Σ xᵢ = 1

With no interactions it is a Dirichlet law, under which every pair is negatively correlated. This
is a case of the polynomially tilted model of Scealy and Wood (2023).
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.distributions import constraints

import sm_latent as sml

PARTS = ["sand", "silt", "clay"]
FIRST, SECOND = np.triu_indices(len(PARTS), 1)
TRUTH = {"shape": np.array([0.8, 2.0, 1.5]), "interaction": np.array([0.0, -8.0, 5.0])}


def log_density(params, x, _):
    return (params["shape"] - 1) @ jnp.log(x) + params["interaction"] @ (x[FIRST] * x[SECOND])


model = sml.Model.from_log_joint(
    log_density, {"shape": np.ones(3), "interaction": np.zeros(3)}, support=constraints.simplex
)


def simulate(rows, seed=0):
    """By rejection from the Dirichlet law. The products sum to 1/3 at most."""
    rng = np.random.default_rng(seed)
    x = rng.dirichlet(TRUTH["shape"], 20 * rows)
    tilt = (x[:, FIRST] * x[:, SECOND]) @ TRUTH["interaction"] - TRUTH["interaction"].max() / 3
    return pd.DataFrame(x[np.log(rng.random(len(x))) < tilt][:rows], columns=PARTS)


if __name__ == "__main__":
    print(sml.fit(model, simulate(4000)).summary())
    print("Truth:", TRUTH)
