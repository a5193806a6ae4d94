"""Every use of an unstable JAX interface: the compiler's options, and traced programs.

`jit` keys its cache on a function's identity, so it recompiles for an equal closure and goes
stale when a captured array changes. A `Program` is traced afresh, carries its captured arrays as
ordinary arguments, and equals any other program with the same operations.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dtypes
from jax.extend import core, linear_util
from jax.interpreters.partial_eval import dce_jaxpr

from sm_latent._numbers import float_type, precision, static
from sm_latent.errors import ModelError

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
_LAPACK = {
    "cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr",
    "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve",
}  # fmt: skip
_WIDER: dict[Any, np.dtype] = {
    np.dtype(narrow): np.promote_types(narrow, np.float64)
    for narrow in (jnp.bfloat16, np.float16, np.float32, np.complex64)
}
_RULE = "jvp_jaxpr_fun"  # The setting of a `custom_jvp` that traces its derivative.
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(__file__) + os.sep
_DERIVATIVES = 4  # The most that are taken of a model: two in x and two in θ.
_REMEMBERED = 64  # Programs whose analyses are kept.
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
def _arrays_read_afresh() -> Iterator[None]:
    """Let JAX see a copy of each NumPy array that this thread's trace meets.

    JAX remembers its conversion of an array for as long as any traced code holds the result. It
    then misses a change of the array's values, and fails after a change of precision.
    """
    copies: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
    thread = threading.get_ident()

    def convert(value: Any) -> Any:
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


def compiled(function: Callable[..., Any], *, static: str = "", effort: int = 1) -> Any:
    """`jax.jit(function)`. `effort` is LLVM's optimisation level.

    Only the outermost `jit` may set options, so within another trace this is `function` itself.
    """

    @functools.cache
    def jitted() -> Any:
        options = _known_options()
        options = options and options | {"xla_backend_optimization_level": effort}
        afresh = _arrays_read_afresh()(one_matrix_at_a_time(function))
        return jax.jit(afresh, static_argnames=static.split(), compiler_options=options or None)

    @functools.wraps(function)
    @own_settings()
    def call(*args: Any, **named: Any) -> Any:
        return (function if _tracing() else jitted())(*args, **named)

    return call


def one_matrix_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to be traced, with a loop in place of each batched call of LAPACK.

    In jaxlib 0.10, LAPACK shares a batch out over the threads that run it, and waits for them. Two
    batches side by side on two cores can then wait for each other for ever. A later `vmap` would
    batch the calls again, so this goes around a whole program.
    """

    def looped(eqn: Any) -> Any:
        if eqn.primitive.name not in _LAPACK:
            return eqn

        def each(inputs: Sequence[Any]) -> Any:
            if max(one.ndim for one in inputs) > 2:
                return jax.lax.map(each, inputs)
            return eqn.primitive.bind(*inputs, **eqn.params)

        return _computed_by(each, eqn)

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        # The `jit` makes it one equation, which costs nothing to trace a second time.
        whole = jax.jit(lambda: function(*args, **named))
        traced, results = jax.make_jaxpr(whole, return_shape=True)()
        traced = _rewritten(traced, lambda graph: graph.uses(*_LAPACK), looped)
        return jax.tree.unflatten(jax.tree.structure(results), Graph.of(traced)())

    return call if jax.default_backend() == "cpu" else function


def _tracing() -> bool:
    """Whether a JAX transformation is under way, even one that reaches no argument."""
    with core.take_current_trace() as trace:
        return type(trace).__name__ != "EvalTrace"


def indexes_out_of_bounds(function: Callable[..., Any], *args: Any) -> jax.Array:
    """Whether `function(*args)` reads beyond the end of an array, which JAX does silently."""
    from jax.experimental import checkify

    error, _ = checkify.checkify(lambda *a: function(*a), checkify.index_checks)(*args)
    return jnp.any(jnp.array([False, *error._pred.values()]))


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
        return jax.tree.unflatten(self.code.outputs, self.graph(*self.inputs(*args)))

    def inputs(self, *args: Any) -> list[Any]:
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

    def run(self, *args: Any) -> Any:
        """The compiled result, as NumPy arrays."""
        return jax.device_get(_run(self, *args))

    def run_small(self, *args: Any) -> Any:
        """The same, for work so small that optimising it would take longer than doing it."""
        return jax.device_get(_run_small(self, *args))


