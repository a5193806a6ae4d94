"""LAPACK gets one matrix at a time. Batches in two threads can wait for each other for ever."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sm_latent as sml
from sm_latent._jax import compiled, one_matrix_at_a_time

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU calls LAPACK.")

ROWS = np.random.default_rng(0).normal(size=(7, 3))


def log_joint(params, x, _):
    matrix = jnp.diag(1 + x**2) + params["a"] ** 2
    looped = jax.lax.scan(lambda _, a: (None, jnp.linalg.cholesky(a)), None, matrix[None])[1]
    terms = looped, jnp.linalg.solve(matrix, x), jnp.linalg.slogdet(matrix)[1]
    return -sum((term**2).sum() for term in (*terms, jnp.linalg.eigh(matrix)[0]))


def operands(function, *args):
    """The shape of the first operand of each call of LAPACK."""
    lowered = jax.jit(function).lower(*args).as_text()
    return set(re.findall(r"@lapack_.* : \(tensor<(\w+)xf\d+>", lowered))


def test_loops_take_the_place_of_batches_and_give_the_same_numbers():
    def function(x):
        value, slope = jax.value_and_grad(log_joint, 1)({"a": 0.5}, x, None)
        matrix = jnp.vander(x)
        return value, slope, jnp.linalg.qr(matrix), jnp.linalg.svd(matrix, compute_uv=False)

    batched, x = jax.vmap(jax.vmap(function)), ROWS[:6].reshape(2, 3, 3)
    assert "2x3x3x3" in operands(batched, x)
    assert operands(one_matrix_at_a_time(batched), x) == {"3x3"}
    found, wanted = compiled(batched)(x), jax.jit(batched)(x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), found, wanted)


def test_compiled_code_is_traced_once():
    calls = []
    function = compiled(lambda x: calls.append(x) or jnp.linalg.inv(x))
    for _ in range(2):
        function(np.tile(np.eye(2), (3, 1, 1)))
    assert len(calls) == 1


def test_a_step_has_no_batch_under_a_users_own_jit():
    stepper = sml.Stepper(sml.Model.from_log_joint(log_joint, {"a": 0.5}), ROWS)
    assert operands(stepper.step, stepper.init()) == {"3x3"}


PROCESS = """
import jax.numpy as jnp, numpy as np, numpyro, numpyro.distributions as dist
import sm_latent as sml

def kernel(t, length):
    return 2 * jnp.exp(-abs(t[..., None] - t[..., None, :]) / length) + 0.25 * np.eye(12)

def model(y, t):
    length = numpyro.param("length", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.MultivariateNormal(np.zeros(12), kernel(t, length)), obs=y)

rng = np.random.default_rng(0)
t = rng.uniform(0, 5, (2000, 12))
y = (np.linalg.cholesky(np.array(kernel(t, 1.5))) @ rng.normal(size=(2000, 12, 1)))[..., 0]
table = np.c_[y, t]
fit = sml.fit(model, table, given=list(range(12, 24)), objective=sml.Implicit(), progress=False)
assert abs(fit.params["length"] - 1.5) < 4 * fit.standard_errors["length"]
assert np.isfinite(fit.log_prob(table[:4])).all() and np.isfinite(fit.sample(4)).all()
"""


@pytest.mark.slow
def test_a_model_with_a_matrix_for_each_row_does_not_hang():
    # With the one thread that other tests are given, LAPACK shares nothing out.
    settings = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"}
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", PROCESS], cwd=root, env=settings, timeout=300, check=True)
