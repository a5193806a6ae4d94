"""A neural energy with a latent, which learns the position along a bent cloud of points.

    log p̃(x, z) = -½‖(x - curve(z)) / sigma‖² + height(z) - ½z²

One small network gives both the curve and the height, so the prior on z is learned too, and has
no known normaliser. Weight decay keeps the curve smooth. The data say little about some of the
weights, so the fit ends by saying that it has settled, with spare weights.
"""

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

import sm_latent as sml

HIDDEN = 4
BEND, WIDTH = 0.5, 0.4


def log_joint(params, x, latents):
    net, z = params["network"], latents["z"]
    out = net["out"] @ jnp.tanh(net["w"] * z + net["b"]) + net["skip"] * z
    curve, height = params["centre"] + out[:2], out[2]
    return -0.5 * (((x - curve) / params["sigma"]) ** 2).sum() + height - 0.5 * z**2


def weight_decay(params):
    return 5e-3 * sum((weights**2).sum() for weights in params["network"].values())


network = {
    "w": np.ones(HIDDEN),
    "b": np.linspace(-1.5, 1.5, HIDDEN),
    "out": np.zeros((3, HIDDEN)),
    "skip": np.array([0.5, 0.0, 0.0]),
}

model = sml.Model.from_log_joint(
    log_joint,
    {"network": network, "centre": np.zeros(2), "sigma": 0.7},
    latents={"z": sml.Latent(())},
    constraints={"sigma": constraints.positive},
)


def simulate(rows, seed=0):
    """Points on a parabola, plus Gaussian noise."""
    rng = np.random.default_rng(seed)
    t = rng.normal(size=rows)
    return rng.normal(np.column_stack([t, BEND * (t**2 - 1)]), WIDTH)


if __name__ == "__main__":
    print(sml.fit(model, simulate(1000), held_out=simulate(1000, seed=1), penalty=weight_decay))
