"""A log joint that is a sum of terms in one number each of y = Ax + b, as its trace shows.

Experts, Boltzmann machines, autoencoders and independent noise all have this form. The Hessian in
y is then a diagonal D, which one pass gives, and ∂ᵢ²ℓ = Σⱼ Dⱼ Aⱼᵢ² needs no pass for each column.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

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
_T = TypeVar("_T")


class Mixed:
    """A row as y, which is x itself and then its `mixtures`, and the way back for derivatives."""

    def __init__(self, mixtures: Callable[[Array], Array], x: Array) -> None:
        self._mixtures, self._x = mixtures, x
        mixed, self._pull_back = jax.vjp(mixtures, x)
        self.y = jnp.concatenate([x, mixed])

    def gradient(self, in_y: Array) -> Array:
        own, mixed = jnp.split(in_y, [len(self._x)])
        return own + self._pull_back(mixed)[0]

    def curvature(self, in_y: Array, directions: Array | None = None) -> Array:
        """Second derivatives along the axes or `directions`, from a diagonal Hessian in y.

        `vmap` shares the slopes between rows, unless they depend on the row.
        """
        own, mixed = jnp.split(in_y, [len(self._x)])
        if directions is not None:
            return directions**2 @ own + self._slopes(directions) ** 2 @ mixed
        if not len(mixed):
            return own
        return own + mixed @ self._slopes(jnp.eye(len(own))).T ** 2

    def total_curvature(self, in_y: Array, weights: Array) -> Array:
        """Σ wᵢcᵢ. Rows that share their weights share its one matrix product too."""
        slopes = self._slopes(jnp.eye(len(weights)))
        return (in_y * jnp.append(weights, weights @ slopes**2)).sum()

    def _slopes(self, directions: Array) -> Array:
        return jax.vmap(lambda v: jax.jvp(self._mixtures, (self._x,), (v,))[1])(directions)


@dataclass(frozen=True)
class Split:
    """`inner` gives the mixtures of x, and `outer` gives ℓ from those. Both take all the inputs."""

    inner: Graph
    outer: Graph

    def mix(self, inputs: list[Array]) -> Mixed:
        def mixtures(x: Array) -> Array:
            return jnp.concatenate([x[:0], *map(jnp.ravel, self.inner(*_with(inputs, _X, x)))])

        return Mixed(mixtures, inputs[_X])

    def log_joint(self, inputs: list[Array], y: Array) -> Array:
        x, *mixed = jnp.split(y, np.cumsum(self._sizes)[:-1])
        shaped = (one.reshape(to.shape) for one, to in zip(mixed, self.inner.shapes, strict=True))
        return self.outer(*shaped, *_with(inputs, _X, x))[0]

    def curvature(self, inputs: list[Array]) -> Array:
        """∂ᵢ²ℓ for each column."""
        mixed = self.mix(inputs)
        return mixed.curvature(diagonal_hessian(functools.partial(self.log_joint, inputs), mixed.y))

    @functools.cached_property
    def paired(self) -> int | None:
        """The place in y from which each entry has one latent to itself, if ℓ is a sum of pairs."""
        if self.inner.needs(_U) or self.inner.needs(_BEND):
            return None
        latents, starts = self.inner.inputs[_U].size, np.cumsum([0, *self._sizes])
        fitting = (int(at) for at, n in zip(starts, self._sizes, strict=False) if n == latents)
        return next((at for at in fitting if self._additive(at + np.arange(latents))), None)

    @property
    def _sizes(self) -> list[int]:
        return [one.size for one in (self.inner.inputs[_X], *self.inner.shapes)]

    def _additive(self, partners: np.ndarray | None = None) -> bool:
        """Whether no term holds two entries of y, or with `partners`, a latent beside another's."""
        size, shapes = sum(self._sizes), self.inner.inputs
        labels = np.append(np.arange(size), np.zeros(0, int) if partners is None else partners)

        def log_joint(v: Array, inputs: list[Array]) -> Array:
            inputs = inputs if partners is None else _with(inputs, _U, v[size:])
            return self.log_joint(inputs, v[:size])

        return is_additive(log_joint, np.zeros(len(labels)), labels, shapes)


def diagonal_hessian(function: Callable[[Array], Array], y: Array) -> Array:
    """The Hessian of a sum of terms in one entry each."""
    return jax.jvp(jax.grad(function), (y,), (jnp.ones_like(y),))[1]


@by_code
def split_of(program: Program) -> Split | None:
    """The split of ℓ(params, x, u, bend, c), if it has one."""
    graph = program.graph.opened()
    split = Split(*graph.cut(_mixtures(graph)))
    return split if split._additive() else None


class _Known(NamedTuple):
    """What a value depends on: the operations that last mixed x on the way to it, or None for x."""

    sources: tuple[Operation | None, ...] = ()
    affine: bool = True
    latent: bool = False  # Whether it depends on u too.


def _mixtures(graph: Graph) -> list[Operation]:
    """The operations that mix the entries of x linearly, and whose results are then bent."""
    bent: dict[Operation | None, None] = {}

    def through(operation: Operation, inputs: list[_Known]) -> list[_Known]:
        moving = [place for place, one in enumerate(inputs) if one.sources]
        sources = tuple(dict.fromkeys(source for one in inputs for source in one.sources))
        latent = any(one.latent for one in inputs)
        # A mixture that a latent multiplies is kept apart too, as the two may form a pair.
        gated = operation.name == "mul" and any(sources) and any(map(_is_latent, inputs))
        linear = _is_linear(operation, moving) and not gated
        if not moving or not any(one.dtype.kind in "fc" for one in operation.outputs):
            known = _Known()
        elif not (linear and all(one.affine for one in inputs)):
            bent.update(dict.fromkeys(() if linear else sources))
            known = _Known(sources, affine=False)
        elif len(moving) == 1 and operation.name in _CELLWISE:
            known = _Known(sources)
        else:
            known = _Known((operation,))
        return [known._replace(latent=latent)] * len(operation.outputs)

    inputs = _with(
        _with([_Known()] * len(graph.inputs), _X, _Known((None,))), _U, _Known(latent=True)
    )
    graph.propagate(inputs, through, lambda _: _Known())
    return [source for source in bent if source]


def _is_latent(known: _Known) -> bool:
    return known.latent and not known.sources


def _is_linear(operation: Operation, moving: list[int]) -> bool:
    name = operation.name
    if (name in _PRODUCTS and len(moving) > 1) or _DIVISORS.get(name) in moving:
        return False
    return name in _CELLWISE or name in _MIXING


def _with(values: list[_T], place: int, value: _T) -> list[_T]:
    return [*values[:place], value, *values[place + 1 :]]
