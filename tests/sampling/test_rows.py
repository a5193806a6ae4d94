"""What a density says of given rows, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from sm_latent import DataError, Density, FitWarning, Latent, Model, ModelError
from sm_latent.integrals import annealing, masses
from tests import closed_forms
from tests.sampling import examples

COVARIANCE = np.array([[2.0, 1.2], [1.2, 1.0]])
PRECISION = np.linalg.inv(COVARIANCE)
LABELS = pd.DataFrame([[0.0, np.nan]], columns=["a", "b"])


@pytest.mark.parametrize(
    ("params", "named"),
    [({"sgima": 1.0}, "sgima"), ({"sigma": -1.0}, "sigma"), ({"W": np.ones(3)}, "W")],
)
def test_bad_params_are_named(params, named):
    with pytest.raises(ModelError, match=named):
        examples.rectified(closed_forms.CASES["a"] | params)


def test_absent_params_are_named():
    with pytest.raises(ModelError, match=r"lacks \['Sigma'\]"):
        examples.rectified({"W": np.eye(2), "sigma": 1.0})


@pytest.mark.parametrize("sigma", [0.2, 0.02])
def test_sampled_score_is_within_a_percent_or_so(sigma):
    params = closed_forms.CASES["b"] | {"sigma": sigma}
    x = closed_forms.rectified_simulate(params, 64)
    exact = closed_forms.rectified_marginal(params, x).score
    error = examples.rectified(params).score(x) - exact
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(exact)


def test_exact_score_and_likelihood_in_the_original_units():
    density = examples.gaussian([1, 0], np.eye(2), LABELS, transform={"a": "log"})
    x = pd.DataFrame({"b": [0.5, -1.0], "note": ["p", "q"], "a": [0.3, 20.0]})
    np.testing.assert_allclose(density.score(x), np.c_[-np.log(x.a) / x.a, -x.b], rtol=1e-5)
    exact = stats.lognorm.logpdf(x.a, 1, scale=np.e) + stats.norm.logpdf(x.b)
    np.testing.assert_allclose(density.log_prob(x), exact, atol=1e-4)
    assert density.score([0.3, 0.5]).shape == (2,)


def test_rows_keep_their_shape():
    patch = examples.observed(lambda p, x: -p["a"] * (x**2).sum(), {"a": 1.0}, np.zeros((1, 2, 2)))
    x = np.arange(12.0).reshape(3, 2, 2)
    np.testing.assert_allclose(patch.score(x), -2 * x)
    assert patch.sample(5).shape == (5, 2, 2)


@pytest.mark.parametrize("method", ["auto", "annealing"])
@pytest.mark.parametrize("case", "abc")
def test_rectified_likelihood(case, method):
    params = closed_forms.CASES[case]
    x = closed_forms.rectified_simulate(params, 64)
    values, errors = examples.rectified(params).log_prob(x, method=method, return_error=True)
    gaps = values - closed_forms.rectified_marginal(params, x).log_density
    assert abs(gaps.mean()) < 0.02
    np.testing.assert_array_less(np.abs(gaps), 5 * errors)
    assert errors.max() < 0.06


@pytest.mark.parametrize("method", ["auto", "annealing"])
def test_rbm_likelihood(method):
    params = examples.separated_rbm_params()
    x = closed_forms.rbm_simulate(params, 64)
    gaps = examples.rbm(params).log_prob(x, method=method) - closed_forms.rbm_log_likelihood(
        params, x
    )
    assert np.abs(gaps).max() < 0.02


def test_likelihood_on_supports():
    x = examples.simulate_on_supports(20, 0)
    values, errors = examples.on_supports(examples.SHAPES, x).log_prob(x, return_error=True)
    exact = stats.gamma.logpdf(x[:, 0], 1.3, scale=50) + stats.beta.logpdf(x[:, 1], 0.8, 2, 2, 3)
    exact += stats.vonmises.logpdf(x[:, 2], 3, np.pi)
    np.testing.assert_array_less(np.abs(values - exact), 5 * errors + 1e-3)


@pytest.mark.slow
def test_many_correlated_latents_have_one_mode():
    rng = np.random.default_rng(0)
    W, x = rng.normal(size=(6, 120)), rng.normal(size=(4, 6))

    def log_joint(p, x, z):
        return -0.5 * (z["z"] @ z["z"] + ((x - p["W"] @ z["z"]) ** 2).sum())

    model = Model.from_log_joint(log_joint, {"W": W}, latents={"z": Latent(120)})
    density = Density(model, {"W": W}, like=x)
    rows = density._rows(density._bound.read(x))
    found = masses(density._bound, density._params, rows, 0)
    exact = stats.multivariate_normal(cov=W @ W.T + np.eye(6)).logpdf(x) + 63 * np.log(2 * np.pi)
    np.testing.assert_allclose(found.values, exact, atol=0.01)
    assert not found.status.any()


def test_annealing_through_many_temperatures_agrees(monkeypatch):
    monkeypatch.setattr(annealing, "_KEPT", 0.99)
    monkeypatch.setattr(annealing, "_LAST", 0.98)
    params = closed_forms.CASES["a"]
    x = closed_forms.rectified_simulate(params, 32)
    values, errors = examples.rectified(params).log_prob(x, method="annealing", return_error=True)
    gaps = values - closed_forms.rectified_marginal(params, x).log_density
    np.testing.assert_array_less(np.abs(gaps), 5 * errors)


def test_degenerate_weights_are_reported(monkeypatch):
    monkeypatch.setattr(annealing, "_LAST", 0)
    monkeypatch.setattr(annealing, "_WORK", 0)

    def log_joint(p, x, z):  # A thin shell, which a Student t seldom hits.
        return -p["a"] * (z["z"] @ z["z"] - 1) ** 2 - x**2 / 2

    model = Model.from_log_joint(log_joint, {"a": 1.0}, latents={"z": Latent(3)})
    density = Density(model, {"a": 1e6}, like=[0.0])
    with pytest.warns(FitWarning) as caught:
        density.log_prob(np.zeros(3))
    assert any("degenerate" in str(one.message) for one in caught)


@pytest.mark.parametrize("method", ["auto", "annealing"])
def test_missing_cells_are_integrated_out(method):
    density = examples.gaussian([1, -1], PRECISION)
    x = np.array([[2.5, np.nan], [np.nan, 0.0], [np.nan, np.nan], [0.0, 0.0]])
    exact = [
        stats.norm.logpdf(2.5, 1, 2**0.5),
        stats.norm.logpdf(0, -1),
        0,
        stats.multivariate_normal.logpdf([0, 0], [1, -1], COVARIANCE),
    ]
    values, errors = density.log_prob(x, method=method, return_error=True)
    np.testing.assert_array_less(np.abs(values - exact), 5 * errors + 1e-4)
    np.testing.assert_allclose(density.score(x[:2]), [[-0.75, np.nan], [np.nan, -1]], rtol=0.03)


def test_posterior_matches_quadrature_and_suits_arviz():
    import arviz

    params, x = closed_forms.CASES["a"], pd.DataFrame([[0.1, 1.0], [2.0, -0.3]], index=["p", "q"])
    result = examples.rectified(params).posterior(x, draws=300)
    z = result.posterior["layer.z"]
    assert z.dims == ("chain", "draw", "row", "layer.z_dim_0")
    assert z.shape == (4, 300, 2, 2)
    assert result.sample_stats["diverging"].shape == (4, 300)
    assert arviz.summary(result)["ess_bulk"].min() > 300

    grid = np.stack(np.meshgrid(*[np.arange(0.0025, 4, 0.005)] * 2), -1).reshape(-1, 2)
    for label, row in x.iterrows():
        energy = (grid**2).sum(1) + ((row.to_numpy() - grid @ params["W"].T) ** 2).sum(1) / 0.25**2
        draws = z.sel(row=label).to_numpy().reshape(-1, 2)
        gaps = draws.mean(0) - special.softmax(-energy / 2) @ grid
        np.testing.assert_array_less(np.abs(gaps), 5 * draws.std(0) / np.sqrt(300))


def test_posterior_of_discrete_latents():
    params = examples.separated_rbm_params()
    x = params["b"] + np.array([[0.5, 0.48, 0.53], [0.52, 0.5, 0.47]]) @ params["W"].T
    h = examples.rbm(params).posterior(x, draws=500).posterior["h"].to_numpy()
    exact = special.expit(params["c"] + x @ params["W"] / params["sigma"] ** 2)
    assert h.dtype.kind == "i"
    np.testing.assert_array_less(np.abs(h.mean((0, 1)) - exact), 5 * 0.5 / np.sqrt(2000))


def test_chains_that_disagree_are_reported():
    def log_joint(p, x, z):
        return -p["a"] * ((z["z"] ** 2 - 1) ** 2).sum() - 0.5 * ((x - z["z"]) ** 2).sum()

    model = Model.from_log_joint(log_joint, {"a": 1.0}, latents={"z": Latent(4)})
    density = Density(model, {"a": 5000.0}, like=[0.0])
    with pytest.warns(FitWarning, match="chains that disagree"):
        density.posterior(np.zeros(8), draws=50)
    with pytest.warns(FitWarning, match="chains that disagree"):
        density.score(np.zeros(8))


def test_posterior_refusals():
    with pytest.raises(ModelError, match="no latents"):
        examples.gaussian([0, 0], np.eye(2)).posterior(np.zeros((1, 2)))
    with pytest.raises(DataError, match="limit is 2 GiB"):
        examples.rectified(closed_forms.CASES["a"]).posterior(np.zeros((100_000, 2)), draws=10**5)


def test_imputation_keeps_the_table_and_draws_from_the_conditional():
    data = pd.DataFrame(
        {
            "b": pd.array([None, 0, None, 3], "Int64"),
            "note": list("wxyz"),
            "a": [2.5, np.nan, np.nan, 0.1],
        },
        index=[7, 7, 2, 1],
    )
    before = data.copy()
    mean, draws = examples.gaussian([1, -1], PRECISION, LABELS).impute(data, draws=200)
    pd.testing.assert_frame_equal(data, before)
    for table in (mean, draws[0], draws[-1]):
        assert not table.isna().any(axis=None)
        pd.testing.assert_frame_equal(table.mask(data.isna().to_numpy()), data, check_dtype=False)

    values = np.array([table[["a", "b"]].to_numpy(float) for table in draws])
    for cell, centre, variance in [((0, 1), -0.1, 0.28), ((1, 0), 2.2, 0.56), ((2, 0), 1, 2)]:
        assert abs(mean[["a", "b"]].iloc[cell] - centre) < 5 * np.sqrt(variance / 500)
        assert stats.kstest((values[:, *cell] - centre) / variance**0.5, "norm").pvalue > 1e-5


def test_imputation_of_arrays_and_dicts():
    density = examples.gaussian([1, -1], PRECISION, LABELS)
    x = np.array([[2.5, np.nan], [1.0, 2.0]], np.float32)
    mean, draws = density.impute(x, draws=3)
    assert (mean.dtype, draws.shape) == (np.float32, (3, 2, 2))
    assert (draws[:, 1] == x[1]).all()
    assert list(density.impute({"b": [None, 2.0], "a": [2.5, 1.0]}).mean) == ["b", "a"]
