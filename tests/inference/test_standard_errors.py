"""Standard errors against sandwiches that are worked out by hand or by finite differences."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from tests import closed_forms as exact
from tests.example_models import LINEAR, fit, gaussian, linear

ROWS = 500
SKEWED = np.random.default_rng(0).gumbel(size=(ROWS, 2)) * [1, 2]
X = exact.linear_simulate(LINEAR, ROWS, 0)
ERROR_OF_MEAN = SKEWED.std(0, ddof=1) / np.sqrt(ROWS)


def error_of_scale(x, noise=0.0):
    """A Gaussian's scale is the root of the second moment, plus the variance of any noise."""
    squares = (x - x.mean(0)) ** 2
    return squares.std(0, ddof=1) / (2 * np.sqrt(len(x) * (squares.mean(0) + noise**2)))


def centred_on(centre, start, **options):
    """A unit Gaussian whose mean is a function of the parameters."""
    return sml.Model.from_log_joint(
        lambda p, x, z: -((x - centre(p)) ** 2).sum() / 2, start, **options
    )


def linear_sandwich(result, x=X, closed_form=exact.linear_marginal, groups=ROWS):
    """The standard errors of (W, sigma), from the closed form of each row's loss.

    The rows fall in turn into so many `groups`.
    """

    def losses(v):
        marginal = closed_form({"W": v[:2, None], "sigma": v[2]}, x)
        return (marginal.score**2 / 2 + marginal.curvature).sum(1)

    def slopes(function, v):
        return np.array([function(v + h) - function(v - h) for h in 1e-4 * np.eye(3)]) / 2e-4

    at = np.append(result.params["W"], result.params["sigma"])
    hessian = slopes(lambda v: slopes(losses, v).mean(1), at)
    steps = np.linalg.solve(hessian, slopes(losses, at)).reshape(3, -1, groups).mean(1)
    return steps.std(1, ddof=1) / np.sqrt(groups)


def test_a_wrong_model_gets_the_errors_of_its_moments():
    result = fit(gaussian, SKEWED)
    errors = result.standard_errors
    np.testing.assert_allclose(errors["mean"], ERROR_OF_MEAN, rtol=2e-3)
    np.testing.assert_allclose(errors["scale"], error_of_scale(SKEWED), rtol=2e-3)
    assert (errors["scale"] > 1.2 * result.params["scale"] / np.sqrt(2 * ROWS)).all()

    table = result.summary(0.9)
    assert list(table.index) == ["mean[0]", "mean[1]", "scale[0]", "scale[1]"]
    reach = 1.64485 * table.standard_error
    np.testing.assert_allclose((table.upper - table.estimate)[:2], reach[:2], 1e-4)
    np.testing.assert_allclose(
        table.lower[2:], (table.estimate / np.exp(reach / table.estimate))[2:], 1e-4
    )
    assert (table.monte_carlo_error == 0).all()
    between_means = result.covariance().loc["mean[0]", "mean[1]"]
    assert between_means == pytest.approx(np.cov(SKEWED.T)[0, 1] / ROWS, rel=0.02)
    with pytest.raises(sml.ModelError, match="`level`"):
        result.summary(95)


@pytest.mark.parametrize("objective", [sml.Denoising(0.5), sml.ParzenExplicit(0.5)])
def test_added_noise_does_not_inflate_the_errors(objective):
    table = fit(gaussian, SKEWED, objective=objective).summary()
    expected = np.append(ERROR_OF_MEAN, error_of_scale(SKEWED, 0.5))
    # Three times the Monte Carlo error that is aimed for.
    np.testing.assert_allclose(table.standard_error, expected, rtol=0.08)
    misses = table.estimate.to_numpy()[2:] - np.sqrt(SKEWED.var(0) + 0.25)
    assert (np.abs(misses) < 5 * table.monte_carlo_error.to_numpy()[2:]).all()
    assert (table.monte_carlo_error < table.standard_error / 2).all()


@pytest.mark.slow
def test_noisy_chains_do_not_inflate_the_errors():
    """Without the moving frame, one visit's gradient is mostly noise."""
    result = fit(linear, X, objective=sml.Implicit())
    expected = linear_sandwich(result)
    noisy = replace(result._record, engine=sml.HMC(draws=8, frame=False), averaged=ROWS)
    # Each seed's errors are uncertain by 6%, so it takes a few to show that they have no bias.
    table = sum(
        sml.Fit(result._bound, replace(noisy, seed=seed)).summary().drop(columns="note") / 3
        for seed in range(3)
    )
    np.testing.assert_allclose(table.standard_error, expected, rtol=0.1)
    assert (table.monte_carlo_error > 0.7 * table.standard_error).any()


