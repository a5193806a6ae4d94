"""JAX's own normal draws, computed for all chains in one vectorised loop.

On a CPU, JAX makes a pass through memory for each group of rounds of its generator, Threefry
(Salmon et al. 2011). That took half the time of a transition.
"""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_LOWEST = np.nextafter(np.float32(-1), np.float32(0))


def normals(key: Array, count: int) -> Array:
    """`jax.random.normal(key, (count,), float32)`, cast to JAX's precision."""
    return _drawing(count)(jax.random.key_data(key)).astype(float)


@cache
def _drawing(count: int) -> Any:
    @jax.custom_batching.custom_vmap
    def draw(words: Array) -> Array:
        flat = words.reshape(-1, 2)
        # XLA would fuse the draws into each of their uses, one number at a time. It cannot see
        # into a branch, though this one is always taken.
        always = flat[0, 0] | np.uint32(1) > 0
        with jax.disable_jit(False):
            found = jax.lax.cond(always, partial(_draw, count), partial(_blank, count), flat)
        return found.T.reshape(*words.shape[:-1], count)

    draw.def_vmap(lambda _size, _batched, words: (draw(words), True))
    return draw


def _blank(count: int, words: Array) -> Array:
    return jnp.zeros((count, len(words)), np.float32)


def _draw(count: int, words: Array) -> Array:
    first, second = words.T
    schedule = first, second, first ^ second ^ _PARITY
    a, b = first, np.arange(count, dtype=np.uint32)[:, None] + second
    for group in range(1, 6):
        for turn in map(np.uint32, _ROTATIONS[(group - 1) % 2]):
            a = a + b
            b = a ^ (b << turn | b >> np.uint32(32 - turn))
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + np.uint32(group))
    uniform = ((a ^ b) >> np.uint32(9)).astype(np.float32) * np.float32(2.0**-22)
    return np.float32(2**0.5) * jax.lax.erf_inv(uniform + _LOWEST)
