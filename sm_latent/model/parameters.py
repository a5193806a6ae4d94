"""Parameters as users write them, and as one unconstrained vector."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import biject_to
from pandas.api.types import is_list_like

from sm_latent._jax import Program, stage
from sm_latent._numbers import Numbers, as_float
from sm_latent._types import Shape
from sm_latent.errors import ModelError
from sm_latent.geometry.support import bounds, is_real
from sm_latent.model.description import Description, Params

_Tree = TypeVar("_Tree")
_FAR = 5  # A free value at which any map that has an edge is close to it.


def in_double(params: Mapping[str, Any]) -> Params:
    """Parameters as NumPy arrays of doubles. A list of numbers is one array, not a container."""

    def is_numbers(node: object) -> bool:
        if not (isinstance(node, list | tuple) and node):  # A layer may have no weights.
            return False
        return all(np.isscalar(n) or is_numbers(n) for n in node)

    return jax.tree.map(lambda leaf: np.array(leaf, np.float64), params, is_leaf=is_numbers)


def flatten(tree: object) -> np.ndarray:
    """Every entry of a pytree of arrays, in the order of `entry_names`."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)] or [np.zeros(0)])


def unflatten(vector: Numbers, like: _Tree) -> _Tree:
    """The inverse of `flatten`, for NumPy or JAX vectors."""
    leaves, structure = jax.tree.flatten(like)
    ends = itertools.accumulate(leaf.size for leaf in leaves)
    parts = (
        vector[end - leaf.size : end].reshape(leaf.shape)
        for leaf, end in zip(leaves, ends, strict=True)
    )
    return jax.tree.unflatten(structure, parts)


def named_leaves(params: Params) -> dict[str, np.ndarray]:
    """Each array under its path, such as `net.layers.0`."""
    named: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(params):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        while name in named:
            name += "'"
        named[name] = np.asarray(leaf, np.float64)
    return named