@pytest.mark.slow
def test_a_quiet_factor_in_clusters_gets_exact_errors():
    """The frame follows a Gaussian posterior exactly, so not even the Hessian is noisy."""
    rng, labels = np.random.default_rng(1), np.arange(ROWS) % 25
    z = rng.normal(size=25)[labels] + rng.normal(size=ROWS)
    x = np.outer(z, [1, -0.6]) + 0.1 * rng.normal(size=(ROWS, 2))
    result = fit(linear, x, clusters=labels)
    errors = result.summary().standard_error
    np.testing.assert_allclose(errors, linear_sandwich(result, x, groups=25), rtol=0.01)
    assert errors.iloc[0] > 1.5 * linear_sandwich(result, x)[0]


@pytest.mark.slow
def test_a_posterior_that_is_not_gaussian():
    def half_normal(x):
        W = numpyro.param("W", np.array([0.5, -0.1]))
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        z = numpyro.sample("z", dist.HalfNormal())
        numpyro.sample("x", dist.Normal(W * z, sigma).to_event(1), obs=x)

    def closed_form(params, x):
        """With a second latent that has no loadings."""
        return exact.rectified_marginal(params | {"W": np.pad(params["W"], [(0, 0), (0, 1)])}, x)

    x = exact.rectified_simulate(LINEAR, ROWS, 0)
    result = fit(half_normal, x)
    errors = result.summary().standard_error
    # Three times the Monte Carlo error that is aimed for from each of V and H.
    expected = linear_sandwich(result, x, closed_form)
    np.testing.assert_allclose(errors, expected, rtol=0.08)


def test_collinear_covariates_keep_their_digits():
    year = np.linspace(1990, 2010, ROWS)
    model = sml.Model.from_log_joint(
        lambda p, x, z, c: -((x - p["a"] - p["b"] * c[0]) ** 2) / 2, {"a": 0.0, "b": 0.0}
    )
    design = np.column_stack([np.ones(ROWS), year])
    residuals = SKEWED[:, 0] - design @ np.linalg.lstsq(design, SKEWED[:, 0])[0]
    expected = (np.linalg.pinv(design) * residuals).std(1, ddof=1) * np.sqrt(ROWS)
    table = fit(model, np.column_stack([SKEWED[:, 0], year]), given=[1]).summary()
    np.testing.assert_allclose(table.standard_error, expected, rtol=2e-3)


def test_a_smooth_penalty_enters_the_hessian():
    result = fit(centred_on(lambda p: p["m"], {"m": np.zeros(2)}), SKEWED, penalty=ridge)
    np.testing.assert_allclose(result.standard_errors["m"], ERROR_OF_MEAN / 2, rtol=2e-3)


def ridge(params):
    return (params["m"] ** 2).sum() / 2


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_unidentified_parameters_are_named_and_the_rest_keep_their_errors(unit):
    start = {"a": unit, "b": 0.5, "c": 0.1 / unit, "unused": 1.0}
    unit = np.array([unit])
    model = centred_on(lambda p: jnp.append(p["a"] * p["b"] / unit, p["c"] * unit), start)
    with pytest.warns(sml.FitWarning, match="a, b, unused: .*do not identify"):
        table = fit(model, SKEWED).summary()
    assert table.drop("c").drop(columns=["estimate", "note"]).isna().all(axis=None)
    assert (table.note.drop("c") == "not identified").all()
    assert table.standard_error["c"] == pytest.approx(ERROR_OF_MEAN[1] / unit[0], rel=2e-3)


@pytest.mark.slow
def test_a_latent_scale_is_seen_to_be_unidentified_through_the_noise():
    def stretched(x):
        W = numpyro.param("W", np.array([0.5, -0.1]))
        spread = numpyro.param("spread", 1.0, constraint=constraints.positive)
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        z = numpyro.sample("z", dist.Normal(0, spread))
        numpyro.sample("x", dist.Normal(W * z, sigma).to_event(1), obs=x)

    result = fit(stretched, X)
    with pytest.warns(sml.FitWarning, match="do not identify"):
        errors = result.standard_errors
    assert np.isnan([*errors["W"], errors["spread"]]).all()
    assert errors["sigma"] == pytest.approx(linear_sandwich(fit(linear, X))[2], rel=0.08)


