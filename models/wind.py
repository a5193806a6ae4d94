"""Wind speed and direction: a positive column and a circular one, with no latent.

    p̃(speed, direction) = speed^(shape - 1) exp(-speed (rate - pull·(cos, sin)(direction)))

Strong winds come from the direction of `pull`, and light ones from anywhere. With shape 1 this is
the angular-linear distribution of Johnson and Wehrly (1978).
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.distributions import constraints

import sm_latent as sml

TRUTH = {"shape": 2.5, "rate": 1.0, "pull": np.array([0.4, -0.3])}


def log_density(params, x, _):
    speed, direction = x
    along = params["pull"] @ jnp.stack([jnp.cos(direction), jnp.sin(direction)])
    return (params["shape"] - 1) * jnp.log(speed) - speed * (params["rate"] - along)


model = sml.Model.from_log_joint(
    log_density,
    {"shape": 1.0, "rate": 0.5, "pull": np.zeros(2)},
    support={"speed": constraints.positive, "direction": constraints.circular},
)


def simulate(rows, seed=0):
    rng = np.random.default_rng(seed)
    grid = np.linspace(0, 2 * np.pi, 3600, endpoint=False)
    rates = TRUTH["rate"] - TRUTH["pull"] @ [np.cos(grid), np.sin(grid)]
    weights = rates ** -TRUTH["shape"]
    chosen = rng.choice(len(grid), rows, p=weights / weights.sum())
    speed = rng.gamma(TRUTH["shape"], 1 / rates[chosen])
    return pd.DataFrame({"speed": speed, "direction": grid[chosen]})


if __name__ == "__main__":
    print(sml.fit(model, simulate(4000)))
    print("Truth:", TRUTH)
