"""Precision, random keys and the fields of pytrees."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

Numbers = jax.Array | np.ndarray


@contextlib.contextmanager
def precision(dtype: DTypeLike = np.float64) -> Iterator[None]:
    """Set JAX to compute in `dtype`, for this thread only. Also a decorator."""
    with jax.enable_x64(np.dtype(dtype) == np.float64):
        yield


def float_type() -> np.dtype:
    """The precision that JAX is set to."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def resolution() -> float:
    """The share of a number that a long computation may lose: the last quarter of its bits."""
    return float(np.finfo(float_type()).eps) ** 0.75


def as_float(tree: Any) -> Any:
    """A pytree of NumPy arrays in JAX's precision."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, float_type()), tree)


def static(**options: Any) -> Any:
    """A dataclass field that `jit` treats as part of the program, not as data."""
    return field(metadata={"static": True}, **options)


def random_key(*numbers: int) -> np.ndarray:
    """A JAX key made on the host, where it costs no compilation."""
    return np.random.SeedSequence([int(n) % 2**64 for n in numbers]).generate_state(2)


def numbered_keys(key: Numbers, shape: tuple[int, ...], use: ArrayLike) -> jax.Array:
    """An array of independent keys for each `use`.

    Threefry is a counter-based generator, so keys need only differ. Splitting would compile
    another copy of it.
    """
    numbers = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(*shape, 1)
    words = jnp.where(np.array([True, False]), numbers, jnp.asarray(use, jnp.uint32)) + key
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def next_key(key: Any) -> Any:
    """An unrelated key, by a congruential step that is the same on the host and when traced."""
    return key * np.uint32(1664525) + np.uint32(1013904223)


def normals(key: jax.Array, count: int) -> jax.Array:
    """Standard normal draws for a Markov chain. Single precision is enough, and half the work."""
    return jax.random.normal(key, (count,), np.float32).astype(float)


def change(value: jax.Array) -> jax.Array:
    """Zero, with the derivatives of `value`."""
    return value - jax.lax.stop_gradient(value)


def upper_triangle(values: Numbers, width: int) -> Any:
    """The matrix with `values` above its diagonal, and zeros elsewhere."""
    places = np.full((width, width), len(values))
    places[np.triu_indices(width, 1)] = np.arange(len(values))
    return values.__array_namespace__().pad(values, (0, 1))[places]