def by_code(analysis: Callable[..., _T]) -> Callable[..., _T]:
    """An analysis of a program's operations, remembered for all programs with the same ones."""
    remembered = functools.lru_cache(_REMEMBERED)(lambda code, *a: analysis(Program((), code), *a))
    return functools.wraps(analysis)(lambda program, *args: remembered(program.code, *args))


_run = compiled(lambda program, *args: program(*args))
_run_small = compiled(lambda program, *args: program(*args), effort=0)


@own_settings()
def stage(function: Callable[..., Any], *args: Any) -> Program:
    """Trace `function` at the shapes of `args`."""
    traced, outputs = _trace(function, *args)
    leaves = jax.tree.leaves(args)
    traced = _rewritten(traced, lambda graph: graph.uses("pow"), _whole_power)
    evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    opened = jax.make_jaxpr(evaluate)(traced.consts, *leaves).jaxpr
    keep = [False] * len(traced.consts) + [True] * len(leaves)
    jaxpr, used = dce_jaxpr(opened, [True] * len(opened.outvars), instantiate=keep)
    constants = tuple(value for value, needed in zip(traced.consts, used, strict=False) if needed)
    digest = hashlib.sha256(repr(_fingerprint(jaxpr)).encode()).digest()
    return Program(constants, _Code(jaxpr, digest, outputs))


def _whole_power(eqn: Any) -> Any:
    """`y ** 2` for `y ** 2.0`, and so on, whose third derivative is 0 · y⁻¹: NaN at y = 0."""
    if eqn.primitive.name == "pow" and isinstance(eqn.invars[1], core.Literal):
        base, power = eqn.invars[0], np.asarray(eqn.invars[1].val)
        if not power.shape and power in range(_DERIVATIVES):
            whole = {"y": int(power)}
            return eqn.replace(primitive=jax.lax.integer_pow_p, invars=[base], params=whole)
    return eqn


def evaluate(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as one small compiled call, which an equal function later reuses."""
    return stage(function, *args).run_small(*args)


@dataclass(frozen=True, eq=False)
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
    def loop_counts(self) -> tuple[int, int]:
        """How many inputs of a `scan` are fixed, and how many carried. The rest are sliced."""

        def unsliced(outer: list[Any], inner: list[Any]) -> int:
            return sum(a.shape == b.shape for a, b in zip(outer, inner, strict=True))

        carried = unsliced(self.outputs, self.bodies[0].shapes)
        return unsliced(self.inputs, self.bodies[0].inputs) - carried, carried

    @property
    def is_call(self) -> bool:
        """Whether it only passes its inputs to its one body, and returns the results."""
        return self.name in _CALLS

    @property
    def callers(self) -> Iterator[tuple[str, str]]:
        """The file and the name of each function that led to it, innermost first.

        For JAX's own functions, the file is "jax".
        """
        traceback = self._eqn.source_info.traceback
        for code in traceback.raw_frames()[0] if traceback else ():
            yield (
                "jax" if code.co_filename.startswith(_JAX_FOLDER) else code.co_filename,
                code.co_name,
            )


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
        return cls.of(traced), results

    @property
    def name(self) -> str:
        return self._jaxpr.debug_info.func_name

    @property
    def is_from_jax(self) -> bool:
        return _JAX_FOLDER in self._jaxpr.debug_info.func_src_info

    @property
    def arity(self) -> int:
        return len(self._jaxpr.invars)

    @property
    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(map(_shape, self._jaxpr.invars))

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Those of the results."""
        return list(map(_shape, self._jaxpr.outvars))

    def __call__(self, *inputs: Any) -> list[Any]:
        with own_settings(), jax.disable_jit(False):  # A derivative's rule may hold a loop.
            return jax.core.eval_jaxpr(self._jaxpr, self._constants, *inputs)

    def opened(self) -> "Graph":
        """The same function, with the operations of each inner `jit` in its place."""

        def rule(operation: Operation, given: list[Any]) -> list[Any]:
            if operation.name == "jit":
                return operation.bodies[0].propagate(given, rule, lambda value: value)
            return _apply(self._jaxpr, operation._eqn, given)

        with jax.disable_jit(False):
            return self.trace(lambda a: self.propagate(a, rule, lambda value: value), self.inputs)[
                0
            ]

    def cut(self, operations: Sequence[Operation]) -> tuple["Graph", "Graph"]:
        """A graph that gives the results of `operations`, and one that takes them first instead."""
        jaxpr, removed = self._jaxpr, {id(one._eqn) for one in operations}
        values = [var for one in operations for var in one._eqn.outvars]
        kept = [eqn for eqn in jaxpr.eqns if id(eqn) not in removed]
        jaxpr = jaxpr.replace(debug_info=jaxpr.debug_info.with_unknown_names())
        before, after = (
            Graph(dce_jaxpr(part, [True] * len(part.outvars), instantiate=True)[0], self._constants)
            for part in (
                jaxpr.replace(outvars=values),
                jaxpr.replace(invars=[*values, *jaxpr.invars], eqns=kept),
            )
        )
        return before, after

    def needs(self, place: int) -> bool:
        """Whether any operation reads the input at `place`."""
        wanted = self._jaxpr.invars[place]
        return any(var is wanted for eqn in self._jaxpr.eqns for var in eqn.invars)

    def uses(self, *names: str) -> bool:
        """Whether it has an operation of any of these names, at any depth."""
        return any(eqn.primitive.name in names for one in self._nested() for eqn in one.eqns)

    def _nested(self) -> Iterator[Any]:
        yield self._jaxpr
        for eqn in self._jaxpr.eqns:
            for body in Operation(eqn).bodies:
                yield from body._nested()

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
    fixed, carried = operation.loop_counts

    def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], Any]:
        results, seen = bodies[0].watch([*given[:fixed], *carry, *sliced], observe)
        return results[:carried], seen

    options = {name: operation.settings[name] for name in ("length", "reverse")}
    return jax.lax.scan(step, given[fixed:][:carried], given[fixed + carried :], **options)[1]


