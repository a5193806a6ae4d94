"""Models that several test files share, so that each is compiled once."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from scipy import stats

from sm_latent import Density, Latent, Model


def rectified_model(x):
    W, Sigma = numpyro.param("W", np.eye(2)), numpyro.param("Sigma", np.eye(2))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    z = numpyro.sample("layer/z", dist.ImproperUniform(constraints.positive, (), (2,)))
    r = Sigma[0, 1]
    numpyro.factor("prior", -0.5 * (z @ z - 2 * r * z[0] * z[1]) / (1 - r**2))
    numpyro.sample("x", dist.Normal(W @ z, sigma).to_event(1), obs=x)


def rectified(params):
    return Density(rectified_model, params, like=np.zeros((1, 2)))


def observed(log_density, params, like, support=None, **options):
    """The density of `log_density(params, x)`, which has no latents."""
    model = Model.from_log_joint(lambda p, x, z: log_density(p, x), params, support=support)
    return Density(model, params, like=like, **options)


def gaussian(mean, precision, like=None, **options):
    def log_density(p, x):
        return -0.5 * (x - p["mean"]) @ p["precision"] @ (x - p["mean"])

    params = {"mean": np.array(mean, float), "precision": np.array(precision, float)}
    return observed(log_density, params, np.zeros((1, 2)) if like is None else like, **options)


def rbm(params):
    def log_joint(p, x, z):
        coupling = (x / p["sigma"] ** 2) @ p["W"] + p["c"]
        return coupling @ z["h"] - 0.5 * (((x - p["b"]) / p["sigma"]) ** 2).sum()

    columns, hidden = params["W"].shape
    latents = {"h": Latent((hidden,), constraints.boolean)}
    model = Model.from_log_joint(log_joint, params, latents=latents)
    return Density(model, params, like=np.zeros((1, columns)))


def separated_rbm_params():
    """Eight modes, at least seven deviations apart, whose weights differ."""
    W, b, sigma = np.array([[2.0, 0.5, 0], [0, 2, -0.5], [0.5, 0, 2]]), np.array([1, -2, 0.0]), 0.3
    c = np.array([1.0, -0.5, 0]) - (b + W.sum(1) / 2) @ W / sigma**2
    return {"W": W, "b": b, "c": c, "sigma": sigma}


def mixture(weights, means, scales, like):
    def log_density(p, x):
        each = dist.Normal(p["means"], p["scales"][:, None]).log_prob(x).sum(1)
        return jax.nn.logsumexp(jnp.log(p["weights"]) + each)

    params = {"weights": np.array(weights), "means": np.array(means), "scales": np.array(scales)}
    return observed(log_density, params, like)


SUPPORTS = [constraints.positive, constraints.interval(2.0, 5.0), constraints.circular]
SHAPES = {"gamma": 1.3, "beta": np.array([0.8, 2.0]), "kappa": 3.0}


def on_supports(params, like):
    """A gamma, a stretched beta and a von Mises column centred on π, all independent."""

    def log_density(p, x):
        gamma = (p["gamma"] - 1) * jnp.log(x[0]) - x[0] / 50
        beta = (p["beta"] - 1) @ jnp.log(jnp.stack([x[1] - 2, 5 - x[1]]))
        return gamma + beta - p["kappa"] * jnp.cos(x[2])

    return observed(log_density, params, like, SUPPORTS)


def simulate_on_supports(rows, seed):
    """Draws of `on_supports` at `SHAPES`, with angles in [0, 2π)."""
    rng = np.random.default_rng(seed)
    angles = rng.vonmises(np.pi, 3.0, rows) % (2 * np.pi)
    return np.column_stack([rng.gamma(1.3, 50, rows), 2 + 3 * rng.beta(0.8, 2, rows), angles])


def regression_model(t, group, y=None):
    """A normal whose scale follows t. It is not normalised, so its normaliser follows t too."""
    mean = numpyro.param("a", np.zeros(3))[group] + numpyro.param("b", 0.0) * t
    numpyro.factor("y", -0.5 * (y - mean) ** 2 * jnp.exp(-2 * numpyro.param("g", 0.0) * t))


REGRESSION = {"a": np.array([-1.0, 0.0, 3.0]), "b": 2.0, "g": 0.5}
GIVEN = {"t": "t", "group": "group"}


def regression_law(frame):
    """The law of y in each row, at `REGRESSION`."""
    mean = 2 * frame.t + frame.group.map({"a": -1.0, "b": 0.0, "c": 3.0})
    return stats.norm(mean.to_numpy(float), np.exp(0.5 * frame.t.to_numpy()))


def simulate_regression(rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"t": rng.normal(size=rows), "group": rng.choice(list("abc"), rows)})
    return frame.assign(y=regression_law(frame).rvs(random_state=rng))


def regression(**changes):
    return Density(
        regression_model, REGRESSION | changes, like=simulate_regression(500), given=GIVEN
    )


def assert_same_means(a, b):
    """The columns' means agree within five standard errors of independent draws."""
    error = np.sqrt(a.var(0) / len(a) + b.var(0) / len(b))
    np.testing.assert_array_less(np.abs(a.mean(0) - b.mean(0)), 5 * error)
