"""This library, at its default settings."""

import numpy as np

import sm_latent as sml
from sm_latent import families

from . import Params, Record, Task, Unconverged


def fit(task: Task, data: np.ndarray, seed: int, record: Record) -> Params:
    if task.family == "rbm":
        model = families.GaussianBernoulliRBM(task.latents)
    else:
        model = families.RectifiedGaussian(task.latents, mean=False, noise="shared")
    result = sml.fit(
        model, data, seed=seed, progress=False, callback=lambda step, params: record(params)
    )
    return dict(result.params) if result.converged else Unconverged(result.params)
