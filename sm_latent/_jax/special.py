"""Derivatives that JAX lacks: those of the incomplete gamma and beta functions in their shapes.

Truncated and censored Gamma, Beta and Student distributions need them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive

from sm_latent._jax.graphs import INCOMPLETE
from sm_latent._jax.rewriting import computed_by


def with_all_derivatives(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name not in INCOMPLETE:
        return eqn
    function = _differenced(eqn.primitive)
    return computed_by(lambda given: function(*jnp.broadcast_arrays(*given)), eqn)


def _differenced(primitive: Primitive) -> Callable[..., Array]:
    """Its slope in the last argument is a density, and the others get central differences."""

    @jax.custom_jvp
    def function(*given: Array) -> Array:
        return primitive.bind(*given)

    def rule(given: tuple, tangents: tuple) -> tuple[Array, Array]:
        (*shapes, x), value = given, function(*given)
        change = jnp.zeros_like(value)
        # Second differences at this share of a shape keep half the digits.
        share = float(jnp.finfo(value.dtype).eps) ** 0.25
        for place, shape in enumerate(shapes):
            if not isinstance(tangents[place], jax.custom_derivatives.SymbolicZero):
                step = share * jax.lax.stop_gradient(jnp.minimum(shape, jnp.sqrt(shape)))
                sides = [jnp.stack([one, one]) for one in given]
                sides[place] += jnp.stack([-step, step])
                low, high = function(*sides)
                change += (high - low) / (2 * step) * tangents[place]
        if not isinstance(tangents[-1], jax.custom_derivatives.SymbolicZero):
            change += _density(primitive.name, shapes, x) * tangents[-1]
        return value, change

    function.defjvp(rule, symbolic_zeros=True)
    return function


def _density(name: str, shapes: list[Array], x: Array) -> Array:
    if name == "regularized_incomplete_beta":
        return jax.scipy.stats.beta.pdf(x, *shapes)
    return jax.scipy.stats.gamma.pdf(x, *shapes) * (1 if name == "igamma" else -1)
