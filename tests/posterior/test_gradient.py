"""The value and the gradient from two draws a chain, against closed forms and quadrature."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import sm_latent as sml
from sm_latent._numbers import random_key
from sm_latent.data import read_table
from sm_latent.estimating import Request, Sweep
from sm_latent.frontends import bind
from sm_latent.model import Space
from sm_latent.model.parameters import flatten, unflatten
from sm_latent.posterior.marginals import CrossChainMeans
from tests import closed_forms as exact
from tests import example_models as examples
from tests.example_models import flat, slow, z_scores

POSITIVE = {"sigma": constraints.positive}
RECTIFIED = {"W": np.array([[1.1, 0.1], [0.3, 0.9]]), "sigma": np.array(0.35), "r": np.array(0.2)}


def truth(objective, params):
    return flat(objective(params), exact.central_differences(objective, params, 1e-4))


def assert_unbiased(model, params, x, answer, posterior=None):
    """The mean estimate is within five errors of the answer, on as many draws as it takes for
    those to be a twentieth of its largest entry. More noise costs time, and hides no bias."""
    table = read_table(x)
    bound = bind(model, table)
    own = bound.restore(params)
    direct = replace(bound, space=Space.of(own, {}))
    sweep = Sweep.of(direct, table, sml.Implicit(), posterior or sml.HMC(), 0)
    chains, runs = sweep.new_state(), []
    for index in range(4000):
        seen, commit, _ = sweep.measure(Request(flatten(own), len(x)), chains, random_key(index))
        chains = commit()
        runs.append(flat(seen.loss, unflatten(seen.gradient, own)))
        if len(runs) % 50 == 0:  # Means of five visits are nearly independent.
            means = np.reshape(runs, (-1, 5, len(answer))).mean(1)
            error = stats.sem(means) + 2e-4 * np.abs(answer).max()
            if error.max() < 0.01 * np.abs(answer).max():
                break
    assert error.max() < 0.01 * np.abs(answer).max()
    assert (np.abs(means.mean(0) - answer) < 5 * error).all(), "The estimate is biased."


def rectified_joint(p, x, z):
    z, r = z["z"], p["r"]
    prior = (z @ z - 2 * r * z[0] * z[1]) / (1 - r**2)
    return -0.5 * (prior + ((x - p["W"] @ z) ** 2).sum() / p["sigma"] ** 2)


def quadratic_statistics(x, z):
    z = z["z"]
    return jnp.concatenate([(x @ x)[None], jnp.outer(x, z).ravel(), jnp.outer(z, z).ravel()])


def quadratic_natural(p):
    W, precision = p["W"], p["sigma"] ** -2
    prior = jnp.eye(W.shape[1])
    if "r" in p:
        prior = (prior - p["r"] * (1 - prior)) / (1 - p["r"] ** 2)
    inner = -0.5 * (prior + precision * W.T @ W)
    return jnp.concatenate([-0.5 * precision[None], precision * W.ravel(), inner.ravel()])


def warped(x):
    """x depends on z through tanh, under a Student-t prior: not log-concave."""
    a, sigma = numpyro.param("a", 1.0), numpyro.param("sigma", 1.0, constraint=constraints.positive)
    z = numpyro.sample("z", dist.StudentT(8.0))
    numpyro.sample("x", dist.Normal(a * jnp.tanh(2 * z), sigma), obs=x)


def warped_joint(p, x, z, xp=jnp):
    return -4.5 * xp.log1p(z**2 / 8) - 0.5 * ((x - p["a"] * xp.tanh(2 * z)) / p["sigma"]) ** 2


def warped_statistics(x, z):
    t = jnp.tanh(2 * z["z"])
    return jnp.array([jnp.log1p(z["z"] ** 2 / 8), x**2, x * t, t**2])


def warped_natural(p):
    return jnp.array([-4.5, *(jnp.array([-0.5, p["a"], -0.5 * p["a"] ** 2]) / p["sigma"] ** 2)])


def rectified_case():
    x = exact.rectified_simulate(exact.CASES["a"], 256, 0)
    latents = {"z": sml.Latent((2,), constraints.positive)}
    models = {
        "numpyro": examples.rectified,
        "statistics": sml.Model.from_statistics(
            quadratic_statistics, RECTIFIED, latents=latents, natural=quadratic_natural
        ),
        "log joint": sml.Model.from_log_joint(
            rectified_joint, RECTIFIED, latents=latents, constraints=POSITIVE
        ),
    }
    return (
        models,
        RECTIFIED,
        x,
        lambda p: exact.rectified_marginal(examples.as_closed_form(p), x).objective,
    )


def linear_case():
    x, params = (
        exact.linear_simulate(examples.LINEAR, 256, 0),
        examples.LINEAR | {"sigma": np.array(0.7)},
    )
    latents = {"z": sml.Latent(1)}

    def joint(p, x, z):
        return -0.5 * (z["z"] @ z["z"] + ((x - p["W"] @ z["z"]) ** 2).sum() / p["sigma"] ** 2)

    models = {
        "numpyro": examples.linear,
        "statistics": sml.Model.from_statistics(
            quadratic_statistics, params, latents=latents, natural=quadratic_natural
        ),
        "log joint": sml.Model.from_log_joint(joint, params, latents=latents, constraints=POSITIVE),
    }
    return models, params, x, lambda p: exact.linear_marginal(p, x).objective


def warped_case():
    x, params = np.linspace(-2.5, 3, 64), {"a": np.array(0.8), "sigma": np.array(0.6)}
    latents = {"z": sml.Latent(())}
    models = {
        "numpyro": warped,
        "statistics": sml.Model.from_statistics(
            warped_statistics, params, latents=latents, natural=warped_natural
        ),
        "log joint": sml.Model.from_log_joint(
            lambda p, x, z: warped_joint(p, x, z["z"]), params, latents=latents
        ),
    }

    def objective(p):
        return exact.quadrature_marginal(
            lambda x, z: warped_joint(p, x, z[:, 0], np), x[:, None], [(-25, 25)], 1200
        ).objective

    return models, params, np.tile(x, 4), objective


# The quick ones pair each engine with each case, and with each front end.
COMBINATIONS = [
    (pytest.param if (i + k) % 3 == j else slow)(case, front_end, engine)
    for i, case in enumerate([rectified_case, linear_case, warped_case])
    for j, front_end in enumerate(["numpyro", "statistics", "log joint"])
    for k, engine in enumerate([sml.HMC, sml.NUTS])
]


@pytest.mark.parametrize(("case", "front_end", "engine"), COMBINATIONS)
def test_value_and_gradient_are_unbiased(case, front_end, engine):
    models, params, x, objective = case()
    answer = truth(objective, params)
    assert_unbiased(models[front_end], params, x, answer, posterior=engine(draws=2))


@pytest.fixture
def same_draws_estimate(monkeypatch):
    """Products of means from the same draws. Compiled code is dropped before and after."""
    monkeypatch.setattr(
        CrossChainMeans,
        "mean",
        lambda s, f: (s.weights[..., None] * f).sum((0, 1)) / s.weights.sum(),
    )
    monkeypatch.setattr(CrossChainMeans, "product", lambda s, f, g: s.mean(f) * s.mean(g))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.usefixtures("same_draws_estimate")
def test_the_same_check_rejects_the_same_draws_estimate():
    models, params, x, objective = rectified_case()
    answer = truth(objective, params)
    with pytest.raises(AssertionError, match="biased"):
        assert_unbiased(models["numpyro"], params, x, answer, posterior=sml.HMC(draws=2))


@pytest.mark.slow
def test_the_moving_frame_cuts_the_noise():
    models, params, x, objective = rectified_case()
    answer = truth(objective, params)
    moving, frozen = (
        z_scores(models["numpyro"], params, x, answer, posterior=sml.HMC(frame=f))[1]
        for f in (True, False)
    )
    assert (frozen**2).sum() > 10 * (moving**2).sum()


def laplace_prior(x):
    a, b = numpyro.param("a", 1.0), numpyro.param("b", 1.0)
    z = numpyro.sample("z", dist.Laplace(0.2, b))
    numpyro.sample("x", dist.Normal(a * z, 0.7), obs=x)


def bounded_by_x_and_theta(x):
    a, b = numpyro.param("a", 1.0), numpyro.param("b", 1.0)
    with numpyro.handlers.scope(prefix="inner"):
        z = numpyro.sample("z", dist.ImproperUniform(constraints.interval(-b, 3 + a * x), (), ()))
    mean = numpyro.deterministic("mean", a * z)
    numpyro.factor("x", -0.5 * (x - mean) ** 2)


def two_modes(x):
    a, b = numpyro.param("a", 1.0), numpyro.param("b", 1.0)
    z = numpyro.sample("z", dist.Normal(0.3 * b, 1.0))
    numpyro.sample("x", dist.Normal(a * z**2 - 1.5, 0.8), obs=x)


def two_sites(x):
    a, b = numpyro.param("a", 1.0), numpyro.param("b", 1.0)
    precision = numpyro.sample("precision", dist.Gamma(3.0, 2 * b))
    angle = numpyro.sample("angle", dist.VonMises(3.0, 1.0))
    numpyro.sample("x", dist.Normal(a * jnp.sin(angle), precision**-0.5), obs=x)


def bounded_joint(p, x, t):
    length = 3 + p["a"] * x + p["b"]
    return np.log(length) - 0.5 * (x - p["a"] * (length * t[:, 0] - p["b"])) ** 2


HARD = {
    "a kink in z": (
        laplace_prior,
        lambda p, x, z: np.logaddexp(
            *(-z[:, 0] / p["b"] - (x - p["a"] * (0.2 + s * z[:, 0])) ** 2 / 0.98 for s in (1, -1))
        ),
        [(0, 15)],
    ),
    "bounds that move": (bounded_by_x_and_theta, bounded_joint, [(0, 1)]),
    "two modes": (
        two_modes,
        lambda p, x, z: (
            -0.5 * (z[:, 0] - 0.3 * p["b"]) ** 2 - (x - p["a"] * z[:, 0] ** 2 + 1.5) ** 2 / 1.28
        ),
        [(-6, 6)],
    ),
    "a scale and an angle": (
        two_sites,
        lambda p, x, z: (
            2.5 * np.log(z[:, 0])
            + np.cos(z[:, 1] - 3)
            - z[:, 0] * (2 * p["b"] + (x - p["a"] * np.sin(z[:, 1])) ** 2 / 2)
        ),
        [(0, 15), (-np.pi, np.pi)],
    ),
}


@pytest.mark.parametrize("name", [*list(HARD)[:1], *map(slow, list(HARD)[1:])])
def test_hard_posteriors_against_quadrature(name):
    model, joint, bounds = HARD[name]
    x, params = np.linspace(-1.5, 2, 16), {"a": np.array(0.9), "b": np.array(0.8)}

    def objective(p):
        return exact.quadrature_marginal(
            lambda x, z: joint(p, x, z), x[:, None], bounds, 80
        ).objective

    answer = truth(objective, params)
    assert_unbiased(model, params, np.tile(x, 96), answer)


@pytest.mark.slow
@pytest.mark.parametrize("count", [60, 120], ids=["full frame", "diagonal frame"])
def test_many_latents_stay_right(count):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(3, count)) / np.sqrt(count)
    x = exact.linear_simulate({"W": loadings, "sigma": 1.0}, 256, 0)

    def joint(p, x, z):
        return -0.5 * (
            z["z"] @ z["z"] + ((x - p["a"] * loadings @ z["z"]) ** 2).sum() / p["sigma"] ** 2
        )

    params = {"a": np.array(0.7), "sigma": np.array(0.8)}
    model = sml.Model.from_log_joint(joint, params, latents={"z": sml.Latent(count)})
    answer = truth(
        lambda p: exact.linear_marginal(p | {"W": p["a"] * loadings}, x).objective, params
    )
    assert_unbiased(model, params, x, answer)


class RandomWalk(sml.Engine):
    target_acceptance = 0.4

    def transition(self, key, log_density, position, step_size):
        noise, coin = jax.random.split(key)
        proposal = position + step_size * jax.random.normal(noise, position.shape)
        chance = jnp.exp(jnp.minimum(log_density(proposal) - log_density(position), 0))
        moved = jax.random.uniform(coin) < chance
        return sml.Transition(jnp.where(moved, proposal, position), chance, jnp.array(False))


def test_a_user_can_plug_in_an_engine():
    models, params, x, objective = rectified_case()
    assert_unbiased(models["numpyro"], params, x, truth(objective, params), posterior=RandomWalk())


def test_an_absurd_number_of_draws_is_refused_at_once():
    with pytest.raises(sml.ModelError, match="fewer `draws`"):
        examples.fit(examples.linear, np.eye(2), posterior=sml.HMC(draws=10**8))
