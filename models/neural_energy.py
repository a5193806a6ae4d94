"""A small neural network as the energy of a ring, with no latent.

    log p̃(x) = network(x) - ½‖x / scale‖²

The network is bounded, so the quadratic keeps the normaliser finite. Its activation is smooth,
because `Implicit` needs second derivatives. Without weight decay, a unit could lower that
objective for ever by turning into a step beside one row.
"""

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

import sm_latent as sml

HIDDEN = 12
RADIUS, WIDTH = 1.5, 0.3


def log_density(params, x, _):
    net = params["network"]
    height = net["out"] @ jnp.tanh(net["W"] @ x + net["b"])
    return height - 0.5 * ((x / params["scale"]) ** 2).sum()


def weight_decay(params):
    return 5e-3 * sum((weights**2).sum() for weights in params["network"].values())


def network(rng):
    W, b = rng.normal(size=(HIDDEN, 2)), rng.normal(size=HIDDEN)
    return {"W": W, "b": b, "out": np.zeros(HIDDEN)}


model = sml.Model.from_log_joint(
    log_density,
    {"network": network(np.random.default_rng(0)), "scale": 1.0},
    constraints={"scale": constraints.positive},
)


def simulate(rows, seed=0):
    """Points on a circle, plus Gaussian noise."""
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, rows)
    return rng.normal(RADIUS * np.column_stack([np.cos(angle), np.sin(angle)]), WIDTH)


if __name__ == "__main__":
    print(sml.fit(model, simulate(4000), held_out=simulate(1000, seed=1), penalty=weight_decay))
