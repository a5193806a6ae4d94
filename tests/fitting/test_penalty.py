"""Penalties, against soft thresholding and ridge shrinkage."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from tests.example_models import fit, slow


def shifted(columns, latent=False):
    """A Gaussian of variance 1, or of 2 through a latent. J is ½‖x - mean‖² / variance²."""

    def joint(p, x, z):
        return -0.5 * ((x - p["mean"] - z.get("z", 0)) ** 2 + z.get("z", 0) ** 2).sum()

    latents = {"z": sml.Latent(columns)} if latent else None
    return sml.Model.from_log_joint(joint, {"mean": np.ones(columns)}, latents=latents)


def rows(columns, count=1000, seed=0):
    return np.random.default_rng(seed).normal(
        np.resize([1, 0, 0, -2, 0, 0], columns), 1, (count, columns)
    )


@pytest.mark.parametrize(
    ("columns", "latent", "options"),
    [
        (6, False, {}),
        slow(504, False, {}),
        (6, True, {}),
        (6, False, {"optimizer": optax.adam(0.02)}),
    ],
    ids=["exact", "many", "chains", "optax"],
)
def test_l1_gives_exact_zeros(columns, latent, options):
    x, strength = rows(columns), 0.3 / (4 if latent else 1)
    result = fit(
        shifted(columns, latent),
        x,
        penalty=lambda p: strength * jnp.abs(p["mean"]).sum(),
        **options,
    )
    expected = np.sign(x.mean(0)) * np.maximum(np.abs(x.mean(0)) - 0.3, 0)
    np.testing.assert_array_equal(result.params["mean"] == 0, expected == 0)
    np.testing.assert_allclose(result.params["mean"], expected, atol=0.01)


def test_l1_moves_from_the_unpenalised_optimum_with_fewer_rows_than_parameters():
    x = rows(60, 30)
    result = fit(shifted(60), x, penalty=sml.L1(0.3), init={"mean": x.mean(0)})
    expected = np.sign(x.mean(0)) * np.maximum(np.abs(x.mean(0)) - 0.3, 0)
    np.testing.assert_allclose(result.params["mean"], expected, atol=0.01)


def test_l1_finds_the_zero_of_a_constrained_parameter():
    model = sml.Model.from_log_joint(
        lambda p, x, z: -0.5 * ((x - p["mean"]) ** 2).sum(),
        {"mean": np.ones(2)},
        constraints={"mean": constraints.interval(-1, 3)},
    )
    x = rows(2)
    mean = fit(model, x, penalty=sml.L1(0.3)).params["mean"]
    assert abs(mean[1]) < 1e-12 and mean[0] == pytest.approx(x[:, 0].mean() - 0.3, abs=0.01)


def test_any_smooth_function_is_a_penalty():
    x = rows(6)
    result = fit(shifted(6), x, penalty=lambda p: 50 * (p["mean"] ** 2).sum())
    np.testing.assert_allclose(result.params["mean"], x.mean(0) / 101, atol=1e-5)


@pytest.mark.slow
def test_the_path_runs_from_dense_to_empty_and_held_out_rows_choose():
    path = sml.l1_path(shifted(60), rows(60, 30), "mean", held_out=rows(60, 2000, 1))
    assert path.table["nonzero"].iloc[[0, -1]].tolist() == [60, 0]
    assert 20 <= np.count_nonzero(path.best.params["mean"]) < 60


def test_an_unknown_parameter_is_named():
    with pytest.raises(sml.ModelError, match="'means'"):
        fit(shifted(6), rows(6), penalty=sml.L1(0.1, "means"))
