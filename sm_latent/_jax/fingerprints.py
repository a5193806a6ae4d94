"""What makes two traces the same code, so that one compilation serves both."""

import hashlib
import uuid
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Atom
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn

from sm_latent._jax.graphs import Graph
from sm_latent._jax.rewriting import DERIVATIVES, RULE

_TAKEN = WeakKeyDictionary[Jaxpr, dict[int, bytes]]()  # A jitted function recurs in many traces.


def fingerprint(jaxpr: Jaxpr, derivatives: int = DERIVATIVES) -> bytes:
    """Equal for two traces that compute the same values and this many derivatives."""
    if derivatives not in (taken := _TAKEN.setdefault(jaxpr, {})):
        taken[derivatives] = hashlib.sha256(repr(_listing(jaxpr, derivatives)).encode()).digest()
    return taken[derivatives]


def _listing(jaxpr: Jaxpr, derivatives: int) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(var: Atom) -> Hashable:
        if isinstance(var, core.Literal):
            return _summarise(np.asarray(var.val), 0)
        return numbers.setdefault(var, len(numbers)), str(var.aval)

    def settings(eqn: JaxprEqn) -> Hashable:
        if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
            return _summarise(eqn.params, derivatives)
        body = _summarise(eqn.params["call_jaxpr"], 0)
        graph = Graph.of(eqn.params["call_jaxpr"])
        if graph.is_ours:  # Our own rules never change, and tracing them takes long.
            return body, graph.jaxpr.debug_info.func_src_info
        return body, derivatives and _derivative_rule(eqn, derivatives - 1)

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (eqn.primitive.name, *map(name, [*eqn.invars, *eqn.outvars]), settings(eqn))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(name, jaxpr.outvars))


def _derivative_rule(eqn: JaxprEqn, derivatives: int) -> Hashable:
    """The fingerprint of a custom derivative, which is a Python function until it is traced."""
    try:
        zeros = [False] * (len(eqn.invars) - eqn.params["num_consts"])
        return _summarise(eqn.params[RULE].call_wrapped(*zeros), derivatives)
    except Exception:  # It is for reverse mode, or may never be needed. Such code is not reused.
        return uuid.uuid4()


def _summarise(value: Any, derivatives: int) -> Hashable:
    """An operation's setting, in a form that is equal between two traces of the same code."""
    if hasattr(value, "eqns"):
        graph = Graph.of(value)
        return fingerprint(graph.jaxpr, derivatives), _summarise(graph.constants, 0)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return str(value.dtype), _summarise(jax.random.key_data(value), 0)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return str(array.dtype), array.shape, array.tobytes()
    if isinstance(value, dict):
        return tuple((key, _summarise(value[key], derivatives)) for key in sorted(value))
    if isinstance(value, tuple | list):
        return tuple(_summarise(one, derivatives) for one in value)
    if hasattr(value, "callback_func"):  # Compiled code holds it, so its id stays its own.
        return id(value.callback_func), repr(value.in_tree)
    is_function = callable(value) or hasattr(value, "call_wrapped")
    return id(value) if is_function and not isinstance(value, jax.sharding.Mesh) else repr(value)
