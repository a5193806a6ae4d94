import jax
import numpy as np
import pytest

from sm_latent._jax import inlined, one_matrix_at_a_time
from sm_latent.posterior.frame import Frame
from sm_latent.posterior.refinement import _rewhiten


def shrunk(root):
    return (Frame(root[0], root).shrink(root[:3] + 1) ** 2).sum()


@pytest.mark.parametrize("function", [_rewhiten, shrunk, jax.grad(shrunk)])
def test_the_compiled_code_does_not_grow_with_the_rows(function):
    def lines(rows):
        batch = np.ones((rows, 4, 4), np.float32)
        whole = one_matrix_at_a_time(inlined(jax.vmap(function)))
        return jax.jit(whole).lower(batch).as_text().count("\n")

    assert lines(20) == lines(5)
