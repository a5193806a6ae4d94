"""Penalties on the parameters. The L1 part of any penalty is found, and gives exact zeros."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Program, stage
from sm_latent._numbers import as_float
from sm_latent.errors import ModelError
from sm_latent.frontends import BoundModel
from sm_latent.model import Params


class L1:
    """The penalty `strength` · Σ|θ| over the parameters in `names`, or over all of them.

    >>> float(L1(0.5, "w")({"w": np.array([1.0, -3.0]), "b": 7.0}))
    2.0
    """

    def __init__(self, strength: float, *names: str) -> None:
        if not 0 <= strength < np.inf:
            raise ModelError(f"The `strength` of L1 must be 0 or more, not {strength!r}.")
        self.strength, self.names = strength, names

    def __call__(self, params: Params) -> Array:
        if unknown := [name for name in self.names if name not in params]:
            raise ModelError(f"L1 names {unknown}, but the parameters are {list(params)}.")
        chosen = jax.tree.leaves([params[name] for name in self.names or params])
        # As an array, a new strength needs no new compilation.
        return (np.full(1, self.strength) * sum(jnp.abs(leaf).sum() for leaf in chosen))[0]

    def __repr__(self) -> str:
        return f"L1({', '.join(map(repr, (self.strength, *self.names)))})"


@dataclass(frozen=True)
class Penalty:
    """A function of θ, split as a smooth part plus `weights` · |θ|."""

    program: Program | None
    weights: np.ndarray

    @classmethod
    def of(
        cls, given: Callable[[Params], Array] | None, bound: BoundModel, theta: np.ndarray
    ) -> "Penalty":
        if given is None:
            return cls(None, np.zeros_like(theta))
        if not callable(given):
            raise ModelError(f"`penalty` must be a function of the parameters, not {given!r}.")

        def value(theta: Array) -> Array:
            result = jnp.asarray(
                given(bound.description.export(bound.space.constrain(theta))), theta.dtype
            )
            if result.size != 1:
                raise ModelError(f"`penalty` must return one number, not the shape {result.shape}.")
            return result.reshape(())

        whole = cls(stage(value, as_float(theta)), np.zeros_like(theta))
        if not np.isfinite(whole.smooth(theta)[0]):
            raise ModelError("`penalty` is not finite at the starting values.")
        # Half the jump of the slope at zero. It stays as the gap closes only at a true kink.
        wide, narrow = (
            (
                whole.smooth(np.where(bound.space.bounded, theta, gap))[1]
                - whole.smooth(np.where(bound.space.bounded, theta, -gap))[1]
            )
            / 2
            for gap in (1e-9, 1e-12)
        )
        return cls(
            whole.program, np.where((narrow > 0) & np.isclose(wide, narrow, 0.01, 0), narrow, 0)
        )

    def __call__(self, theta: Array) -> Array | float:
        return 0.0 if self.program is None else self.program(theta)

    def smooth(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the gradient of the smooth part."""
        if self.program is None:
            return 0.0, np.zeros_like(theta)
        value, gradient = self._first.run(as_float(theta))
        return float(value), gradient.astype(float)

    def expand(self, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray | float]:
        """The whole value, with the gradient and the positive curvature of the smooth part."""
        value, gradient = self.smooth(theta)
        if self.program is None:
            return value, gradient, 0.0
        roots, axes = np.linalg.eigh(np.nan_to_num(self._second.run(as_float(theta)).astype(float)))
        return value + self.weights @ np.abs(theta), gradient, axes * roots.clip(0) @ axes.T

    def steepest(self, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The smallest subgradient, given the gradient of all that is smooth."""
        at_zero = np.sign(gradient) * np.maximum(np.abs(gradient) - self.weights, 0)
        return np.where(theta == 0, at_zero, gradient + self.weights * np.sign(theta))

    def _smooth(self, theta: Array) -> Array:
        return self(theta) - (self.weights * jnp.abs(theta)).sum()

    @cached_property
    def _first(self) -> Program:
        return stage(jax.value_and_grad(self._smooth), as_float(self.weights))

    @cached_property
    def _second(self) -> Program:
        return stage(jax.hessian(self._smooth), as_float(self.weights))
