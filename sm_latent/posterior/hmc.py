"""The leapfrog trajectory, for a row's chains and for the annealer.

It is our own because the annealer moves along a tempered path, and needs the densities of both of
its ends afterwards. A library's integrator keeps only their mixture.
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
    step_size: Array,
    steps: Array | int,
    root: Array | None = None,
) -> tuple[Point, Array]:
    """The end of `steps` leapfrog steps, and the error in energy, which is ∞ if undefined.

    `root`, a square root of the inverse mass matrix, maps momentum to velocity.
    """

    def kick(point: Point) -> Array:
        return step_size / 2 * (point.gradient if root is None else point.gradient @ root)

    def step(_: Array, state: tuple[Point, Array]) -> tuple[Point, Array]:
        old, momentum = state
        momentum += kick(old)
        new = evaluate(old.position + step_size * (momentum if root is None else momentum @ root.T))
        return new, momentum + kick(new)

    end, final = jax.lax.fori_loop(0, steps, step, (start, momentum))
    kinetic = ((final - momentum) * (final + momentum)).sum(-1) / 2
    error = start.log_density - end.log_density + kinetic
    return end, jnp.where(jnp.isnan(error), jnp.inf, error)
