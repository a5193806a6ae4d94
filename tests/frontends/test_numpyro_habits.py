"""The habits of NumPyro's users: each has NumPyro's meaning, or is refused with a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.example_libraries import stax
from numpyro import factor, handlers, param, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.contrib.module import flax_module, nnx_module
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform, OrderedTransform
from scipy import integrate, stats

import sm_latent as sml
from sm_latent._numbers import as_float
from sm_latent.data import read_table
from sm_latent.frontends import bind
from tests.example_models import fit

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2))
OUTSIDE = jnp.asarray(np.repeat([1.0, 2.0], 20))  # Sorted, so that the first rows agree.


def bound_to(model, data=X, given=None, **options):
    table = read_table(data, given=given).sample()
    return bind(sml.Model.from_numpyro(model, **options), table)


def positive(name, start=1.0):
    return param(name, start, constraint=constraints.positive)


def normal(x):
    sample("x", dist.Normal(param("m", 0.0), positive("s")), obs=x)


def log_joint(bound, x, u=()):
    u = np.array(u, float)
    return bound.joint()(*as_float((bound.description.params, np.array(x), u, np.ones_like(u))))


def state_space(x, reverse=False):
    def step(h, x):
        h = sample("h", dist.Normal(param("phi", 0.3) * h, 1.0))
        sample("x", dist.Normal(h, positive("s")), obs=x)
        return h, None

    scan(step, 0.0, x, reverse=reverse)


def kalman_filter(x):
    phi, s, mean, variance = param("phi", 0.3), positive("s"), 0.0, 0.0
    for t, value in enumerate(x):
        mean, variance = phi * mean, phi**2 * variance + 1
        sample(f"x{t}", dist.Normal(mean, jnp.sqrt(variance + s**2)), obs=value)
        gain = variance / (variance + s**2)
        mean, variance = mean + gain * (value - mean), (1 - gain) * variance


@pytest.mark.slow
def test_a_state_space_model_in_scan_equals_its_kalman_filter():
    rng, lags = np.random.default_rng(1), np.subtract.outer(np.arange(5), np.arange(5))
    x = rng.normal(size=(1000, 5)) @ np.tril(0.8 ** np.abs(lags)).T + rng.normal(0, 0.5, (1000, 5))
    sampled, exact = fit(state_space, x), fit(kalman_filter, x)
    assert sampled.converged
    for name, error in exact.standard_errors.items():
        assert abs(sampled.params[name] - exact.params[name]) < error / 2


def test_a_reversed_scan_keeps_its_latents_in_the_order_of_the_row():
    x, h = np.array([0.3, -1.0]), np.array([1.0, 2.0])
    backward = bound_to(lambda x: state_space(x, reverse=True))
    assert log_joint(backward, x, h) == pytest.approx(
        log_joint(bound_to(state_space), x[::-1], h[::-1])
    )


def test_a_plate_of_rows_may_lie_inside_scan():
    def table(rows):
        def step(h, x):
            with plate("rows", len(rows)):
                h = sample("h", dist.Normal(param("phi", 0.3) * h, 1.0))
                sample("x", dist.Normal(h, positive("s")), obs=x)
            return h, None

        scan(step, jnp.zeros(len(rows)), rows.T)

    expected = log_joint(bound_to(state_space), X[0], X[1])
    assert log_joint(bound_to(table, plate="rows"), X[0], X[1]) == pytest.approx(expected)


def test_a_pinned_parameter_is_a_constant():
    bound = bound_to(handlers.substitute(normal, {"s": 2.0}), X[:, 0])
    assert list(bound.description.params) == ["m"]
    assert log_joint(bound, [1.0]) == pytest.approx(stats.norm(0, 2).logpdf(1.0))


@pytest.mark.parametrize("first", [True, False])
def test_a_parameter_that_is_declared_twice_keeps_its_constraint(first):
    def model(x):
        options = [{"constraint": constraints.interval(0.5, 1.5)}, {}][:: 1 if first else -1]
        for i in range(2):
            sample(f"x{i}", dist.Normal(0, param("s", 1.0, **options[i])), obs=x[i])

    assert bound_to(model).space.params(np.array([50.0]))["s"] == pytest.approx(1.5)


def stax_energy(x):
    net = numpyro.module("net", stax.serial(stax.Dense(3), stax.Tanh, stax.Dense(1)), (2,))
    factor("energy", net(x)[0] - x @ x / 2)


def linen_energy(x):
    from flax import linen

    factor("energy", flax_module("net", linen.Dense(1), input_shape=(2,))(x)[0] - x @ x / 2)


def nnx_energy():
    # Flax imports private parts of JAX, and lags behind its newest release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    layer = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    return lambda x: factor("energy", nnx_module("net", layer)(x)[0] - x @ x / 2)


@pytest.mark.parametrize("make", [lambda: linen_energy, nnx_energy])
def test_a_flax_module_is_fitted(make, tmp_path):
    model = make()
    result = fit(model, X)
    np.testing.assert_allclose(result.params["net$params"]["kernel"][:, 0], X.mean(0), atol=1e-4)
    result.save(tmp_path / "fit.nc")
    np.testing.assert_allclose(sml.load(tmp_path / "fit.nc", model).score(X), result.score(X))


def test_a_stax_module_has_numpyros_log_density():
    bound = bound_to(stax_energy)
    expected = numpyro.infer.util.log_density(stax_energy, (X[0],), {}, bound.description.params)[0]
    assert log_joint(bound, X[0]) == pytest.approx(float(expected), 1e-5)


def test_obs_mask_leaves_no_flat_latent():
    def model(x, seen):
        value = sample("x", dist.Gamma(2.0, positive("rate")), obs=x[0], obs_mask=seen)
        sample("y", dist.Normal(value), obs=x[1])

    x = np.array([0.5, 1.0])
    expected = stats.gamma(2).pdf(x[0]) * stats.norm(x[0]).pdf(x[1])
    always = bound_to(lambda x: model(x, True), np.abs(X))
    assert np.exp(log_joint(always, x)) == pytest.approx(expected, 1e-5)

    sometimes, grid = bound_to(lambda x: model(x, x[1] < 2), np.abs(X)), np.linspace(-15, 150, 4000)
    joint, params = sometimes.joint(), as_float(sometimes.description.params)

    def marginal(x):
        values = jax.vmap(lambda u: joint(params, as_float(x), u, jnp.ones(1)))(
            as_float(grid[:, None])
        )
        return np.trapezoid(np.exp(values), grid)

    hidden = integrate.quad(lambda v: stats.gamma(2).pdf(v) * stats.norm(v).pdf(3), 0, 30)[0]
    assert marginal(x) == pytest.approx(expected, 1e-3)
    assert marginal(np.array([0.5, 3.0])) == pytest.approx(hidden, 1e-3)


def scaled_gamma(sign=1.0, shift=0.0):
    affine = AffineTransform(shift, sign * positive("s", 2.0))
    return dist.TransformedDistribution(dist.Gamma(3.0), affine)


def cut_normal():
    return dist.TruncatedNormal(param("m", 0.0), positive("s"), low=0.0, high=np.inf)


SUPPORTS = [
    (scaled_gamma, 0, np.inf),
    (lambda: scaled_gamma(-1.0, 5.0), -np.inf, 5),
    (cut_normal, 0, np.inf),
    (
        lambda: dist.TransformedDistribution(dist.Beta(positive("a"), 2), AffineTransform(1, 3)),
        1,
        4,
    ),
    (lambda: dist.InverseGamma(positive("a", 3.0)), 0, np.inf),
]


@pytest.mark.parametrize(("make", "lower", "upper"), SUPPORTS)
def test_the_true_support_is_found_for_columns_and_for_latents(make, lower, upper):
    support = bound_to(lambda x: sample("x", make(), obs=x), 2 + X[:, 0] / 9).columns.support
    assert (support.lower[0], support.upper[0]) == (lower, upper)

    def hidden(x):
        sample("z", make())
        factor("x", -(x**2))

    bound, grid = bound_to(hidden, X[:, 0]), np.linspace(-11, 11 if upper - lower < 9 else 80, 6000)

    def total(params):
        density = jax.vmap(lambda u: bound.joint()(params, jnp.zeros(1), u, jnp.ones(1)))
        return jnp.trapezoid(jnp.exp(density(as_float(grid[:, None]))), grid)

    mass, gradient = jax.jit(jax.value_and_grad(total))(as_float(bound.description.params))
    np.testing.assert_allclose([mass, *gradient.values()], [1] + [0] * len(gradient), atol=1e-3)


def factor_model(rows, size=None):
    with plate("rows", size or len(rows)):
        mean = sample("z", dist.Normal())[:, None] * param("w", np.array([0.5, 1.0]))
        sample("x", dist.Normal(mean).to_event(1), obs=rows)


@pytest.mark.parametrize("size", [None, len(X)])
def test_a_model_of_the_whole_table_is_recognised(size):
    bound = bound_to(lambda rows: factor_model(rows, size))
    expected = stats.norm.logpdf([0.7, *(X[0] - 0.7 * np.array([0.5, 1.0]))]).sum()
    assert log_joint(bound, X[0], [0.7]) == pytest.approx(expected)


def test_plates_of_columns_and_of_experts_are_not_taken_for_rows():
    def columns(x):
        z = sample("z", dist.Normal(param("m", 0.0)))
        with plate("columns", len(x)):
            sample("x", dist.Normal(z), obs=x)

    def experts(x):
        with plate("experts", 3):
            sample("x", dist.Normal(param("m", np.arange(3.0))), obs=x)

    expected = stats.norm.logpdf([0.7, *(X[0] - 0.7)]).sum()
    assert log_joint(bound_to(columns), X[0], [0.7]) == pytest.approx(expected)
    expected = stats.norm.logpdf(0.5 - np.arange(3)).sum()
    assert log_joint(bound_to(experts, X[:, 0]), [0.5]) == pytest.approx(expected)


def over_rows(mean, size=None, pick=lambda y, i: y):
    def model(y, c=None):
        with plate("rows", size or len(y)) as i:
            sample("y", dist.Normal(mean(i, c) * param("b", 0.0)), obs=pick(y, i))

    return model


@pytest.mark.parametrize("pick", [lambda y, i: y[i], lambda y, i: numpyro.subsample(y, 0)])
def test_the_plates_index_may_pick_the_row_itself(pick):
    bound = bound_to(over_rows(lambda i, c: 1.0, len(X), pick), X[:, 0], plate="rows")
    assert log_joint(bound, [0.5]) == pytest.approx(stats.norm.logpdf(0.5))


def centred_latents(y):
    with plate("rows", len(y)):
        z = sample("z", dist.Normal())
        sample("y", dist.Normal(z - z.mean(), positive("s")), obs=y)


def wandering_bounds(y):
    normal(y)
    scan(lambda h, _: (sample("h", dist.Uniform(h - 1, h + 1)), None), 0.0, None, length=3)


def nested_loops(y):
    def inner(h, _):
        return sample("h", dist.Normal(h)), None

    normal(y)
    scan(lambda h, _: scan(inner, h, None, length=2), 0.0, None, length=2)


def unlike_branches(y):
    normal(y)
    cond(y > 0, lambda _: sample("a", dist.Normal()), lambda _: sample("b", dist.Normal()), None)


def jax_loop(y):
    jax.lax.scan(lambda _, y: (normal(y), None), None, jnp.stack([y, y]))


def two_constraints(y):
    sample(
        "y",
        dist.Normal(param("s", 0.5, constraint=constraints.unit_interval), positive("s")),
        obs=y,
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (over_rows(lambda i, c: OUTSIDE[i], len(X)), "index of plate 'rows'.*given="),
        (over_rows(lambda i, c: OUTSIDE[i]), "index of plate 'rows'.*given="),
        (over_rows(lambda i, c: OUTSIDE, len(X)), "array from outside.*given="),
        (over_rows(lambda i, c: 1.0 + jnp.arange(len(i))), "links the rows"),
        (
            over_rows(lambda i, c: param("own", jnp.ones(len(i)))),
            "'own' is declared with the shapes",
        ),
        (over_rows(lambda i, c: 1.0, 100), "counts one row 100 times.*plate='rows'"),
        (lambda y: sample("y", dist.Normal(param("b", 0.0) * OUTSIDE), obs=y), "outside.*given="),
        (lambda y: normal(y + jax.random.normal(numpyro.prng_key())), "'x' depends on a random"),
        (lambda y: sample("y", dist.Normal(param("m")), obs=y), "'m' needs a starting value"),
        (
            lambda y: sample("y", scaled_gamma(shift=param("m", 0.0)), obs=y),
            "depends on a latent or",
        ),
        (lambda y: sample("y", dist.Gamma(2.0), obs=y - param("m", 0.0)), "observes a function"),
        (centred_latents, "links the rows"),
        (wandering_bounds, "'h' depends on a latent of the same `scan`"),
        (nested_loops, "'h' lies in a `scan` or `cond` inside another"),
        (unlike_branches, "branches of `cond`"),
        (jax_loop, "control_flow.scan"),
        (two_constraints, "'s' is declared with the constraints"),
    ],
)
def test_what_has_no_meaning_for_one_row_is_refused(model, message):
    with pytest.raises(sml.ModelError, match=message):
        bound_to(model, X[:, 0])


def above(x, low):
    sample("y", dist.TruncatedNormal(param("m", 0.0), low=low), obs=x)


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (lambda x: above(x[1], x[0]), None, "depends on another column"),
        (lambda x, c: above(x, jnp.where(c[0] > 1, 0.0, -9.0)), [0], "depends on a covariate"),
        (over_rows(lambda i, c: c[:, 0] - c.mean()), [0], "links the rows"),
        (
            lambda x: sample(
                "x",
                dist.TransformedDistribution(
                    dist.Gamma(positive("a")).expand([2]), OrderedTransform()
                ),
                obs=x,
            ),
            None,
            "cannot be told from its transforms",
        ),
    ],
)
def test_bounds_and_terms_that_lean_on_other_cells_are_refused(model, given, message):
    with pytest.raises(sml.ModelError, match=message):
        bound_to(model, given=given)
