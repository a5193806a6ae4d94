"""Where a formula singles out some values, as `y == 180`, `(y > a) & (y < b)` or a mixture does.

Such a spike or window may lie between all the nodes of a rule, and leave no trace in the formula's
values there. But the difference of a comparison's two sides shows where it is.
"""

import jax.numpy as jnp
from jax import Array

from sm_latent._jax import Program
from sm_latent._jax.graphs import Operation, apply

_ROUNDING = 64  # Places that are fewer roundings apart than this are one.


def differences(program: Program, value: Array, whole: bool, jumps: bool = False) -> Array:
    """That of each comparison which `value` enters, along a new last axis.

    Unless only `jumps` are wanted, a maximum is one too, such as that inside `logaddexp`.
    """
    names = ["lt", "le", "gt", "ge", *["eq", "ne"] * whole, *["max", "min"] * (not jumps)]
    found, graph = [jnp.zeros((*value.shape, 0))], program.graph

    def constant(one: Array) -> tuple[Array, bool]:
        """Each array goes with whether `value` has entered it."""
        return one, False

    def rule(operation: Operation, given: list) -> list:
        if operation.name == "jit" or (operation.is_call and not jumps):
            return operation.bodies[0].propagate(given, rule, constant)
        inputs, entered = [one for one, _ in given], any(flag for _, flag in given)
        if entered and operation.name in names and not operation.outputs[0].size % value.size:
            left, right = (jnp.asarray(one, value.dtype) for one in inputs)
            found.append((left - right).reshape(*value.shape, -1))
        return [(one, entered) for one in apply(graph.jaxpr, operation.eqn, inputs)]

    graph.propagate([*map(constant, program.constants), (value, True)], rule, constant)
    return jnp.concatenate(found, -1)


def hides_values(nodes: Array, differences: Array, whole: bool) -> Array:
    """Whether a panel has values that its nodes cannot stand for. The axes are those of `Panels`.

    Among whole numbers, that is so if any difference may vanish in it. Otherwise it takes two such
    places between neighbouring nodes, as a single jump shows in the formula's values.
    """
    gaps, before, after = (
        jnp.diff(nodes, axis=1)[..., None],
        differences[:, :-1],
        differences[:, 1:],
    )
    slopes = (after - before) / gaps
    unknown = jnp.full_like(slopes[:, :1], jnp.inf)
    left, right = (
        gaps * jnp.concatenate(parts, 1)
        for parts in ([unknown, slopes[:, :-1]], [slopes[:, 1:], unknown])
    )
    # Zeros, as shares of a gap: by its own secant, or else by those of the gaps on either side.
    crossed, own = jnp.sign(before) != jnp.sign(after), before / (before - after)
    beside = -before / left, 1 - after / right
    zeros = jnp.concatenate([jnp.where(crossed, own, one) for one in beside], -1)
    if whole:
        hidden = ((zeros > 0) & (zeros < 1)).any(-1) | (crossed & jnp.isfinite(own)).any(-1)
    else:
        inside = (zeros >= 0) & (zeros <= 1)
        apart = zeros.max(-1, where=inside, initial=0) - zeros.min(-1, where=inside, initial=1)
        blur = _ROUNDING * jnp.finfo(nodes.dtype).eps * (abs(nodes[:, 1:]) + abs(nodes[:, :-1]))
        hidden = apart * abs(gaps[..., 0]) > blur
    return hidden.any(1, keepdims=True)
