"""Chains of latents: the band's algebra, its detection, and fits against exact answers."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

import sm_latent as sml
from sm_latent.data import read_table
from sm_latent.frontends import bind
from sm_latent.model import joint as joints
from sm_latent.model.sparsity import Band
from sm_latent.posterior import banded
from tests import closed_forms, state_space
from tests.example_models import Z_LIMIT, fit, flat, slow

LENGTH = 60
X = state_space.simulate(state_space.TRUTH, 32, LENGTH)
AWAY = {
    name: np.array(value)
    for name, value in {"rho": 0.7, "innovation": 0.8, "noise": 0.6, "mean": 0.5}.items()
}


@pytest.mark.parametrize("width", [1, 3])
def test_the_algebra_equals_that_of_dense_matrices(width):
    rng, size = np.random.default_rng(0), 9
    upper = np.tril(np.triu(rng.normal(size=(size, size)), 1), width) + 2 * np.eye(size)

    def stored(matrix):
        diagonals = [np.pad(np.diag(matrix, m), (0, m)) for m in range(width + 1)]
        return jnp.array(diagonals).T

    root, v = banded.cholesky(stored(upper.T @ upper)), rng.normal(size=(2, size))
    frame = banded.BandedFrame(np.zeros(size), root, Band(tuple(range(size)), width, ()))
    pairs = [
        (root, stored(upper)),
        (banded.solve_upper(root, v), np.linalg.solve(upper, v.T).T),
        (frame.pull_back(jnp.array(v)), np.linalg.solve(upper.T, v.T).T),
        (banded.covariances(root)[:, 0], stored(np.linalg.inv(upper.T @ upper))),
    ]
    for found, wanted in pairs:
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def by_scan(x):
    """The same model as `state_space.model`, as NumPyro's tutorials would write it."""
    rho, innovation, noise, mean = (numpyro.param(name, value) for name, value in AWAY.items())
    first = numpyro.sample("first", dist.Normal(0, innovation / jnp.sqrt(1 - rho**2)))
    rest = scan(
        lambda z, _: 2 * (numpyro.sample("z", dist.Normal(rho * z, innovation)),),
        first,
        None,
        length=len(x) - 1,
    )[1]
    numpyro.sample("x", dist.Normal(mean + jnp.append(first, rest), noise).to_event(1), obs=x)


def in_two_sites(x):
    """The same again, with even and odd times apart, so that the band needs another order."""
    rho, innovation, noise, mean = (numpyro.param(name, value) for name, value in AWAY.items())
    free = dist.ImproperUniform(dist.constraints.real, (), (len(x) // 2,))
    z = jnp.stack([numpyro.sample(name, free) for name in ("even", "odd")], 1).ravel()
    steps = jnp.append(z[0] * jnp.sqrt(1 - rho**2), z[1:] - rho * z[:-1]) / innovation
    numpyro.factor("all", -(steps @ steps + ((x - mean - z) ** 2).sum() / noise**2) / 2)


@pytest.mark.parametrize("model", [in_two_sites, slow(by_scan)])
def test_the_gradient_is_that_of_the_exact_objective(model):
    assert bind(model, read_table(X)).joint().band.width == 1
    answer = flat(
        state_space.objective(AWAY, X),
        closed_forms.central_differences(lambda p: state_space.objective(p, X), AWAY, 1e-4),
    )
    found = flat(*sml.value_and_grad(model, AWAY, X))
    np.testing.assert_allclose(found, answer, atol=2e-3 * np.abs(answer).max())


def test_a_latent_that_touches_all_others_leaves_no_band():
    def model(x):
        state_space.model(x - numpyro.sample("level", dist.Normal()))

    assert bind(model, read_table(X)).joint().band is None


def volatility(x):
    rho, scale = numpyro.param("rho", 0.8), numpyro.param("scale", 0.4)
    z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), x.shape))
    numpyro.factor("steps", -((jnp.append(z[0], z[1:] - rho * z[:-1]) / scale) ** 2).sum() / 2)
    numpyro.sample("x", dist.Normal(0, jnp.exp(z / 2)).to_event(1), obs=x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "params", "holes"),
    [(volatility, {"rho": 0.8, "scale": 0.4}, 0), (state_space.model, AWAY, 0.2)],
    ids=["not Gaussian", "with holes"],
)
def test_a_banded_frame_agrees_with_a_full_one(model, params, holes, monkeypatch):
    x = state_space.simulate(state_space.TRUTH, 64 if holes else 256, 30 if holes else 50) - 1
    x = np.where(np.random.default_rng(0).random(x.shape) < holes, np.nan, x)
    assert bind(model, read_table(x, missing=True)).joint(bool(holes)).band
    options = {"missing": "marginalize"} if holes else {}

    def runs():
        each = [flat(*sml.value_and_grad(model, params, x, seed=s, **options)) for s in range(10)]
        return np.mean(each, 0), np.var(each, 0, ddof=1) / len(each)

    narrow = runs()
    monkeypatch.setattr(joints, "find_band", lambda *_: None)
    full = runs()
    error = np.sqrt(narrow[1] + full[1]) + 2e-4 * np.abs(full[0]).max()
    assert (np.abs(narrow[0] - full[0]) < Z_LIMIT * error).all()
    assert error.max() < 0.05 * np.abs(full[0]).max()


@pytest.mark.slow
def test_300_latents_reach_the_exact_minimiser():
    x = state_space.simulate(state_space.TRUTH, 50, 300, seed=1)
    found, best = fit(state_space.model, x), state_space.minimiser(x)
    assert found.converged
    for name, error in state_space.standard_errors(best, x).items():
        assert abs(found.params[name] - best[name]) < error / 4
