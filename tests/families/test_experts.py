"""The product of experts, against its latents integrated out by hand."""

import numpy as np
import pytest
from scipy import stats

import sm_latent as sml
from sm_latent.data import read_table
from sm_latent.estimating import Request, Sweep
from sm_latent.estimating.store import commit
from sm_latent.families import ProductOfExperts
from sm_latent.frontends import bind
from tests.closed_forms import central_differences
from tests.example_models import Z_LIMIT, flat, z_scores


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


def overcomplete(sharpness=1.0):
    """Sixty experts, which is past the limit of a full frame, on three columns."""
    rng = np.random.default_rng(0)
    W, alpha = sharpness * rng.normal(size=(3, 60)) / 4, rng.uniform(0.8, 2, 60)
    return {"W": W, "alpha": alpha, "mean": np.array([0.1, 0.0, -0.2])}


def integrated_losses(params, x):
    W, alpha = params["W"], params["alpha"]
    y = (x - params["mean"]) @ W
    score = -(alpha * y / (1 + y**2 / 2)) @ W.T
    curvature = -(alpha * (1 - y**2 / 2) / (1 + y**2 / 2) ** 2) @ (W**2).sum(axis=0)
    return (score**2).sum(axis=1) / 2 + curvature


X = np.random.default_rng(1).standard_t(5, (128, 3))


@pytest.mark.slow
def test_gradient_over_many_independent_latents():
    def objective(params):
        return integrated_losses(params, X).mean()

    params = overcomplete()
    answer = flat(objective(params), central_differences(objective, params, 1e-4))
    scores, errors = z_scores(
        ProductOfExperts(60), params, X, answer, repeats=20, objective=sml.Implicit()
    )
    assert scores.max() < Z_LIMIT
    assert errors.max() < 0.02 * np.abs(answer).max()


def test_chains_follow_a_leap_in_the_parameters():
    """In a large table, a row's chains are many steps old when it is next visited."""
    table = read_table(X)
    bound = bind(ProductOfExperts(60), table.sample())
    sweep = Sweep.of(bound, table, sml.Implicit(), sml.HMC(), seed=0)
    chains = sweep.new_state().chains[0]
    for step, sharpness in enumerate((1, 1, 1, 1, 30)):
        params = overcomplete(sharpness)
        request = Request(bound.space.free(bound.restore(params)), len(X))
        (found,) = sweep.halves(request, [chains], np.array([step, 0]))
        losses, chains = found.losses[0], commit(chains, found.update)
    expected = integrated_losses(params, X[found.rows])
    assert np.abs(losses - expected).max() < np.abs(expected).mean()
