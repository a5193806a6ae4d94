"""A ridge whose slope is hidden by Monte Carlo noise is told from a symmetry of the model."""

import warnings

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import sm_latent as sml
from tests import textbook
from tests.example_models import fit

pytestmark = pytest.mark.slow


def test_a_start_far_along_a_ridge_arrives_or_says_that_it_did_not():
    """With few degrees of freedom k, Student's t depends on little but k s²."""
    rng, arrived = np.random.default_rng(0), 0
    for seed in range(3):
        x = rng.standard_t(5, 500)
        with warnings.catch_warnings(action="ignore", category=sml.FitWarning):
            result = fit(textbook.gamma_mixture, x, init={"k": 0.005, "s": 12.0}, seed=seed)
        if result.converged:
            assert textbook.distance_to_minimum(textbook.STUDENT, result.params, x) < textbook.WRONG
        arrived += result.converged
    assert arrived


@pytest.mark.parametrize("seed", range(6))
def test_two_scales_that_only_matter_together_are_no_ridge(seed, recwarn):
    def model(x):
        k, t, s = textbook.declare(k=1.0, t=1.0, s=1.0)
        sample("x", dist.Normal(k * sample("z", dist.HalfNormal(t)), s), obs=x)

    rng = np.random.default_rng(seed)
    result = fit(model, 2 * np.abs(rng.normal(size=1000)) + rng.normal(0, 0.6, 1000), seed=seed)
    assert result.converged and not recwarn.list
    assert result.params["k"] * result.params["t"] == pytest.approx(2, rel=0.2)
