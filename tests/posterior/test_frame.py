import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sm_latent._jax import inlined, one_matrix_at_a_time
from sm_latent.posterior.frame import Frame
from sm_latent.posterior.refinement import _by_elimination, _rewhiten


def shrunk(root):
    return (Frame(root[0], root).shrink(root[:3] + 1) ** 2).sum()


@pytest.mark.parametrize("function", [_rewhiten, shrunk, jax.grad(shrunk)])
def test_the_compiled_code_does_not_grow_with_the_rows(function):
    def lines(rows):
        batch = np.ones((rows, 4, 4), np.float32)
        whole = one_matrix_at_a_time(inlined(jax.vmap(function)))
        return jax.jit(whole).lower(batch).as_text().count("\n")

    assert lines(20) == lines(5)


def test_elimination_inverts_the_cholesky_factor_or_says_that_there_is_none():
    upper = np.triu(np.random.default_rng(0).uniform(1, 2, (5, 5)))
    found = _by_elimination(jnp.array(upper.T @ upper))
    np.testing.assert_allclose(found, np.linalg.inv(upper), atol=1e-4)
    assert np.isnan(_by_elimination(jnp.array([[1.0, 2], [2, 1]]))).any()
