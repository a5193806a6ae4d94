"""The default objective follows from the model. One that is named is used, and judged."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from jax.scipy.special import gammaln
from numpyro import factor, param, sample
from numpyro.distributions import constraints
from scipy import optimize, special, stats

import sm_latent as sml
from tests import closed_forms as exact
from tests.example_models import fit, gaussian, rectified, slow

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(1000, 2))
# The first column has the density exp(-2|x| - x²/2).
PEAKED = np.c_[stats.truncnorm.rvs(2, np.inf, -2, size=1000, random_state=RNG), NORMAL[:, 1]]
PEAKED[::2, 0] *= -1
MODES = NORMAL + np.outer(np.arange(1000) % 10 < 3, [9, 0])


def positive(name, start=1.0):
    return param(name, start, constraint=constraints.positive)


def peaked(width):
    def model(x):
        factor("f", -param("a", 1.0) * jnp.sqrt(x[0] ** 2 + width**2) - x @ x / 2)

    return model


def two_modes(x):
    parts = jnp.array([0, param("odds", 0.0)]) - (x[0] - param("m", np.array([0.0, 8.0]))) ** 2 / 2
    factor("f", jax.nn.logsumexp(parts) - x[1] ** 2 / 2)


def bare_normal(x):
    root = param("root", np.eye(2), constraint=constraints.lower_cholesky)
    factor("f", -(((x - param("m", np.zeros(2))) @ root) ** 2).sum() / 2)


def chosen(result):
    return " ".join(str(result).split()).partition("Chosen because ")[2]


def test_the_posters_model_keeps_score_matching():
    result = fit(rectified, exact.rectified_simulate(exact.CASES["a"], 2000, 0))
    assert "Implicit" in str(result)
    assert chosen(result).startswith("the normaliser is costly")
    assert "stage" not in result.history


def test_a_normalised_model_takes_its_likelihood_and_its_file_says_why(tmp_path):
    result = fit(gaussian, NORMAL[:500], held_out=NORMAL[500:])
    rows = stats.norm.logpdf(NORMAL, NORMAL[:500].mean(0), NORMAL[:500].std(0)).sum(1)
    last = result.history.iloc[-1]
    assert [last.objective, last.held_out] == pytest.approx(-rows.reshape(2, -1).mean(1), abs=1e-4)
    result.save(tmp_path / "fit.nc")
    reopened = sml.load(tmp_path / "fit.nc", gaussian)
    assert chosen(reopened).startswith("the model is made of proper distributions")


def test_overdispersed_counts_without_their_normaliser_give_the_glm():
    def counts(y, c):
        b = param("b", np.zeros(2))
        factor("f", y * (b[0] + b[1] * c[0]) - gammaln(y + 1))

    rng, c = np.random.default_rng(1), NORMAL[:300, 0]
    y = rng.poisson(np.exp(2 + c / 2) * rng.exponential(size=300))
    model = sml.Model.from_numpyro(counts, support=constraints.nonnegative_integer)
    result = fit(model, np.c_[y, c], given=[1])
    glm = sm.GLM(y, sm.add_constant(c), sm.families.Poisson()).fit()
    np.testing.assert_allclose(result.params["b"], glm.params, atol=1e-3)


def test_a_large_network_of_items_keeps_score_matching():
    chain = sml.Model.from_log_joint(
        lambda p, x, z: p["j"] * x[1:] @ x[:-1], {"j": 0.1}, support=constraints.boolean
    )
    assert "Implicit" in str(fit(chain, np.random.default_rng(0).random((200, 30)) < 0.5))


def peak_by_likelihood():
    """The maximum of the exact likelihood of a, on a grid."""
    a = np.linspace(1, 3, 2001)
    return a[np.argmax(-a * np.abs(PEAKED[:, 0]).mean() - a**2 / 2 - special.log_ndtr(-a))]


def lacking():
    x = NORMAL @ [[1, 0.7], [0, 0.7]]
    x[(x[:, 0] < 0) & (np.arange(1000) % 5 > 0), 1] = np.nan
    return x


def mean_by_regression():
    x = lacking()
    line = np.polyfit(*x[~np.isnan(x[:, 1])].T, 1)
    return [x[:, 0].mean(), np.polyval(line, x[:, 0].mean())]


UNMET = {
    "kink": (peaked(0), PEAKED, "a", peak_by_likelihood),
    "bends too sharply": (peaked(1e-6), PEAKED, "a", peak_by_likelihood),
    "missing completely at random": (bare_normal, lacking(), "m", mean_by_regression),
    "separate modes": (two_modes, MODES, "odds", lambda: special.logit(0.3)),
}


@pytest.mark.parametrize("why", [slow(why) for why in UNMET])
def test_the_likelihood_serves_where_score_matching_cannot(why):
    model, x, name, answer = UNMET[why]
    result = fit(model, x, missing="marginalize")
    assert result.converged
    assert why in chosen(result)
    np.testing.assert_allclose(result.params[name], answer(), atol=0.015)


@pytest.mark.parametrize("why", list(UNMET)[:3])
def test_a_named_objective_is_kept_and_does_not_claim_convergence(why):
    with pytest.warns(sml.FitWarning, match=r"Use Likelihood\(\)"):
        result = fit(*UNMET[why][:2], missing="marginalize", objective=sml.Implicit())
    assert not result.converged
    assert "Implicit" in str(result)
    assert chosen(result).startswith("you named it")


@pytest.mark.slow
def test_a_mild_bend_that_moves_does_not_catch_the_fit_in_a_false_minimum():
    def model(x):
        bend = jnp.sqrt((x[1] - param("b", 0.0) * x[0]) ** 2 + 0.01)
        factor("f", -(x[0] ** 2) / 2 - bend / 0.7)

    for seed in range(4):
        rng = np.random.default_rng(seed)
        first = rng.normal(size=600)
        second = first / 2 + rng.laplace(0, 0.7, 600)
        rows = np.column_stack([first, second])
        best = optimize.minimize_scalar(lambda b, x=rows: np.hypot(x @ [-b, 1], 0.1).sum()).x
        assert fit(model, rows).params["b"] == pytest.approx(best, abs=0.005)


@pytest.mark.slow
def test_a_steep_wall_of_smooth_operations_goes_to_the_likelihood():
    def model(x):
        wall = jnp.exp(1000 * (x[0] - x[1]))
        factor("f", -wall - ((x[0] - param("m", 0.0)) ** 2 + x[1] ** 2) / 2)

    rows = NORMAL[NORMAL[:, 0] < NORMAL[:, 1] - 0.01]
    best = optimize.minimize_scalar(
        lambda m: ((rows[:, 0] - m) ** 2).mean() / 2 + special.log_ndtr(-m / np.sqrt(2))
    )
    assert fit(model, rows).params["m"] == pytest.approx(best.x, abs=0.015)


def test_denoising_takes_a_kink():
    assert fit(peaked(0), PEAKED, objective=sml.Denoising(0.3)).converged


@pytest.mark.slow
def test_a_density_far_from_the_rows_goes_on_to_the_likelihood():
    """One parameter is the mean of both columns, and score matching heeds only the second."""

    def shared(x):
        factor("f", -((x[0] - param("m", 0.0)) ** 2) / 2 - 5 * (x[1] - param("m")) ** 2)

    x = NORMAL * [1, 0.3] + [3, 0]
    result = fit(shared, x)
    assert "far from the rows" in chosen(result)
    assert result.params["m"] == pytest.approx(x.mean(0) @ [1, 10] / 11, abs=1e-3)


def change_point(step):
    def model(y, c):
        sample(
            "y", dist.Normal(param("b", 1.0) * step(c[0] - param("at", 5.0)), positive("s")), obs=y
        )

    return model


TIMES = np.linspace(0, 10, 1000)
STEPPED = np.c_[3 * (TIMES > 7) + NORMAL[:, 0] / 2, TIMES]


@pytest.mark.parametrize("step", [lambda t: t > 0, lambda t: jax.nn.sigmoid(1e5 * t)])
def test_a_jump_in_a_parameter_is_refused(step):
    with pytest.raises(sml.ModelError, match=r"parameter changes, in \['y'\].*sigmoid"):
        fit(change_point(step), STEPPED, given=[1])


def test_a_wide_sigmoid_is_its_remedy():
    result = fit(change_point(lambda t: jax.nn.sigmoid(10 * t)), STEPPED, given=[1])
    assert result.converged
    assert result.params["at"] == pytest.approx(7, abs=0.1)


def test_a_named_objective_is_told_of_that_jump():
    with pytest.warns(sml.FitWarning, match="parameter changes"):
        result = fit(change_point(lambda t: t > 0), STEPPED, given=[1], objective=sml.Likelihood())
    assert not result.converged


def test_a_cell_that_is_certain_given_the_others_is_no_separation_under_the_likelihood():
    def model(x):
        sample("b", dist.Bernoulli(logits=param("l", 0.0)), obs=x[0])
        sample("y", dist.Normal(param("d", 0.0) * x[0], positive("s")), obs=x[1])

    flag = np.arange(1000) % 3 == 0
    x = np.c_[flag, 4 * flag + NORMAL[:, 0] / 2]
    assert fit(model, x).params["d"] == pytest.approx(x[flag, 1].mean(), abs=1e-3)


@pytest.mark.slow
def test_a_step_in_x_and_the_errors_at_a_kink_need_no_normaliser():
    def cut(x):
        factor("f", jnp.where(x > -1, -jnp.abs(x - param("m", 0.3)), -jnp.inf))

    x = np.random.default_rng(2).laplace(size=3000)
    x, grid = x[x > -1], np.linspace(-0.3, 0.3, 601)
    heights = -np.abs(x - grid[:, None]).mean(1) - np.log(2 - np.exp(-1 - grid))
    result, beyond = fit(cut, x), np.exp(-1) / (2 - np.exp(-1))
    error = 1 / np.sqrt(len(x) * (1 - beyond**2))  # By Fisher's information at m = 0.
    assert result.params["m"] == pytest.approx(grid[heights.argmax()], abs=error / 4)
    assert result.standard_errors["m"] == pytest.approx(error, rel=0.2)
