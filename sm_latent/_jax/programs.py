"""Compiled functions.

`jit` keys its cache on a function's identity, so it recompiles for an equal closure and goes
stale when a captured array changes. A `Program` is traced afresh, carries its captured arrays as
ordinary arguments, and equals any other program with the same operations.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from sm_latent._jax.fingerprints import fingerprint
from sm_latent._jax.graphs import Graph
from sm_latent._jax.rewriting import one_matrix_at_a_time, rewritten, trace_afresh, whole_power
from sm_latent._jax.settings import arrays_read_afresh, on_cpu, own_settings
from sm_latent._jax.special import with_all_derivatives
from sm_latent._numbers import static
from sm_latent._types import Shape

_T = TypeVar("_T")

_CPU_OPTIONS: dict[str, Any] = {
    # The YNNPACK kernels are slow on tiny axes, and crash on some of our sums in jaxlib 0.10.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_use_fusion_emitters": False,
    # More parts than cores only repeat the compiler's work.
    "xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 32),
}
_REMEMBERED = 64  # Programs whose analyses are kept.


def compiled(function: Callable, *, static: str = "", effort: int = 1) -> Any:
    """`jax.jit(function)`. `effort` is LLVM's optimisation level.

    Only the outermost `jit` may set options, so within another trace this is `function` itself.
    """

    @functools.cache
    def jitted(cpu: bool) -> Any:
        options = _known_options() if cpu else {}
        options = options and options | {"xla_backend_optimization_level": effort}
        afresh = arrays_read_afresh()(one_matrix_at_a_time(function))
        return jax.jit(afresh, static_argnames=static.split(), compiler_options=options or None)

    @functools.wraps(function)
    @own_settings()
    def call(*args: object, **named: object) -> Any:
        return (function if _tracing() else jitted(on_cpu()))(*args, **named)

    return call


def _tracing() -> bool:
    """Whether a JAX transformation is under way, even one that reaches no argument."""
    here = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return here != core.get_opaque_trace_state()


@functools.cache
def _known_options() -> dict[str, Any]:
    """XLA drops options between releases, and refuses those that it does not know."""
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

    def __call__(self, *args: object) -> Any:
        return jax.tree.unflatten(self.code.outputs, self.graph(*self.inputs(*args)))

    def inputs(self, *args: object) -> list:
        """What `graph` takes for a call with `args`."""
        return [*self.constants, *jax.tree.leaves(args)]

    @property
    def graph(self) -> "Graph":
        return Graph.of(self.code.jaxpr)

    @property
    def cost(self) -> int:
        """Roughly how many numbers one call computes."""
        return sum(var.aval.size for eqn in self.code.jaxpr.eqns for var in eqn.outvars)

    @property
    def has_reverse_only_rule(self) -> bool:
        """Whether it has a `custom_vjp`, which forward differentiation cannot pass."""
        return self.graph.uses("custom_vjp_call")

    @property
    def has_while_loop(self) -> bool:
        """Whether it has a loop of unknown length, which reverse differentiation cannot pass."""
        return self.graph.uses("while")

    @property
    def shapes(self) -> Any:
        """The shape and type of each result."""
        return jax.tree.unflatten(self.code.outputs, self.graph.shapes)

    def run(self, *args: object) -> Any:
        """The compiled result, as NumPy arrays."""
        return jax.device_get(_run(self, *args))

    def run_small(self, *args: object) -> Any:
        """The same, for work so small that optimising it would take longer than doing it."""
        return jax.device_get(_run_small(self, *args))


def by_code(analysis: Callable[..., _T]) -> Callable[..., _T]:
    """An analysis of a program's operations, remembered for all programs with the same ones."""
    remembered = functools.lru_cache(_REMEMBERED)(lambda code, *a: analysis(Program((), code), *a))
    return functools.wraps(analysis)(lambda program, *args: remembered(program.code, *args))


_run = compiled(lambda program, *args: program(*args))
_run_small = compiled(lambda program, *args: program(*args), effort=0)


@own_settings()
def stage(function: Callable, *args: object) -> Program:
    """Trace `function` at the shapes of `args`."""
    traced, outputs = trace_afresh(function, *args)
    leaves = jax.tree.leaves(args)
    traced = rewritten(traced, lambda graph: graph.uses("pow"), whole_power)
    traced = with_all_derivatives(traced)
    evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    opened = jax.make_jaxpr(evaluate)(traced.consts, *leaves).jaxpr
    keep = [False] * len(traced.consts) + [True] * len(leaves)
    jaxpr, used = dce_jaxpr(opened, [True] * len(opened.outvars), instantiate=keep)
    constants = tuple(value for value, needed in zip(traced.consts, used, strict=False) if needed)
    return Program(constants, _Code(jaxpr, fingerprint(jaxpr), outputs))


def evaluate(function: Callable, *args: object) -> Any:
    """`function(*args)` as one small compiled call, which an equal function later reuses."""
    return stage(function, *args).run_small(*args)


def in_batches(function: Callable, size: int, shape: Shape) -> Callable[[np.ndarray], np.ndarray]:
    """A small function of one array of `shape`, for any number of them, `size` at a time.

    The last batch is filled up with repeats, so that one compiled program serves all.
    """
    program = stage(jax.vmap(function), np.zeros((size, *shape)))

    def run(arrays: np.ndarray) -> np.ndarray:
        batches = np.resize(arrays, (-(-len(arrays) // size), size, *shape))
        return np.concatenate(list(map(program.run_small, batches)))[: len(arrays)]

    return run
