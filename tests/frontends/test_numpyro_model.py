"""NumPyro models as people write them, and those that cannot be fitted."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent.data import read_table
from sm_latent.frontends import bind
from tests import closed_forms as exact
from tests.example_models import LINEAR, fit, flat, gaussian

X = exact.linear_simulate(LINEAR, 100, 0)


def whole_data_model(size):
    def model(data):
        W = numpyro.param("W", LINEAR["W"])
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        with numpyro.plate("rows", size or len(data), dim=-2):
            z = numpyro.sample("z", dist.Normal(0.0, 1.0))
            with numpyro.plate("columns", 2):
                numpyro.sample("x", dist.Normal(z @ W.T, sigma), obs=data)

    return model


@pytest.mark.parametrize("size", [None, 100])
def test_a_model_over_the_whole_data_set_is_taken_unchanged(size):
    model = sml.Model.from_numpyro(whole_data_model(size), plate="rows")

    def objective(params):
        return exact.linear_marginal(params, X).objective

    truth = flat(objective(LINEAR), exact.central_differences(objective, LINEAR))
    np.testing.assert_allclose(flat(*sml.value_and_grad(model, LINEAR, X)), truth, atol=0.02)


def test_a_row_may_be_an_image():
    def model(patch):
        numpyro.sample(
            "x", dist.Normal(numpyro.param("mean", np.zeros((2, 3)))).to_event(2), obs=patch
        )

    patches = np.random.default_rng(0).normal(size=(50, 2, 3))
    result = fit(model, patches)
    np.testing.assert_allclose(result.params["mean"], patches.mean(0), atol=1e-5)
    assert result.score(patches[:4]).shape == (4, 2, 3)


def mean():
    return numpyro.param("mean", 0.0)


def global_latent(x):
    shift = numpyro.sample("shift", dist.Normal(mean()))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.Normal(shift), obs=x)


def subsampled(x):
    with numpyro.plate("rows", 100, subsample_size=10) as rows:
        numpyro.sample("x", dist.Normal(mean()), obs=x[rows])


def linked_rows(x):
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.Normal(mean() + x.mean() / 2), obs=x)


def ordered_parameters(x):
    high = numpyro.param("high", 2.0, constraint=constraints.greater_than(mean()))
    numpyro.sample("x", dist.Normal(high), obs=x)


@pytest.mark.parametrize(
    ("model", "plate", "message"),
    [
        (lambda x: numpyro.sample("x", dist.Normal(), obs=x), None, "no parameters"),
        (lambda x: numpyro.sample("y", dist.Normal(mean())), None, "never uses x.*'y'"),
        (
            lambda x: numpyro.sample("n", dist.Poisson(jnp.exp(mean())), obs=x**2),
            None,
            "'n' observes a function of x",
        ),
        (lambda x: numpyro.sample("u", dist.Uniform(mean() - 9, 9), obs=x), None, "'u' depends on"),
        (
            lambda x: numpyro.sample(
                "u", dist.Uniform(numpyro.sample("z", dist.Normal(mean())), 9), obs=x
            ),
            None,
            "'u' depends on",
        ),
        (
            lambda x: numpyro.sample("e", dist.Exponential(1 + mean()), obs=x + 9),
            None,
            "'e' observes a function",
        ),
        (
            lambda x: numpyro.factor("root", jnp.sqrt(x + 1 + mean())),
            None,
            r"row \d+ at site 'root'",
        ),
        (lambda x: numpyro.factor("f", mean() if x > 0 else x), None, "cannot be traced"),
        (ordered_parameters, None, "constraint of parameter 'high'"),
        (global_latent, "rows", "'shift' lies outside the plate"),
        (global_latent, "cases", "no plate 'cases'"),
        (subsampled, "rows", "'rows' is subsampled"),
        (linked_rows, "rows", "'x' links the rows"),
    ],
)
def test_models_that_cannot_be_fitted_are_refused_by_site(model, plate, message):
    with pytest.raises(sml.ModelError, match=message):
        fit(sml.Model.from_numpyro(model, plate=plate), X[:, 0])


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"maen": [0, 0]}, "maen"),
        ({"mean": [0, 0, 0]}, "'mean' the shape"),
        ({"scale": [1, 0]}, "'scale'.*edge"),
        ({"scale": [1, -1]}, "'scale'.*edge"),
        ({"mean": [np.nan, 0]}, "'mean'"),
    ],
)
def test_bad_starting_values_are_named(init, message):
    with pytest.raises(sml.ModelError, match=message):
        fit(gaussian, X, init=init)
    with pytest.raises(sml.ModelError, match=message):
        sml.value_and_grad(gaussian, init, X)


def test_binding_traces_a_model_three_times():
    calls = []
    bind(lambda x: calls.append(gaussian(x)), read_table(X))
    assert len(calls) == 3


def test_an_index_from_x_needs_a_cast():
    def model(x):
        numpyro.factor("f", jnp.asarray(numpyro.param("w", np.zeros(3)))[x])

    items = sml.Model.from_numpyro(model, support=constraints.integer_interval(0, 2))
    with pytest.raises(sml.ModelError, match=r"astype\(int\)"):
        fit(items, [0, 1, 2, 1])


def test_a_captured_array_that_changes_is_seen():
    shift = np.zeros(2)

    def model(x):
        numpyro.factor("x", -0.5 * ((x - shift - numpyro.param("mean", np.zeros(2))) ** 2).sum())

    before = fit(model, X).params["mean"]
    shift = shift + 1
    np.testing.assert_allclose(fit(model, X).params["mean"], before - 1, atol=1e-5)
