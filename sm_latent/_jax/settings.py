"""The settings of JAX under which this library traces and runs."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax._src import dtypes

from sm_latent._numbers import float_type

_F = TypeVar("_F", bound=Callable)
_CONVERTING = threading.RLock()


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """The settings of JAX that this library needs, for this thread only. Also a decorator."""
    with (
        jax.default_matmul_precision("highest"),  # A GPU would keep 10 bits of a float32.
        jax.default_prng_impl("threefry2x32"),
        jax.legacy_prng_key("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@contextlib.contextmanager
def arrays_read_afresh() -> Iterator[None]:
    """Let JAX see a copy of each NumPy array that this thread's trace meets.

    JAX remembers its conversion of an array, whatever the precision, for as long as any traced
    code holds the result. That may be a user's own `jit`. A later trace then gets the old values in
    the old precision, without a word. The conversion does not say which array it came from, and
    only some holders let go at `jax.clear_caches`. So a trace cannot be mended afterwards, and this
    is the one place that reaches into `jax._src`.
    """
    copies: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
    thread = threading.get_ident()

    def convert(value: object) -> object:
        if type(value) is np.ndarray and threading.get_ident() == thread:
            key = id(value), float_type()
            if key not in copies:
                copies[key] = value, value.copy()  # The original is held, so its id is not reused.
            value = copies[key][1]
        return original(value)

    with _CONVERTING:
        original, dtypes.canonicalize_value = dtypes.canonicalize_value, convert
        try:
            yield
        finally:
            dtypes.canonicalize_value = original


def on_cpu() -> bool:
    """Whether this thread's work runs on one, which the default backend does not say."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def inlined(function: _F) -> _F:
    """`function`, traced without the `jit` around each `jnp` call, which takes a third less time.

    It must have no loop of its own, as that would be unrolled. A `Program` keeps its loops.
    """
    return jax.disable_jit()(function)
