import re

import jax
import numpy as np
import pytest

from sm_latent.posterior.frame import Frame, _rewhiten


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU calls LAPACK.")
@pytest.mark.parametrize("function", [_rewhiten, lambda root: Frame(root[0], root).shrink(root)])
def test_frames_give_lapack_one_matrix_at_a_time(function):
    """Batches of them, in two threads on two cores, can wait for each other for ever."""
    lowered = jax.jit(jax.vmap(function)).lower(np.ones((7, 16, 16), np.float32)).as_text()
    operands = re.findall(r"@lapack_.* : \(tensor<(\w+)>", lowered)
    assert set(operands) == {"16x16xf32"}
