"""This library's `Likelihood()`, on a rectified Gaussian that does not state its normaliser.

The built-in family knows the normaliser of two latents, which a user's own model would not.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import sm_latent as sml

from . import Params, Record, Task, Unconverged


def model(x: np.ndarray) -> None:
    W = numpyro.param("W", 0.5 * np.eye(2))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    r = numpyro.param("r", 0.0, constraint=constraints.interval(-1, 1))
    z = numpyro.sample("z", dist.ImproperUniform(constraints.positive, (), (2,)))
    numpyro.factor("prior", -0.5 * (z @ z - 2 * r * z[0] * z[1]) / (1 - r**2))
    numpyro.sample("x", dist.Normal(W @ z, sigma).to_event(1), obs=x)


def _as_family(params: Params) -> Params:
    r = float(params["r"])
    return {"W": params["W"], "Sigma": np.array([[1, r], [r, 1]]), "sigma": params["sigma"]}


def fit(task: Task, data: np.ndarray, seed: int, record: Record) -> Params:
    result = sml.fit(
        model,
        data,
        objective=sml.Likelihood(),
        seed=seed,
        progress=False,
        callback=lambda step, params: record(_as_family(params)),
    )
    params = _as_family(result.params)
    return params if result.converged else Unconverged(params)
