"""Tracing, and the changes that are made to a trace: its precision, powers and factorisations."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dtypes
from jax.extend import core, linear_util
from jax.extend.core import JaxprEqn

from sm_latent._jax.graphs import Graph, Operation, apply
from sm_latent._jax.settings import arrays_read_afresh, on_cpu, own_settings
from sm_latent._numbers import float_type, precision
from sm_latent.errors import ModelError

_LAPACK = {
    "cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr",
    "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve",
}  # fmt: skip
_WIDER: dict[Any, np.dtype] = {
    np.dtype(narrow): np.promote_types(narrow, np.float64)
    for narrow in (jnp.bfloat16, np.float16, np.float32, np.complex64)
}
RULE = "jvp_jaxpr_fun"  # The setting of a `custom_jvp` that traces its derivative.
DERIVATIVES = 4  # The most that are taken of a model: two in x and two in θ.


@own_settings()
@arrays_read_afresh()
def trace_afresh(function: Callable, *args: object) -> tuple:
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
    traced = rewritten(traced, lambda graph: any(map(_debugs, graph.jaxpr.effects)), _silenced)
    if float_type() == np.float64 and is_narrow(Graph.of(traced)):
        wide = Graph.of(in_double(traced))
        traced = jax.make_jaxpr(lambda *a: wide(*cast(jax.tree.leaves(a), wide.inputs)))(*args)
    return traced, jax.tree.structure(results)


def _debugs(effect: object) -> bool:
    return "Debug" in type(effect).__name__


def _silenced(eqn: JaxprEqn) -> JaxprEqn | None:
    """Without the calls of `jax.debug`, which would be compiled once for each row of a batch."""
    effects = {one for one in eqn.effects if not _debugs(one)}
    return None if eqn.primitive.name.startswith("debug_") else eqn.replace(effects=effects)


def rewritten(
    traced: Any,
    concerns: Callable[[Graph], bool],
    rule: Callable,
    retype: Callable = lambda one: one,
) -> Any:
    """A jaxpr with `rule(eqn)` for each equation, and `retype(value)` for each input and result.

    So it is at any depth, in each graph that it `concerns`. The others stay the same objects, on
    which JAX's caches are keyed.
    """

    def setting(value: object) -> object:
        return rewrite(value) if hasattr(value, "eqns") else value

    @functools.cache
    def rewrite(traced: Any) -> Any:
        graph = Graph.of(traced)
        if not concerns(graph):
            return traced
        old = graph.jaxpr
        ends = {
            side: list(map(retype, getattr(old, side)))
            for side in ("constvars", "invars", "outvars")
        }
        eqns = [rule(eqn.replace(params=jax.tree.map(setting, eqn.params))) for eqn in old.eqns]
        eqns = [eqn for eqn in eqns if eqn is not None]
        effects = {one for one in old.effects if not _debugs(one)}
        new = old.replace(eqns=eqns, effects=effects, **ends)
        if not hasattr(traced, "consts"):
            return new
        return core.ClosedJaxpr(new, list(map(retype, traced.consts)))

    return rewrite(traced)


@jax.disable_jit(False)
def computed_by(function: Callable, eqn: JaxprEqn) -> JaxprEqn:
    """An equation with the variables of `eqn`, which calls `function` on the list of its inputs."""
    (call,) = jax.make_jaxpr(jax.jit(function))(Operation(eqn).inputs).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def is_narrow(graph: Graph) -> bool:
    return any(
        getattr(var.aval, "dtype", None) in _WIDER
        for jaxpr in graph.nested()
        for var in itertools.chain(jaxpr.outvars, jaxpr.invars, *(eqn.invars for eqn in jaxpr.eqns))
    )


def in_double(traced: Any) -> Any:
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

    def rule(eqn: JaxprEqn) -> JaxprEqn:
        def as_it_is(given: list) -> list:
            results = apply(traced.jaxpr, eqn, cast(given, Operation(eqn).inputs))
            return cast(results, Operation(wide).outputs)

        def derivative(*zeros: bool) -> Any:
            jaxpr, constants, vanishing = eqn.params[RULE].call_wrapped(*zeros)
            found = in_double(core.ClosedJaxpr(jaxpr, constants))
            return found.jaxpr, found.consts, vanishing

        params = {key: widen(value) for key, value in eqn.params.items()}
        if RULE in params:
            params[RULE] = linear_util.wrap_init(derivative, debug_info=params[RULE].debug_info)
        given, results = (list(map(widen, side)) for side in (eqn.invars, eqn.outvars))
        wide = eqn.replace(invars=given, outvars=results, params=params)
        if eqn.primitive.name in ("bitcast_convert_type", "pure_callback"):
            return computed_by(as_it_is, wide)
        return wide

    return rewritten(traced, is_narrow, rule, widen)


def cast(values: Sequence, like: Sequence) -> list:
    return [jnp.asarray(value, one.dtype) for value, one in zip(values, like, strict=True)]


def whole_power(eqn: JaxprEqn) -> JaxprEqn:
    """`y ** 2` for `y ** 2.0`, and so on, whose third derivative is 0 · y⁻¹: NaN at y = 0."""
    if eqn.primitive.name == "pow" and isinstance(eqn.invars[1], core.Literal):
        base, power = eqn.invars[0], np.asarray(eqn.invars[1].val)
        if not power.shape and power in range(DERIVATIVES):
            whole = {"y": int(power)}
            return eqn.replace(primitive=jax.lax.integer_pow_p, invars=[base], params=whole)
    return eqn


def one_matrix_at_a_time(function: Callable) -> Callable:
    """`function`, to be traced, with a loop in place of each batched call of LAPACK.

    In jaxlib 0.10, LAPACK shares a batch out over the threads that run it, and waits for them. Two
    batches side by side on two cores can then wait for each other for ever. A later `vmap` would
    batch the calls again, so this goes around a whole program.
    """

    def looped(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name not in _LAPACK:
            return eqn

        def each(inputs: Sequence) -> Any:
            if max(one.ndim for one in inputs) > 2:
                return jax.lax.map(each, inputs)
            return eqn.primitive.bind(*inputs, **eqn.params)

        return computed_by(each, eqn)

    @functools.wraps(function)
    def call(*args: object, **named: object) -> Any:
        # The `jit` makes it one equation, which costs nothing to trace a second time.
        whole = jax.jit(lambda: function(*args, **named))
        traced, results = jax.make_jaxpr(whole, return_shape=True)()
        traced = rewritten(traced, lambda graph: graph.uses(*_LAPACK), looped)
        return jax.tree.unflatten(jax.tree.structure(results), Graph.of(traced)())

    return call if on_cpu() else function
