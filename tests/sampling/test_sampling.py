"""`Density.sample` against exact draws."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints
from scipy import stats

from sm_latent import DataError, Density, FitWarning, Latent, Model, ModelError
from tests import closed_forms
from tests.sampling import examples
from tests.sampling.examples import assert_same_means


@pytest.mark.parametrize("sigma", [0.35, 0.002])
def test_rectified_draws_match_exact_ones_however_stiff(sigma):
    params = closed_forms.CASES["c"] | {"sigma": sigma}
    draws = examples.rectified(params).sample(8000)
    exact = closed_forms.rectified_simulate(params, 100_000)
    assert_same_means(np.hstack([draws, draws**2]), np.hstack([exact, exact**2]))
    assert len(np.unique(draws[:, 0])) > 0.99 * len(draws)


def test_many_columns_and_latents():
    W = np.random.default_rng(0).normal(size=(24, 12))
    params = {"W": W, "sigma": 0.05}

    def log_joint(p, x, z):
        return -0.5 * (z["z"] @ z["z"] + (((x - p["W"] @ z["z"]) / p["sigma"]) ** 2).sum())

    model = Model.from_log_joint(log_joint, params, latents={"z": Latent(12, constraints.positive)})
    draws = Density(model, params, like=np.zeros((1, 24))).sample(4000)
    exact = closed_forms.rectified_simulate(params, 40_000)
    across = np.linalg.svd(W)[0][:, 12:]
    assert_same_means(*(np.hstack([x, x**2, (x @ across) ** 2]) for x in (draws, exact)))


def test_separated_modes_get_their_weights():
    params = examples.separated_rbm_params()

    def states(x):
        units = np.linalg.solve(params["W"], (x - params["b"]).T).T > 0.5
        return np.eye(8)[units @ [1, 2, 4]]

    # The rarest mode holds 0.03% of the mass, so its count needs an exact test.
    counts = states(examples.rbm(params).sample(40_000)).sum(0).astype(int)
    shares = states(closed_forms.rbm_simulate(params, 2_000_000)).mean(0)
    for count, share in zip(counts, shares, strict=True):
        assert stats.binomtest(count, 40_000, share).pvalue > 1e-5


def test_a_needle_is_found_from_the_data():
    means = np.array([[-3.0] * 8, [3.0] * 8])
    density = examples.mixture([0.3, 0.7], means, [1.0, 0.05], like=means + 0.01)
    for seed in range(12):
        share = (density.sample(4000, seed).mean(1) > 0).mean()
        assert abs(share - 0.7) < 5 * np.sqrt(0.21 / 4000)


@pytest.mark.parametrize(("mean", "scale"), [(3000.0, 0.5), (0.0, 1e5), (0.0, 1e-5)])
def test_like_need_not_be_near_the_mass(mean, scale):
    draws = examples.gaussian([mean, -mean], np.eye(2) / scale**2).sample(4000)
    assert stats.kstest(((draws - [mean, -mean]) / scale).ravel(), "norm").pvalue > 1e-5


def test_draws_respect_supports_and_the_turn_of_angles():
    exact = examples.simulate_on_supports(20_000, 0)
    draws = examples.on_supports(examples.SHAPES, exact[:50]).sample(4000)
    assert ((draws >= [0, 2, 0]) & (draws <= [np.inf, 5, 2 * np.pi])).all()
    assert stats.ks_2samp(draws, exact).pvalue.min() > 1e-5


def test_draws_come_back_in_the_original_units():
    draws = examples.gaussian([1, 0], np.eye(2), transform={0: "log"}).sample(4000)
    assert stats.kstest(np.log(draws[:, 0]) - 1, "norm").pvalue > 1e-5


def test_a_seed_gives_the_same_draws_whatever_came_before():
    first, second = (examples.gaussian([0, 0], np.eye(2)) for _ in range(2))
    other = second.sample(50, seed=1)
    second.log_prob(other, seed=3)
    np.testing.assert_array_equal(first.sample(50, seed=3), second.sample(50, seed=3))
    assert not np.isin(other, first.sample(50, seed=3)).any()


@pytest.mark.parametrize("precision", [[[1, 0], [0, 0]], [[1, -1], [-1, 1]], [[1, 0], [0, -0.01]]])
def test_no_finite_normaliser_gives_no_numbers(precision):
    density = examples.gaussian([0, 0], precision)
    with pytest.warns(FitWarning, match="no finite normaliser"):
        assert np.isnan(density.sample(5)).all()
    with pytest.warns(FitWarning, match="no finite normaliser"):
        assert np.isnan(density.log_prob(np.zeros((3, 2)))).all()


def test_tails_are_refused_only_when_they_cannot_be_integrated():
    def student(power):
        return examples.observed(lambda p, x: -p["a"] * jnp.log1p(x**2), {"a": power}, [0.0])

    assert stats.kstest(student(1.0).sample(2000), "cauchy").pvalue > 1e-5
    with pytest.warns(FitWarning, match="no finite normaliser"):
        student(0.45).sample(5)


def test_mass_hidden_at_a_boundary_is_reported():
    density = examples.on_supports(examples.SHAPES | {"beta": [0.1, 2.0]}, np.zeros((1, 3)))
    with pytest.warns(FitWarning, match="boundary"):
        density.sample(5)


def test_bad_counts_are_refused():
    density = examples.gaussian([0, 0], np.eye(2))
    with pytest.raises(ModelError, match="`n`"):
        density.sample(2.5)
    with pytest.raises(DataError, match="limit is 2 GiB"):
        density.sample(10**10)


@pytest.mark.slow
def test_a_thin_curved_ridge_is_followed_to_its_ends():
    """x is z² and a little noise, so its mean is the variance of z."""
    model = Model.from_log_joint(
        lambda p, x, z: -(z["z"] ** 2) / (2 * p["v"]) - 8 * (x - z["z"] ** 2) ** 2,
        {"v": 1.0},
        latents={"z": Latent(())},
    )
    density = Density(model, {"v": 4.0}, like=np.ones(1))
    assert np.mean([density.sample(4000, seed) for seed in range(3)]) == pytest.approx(4, rel=0.08)
