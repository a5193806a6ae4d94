"""Users' functions as values that `jit` can cache.

`jit` keys its cache on a function's identity, so it recompiles for an equal closure and goes
stale when a captured array changes. A `Program` is traced afresh, carries its captured arrays as
ordinary arguments, and equals any other program with the same operations.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike

from sm_latent._compiling import compiled

Numbers = jax.Array | np.ndarray


def float_type() -> np.dtype:
    """The precision that JAX is set to."""
    return jax.dtypes.canonicalize_dtype(np.float64)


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