@own_settings()
@_arrays_read_afresh()
def _trace(function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """A jaxpr and the tree of its results. In float64, it has no number of a narrower type."""
    # The lambda is new each time, which defeats JAX's cache of traces.
    trace = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)
    try:
        traced, results = trace(*args)
    except (TypeError, ModelError) as error:
        # A loop may start from an array of float32, which JAX will not let become a float64.
        try:
            with precision(np.float32):
                traced, results = trace(*args)
        except (TypeError, ModelError):
            raise error from error.__cause__
    if float_type() == np.float64 and _is_narrow(Graph.of(traced)):
        wide = Graph.of(_in_double(traced))
        traced = jax.make_jaxpr(lambda *a: wide(*_cast(jax.tree.leaves(a), wide.inputs)))(*args)
    return traced, jax.tree.structure(results)


def _rewritten(
    traced: Any,
    concerns: Callable[[Graph], bool],
    rule: Callable[[Any], Any],
    retype: Callable[[Any], Any] = lambda one: one,
) -> Any:
    """A jaxpr with `rule(eqn)` for each equation, and `retype(value)` for each input and result.

    So it is at any depth, in each graph that it `concerns`. The others stay the same objects, on
    which JAX's caches are keyed.
    """

    def setting(value: Any) -> Any:
        return rewrite(value) if hasattr(value, "eqns") else value

    @functools.cache
    def rewrite(traced: Any) -> Any:
        graph = Graph.of(traced)
        if not concerns(graph):
            return traced
        old = graph._jaxpr
        ends = {
            side: list(map(retype, getattr(old, side)))
            for side in ("constvars", "invars", "outvars")
        }
        eqns = [rule(eqn.replace(params=jax.tree.map(setting, eqn.params))) for eqn in old.eqns]
        new = old.replace(eqns=eqns, **ends)
        if not hasattr(traced, "consts"):
            return new
        return core.ClosedJaxpr(new, list(map(retype, traced.consts)))

    return rewrite(traced)


@jax.disable_jit(False)
def _computed_by(function: Callable[[Any], Any], eqn: Any) -> Any:
    """An equation with the variables of `eqn`, which calls `function` on the list of its inputs."""
    (call,) = jax.make_jaxpr(jax.jit(function))(Operation(eqn).inputs).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def _is_narrow(graph: Graph) -> bool:
    return any(
        getattr(var.aval, "dtype", None) in _WIDER
        for jaxpr in graph._nested()
        for var in itertools.chain(jaxpr.outvars, jaxpr.invars, *(eqn.invars for eqn in jaxpr.eqns))
    )


