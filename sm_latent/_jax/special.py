"""Derivatives that JAX lacks, or gives as NaN where a model has a plain answer.

Truncated and censored distributions need those of the incomplete gamma and beta functions in their
shapes. A dose, an exposure or a chance of exactly 0 needs those of powers and of x log y at zero.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from sm_latent._jax.graphs import Graph, Operation, apply
from sm_latent._jax.rewriting import computed_by, rewritten

# For each function, the argument that has a pole, and where.
_POLES = {"pow": (0, 0.0), "xlogy": (1, 0.0), "xlog1py": (1, -1.0)}
_INCOMPLETE = "igamma", "igammac", "regularized_incomplete_beta"


def with_all_derivatives(traced: Any) -> Any:
    """The same jaxpr, with a rule of ours for each such function that has none yet."""
    return rewritten(traced, _lacks_rules, partial(_with_rule, traced.jaxpr))


def _lacks_rules(graph: Graph) -> bool:
    mended = graph.is_ours and graph.name == "mended"
    own = [] if mended else map(Operation, graph.jaxpr.eqns)
    return any(
        _name(one) in (*_POLES, *_INCOMPLETE) or any(map(_lacks_rules, one.bodies)) for one in own
    )


def _with_rule(jaxpr: Jaxpr, eqn: JaxprEqn) -> JaxprEqn:
    if (name := _name(Operation(eqn))) in _POLES:
        function = _still_at(*_POLES[name], lambda *given: apply(jaxpr, eqn, given)[0])
        return computed_by(lambda given: function(*given), eqn)
    if name in _INCOMPLETE:
        return computed_by(
            lambda given: _differenced(eqn.primitive)(*jnp.broadcast_arrays(*given)), eqn
        )
    return eqn


def _name(operation: Operation) -> str:
    custom = operation.name == "custom_jvp_call" and operation.bodies[0].is_from_jax
    return operation.bodies[0].name if custom else operation.name


def _still_at(place: int, pole: float, plain: Callable[..., Array]) -> Callable[..., Array]:
    """An argument that lies exactly at its pole is held there by the data, and has no slope."""

    @jax.custom_jvp
    def mended(*given: Array) -> Array:
        return plain(*given)

    def aside(*given: Array) -> Array:
        # NumPyro keeps a chance of 0 at the least float.
        at = jnp.abs(given[place] - pole) <= jnp.finfo(given[place].dtype).tiny
        moved = [*given[:place], jnp.where(at, pole + 1, given[place]), *given[place + 1 :]]
        return jnp.where(at, 0, plain(*moved))

    def rule(given: tuple, tangents: tuple) -> tuple[Array, Array]:
        moving = [not isinstance(one, SymbolicZero) for one in tangents]

        def of(*own: Array) -> Array:
            rest = iter(own)
            return aside(
                *(next(rest) if moves else one for one, moves in zip(given, moving, strict=True))
            )

        change = jax.jvp(of, [*compress(given, moving)], [*compress(tangents, moving)])[1]
        return mended(*given), change

    mended.defjvp(rule, symbolic_zeros=True)
    return mended


def _differenced(primitive: Primitive) -> Callable[..., Array]:
    """Its slope in the last argument is a density, and the others get central differences."""

    @jax.custom_jvp
    def mended(*given: Array) -> Array:
        return primitive.bind(*given)

    def rule(given: tuple, tangents: tuple) -> tuple[Array, Array]:
        (*shapes, x), value = given, mended(*given)
        change = jnp.zeros_like(value)
        # Second differences at this share of a shape keep half the digits.
        share = float(jnp.finfo(value.dtype).eps) ** 0.25
        for place, shape in enumerate(shapes):
            if not isinstance(tangents[place], SymbolicZero):
                step = share * jax.lax.stop_gradient(jnp.minimum(shape, jnp.sqrt(shape)))
                sides = [jnp.stack([one, one]) for one in given]
                sides[place] += jnp.stack([-step, step])
                low, high = mended(*sides)
                change += (high - low) / (2 * step) * tangents[place]
        if not isinstance(tangents[-1], SymbolicZero):
            change += _density(primitive.name, shapes, x) * tangents[-1]
        return value, change

    mended.defjvp(rule, symbolic_zeros=True)
    return mended


def _density(name: str, shapes: list[Array], x: Array) -> Array:
    if name == "regularized_incomplete_beta":
        return jax.scipy.stats.beta.pdf(x, *shapes)
    return jax.scipy.stats.gamma.pdf(x, *shapes) * (1 if name == "igamma" else -1)
