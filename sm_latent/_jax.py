"""Every use of an unstable JAX interface: the compiler's options, and traced programs.

`jit` keys its cache on a function's identity, so it recompiles for an equal closure and goes
stale when a captured array changes. A `Program` is traced afresh, carries its captured arrays as
ordinary arguments, and equals any other program with the same operations.
"""

import functools
import hashlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from sm_latent._numbers import static

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")

_CPU_OPTIONS: dict[str, Any] = {
    # The YNNPACK kernels are slow on tiny axes, and crash on some of our sums in jaxlib 0.10.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_use_fusion_emitters": False,
    # More parts than cores only repeat the compiler's work.
    "xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 32),
}
_CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}


def compiled(function: Callable[..., Any], *, static: str = "", effort: int = 1) -> Any:
    """`jax.jit(function)`. `effort` is LLVM's optimisation level.

    Only the outermost `jit` may set options, so within another trace this is `function` itself.
    """

    @functools.cache
    def jitted() -> Any:
        options = _known_options()
        options = options and options | {"xla_backend_optimization_level": effort}
        return jax.jit(function, static_argnames=static.split(), compiler_options=options or None)

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        return (function if _tracing() else jitted())(*args, **named)

    return call


def _tracing() -> bool:
    """Whether a JAX transformation is under way, even one that reaches no argument."""
    with core.take_current_trace() as trace:
        return type(trace).__name__ != "EvalTrace"


def process_allgather(tree: Any) -> Any:
    """Each process's `tree`, stacked along a new first axis."""
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree)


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

    @property
    def cost(self) -> int:
        """Roughly how many numbers one call computes."""
        return sum(var.aval.size for eqn in self.code.jaxpr.eqns for var in eqn.outvars)

    @property
    def shapes(self) -> Any:
        """The shape and type of each result."""
        return jax.tree.unflatten(self.code.outputs, map(_shape, self.code.jaxpr.outvars))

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
    traced, outputs = _trace(function, *args)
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


@dataclass(frozen=True)
class Operation:
    """One step of a traced function."""

    _eqn: Any

    @property
    def name(self) -> str:
        return self._eqn.primitive.name

    @property
    def settings(self) -> dict[str, Any]:
        return self._eqn.params

    @property
    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(map(_shape, self._eqn.invars))

    @property
    def outputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(map(_shape, self._eqn.outvars))

    @property
    def bodies(self) -> list["Graph"]:
        """The functions that it calls, loops over or chooses among."""
        found = (one for value in self.settings.values() for one in _as_tuple(value))
        return [Graph.of(one) for one in found if hasattr(one, "eqns")]

    @property
    def is_call(self) -> bool:
        """Whether it only passes its inputs to its one body, and returns the results."""
        return self.name in _CALLS

    @property
    def callers(self) -> Iterator[tuple[str, str]]:
        """The file and the name of each Python function that led to it, innermost first."""
        traceback = self._eqn.source_info.traceback
        for code in traceback.raw_frames()[0] if traceback else ():
            yield code.co_filename, code.co_name


@dataclass(frozen=True)
class Graph:
    """The operations of a traced function, for analysis."""

    _jaxpr: Any
    _constants: Sequence[Any]

    @classmethod
    def of(cls, traced: Any) -> "Graph":
        return cls(getattr(traced, "jaxpr", traced), getattr(traced, "consts", ()))

    @classmethod
    def trace(cls, function: Callable[..., Any], *args: Any) -> tuple["Graph", Any]:
        """The graph of `function` at the shapes of `args`, and the tree of its results."""
        traced, results = _trace(function, *args)
        return cls.of(traced), jax.tree.structure(results)

    @property
    def name(self) -> str:
        return self._jaxpr.debug_info.func_name

    @property
    def arity(self) -> int:
        return len(self._jaxpr.invars)

    def propagate(
        self,
        inputs: Sequence[_T],
        rule: Callable[[Operation, list[_T]], Sequence[_T]],
        constant: Callable[[Any], _T],
    ) -> list[_T]:
        """What is known of the results, from what is known of the inputs and of each constant."""
        jaxpr = self._jaxpr
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known.update(zip(jaxpr.constvars, map(constant, self._constants), strict=True))

        def read(var: Any) -> _T:
            return constant(var.val) if isinstance(var, core.Literal) else known[var]

        for eqn in jaxpr.eqns:
            results = rule(Operation(eqn), [read(var) for var in eqn.invars])
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def watch(
        self, inputs: Sequence[Any], observe: Callable[[Operation, list[Any]], list[_T] | None]
    ) -> tuple[list[Any], list[_T]]:
        """The results, and all that `observe` makes of each operation's inputs.

        Where it returns None, it is shown the operations within, except those of a `while`.
        """
        jaxpr = self._jaxpr
        wanted = [*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]
        values = iter(jax.core.eval_jaxpr(jaxpr.replace(outvars=wanted), self._constants, *inputs))
        results = [next(values) for _ in jaxpr.outvars]
        seen: list[_T] = []
        for eqn in jaxpr.eqns:
            operation, given = Operation(eqn), [next(values) for _ in eqn.invars]
            found = observe(operation, given)
            seen += _watch_within(operation, given, observe) if found is None else found
        return results, seen


def _watch_within(operation: Operation, given: list[Any], observe: Any) -> list[Any]:
    bodies = operation.bodies
    if operation.is_call or operation.name == "cond":
        skipped = len(given) - bodies[0].arity
        return [one for body in bodies for one in body.watch(given[skipped:], observe)[1]]
    if operation.name != "scan":
        return []
    fixed, carried = scan_layout(operation)

    def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        results, seen = bodies[0].watch([*given[:fixed], *carry, *sliced], observe)
        return results[:carried], seen

    options = {name: operation.settings[name] for name in ("length", "reverse")}
    return jax.lax.scan(step, given[fixed:][:carried], given[fixed + carried :], **options)[1]


def scan_layout(scan: Operation) -> tuple[int, int]:
    """How many inputs of a `scan` are fixed, and how many are carried. The rest are sliced."""
    body = scan.bodies[0]._jaxpr

    def unsliced(outer: list[Any], inner: list[Any]) -> int:
        return sum(a.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    carried = unsliced(scan.outputs, body.outvars)
    return unsliced(scan.inputs, body.invars) - carried, carried


def _trace(function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    # The lambda is new each time, which defeats JAX's cache of traces.
    return jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)


def _shape(var: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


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
