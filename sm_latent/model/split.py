"""A log joint that is a sum of terms in one number each of y = Ax + b, as its trace shows.

Experts, Boltzmann machines, autoencoders and independent noise all have this form. The Hessian in
y is then a diagonal D, which one pass gives, and ∂ᵢ²ℓ = Σⱼ Dⱼ Aⱼᵢ² needs no pass for each column.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Graph, Operation, Program, by_code
from sm_latent.model.interactions import LINEAR, MOVES, SUMS, is_additive

# The place of x among a joint's inputs, from the end: (…, x, u, bend, c).
_X, _U, _BEND = -4, -3, -2
# Operations that are linear in one input: entry by entry, or mixing the entries.
_CELLWISE = {*MOVES, *SUMS, "convert_element_type", "div", "mul", "select_n"}
_MIXING = {*LINEAR, "conv_general_dilated", "dot_general", "reduce_sum", "triangular_solve"}
_PRODUCTS = {"conv_general_dilated", "dot_general", "mul"}
_DIVISORS = {"div": 1, "triangular_solve": 0}


@dataclass(frozen=True)
class Split:
    """`inner` gives the mixtures of x, and `outer` gives ℓ from those. Both take all the inputs.

    y is x itself and then its mixtures, as one flat vector.
    """

    inner: Graph
    outer: Graph

    def log_joint(self, inputs: list[Array], y: Array) -> Array:
        x, *mixed = jnp.split(y, np.cumsum(self._sizes)[:-1])
        shaped = (one.reshape(to.shape) for one, to in zip(mixed, self.inner.shapes, strict=True))
        return self.outer(*shaped, *_with(inputs, _X, x))[0]

    @functools.cached_property
    def paired(self) -> int | None:
        """The place in y from which each entry has one latent to itself, if ℓ is a sum of pairs."""
        if self.inner.needs(_U) or self.inner.needs(_BEND):
            return None
        latents, start = self.inner.inputs[_U].size, 0
        for size in self._sizes:
            if size == latents and self.additive(start + np.arange(size)):
                return start
            start += size
        return None

    @property
    def _sizes(self) -> list[int]:
        return [one.size for one in (self.inner.inputs[_X], *self.inner.shapes)]

    def additive(self, partners: np.ndarray) -> bool:
        """Whether no term holds two entries of y, where each latent counts as its partner there.

        A latent whose partner is -1 may be in any term.
        """
        size = sum(self._sizes)
        labels = np.append(np.arange(size), partners)

        def log_joint(v: Array, inputs: list[Array]) -> Array:
            return self.log_joint(_with(inputs, _U, v[size:]), v[:size])

        return is_additive(log_joint, np.zeros(len(labels)), labels, self.inner.inputs)


class Mixed:
    """A split joint at one row: the row as `y`, and the way back from derivatives in y to x."""

    def __init__(self, split: Split, inputs: list[Array]) -> None:
        def mixtures(x: Array) -> Array:
            return jnp.concatenate([x[:0], *map(jnp.ravel, split.inner(*_with(inputs, _X, x)))])

        self._split, self._inputs, self._mixtures, self._x = split, inputs, mixtures, inputs[_X]
        mixed, self._pull_back = jax.vjp(mixtures, self._x)
        self.y = jnp.concatenate([self._x, mixed])

    def log_joint(self, y: Array, u: Array, bend: Array) -> Array:
        return self._split.log_joint(_with(_with(self._inputs, _U, u), _BEND, bend), y)

    def gradient(self, in_y: Array) -> Array:
        own, mixed = jnp.split(in_y, [len(self._x)])
        return own + self._pull_back(mixed)[0]

    def curvature(self, in_y: Array, directions: Array | None = None) -> Array:
        """Second derivatives along the axes or `directions`, from a diagonal Hessian in y.

        `vmap` shares A between rows, unless it depends on the row.
        """
        own, mixed = jnp.split(in_y, [len(self._x)])
        if directions is None:
            directions = jnp.eye(len(own))
        else:
            own = directions**2 @ own
        rates = jax.vmap(lambda v: jax.jvp(self._mixtures, (self._x,), (v,))[1])(directions)
        return own + mixed @ rates.T**2


def diagonal_hessian(function: Callable[[Array], Array], y: Array) -> Array:
    """The Hessian of a sum of terms in one entry each."""
    return jax.jvp(jax.grad(function), (y,), (jnp.ones_like(y),))[1]


@by_code
def split_of(program: Program) -> Split | None:
    """The split of ℓ(params, x, u, bend, c), if it has one."""
    graph = program.graph.opened()
    mixtures = _mixtures(graph)
    if any(one.dtype.kind == "c" for operation in mixtures for one in operation.outputs):
        return None
    split = Split(*graph.cut(mixtures))
    return split if split.additive(np.full(graph.inputs[_U].size, -1)) else None


class _Known(NamedTuple):
    """What a value depends on: the operations that last mixed x on the way to it, or None for x."""

    sources: tuple[Operation | None, ...] = ()
    affine: bool = True
    latent: bool = False  # Whether it depends on u too.


def _mixtures(graph: Graph) -> list[Operation]:
    """The operations that mix the entries of x linearly, just before a step that is not linear."""
    found: dict[Operation | None, None] = {}

    def through(operation: Operation, inputs: list[_Known]) -> list[_Known]:
        moving = [place for place, one in enumerate(inputs) if one.sources]
        sources = tuple(dict.fromkeys(source for one in inputs for source in one.sources))
        latent = any(one.latent for one in inputs)
        # A mixture that a latent multiplies is kept apart too, as the two may form a pair.
        has_latent = any(one.latent and not one.sources for one in inputs)
        gated = operation.name == "mul" and any(sources) and has_latent
        linear = _is_linear(operation, moving) and not gated
        if not moving or not any(one.dtype.kind in "fc" for one in operation.outputs):
            known = _Known()
        elif not (linear and all(one.affine for one in inputs)):
            found.update(dict.fromkeys(() if linear else sources))
            known = _Known(sources, affine=False)
        elif len(moving) == 1 and operation.name in _CELLWISE:
            known = _Known(sources)
        else:
            known = _Known((operation,))
        return [known._replace(latent=latent)] * len(operation.outputs)

    inputs = [_Known()] * len(graph.inputs)
    inputs[_X], inputs[_U] = _Known((None,)), _Known(latent=True)
    graph.propagate(inputs, through, lambda _: _Known())
    return [source for source in found if source]


def _is_linear(operation: Operation, moving: list[int]) -> bool:
    """Whether it is linear in the inputs at the places `moving`, taken together."""
    name = operation.name
    if (name in _PRODUCTS and len(moving) > 1) or _DIVISORS.get(name) in moving:
        return False
    return name in _CELLWISE or name in _MIXING


def _with(values: list[Array], place: int, value: Array) -> list[Array]:
    return [*values[:place], value, *values[place + 1 :]]
