"""A latent with two preferred states, seen through noise, in the sufficient-statistics form.

    p̃(z) = exp(depth z² - z⁴/4),    x | z ~ N(w z, sigma² I)

Neither the prior nor the posterior has a normaliser in closed form. The sign of w is arbitrary.
"""

import jax.numpy as jnp
import numpy as np

import sm_latent as sml

TRUTH = {"w": np.array([1.0, 0.5, -0.8]), "log_sigma": np.log(0.4), "depth": 0.8}


def statistics(x, latents):
    z = latents["z"]
    return jnp.append(x * z, jnp.stack([x @ x, z**2, z**4]))


def natural(params):
    w, precision = params["w"], jnp.exp(-2 * params["log_sigma"])
    others = jnp.stack([-precision / 2, params["depth"] - precision * (w @ w) / 2, -0.25])
    return jnp.append(precision * w, others)


model = sml.Model.from_statistics(
    statistics,
    {"w": np.array([1.0, 0.0, 0.0]), "log_sigma": 0.0, "depth": 0.0},
    latents={"z": sml.Latent(())},
    natural=natural,
)


def simulate(rows, seed=0):
    rng = np.random.default_rng(seed)
    grid = np.linspace(-4, 4, 4001)
    weights = np.exp(TRUTH["depth"] * grid**2 - grid**4 / 4)
    z = rng.choice(grid, (rows, 1), p=weights / weights.sum())
    return rng.normal(z * TRUTH["w"], np.exp(TRUTH["log_sigma"]))


if __name__ == "__main__":
    print(sml.fit(model, simulate(4000)))
    print("Truth:", TRUTH)
