"""Results are in float64 whatever JAX is set to, and whatever types the model is written in."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import cond, scan
from numpyro.contrib.module import flax_module, nnx_module
from scipy import special, stats

import sm_latent as sml
from sm_latent._jax import evaluate, stage
from sm_latent._numbers import precision
from sm_latent.data import read_table
from sm_latent.frontends import bind
from tests.example_models import LINEAR, fit, gaussian, linear, slow

pytestmark = [
    pytest.mark.filterwarnings("error:Explicitly requested dtype"),
    pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types"),
]

X = np.random.default_rng(0).normal(1.0, 1.0, (200, 2))
with precision(np.float32):
    ZERO, HALVES, PLACES = jnp.zeros(()), jnp.full(2, 0.5), jnp.arange(2)
QUARTERS = np.full(2, 0.25, np.float32)
TINY = 2.0**-40  # Float32 loses it beside 1.


@pytest.fixture(autouse=True)
def single_precision():
    with precision(np.float32):
        yield
        assert jnp.zeros(()).dtype == np.float32


@jax.jit
def halved(m):
    return (HALVES * m).sum() / 2


def in_a_loop(m):
    def step(total, k):
        return total + jax.lax.cond(k > 0, lambda: m, lambda: ZERO), jax.nn.relu(total)

    return jax.lax.scan(step, ZERO, PLACES)[0]


def cast_down(m):
    m = m.astype(jnp.float32)
    return jax.nn.softplus(m) - jax.nn.softplus(-m)


# Each is the identity.
HABITS = {
    "captured": lambda m: jnp.where(HALVES > 0, m * QUARTERS, ZERO)[PLACES].sum() + halved(m),
    "branch": lambda m: jax.lax.cond(m < 1e3, lambda: m, lambda: ZERO),
    "scan": in_a_loop,
    "fori_loop": lambda m: jax.lax.fori_loop(0, 2, lambda _, total: total + m / 2, ZERO),
    "cast": cast_down,
    "strict": lambda m: jax.lax.mul(jnp.full(2, m), HALVES).sum(),
    "solve": lambda m: jnp.linalg.solve(jnp.diag(HALVES), jnp.full(2, m, "float32") / 4).sum(),
    "random": lambda m: m + 0 * jax.random.normal(jax.random.key(0), (), jnp.float32),
    "scatter": lambda m: HALVES.at[0].set(m)[0],
    "checkpoint": jax.checkpoint(cast_down),
}


def all_habits(m):
    return sum(habit(m) for habit in HABITS.values()) / len(HABITS)


@pytest.mark.parametrize("name", HABITS)
def test_float32_in_a_function_rounds_neither_it_nor_its_derivatives(name):
    def derivatives(m):
        cube = jax.value_and_grad(lambda m: program(m) ** 3)
        return jax.jvp(cube, (m,), (1.0,))

    with precision():
        m = np.float64(1 + TINY)
        program = stage(HABITS[name], m)
        found = evaluate(derivatives, m)
    np.testing.assert_allclose(found, [[m**3, 3 * m**2], [3 * m**2, 6 * m]], rtol=1e-14)


def numpyro_model(x):
    mean = all_habits(
        numpyro.param("m", np.float32(0.5), constraint=dist.constraints.interval(-9, 9))
    )
    numpyro.sample("x", dist.Normal(mean).expand([2]).to_event(1), obs=x)


def numpyro_loop(x):
    m = cond(ZERO < 1, lambda m: m, lambda _: ZERO, numpyro.param("m", ZERO))

    def step(last, value):
        return numpyro.sample("x", dist.Normal(m + 0 * last), obs=value), None

    scan(step, ZERO, x)


MODELS = {
    "numpyro": numpyro_model,
    "numpyro_loop": numpyro_loop,
    "log_joint": sml.Model.from_log_joint(
        lambda p, x, z: -((x - all_habits(p["m"])) ** 2).sum() / 2, {"m": ZERO}
    ),
    "statistics": sml.Model.from_statistics(
        lambda x, z: jnp.stack([all_habits(x.sum()), x @ x]),
        {"m": ZERO},
        natural=lambda p: jnp.stack([all_habits(p["m"]), -HALVES[0]]),
    ),
}


@pytest.mark.parametrize("name", ["numpyro_loop", "numpyro", slow("log_joint"), slow("statistics")])
def test_a_model_written_in_float32_is_fitted_and_used_in_float64(name, tmp_path):
    result = fit(MODELS[name], X, init={"m": np.float32(0.25)})
    m = result.params["m"]
    error = X.mean(1).std(ddof=1) / np.sqrt(len(X))
    assert abs(m - X.mean()) < 0.01 * error
    assert result.summary().standard_error.item() == pytest.approx(error, 0.01)
    derived = result.derive(lambda p: all_habits(p["m"]))
    assert derived.estimate.item() == pytest.approx(m, 1e-14)

    result.save(tmp_path / "fit.nc")
    loaded = sml.load(tmp_path / "fit.nc", MODELS[name])
    np.testing.assert_allclose(loaded.score(X), m - X, atol=1e-13)
    gaps = loaded.log_prob(X) - stats.norm(m).logpdf(X).sum(1)
    assert np.ptp(gaps) < 1e-12 and abs(gaps[0]) < 1e-3
    draws = loaded.sample(500)
    assert (type(draws), draws.dtype) == (np.ndarray, np.float64)
    assert stats.kstest(draws.ravel() - m, "norm").pvalue > 1e-4


def test_a_latent_is_drawn_from_a_model_written_in_float32():
    def model(x):
        z = numpyro.sample("z", dist.Normal(in_a_loop(numpyro.param("m", ZERO))))
        on = numpyro.sample("on", dist.Bernoulli(HALVES[0]))
        numpyro.sample("x", dist.Normal(cast_down(z) + 0 * on), obs=x)

    z = sml.Density(model, {"m": 1.0}, like=X[:, 0]).posterior([3.0]).posterior["z"].to_numpy()
    assert z.dtype == np.float64
    assert (z.mean(), z.var()) == pytest.approx((2, 0.5), abs=0.1)


def linen_cell():
    from flax import linen

    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            states = linen.RNN(linen.SimpleCell(1, dtype=jnp.float32))(x[:, None])
            return linen.Dense(1, dtype=jnp.float32)(states[-1])

    return lambda x: flax_module("net", Network(), input_shape=(2,))(x)


def nnx_cell():
    # Flax imports private parts of JAX, and lags behind its newest release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.cell = nnx.GRUCell(1, 1, rngs=rngs)
            self.out = nnx.Linear(1, 1, dtype=jnp.float32, rngs=rngs)

        def __call__(self, x):
            return self.out(jax.lax.scan(self.cell, ZERO[None], x[:, None])[0])

    network = Network(nnx.Rngs(0))
    return lambda x: nnx_module("net", network)(x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sm_latent.FitWarning")  # The fit is cut short.
@pytest.mark.parametrize("make", [linen_cell, nnx_cell])
def test_a_recurrent_network_in_float32_is_smooth_to_double_precision(make, tmp_path):
    network = make()

    def model(x):
        numpyro.factor("energy", network(x)[0] - x @ x / 2)

    result = fit(model, X, max_steps=3)
    assert np.isfinite(result.summary().estimate).all() and np.isfinite(result.sample(5)).all()
    result.save(tmp_path / "fit.nc")
    loaded, step = sml.load(tmp_path / "fit.nc", model), np.array([1e-6, 0])
    slopes = (loaded.log_prob(X + step) - loaded.log_prob(X - step)) / 2e-6
    np.testing.assert_allclose(slopes, result.score(X)[:, 0], atol=1e-7)


def test_unix_times_reach_the_model_unrounded():
    def model(y, time):
        numpyro.sample("y", dist.Normal(numpyro.param("b", 0.0) * (time - 1.7e9)), obs=y)

    t = np.arange(200) / 8
    y = 0.5 * t + X[:, 0] - 1
    table = np.c_[y, 1.7e9 + t]
    result = fit(model, table, given={"time": 1})
    b = result.params["b"]
    assert abs(b - t @ y / (t @ t)) < 0.01 * result.standard_errors["b"]
    np.testing.assert_allclose(result.score(table).ravel(), b * t - y, atol=1e-12)


def test_a_family_reads_rows_in_float64():
    family = sml.families.DenoisingAutoencoder(2)
    with pytest.warns(sml.FitWarning):
        result = fit(family, X, max_steps=1)
    W, b = result.params["W"], result.params["b"]
    np.testing.assert_allclose(family.encode(result, X), special.expit(X @ W.T + b), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_stepper_follows_the_users_setting(dtype):
    with precision(dtype):
        stepper = sml.Stepper(gaussian, X)
        state, info = stepper.step(stepper.init())
    assert state.theta.dtype == info.objective.dtype == dtype


def test_a_model_that_is_bound_in_float32_has_a_likelihood_there():
    table = read_table(X[:20])
    bound, (W, sigma) = bind(linear, table), LINEAR.values()
    found = sml.Density._of(bound, LINEAR)._likelihood(table, 0).values
    wanted = stats.multivariate_normal(cov=W @ W.T + sigma**2 * np.eye(2)).logpdf(X[:20])
    np.testing.assert_allclose(found, wanted, atol=0.05)