def _in_double(traced: Any) -> Any:
    """The same jaxpr with float64 for every narrower float, in the rules of its derivatives too."""
    variable = functools.cache(lambda var: core.Var(widen(var.aval)))

    def widen(one: Any) -> Any:
        if isinstance(one, np.dtype):
            return _WIDER.get(one, one)
        if isinstance(one, core.Var):
            return variable(one)
        if isinstance(one, core.Literal):
            return core.Literal(dtypes.canonicalize_value(widen(one.val)), widen(one.aval))
        if getattr(one, "dtype", None) not in _WIDER:
            return one
        if isinstance(one, jax.core.ShapedArray):
            return one.update(dtype=widen(one.dtype))
        return (jnp if isinstance(one, jax.core.Tracer) else np).asarray(one, widen(one.dtype))

    def rule(eqn: Any) -> Any:
        def as_it_is(given: list[Any]) -> list[Any]:
            results = _apply(traced.jaxpr, eqn, _cast(given, Operation(eqn).inputs))
            return _cast(results, Operation(wide).outputs)

        def derivative(*zeros: bool) -> Any:
            jaxpr, constants, vanishing = eqn.params[_RULE].call_wrapped(*zeros)
            found = _in_double(core.ClosedJaxpr(jaxpr, constants))
            return found.jaxpr, found.consts, vanishing

        params = {key: widen(value) for key, value in eqn.params.items()}
        if _RULE in params:
            params[_RULE] = linear_util.wrap_init(derivative, debug_info=params[_RULE].debug_info)
        given, results = (list(map(widen, side)) for side in (eqn.invars, eqn.outvars))
        wide = eqn.replace(invars=given, outvars=results, params=params)
        if eqn.primitive.name in ("bitcast_convert_type", "pure_callback"):
            return _computed_by(as_it_is, wide)
        return wide

    return _rewritten(traced, _is_narrow, rule, widen)


def _cast(values: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    return [jnp.asarray(value, one.dtype) for value, one in zip(values, like, strict=True)]


def _apply(jaxpr: Any, eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    """One equation of `jaxpr`, on other inputs."""
    given, results = ([core.Var(var.aval) for var in side] for side in (eqn.invars, eqn.outvars))
    equation = eqn.replace(invars=given, outvars=results)
    names = jaxpr.debug_info.with_unknown_names()
    alone = core.Jaxpr([], given, results, [equation], eqn.effects, names)
    return jax.core.eval_jaxpr(alone, [], *inputs)


def _shape(var: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _fingerprint(jaxpr: Any, derivatives: int = _DERIVATIVES) -> Hashable:
    """Equal for two traces that compute the same values and this many derivatives."""
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return _summarise(np.asarray(var.val), 0)
        return numbers.setdefault(var, len(numbers)), str(var.aval)

    def settings(eqn: Any) -> Hashable:
        if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
            return _summarise(eqn.params, derivatives)
        body = _summarise(eqn.params["call_jaxpr"], 0)
        source = Graph.of(eqn.params["call_jaxpr"])._jaxpr.debug_info.func_src_info or ""
        if _OWN_FOLDER in source:  # Our own rules never change, and tracing them takes long.
            return body, source
        return body, derivatives and _derivative_rule(eqn, derivatives - 1)

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (eqn.primitive.name, *map(name, [*eqn.invars, *eqn.outvars]), settings(eqn))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(name, jaxpr.outvars))


def _derivative_rule(eqn: Any, derivatives: int) -> Hashable:
    """The fingerprint of a custom derivative, which is a Python function until it is traced."""
    try:
        zeros = [False] * (len(eqn.invars) - eqn.params["num_consts"])
        return _summarise(eqn.params[_RULE].call_wrapped(*zeros), derivatives)
    except Exception:  # It is for reverse mode, or may never be needed. Such code is not reused.
        return uuid.uuid4()


def _summarise(value: Any, derivatives: int) -> Hashable:
    """An operation's setting, in a form that is equal between two traces of the same code."""
    if hasattr(value, "eqns"):
        graph = Graph.of(value)
        return _fingerprint(graph._jaxpr, derivatives), _summarise(graph._constants, 0)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return str(value.dtype), _summarise(jax.random.key_data(value), 0)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return str(array.dtype), array.shape, array.tobytes()
    if isinstance(value, dict):
        return tuple((key, _summarise(value[key], derivatives)) for key in sorted(value))
    if isinstance(value, tuple | list):
        return tuple(_summarise(one, derivatives) for one in value)
    if hasattr(
        value, "callback_func"
    ):  # Compiled code holds the function, so its id stays its own.
        return id(value.callback_func), repr(value.in_tree)
    if (callable(value) or hasattr(value, "call_wrapped")) and not isinstance(
        value, jax.sharding.Mesh
    ):
        return id(value)
    return repr(value)
