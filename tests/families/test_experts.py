"""The product of experts where it has a closed form: as many experts as columns."""

import numpy as np
from scipy import stats

import sm_latent as sml
from sm_latent.families import ProductOfExperts


def test_complete_model_on_patches_is_a_product_of_student_densities():
    rng = np.random.default_rng(0)
    params = {
        "W": rng.normal(size=(4, 4)),
        "alpha": rng.uniform(1.5, 3, 4),
        "mean": rng.normal(size=4),
    }
    freedom = 2 * params["alpha"] - 1
    responses = stats.t(freedom, scale=np.sqrt(2 / freedom))
    y = responses.rvs((50, 4), random_state=rng)
    patches = (params["mean"] + y @ np.linalg.inv(params["W"])).reshape(-1, 2, 2)
    found = sml.Density(ProductOfExperts(4), params, like=patches).log_prob(patches)
    expected = responses.logpdf(y).sum(axis=1) + np.linalg.slogdet(params["W"])[1]
    np.testing.assert_allclose(found, expected, atol=0.1)
