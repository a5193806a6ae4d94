"""The check bounds the worst direction at any size, and only a network gets the weaker claim."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sm_latent as sml
from models import neural_energy
from sm_latent._linear import conjugate_gradients
from sm_latent.estimating import sweep
from sm_latent.solvers.distance import Distance
from tests import regressions
from tests.example_models import fit, gaussian, slow
from tests.regressions import MODELS

STILL = optax.sgd(0.0)  # It claims to have settled wherever it is put.


def held_short(kind, width, rows, errors, **options):
    """A fit that is at its best but for the year's coefficient, which is so many errors away."""
    rng = np.random.default_rng(0)
    c = np.column_stack([rng.integers(2018, 2021, rows), rng.normal(size=(rows, width))])
    y = regressions.respond(rng, kind, c)
    y = (y - y.mean()) / y.std() if kind == "linear" else y
    best = regressions.fit(MODELS[kind][0], y, c, objective=sml.Implicit()).params
    along = np.append([-c[:, 0].mean(), 1], np.zeros(width)) * 1e-3
    length = regressions.distance_to_minimum(kind, "Implicit", y, c, best["b"] + along)
    init = best | {"b": best["b"] + errors / length * along}
    options = {"objective": sml.Implicit()} | options
    return regressions.fit(MODELS[kind][0], y, c, init=init, optimizer=STILL, **options)


@pytest.mark.parametrize("dense", [True, False], ids=["matrices", "products"])
@pytest.mark.parametrize(("kind", "width"), [("linear", 28), slow("Poisson", 118)])
def test_one_bad_direction_among_many_is_not_forgiven(kind, width, dense, monkeypatch):
    monkeypatch.setattr(sweep, "DENSE_PARAMETERS", dense * sweep.DENSE_PARAMETERS)
    assert held_short(kind, width, 1000, 0.2).converged
    with pytest.warns(sml.FitWarning, match=r"seems 0\.[34]\d* standard errors away"):
        short = held_short(kind, width, 1000, 0.4)
    assert not short.converged and "spare" not in str(short)


@pytest.mark.slow
def test_nor_is_it_under_noise():
    with pytest.warns(sml.FitWarning, match="did not converge"):
        assert not held_short("linear", 118, 1000, 3, objective=sml.Denoising(0.05)).converged


def test_noise_excuses_a_step_only_along_its_own_directions():
    noise = np.append(0, np.full(99, 0.04))
    chance = np.sqrt(noise) * np.resize([1, -1], 100)
    assert Distance(chance, noise).beyond(noise) == 0
    assert Distance(chance + np.eye(100)[0], noise).beyond(noise) == pytest.approx(1, rel=0.01)
    assert Distance(2 * chance, noise).beyond(noise) == pytest.approx(2, rel=0.02)


def test_conjugate_gradients_find_a_direction_with_1e_minus_20_of_the_curvature():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(size, 60)))[0] for size in (200, 60))
    root = left * np.append(1e-10, rng.uniform(0.5, 2, 59)) @ right
    target = left.sum(1) @ root
    found, done = conjugate_gradients(
        lambda v: root @ v @ root, lambda r: r, target, lambda _, residual: residual < 1e-14
    )
    assert done and found @ target == pytest.approx(60, rel=1e-3)


def test_a_network_says_that_it_has_only_settled(tmp_path):
    rng = np.random.default_rng(0)
    start = {"W": rng.normal(size=(20, 2)), "b": rng.normal(size=20), "v": np.zeros(20)}
    model = sml.Model.from_log_joint(
        lambda p, x, z: jnp.tanh(p["W"] @ x + p["b"]) @ p["v"] - x @ x / 2, start
    )
    x = neural_energy.simulate(1000)
    result = fit(model, x, objective=sml.Denoising(0.3))
    result.save(tmp_path / "fit.nc")
    for one in (result, sml.load(tmp_path / "fit.nc", model)):
        assert one.converged and "fit: settled, with spare weights" in str(one)
    with pytest.warns(sml.FitWarning, match="did not converge"):  # Untrained, it has no claim.
        assert not fit(model, x, objective=sml.Denoising(0.3), optimizer=STILL).converged


def test_float32_serves_where_it_can():
    x = np.random.default_rng(0).normal([3, -1], [2, 0.5], (1003, 2))
    result = fit(gaussian, x, dtype="float32")
    assert result.converged
    np.testing.assert_allclose([*result.params.values()], [x.mean(0), x.std(0)], atol=1e-3)
    np.testing.assert_allclose(result.standard_errors["mean"], x.std(0) / 1002**0.5, rtol=1e-3)
    with pytest.raises(sml.ModelError, match="`dtype`"):
        fit(gaussian, x, dtype="float16")


@pytest.mark.parametrize("objective", [sml.Implicit(), slow(sml.Likelihood())], ids=repr)
@pytest.mark.parametrize("column", ["times", "near copy"])
def test_and_has_one_finding_where_it_cannot(column, objective):
    rng = np.random.default_rng(0)
    first, hidden = rng.normal(size=(2, 1000))
    second = 1.7e9 + 60 * hidden if column == "times" else first + 1e-8 * hidden
    y, c = hidden + rng.normal(size=1000), np.c_[first, second]
    with pytest.warns(sml.FitWarning, match="float32 is too coarse") as caught:
        result = regressions.fit(MODELS["linear"][0], y, c, objective=objective, dtype="float32")
    assert not result.converged and len(caught) == 1
    assert regressions.fit(MODELS["linear"][0], y, c, objective=objective).converged
