"""Latents of any shape and support, laid out as two flat vectors: continuous u and discrete h."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import biject_to

from sm_latent._numbers import Numbers
from sm_latent.errors import ModelError
from sm_latent.geometry.support import bounds, elementwise, geometry_of, is_circular
from sm_latent.model.description import Description, Latent, Params


@dataclass(frozen=True)
class Flattened:
    """A description as a function of u and h. Binary latents reach the model as `binary_type`."""

    description: Description
    binary_type: type = float
    covariates: Numbers | None = None

    def given(self, c: Numbers | None) -> "Flattened":
        """The model of a row with the covariates c."""
        return replace(self, covariates=c)

    @property
    def continuous(self) -> dict[str, tuple[int, ...]]:
        """The unconstrained shape of each continuous latent."""
        return {
            name: _free_shape(name, latent)
            for name, latent in self.description.latents.items()
            if not latent.support.is_discrete
        }

    @property
    def discrete(self) -> dict[str, Latent]:
        return {n: one for n, one in self.description.latents.items() if one.support.is_discrete}

    @property
    def blank(self) -> tuple[np.ndarray, np.ndarray]:
        """Some u, which also serves as a bend, and some h."""
        states = sum(latent.size for latent in self.discrete.values())
        return np.ones(len(self.where(is_half_line))), np.zeros(states)

    def natural(self, z: Params) -> Array:
        """The u of these latents, with the logarithm on each half-line. NaN for those left out."""
        parts = [jnp.zeros(0)]
        for name, shape in self.continuous.items():
            support, free = self.description.latents[name].support, jnp.full(shape, jnp.nan)
            if name in z:
                free = z[name] if is_circular(support) else biject_to(support).inv(z[name])
            parts.append(free.ravel())
        return jnp.concatenate(parts)

    def where(self, test: Callable[[Constraint], bool]) -> np.ndarray:
        """Which entries of u have a support that passes `test`."""
        passes = [test(self.description.latents[name].support) for name in self.continuous]
        sizes = np.array([math.prod(shape) for shape in self.continuous.values()], int)
        return np.repeat(np.array(passes, bool), sizes)

    def by_name(self, u: Array) -> Params:
        """Each continuous latent's part of u."""
        return _split(u, self.continuous)

    def trace(
        self, params: Params, x: Array, u: Array, bend: Array, h: Array, key: Array | None = None
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The terms of the log joint, with each change of variables, and the latents' values.

        Any latents that the terms have summed out are drawn with the `key`.
        """
        return self.at(params, x, self.by_name(u), self.by_name(bend), h)

    def at(
        self, params: Params, x: Array, free: Params, bends: Params, h: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The same, from u and the bend `by_name`."""
        states = _split(h, {name: latent.shape for name, latent in self.discrete.items()})
        values, volumes = {}, {}

        def latent(name: str, support: Constraint) -> Array:
            if name in states:
                values[name] = states[name].astype(self.binary_type if is_binary(support) else int)
            else:
                values[name], volumes[name] = _constrain(support, free[name], bends[name])
            return values[name]

        c = row_covariates(self.covariates, len(self.description.covariates))
        terms = self.description.terms(params, x, latent, c)
        for name, volume in volumes.items():
            terms[name] = terms[name] + volume if name in terms else volume
        return terms, values

    def __call__(self, params: Params, x: Array, u: Array, bend: Array, h: Array) -> Array:
        first, *others = self.trace(params, x, u, bend, h)[0].values() or [jnp.zeros(())]
        return sum(others, first).astype(x.dtype)


def row_covariates(c: Numbers | None, width: int) -> Any:
    """c, once it is known to be one row's. Only a model without covariates may go without."""
    if not width:
        return np.zeros(0)
    if c is None or c.shape != (width,):
        raise RuntimeError(f"The model needs `.given(c)` with {width} covariates, and has {c}.")
    return c


def is_binary(support: Constraint) -> bool:
    return isinstance(elementwise(support), type(constraints.boolean))


def is_half_line(support: Constraint) -> bool:
    ends = bounds(support)
    return ends is not None and (ends[0] is None) != (ends[1] is None)


def _free_shape(name: str, latent: Latent) -> tuple[int, ...]:
    if bounds(latent.support) is not None:
        return latent.shape
    try:
        return tuple(biject_to(latent.support).inverse_shape(latent.shape))
    except NotImplementedError as error:
        raise ModelError(
            f"NumPyro has no bijection onto {latent.support}, the support of latent {name!r}. "
            "Write it as a function of a latent with a simpler support."
        ) from error


def _split(vector: Array, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    parts, start = {}, 0
    for name, shape in shapes.items():
        parts[name] = vector[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return parts


def _constrain(support: Constraint, u: Array, bend: Array) -> tuple[Array, Array]:
    """A latent's value and log |dz/du|. The chains choose the `bend` of a half-line."""
    if (ends := bounds(support)) is None:
        transform = biject_to(support)
        z = transform(u)
        return z, transform.log_abs_det_jacobian(u, z).sum()
    geometry = geometry_of(ends[0] is not None, ends[1] is not None, is_circular(support))
    z, log_jacobian = geometry(*ends).constrain(u, bend)
    return z, log_jacobian.sum()
