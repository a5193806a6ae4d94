"""Every use of an unstable JAX interface: the compiler's options, and traced programs.

`jit` keys its cache on a function's identity, so it recompiles for an equal closure and goes
stale when a captured array changes. A `Program` is traced afresh, carries its captured arrays as
ordinary arguments, and equals any other program with the same operations.
"""

import functools
import hashlib
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from sm_latent._numbers import static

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


@dataclass(frozen=True)
class _Code:
    jaxpr: Any = field(compare=False)
    fingerprint: bytes
    outputs: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A traced function. Call it inside a JAX transformation, and `run` it outside."""

    constants: tuple[Any, ...]
    code: _Code = static()

    def __call__(self, *args: Any) -> Any:
        inputs = *self.constants, *jax.tree.leaves(args)
        with jax.disable_jit(False):  # A user's derivative rule may hold a loop.
            results = jax.core.eval_jaxpr(self.code.jaxpr, [], *inputs)
        return jax.tree.unflatten(self.code.outputs, results)

    def run(self, *args: Any) -> Any:
        """The compiled result, as NumPy arrays."""
        return jax.device_get(_run(self, *args))

    def run_small(self, *args: Any) -> Any:
        """The same, for work so small that optimising it would take longer than doing it."""
        return jax.device_get(_run_small(self, *args))


_run = compiled(lambda program, *args: program(*args))
_run_small = compiled(lambda program, *args: program(*args), effort=0)


def stage(function: Callable[..., Any], *args: Any) -> Program:
    """Trace `function` at the shapes of `args`."""
    # The lambda is new each time, which defeats JAX's cache of traces.
    traced, outputs = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    leaves = jax.tree.leaves(args)
    evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    opened = jax.make_jaxpr(evaluate)(traced.consts, *leaves).jaxpr
    keep = [False] * len(traced.consts) + [True] * len(leaves)
    jaxpr, used = dce_jaxpr(opened, [True] * len(opened.outvars), instantiate=keep)
    constants = tuple(value for value, needed in zip(traced.consts, used, strict=False) if needed)
    digest = hashlib.sha256(repr(_fingerprint(jaxpr)).encode()).digest()
    return Program(constants, _Code(jaxpr, digest, jax.tree.structure(outputs)))


def evaluate(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as one small compiled call, which an equal function later reuses."""
    return stage(function, *args).run_small(*args)


def _fingerprint(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return _summarise(np.asarray(var.val))
        return numbers.setdefault(var, len(numbers)), str(var.aval)

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (eqn.primitive.name, *map(name, [*eqn.invars, *eqn.outvars]), _summarise(eqn.params))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(name, jaxpr.outvars))


def _summarise(value: Any) -> Hashable:
    """An operation's setting, in a form that is equal between two traces of the same code."""
    if hasattr(value, "eqns"):
        return _fingerprint(getattr(value, "jaxpr", value)), _summarise(
            getattr(value, "consts", ())
        )
    if isinstance(value, np.ndarray | jax.Array):
        return str(value.dtype), value.shape, np.asarray(value).tobytes()
    if isinstance(value, dict):
        return tuple((key, _summarise(value[key])) for key in sorted(value))
    if isinstance(value, tuple | list):
        return tuple(map(_summarise, value))
    if hasattr(value, "callback_func"):
        return id(value.callback_func)
    if callable(value) or hasattr(value, "call_wrapped"):
        return None  # A custom derivative's rule: the function it belongs to identifies it.
    return repr(value)
