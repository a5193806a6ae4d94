"""`jit`, with the compiler's options set for many small arrays and a short wait."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax

_F = TypeVar("_F", bound=Callable[..., Any])

_CPU_OPTIONS: dict[str, Any] = {
    # The YNNPACK kernels are slow on tiny axes, and crash on some of our sums in jaxlib 0.10.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_use_fusion_emitters": False,
    # More parts than cores only repeat the compiler's work.
    "xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 32),
}


def compiled(function: Callable[..., Any], *, static: str = "", effort: int = 1) -> Any:
    """`jax.jit(function)`, for calls from the host. `effort` is LLVM's optimisation level."""

    @functools.cache
    def jitted() -> Any:
        options = _known_options()
        options = options and options | {"xla_backend_optimization_level": effort}
        return jax.jit(function, static_argnames=static.split(), compiler_options=options or None)

    return functools.wraps(function)(lambda *args, **named: jitted()(*args, **named))


def inlined(function: _F) -> _F:
    """`function`, traced without the `jit` around each `jnp` call, which takes a third less time.

    It must have no loop of its own, as that would be unrolled. A `Program` keeps its loops.
    """
    return jax.disable_jit()(function)


@functools.cache
def _known_options() -> dict[str, Any]:
    """XLA drops options between releases, and refuses those that it does not know."""
    if jax.default_backend() != "cpu":
        return {}
    known = {}
    for name, value in _CPU_OPTIONS.items():
        try:
            jax.jit(lambda x: x).lower(0.0).compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known