def entry_names(params: Params, labels: Mapping[str, Any] | None = None) -> list[str]:
    """A name such as `W[0, 1]` for each entry, or `W[age, size]` with `labels` for its axes."""
    shapes = [
        (jax.tree_util.keystr(path, simple=True, separator="."), leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(params)
    ]
    labels, names = {} if labels is None else labels, [name for name, _ in shapes]
    if not isinstance(labels, Mapping) or not set(labels) <= set(names):
        found = list(labels) if isinstance(labels, Mapping) else labels
        raise ModelError(f"`labels` must be a dict with keys among {names}, not {found!r}.")
    return [
        name + (f"[{', '.join(map(str, index))}]" if index else "")
        for name, shape in shapes
        for index in itertools.product(*axis_labels(name, shape, labels.get(name)))
    ]


def axis_labels(name: str, shape: Shape, given: Any) -> list[list]:
    """From a list of labels or None for each axis, or from one of these for all axes."""
    several = is_list_like(given) and all(one is None or is_list_like(one) for one in given)
    axes = list(given) if several else [given] * max(len(shape), given is not None)
    if len(axes) == len(shape) and all(one is None or is_list_like(one) for one in axes):
        found = [
            list(range(size) if one is None else map(str, one))
            for one, size in zip(axes, shape, strict=True)
        ]
        if all(len(one) == len(set(one)) == size for one, size in zip(found, shape, strict=True)):
            return found
    raise ModelError(
        f"`labels` does not fit {name!r}, whose shape is {shape}. Give each axis None or a list "
        "with a different label for each place, or give one list for all axes."
    )


def override(params: Params, given: Mapping[str, Any], argument: str) -> Params:
    """`params` with the `given` values, once their names and shapes are known to match."""
    if not isinstance(given, Mapping):
        raise ModelError(f"`{argument}` must be a dict with keys among {list(params)}.")
    if unknown := [name for name in given if name not in params]:
        raise ModelError(f"`{argument}` has {unknown}, but the parameters are {list(params)}.")
    values = in_double(dict(given))
    for name, value in values.items():
        found, needed = (jax.tree.map(np.shape, one) for one in (value, params[name]))
        if found != needed:
            raise ModelError(f"`{argument}` gives {name!r} the shape {found}, not {needed}.")
    return params | values


@dataclass(frozen=True)
class Space:
    """The bijection between a dict of constrained parameters and a free vector θ."""

    constraints: Mapping[str, Constraint]
    free_shapes: Params  # The free values as a dict, with shapes in place of arrays.
    constrain: Program
    unconstrain: Program  # From the stated values to the free ones, as a dict.
    to_stated: Callable[[Params], Params]

    @classmethod
    def of(
        cls,
        params: Params,
        given: Mapping[str, Constraint],
        coordinates: tuple = Description.coordinates,
    ) -> "Space":
        """The constraints apply to the *stated* values, which are those in the `coordinates`."""
        to_stated, from_stated = coordinates
        bounded = {name: one for name, one in given.items() if not is_real(one)}
        for name, constraint in bounded.items():
            if getattr(constraint, "is_discrete", True):
                raise ModelError(f"Parameter {name!r} needs a continuous NumPyro constraint.")
        stated = as_float(to_stated(params))
        unconstrain = stage(lambda p: _convert(p, bounded, lambda t: t.inv), stated)
        shapes = unconstrain.shapes
        size = sum(leaf.size for leaf in jax.tree.leaves(shapes))

        def constrain(theta: jax.Array) -> Params:
            return from_stated(_convert(unflatten(theta, shapes), bounded, lambda t: t))

        return cls(bounded, shapes, stage(constrain, np.zeros(size)), unconstrain, to_stated)

    def stated(self, theta: jax.Array) -> Params:
        return _convert(unflatten(theta, self.free_shapes), self.constraints, lambda t: t)

    def log_volume(self, theta: jax.Array) -> jax.Array:
        """The log Jacobian of `stated`."""
        free = {name: unflatten(theta, self.free_shapes)[name] for name in self.constraints}
        each = _convert(free, self.constraints, lambda t: lambda v: t.log_abs_det_jacobian(v, t(v)))
        return sum(map(jnp.sum, jax.tree.leaves(each)), jnp.zeros(()))

    @property
    def owners(self) -> np.ndarray:
        """The name of the parameter to which each entry of θ belongs."""
        names = sorted(self.free_shapes)
        sizes = [sum(leaf.size for leaf in jax.tree.leaves(self.free_shapes[n])) for n in names]
        return np.repeat(np.array(names, object), sizes)

    @cached_property
    def bounded(self) -> np.ndarray:
        """Which entries of θ approach an edge as they go to infinity, as a logarithm does.

        Some entries of a constrained matrix do not, such as those below a Cholesky diagonal.
        """
        owners = self.owners
        bounded = np.isin(owners, list(self.constraints))
        matrices = [
            name
            for name, one in self.constraints.items()
            if bounds(one) is None and one is not constraints.corr_cholesky  # That has only tanh.
        ]
        for entry in np.flatnonzero(np.isin(owners, matrices)):
            axis = np.arange(len(owners)) == entry
            # How far the parameter moves in one step, far to each side and in the middle.
            low, middle, high = (
                math.dist(*(flatten(self.params(end * axis)) for end in (at, at + 1)))
                for at in (-_FAR - 1, 0, _FAR)
            )
            bounded[entry] = min(low, high) < middle / 10
        return bounded

    def params(self, theta: np.ndarray) -> Params:
        return in_double(self.constrain.run_small(as_float(theta)))

    def free(self, params: Params) -> np.ndarray:
        """θ for `params`, which must lie strictly inside their constraints."""
        free = back = params = self.to_stated(params)
        if self.constraints:
            free = self.unconstrain.run_small(as_float(params))
            back = self.to_stated(self.params(flatten(free)))
        for name in params:
            given, constraint = flatten(params[name]), self.constraints.get(name, constraints.real)
            ends = [getattr(constraint, end, np.nan) for end in ("lower_bound", "upper_bound")]
            inside = (
                all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(free[name]))
                and np.allclose(flatten(back[name]), given, rtol=1e-3, atol=1e-4 * abs(given).max())
                and not any(
                    np.any(leaf == end) for leaf in jax.tree.leaves(params[name]) for end in ends
                )
            )
            if not inside:
                raise ModelError(
                    f"Parameter {name!r} is {params[name]}, which is on or beyond the edge of its "
                    f"constraint, {constraint}. Give it a finite value strictly inside."
                )
        return flatten(free).astype(np.float64)


def _convert(params: Params, bounded: Mapping[str, Constraint], way: Callable) -> Params:
    converted = dict(params)
    for name, constraint in bounded.items():
        try:
            transform = way(biject_to(constraint))
        except NotImplementedError:
            raise ModelError(
                f"NumPyro has no bijection onto {constraint}, in which parameter {name!r} lies. "
                "Write it as a function of a parameter with a simpler support."
            ) from None
        converted[name] = jax.tree.map(transform, jax.tree.map(jnp.asarray, params[name]))
    return converted
