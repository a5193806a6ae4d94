"""The leapfrog trajectory, for a row's latents and for the whole joint.

It is our own because the joint sampler moves a batch along a tempered path, and needs the value
and gradient at both of its ends afterwards. A library's integrator keeps only their mixture.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Point(NamedTuple):
    """Positions along the last axis, with whatever `extra` their evaluation gave."""

    position: Any
    log_density: Any
    gradient: Any
    extra: Any = None


def trajectory(
    evaluate: Callable[[Array], Point],
    start: Point,
    momentum: Array,
    step_size: Any,
    steps: Any,
    root: Any = None,
) -> tuple[Point, Array]:
    """The end of `steps` leapfrog steps, and the error in energy, which is ∞ if undefined.

    `root`, a square root of the inverse mass matrix, maps momentum to velocity.
    """
    transposed = root.T if root is not None and root.ndim == 2 else root

    def step(_: Array, state: tuple[Point, Array]) -> tuple[Point, Array]:
        old, momentum = state
        momentum += step_size / 2 * stretch(old.gradient, transposed)
        new = evaluate(old.position + step_size * stretch(momentum, root))
        return new, momentum + step_size / 2 * stretch(new.gradient, transposed)

    end, final = jax.lax.fori_loop(0, steps, step, (start, momentum))
    kinetic = ((final - momentum) * (final + momentum)).sum(-1) / 2
    error = start.log_density - end.log_density + kinetic
    return end, jnp.where(jnp.isnan(error), jnp.inf, error)


def stretch(vectors: Any, root: Any) -> Any:
    """root · v for each of `vectors`, where `root` is a matrix, a diagonal or None for neither."""
    if root is None:
        return vectors
    return vectors @ root.T if root.ndim == 2 else vectors * root
