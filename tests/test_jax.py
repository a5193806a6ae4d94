"""The contracts of compiled and staged code."""

import jax
import jax.numpy as jnp
import numpy as np

from sm_latent._jax import compiled


def test_compiled_code_runs_within_a_users_own():
    double = compiled(lambda x: 2 * x)
    assert double(1.0) == 2
    assert jax.jit(lambda x: double(x) + double(np.float32(1)))(2.0) == 6
    assert jax.lax.scan(lambda x, _: (double(x), None), jnp.ones(()), length=3)[0] == 8
