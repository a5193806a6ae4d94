"""The contracts of compiled and staged code."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sm_latent as sml
from sm_latent._jax import compiled, evaluate, stage
from sm_latent._numbers import as_float
from tests.example_models import fit, gaussian


def test_compiled_code_runs_within_a_users_own():
    double = compiled(lambda x: 2 * x)
    assert double(1.0) == 2
    assert jax.jit(lambda x: double(x) + double(np.float32(1)))(2.0) == 6
    assert jax.lax.scan(lambda x, _: (double(x), None), jnp.ones(()), length=3)[0] == 8


def one_parameter(log_density):
    return sml.Model.from_log_joint(lambda p, x, z: log_density(p["a"], x), {"a": 1.0})


def gradient(log_density):
    return sml.value_and_grad(one_parameter(log_density), {"a": 1.0}, [0.5, -0.5, 0.3])[1]["a"]


def square_with_rule(k):
    square = jax.custom_jvp(lambda a: a * a)
    square.defjvp(lambda a, t: (a[0] * a[0], k * a[0] * t[0]))
    return square


def test_a_changed_derivative_rule_is_seen():
    first, second = (gradient(lambda a, x: -square_with_rule(k)(a) * x**2 / 2) for k in (1.0, 2.0))  # noqa: B023
    assert second == pytest.approx(2 * first)


def test_a_rule_within_a_rule_is_seen_and_equal_rules_share_their_code():
    def code(k):
        cube = jax.custom_jvp(lambda a: a**3)
        cube.defjvp(lambda a, t: (a[0] ** 3, 3 * square_with_rule(k)(a[0]) * t[0]))
        return stage(lambda a: jax.nn.softplus(cube(a)), 1.0).code

    assert code(2.0) == code(2.0) != code(3.0)


def test_each_callback_is_its_own():
    def value(k):
        shape = jax.ShapeDtypeStruct((), np.float32)
        return evaluate(lambda a: jax.pure_callback(lambda a: k * a, shape, a), np.float32(1))

    assert [value(k) for k in range(4)] == [0, 1, 2, 3]


def test_an_array_that_is_changed_in_place_is_read_again():
    w = np.ones(2)
    before = stage(lambda x: x * w, 1.0)
    w[0] = 5
    assert evaluate(lambda x: x * w, 1.0).tolist() == [5, 1]
    assert before.run_small(1.0).tolist() == [1, 1]


def test_an_array_that_a_users_own_jit_has_seen_is_read_again():
    w = np.full(2, 0.1)
    users_own = jax.jit(lambda x: x * w)
    with jax.enable_x64(False):
        users_own(1.0)
    w[0] = 5
    with jax.enable_x64(True):
        assert evaluate(lambda x: x * w, 1.0).tolist() == [5, 0.1]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("module", [np, jnp])
def test_captured_arrays_are_traced_in_both_precisions(dtype, module):
    w = module.asarray(np.array([1, 1], dtype))
    helper = jax.jit(lambda x: x * w)
    users_own = jax.make_jaxpr(lambda x: x * w)(1.0)

    def function(x):
        return helper(x) + x * w + jnp.log(x * w)

    programs = [users_own]
    for double in (False, True, False):
        with jax.enable_x64(double):
            x = as_float(np.ones(2))
            programs.append(stage(function, x))
            result = programs[-1].run_small(x)
        assert (result.tolist(), result.dtype) == ([2, 2], x.dtype)


def test_a_loop_that_starts_in_single_precision_runs_in_double():
    start = jnp.zeros(2)

    def function(x):
        def step(total, k):
            return total + jax.lax.cond(k > 0, lambda: k * x, lambda: start), jax.nn.relu(total)

        return jax.lax.scan(step, start, np.arange(3.0))[0]

    with jax.enable_x64(True):
        x = np.array([1 + 1e-12, 2])
        assert evaluate(function, x).tolist() == (x + 2 * x).tolist()


def test_matrix_products_keep_full_precision():
    A = np.eye(2, dtype=np.float32)
    program, product = stage(lambda A: (A @ A).sum(), A), compiled(lambda A: A @ A)
    for function in (jax.grad(program), product):
        lines = jax.jit(function).lower(A).as_text().splitlines()
        products = [line for line in lines if "dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)
    assert jax.config.jax_default_matmul_precision is None


@pytest.mark.parametrize("inner", [jnp.square, jnp.abs])
def test_a_rule_for_reverse_mode_alone_is_refused(inner):
    function = jax.custom_vjp(inner)
    function.defvjp(lambda v: (inner(v), v), lambda v, g: (2 * v * g,))
    with pytest.raises(sml.ModelError, match="custom_jvp"):
        gradient(lambda a, x: -a * function(x))


def test_a_while_loop_is_refused_only_if_a_derivative_must_pass_through_it():
    def doubled(v):
        return jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, 2 * s[1]), (0, v))[1]

    assert gradient(lambda a, x: -a * x**2 / doubled(1.0)) == pytest.approx(0.59 / 3 - 1)
    with pytest.raises(sml.ModelError, match="Use `scan`"):
        gradient(lambda a, x: -doubled(a) * x**2)


def test_too_many_projections_are_refused():
    with pytest.raises(sml.ModelError, match=r"`projections`.*at most 10,000"):
        sml.Sliced(10**9)


@pytest.mark.parametrize(
    "square",
    [
        lambda y: y**2.0,
        jax.jit(lambda y: y**2.0),
        lambda y: jax.lax.scan(lambda _, y: (None, y**2.0), None, y[None])[1][0],
        lambda y: jax.lax.cond(y < 9, lambda: y**2.0, lambda: y**1.5),
    ],
)
def test_a_whole_power_has_every_derivative_at_zero(square):
    program = stage(lambda y: y * square(y), np.float32(0))
    assert program.run_small(np.float32(-2)) == -8
    assert evaluate(jax.grad(jax.grad(jax.grad(program))), np.float32(0)) == 6


def test_a_users_settings_of_jax_change_nothing():
    x = np.random.default_rng(0).normal(size=(300, 2))

    def results():
        result = fit(gaussian, x)
        stepper = sml.Stepper(gaussian, x, objective=sml.Sliced(), optimizer=optax.sgd(0.1))
        state, _ = jax.jit(stepper.step)(stepper.init())
        return result.standard_errors, result.sample(3), stepper.params(state)

    with jax.default_prng_impl("rbg"), jax.numpy_rank_promotion("raise"):
        unusual = results()
        assert jax.config.jax_numpy_rank_promotion == "raise"
    jax.tree.map(np.testing.assert_allclose, unusual, results())