def test_an_l1_penalty_is_undone_before_errors_are_taken():
    model = centred_on(lambda p: jnp.append(p["a"], p["b"]), {"a": 0.1, "b": 0.1})
    table = fit(model, SKEWED, penalty=sml.L1(2.0, "a")).summary()
    assert table.estimate["a"] == 0
    np.testing.assert_allclose(table.debiased, SKEWED.mean(0), rtol=1e-4)
    np.testing.assert_allclose(table.standard_error, ERROR_OF_MEAN, rtol=2e-3)
    np.testing.assert_allclose((table.lower + table.upper) / 2, table.debiased)


def test_an_l1_penalty_that_cannot_be_undone_leaves_no_errors():
    model = centred_on(
        lambda p: jnp.append(p["a"] @ np.array([1, 2]), p["b"]), {"a": [1, 2], "b": 1}
    )
    with pytest.warns(sml.FitWarning, match="L1"):
        table = fit(model, SKEWED, penalty=sml.L1(0.1, "a")).summary()
    assert table.note.tolist() == ["L1 penalty", "L1 penalty", ""] and "debiased" not in table
    np.testing.assert_allclose(table.standard_error, [np.nan, np.nan, ERROR_OF_MEAN[1]], rtol=2e-3)


def test_a_parameter_at_its_edge_has_no_error():
    options = {"constraints": {"a": constraints.positive}}
    model = centred_on(lambda p: jnp.append(-p["a"], p["b"]), {"a": 1.0, "b": 0.1}, **options)
    with pytest.warns(sml.FitWarning, match="edge"):
        result = fit(model, SKEWED)
    with pytest.warns(sml.FitWarning, match="No standard errors for a: .*edge"):
        errors = result.standard_errors
    assert np.isnan(errors["a"])
    assert errors["b"] == pytest.approx(ERROR_OF_MEAN[1], rel=2e-3)


def test_a_maximum_of_the_objective_has_no_error():
    model = centred_on(lambda p: jnp.append(p["a"] ** 2, p["b"]), {"a": 1.0, "b": 0.1})
    result = fit(model, SKEWED)
    at_the_top = replace(result._record, theta=result._record.theta * [0.01, 1])
    with pytest.warns(sml.FitWarning, match="no minimum"):
        table = sml.Fit(result._bound, at_the_top).summary()
    assert table.note["a"] == "no clear curvature"
    assert np.isnan(table.standard_error["a"])


def test_the_delta_method_through_a_constraint():
    """With unit variances, the correlation's error is that of the same number left free."""

    def log_joint(r, x):
        return -(x @ x - 2 * r * x[0] * x[1]) / (2 * (1 - r**2))

    matrix = sml.Model.from_log_joint(
        lambda p, x, z: log_joint(p["R"][0, 1], x),
        {"R": np.eye(2)},
        constraints={"R": constraints.corr_matrix},
    )
    number = sml.Model.from_log_joint(lambda p, x, z: log_joint(p["r"], x), {"r": -0.5})
    table = fit(matrix, X / X.std(0)).summary()
    error = fit(number, X / X.std(0)).standard_errors["r"]
    np.testing.assert_allclose(table.standard_error, [0, error, error, 0], rtol=5e-3)
    assert table.note.str.contains("fixed").tolist() == [True, False, False, True]


def test_an_unfinished_fit_says_that_its_errors_do_not_hold():
    with pytest.warns(sml.FitWarning):
        result = fit(gaussian, SKEWED, max_steps=4)
    with pytest.warns(sml.FitWarning, match="did not converge"):
        assert (result.summary().note != "").all()


def test_a_gradient_that_is_left_does_not_swamp_the_hessian():
    """With one response 10⁴ times as wide as the other, 10⁻⁵ standard errors of it would."""

    def model(y, c):
        mean = numpyro.param("a", np.zeros(2)) + numpyro.param("b", np.zeros(2)) * c[0]
        covariance = numpyro.param("S", np.eye(2), constraint=constraints.positive_definite)
        numpyro.sample("y", dist.MultivariateNormal(mean, covariance), obs=y)

    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(ROWS), rng.normal(size=ROWS)])
    y = (design[:, 1:] + rng.normal(size=(ROWS, 2)) @ [[1, 0.5], [0, 1]]) * [1e4, 1]
    residuals = y - design @ np.linalg.lstsq(design, y)[0]
    expected = (np.linalg.pinv(design)[1] * residuals.T).std(1, ddof=1) * np.sqrt(ROWS)
    result = fit(model, np.c_[y, design[:, 1]], given=[2])
    np.testing.assert_allclose(result.standard_errors["b"], expected, rtol=0.01)
    short = result._record.theta + 1e-4 * np.append(np.zeros(5), expected)
    errors = sml.Fit(result._bound, replace(result._record, theta=short)).standard_errors
    np.testing.assert_allclose(errors["b"], expected, rtol=0.01)
