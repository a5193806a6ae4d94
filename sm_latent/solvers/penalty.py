"""Penalties on the parameters. The L1 part of any penalty is found, and gives exact zeros."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import Dependence, dependence
from sm_latent._jax import Program, stage
from sm_latent._linear import root_of
from sm_latent._numbers import Numbers, as_float
from sm_latent.errors import ModelError
from sm_latent.estimating import Products, Stats
from sm_latent.frontends import BoundModel
from sm_latent.model import Params

# A jump in the slope is measured across this gap, and across one that is so many times wider.
_GAP, _WIDER = 1e-12, 100
# How far from the start a kink is sought. Constrained entries are like logarithms.
_REACH, _LOG_REACH = 1e6, 10
_HALVINGS = 72  # These take that distance down to the rounding of a double.


class L1:
    """The penalty `strength` · Σ|θ| over the parameters in `names`, or over all of them.

    Args:
        strength: The weight of the penalty beside the mean objective, 0 or more.
        *names: The parameters that it applies to.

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
    """A function of θ, split as a smooth part plus `weights` · |θ - `kinks`|."""

    program: Program | None
    weights: np.ndarray
    kinks: np.ndarray | float = 0.0

    @classmethod
    def of(
        cls,
        given: Callable[[Params], Array] | None,
        bound: BoundModel,
        theta: np.ndarray,
        rows: int,
    ) -> "Penalty":
        """The one that is `given`, or else each of so many `rows`' share of the priors."""
        if given is None and not bound.prior:
            return cls(None, np.zeros_like(theta))
        if not (given is None or callable(given)):
            raise ModelError(f"`penalty` must be a function of the parameters, not {given!r}.")

        def value(theta: Array) -> Array:
            if given is None:  # As an array, another number of rows needs no new compilation.
                return (bound.log_prior(theta) / np.full(1, -rows, theta.dtype))[0]
            result = jnp.asarray(
                given(bound.description.export(bound.space.constrain(theta))), theta.dtype
            )
            if result.size != 1:
                raise ModelError(f"`penalty` must return one number, not the shape {result.shape}.")
            return result.reshape(())

        whole = cls(stage(value, as_float(theta)), np.zeros_like(theta))
        if not np.isfinite(whole.smooth(theta)[0]):
            what = "`penalty`" if given else "A prior's log density"
            raise ModelError(f"{what} is not finite at the starting values.")
        if dependence(whole, as_float(theta), on=(0,)) < Dependence.UNKNOWN:
            return whole
        with np.errstate(all="ignore"):
            return cls(whole.program, *_find_kinks(whole, theta, bound.space.bounded))

    def __call__(self, theta: Numbers) -> Array | float:
        return 0.0 if self.program is None else self.program(theta)

    @property
    def sparse(self) -> np.ndarray:
        """The entries that have a kink."""
        return self.weights > 0

    def smooth(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the gradient of the smooth part."""
        (value, gradient), _ = self._derivatives.run(*as_float((theta, theta)))
        return float(value), gradient.astype(float)

    def times(self, theta: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The Hessian of the smooth part times a vector."""
        if self.program is None:
            return 0 * vector
        return self._derivatives.run(*as_float((theta, vector)))[1][1].astype(float)

    def curvature(self, theta: np.ndarray) -> Products | None:
        """Those products at θ, or None if the penalty is all kinks."""
        nearby = np.random.default_rng(0).normal(theta, 0.1)
        curved = self.program and (np.abs(self.smooth(nearby)[1]) > 1e-5 * self.weights).any()
        return partial(self.times, theta) if curved else None

    def absolute(self, theta: np.ndarray) -> float:
        """The value of the part that is not smooth."""
        return self.weights @ abs(theta - self.kinks)

    def fall(self, before: np.ndarray, after: np.ndarray) -> float:
        """That of the same part, between two values of θ."""
        return self.absolute(before) - self.absolute(after)

    def add_to(self, stats: Stats, theta: np.ndarray, dense: bool) -> Stats:
        """`stats` with the smooth part's value, gradient and curvature."""
        if self.program is None:
            return stats
        value, gradient = self.smooth(theta)
        stats = stats._replace(loss=stats.loss + value, gradient=stats.gradient + gradient)
        if not stats.curvature.size:
            return stats
        if dense:
            root = root_of(np.nan_to_num([self.times(theta, axis) for axis in np.eye(len(theta))]))
            roots = stats.roots._replace(penalty=root)
            return stats._replace(penalty_curvature=(root**2).sum(0), roots=roots)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(theta))  # Exact for a diagonal.
        return stats._replace(penalty_curvature=np.abs(self.times(theta, signs)))

    @cached_property
    def _derivatives(self) -> Program:
        """From θ and a vector: the smooth part's value and gradient, and their slopes along it."""
        both = jax.value_and_grad(lambda theta: self(theta) - self.absolute(theta))
        return stage(
            lambda theta, along: jax.jvp(both, [theta], [along]), self.weights, self.weights
        )


def _find_kinks(whole: Penalty, theta: np.ndarray, bounded: np.ndarray) -> tuple:
    """Half the jump in each entry's own slope, and where it is.

    Even an `L1` need not have its kinks where θ is zero, as it acts on the parameters that users
    see. Those may be constrained, or shifted by a family. So they are found from the slopes.
    """

    def slope(at: np.ndarray) -> np.ndarray:
        return whole.smooth(at)[1]

    def jump(at: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """Across `at`, in the `moved` entries. It stays as the gap closes only at a true kink."""
        least = _GAP + 2 * np.spacing(as_float(np.abs(at)))
        wide, narrow = (
            slope(np.where(moved, at + gap, theta)) - slope(np.where(moved, at - gap, theta))
            for gap in (_WIDER * least, least)
        )
        steady = np.abs(wide - narrow) < narrow / _WIDER
        return np.where(moved & steady, narrow / 2, 0)

    weights, kinks = jump(np.zeros_like(theta), ~bounded), np.zeros_like(theta)
    reach = np.where(bounded, _LOG_REACH, _REACH)
    low, high = theta - reach, theta + reach
    sought = (weights == 0) & (slope(low) != slope(high))
    for _ in range(_HALVINGS if sought.any() else 0):  # The smooth part is alike in both halves.
        middle = as_float((low + high) / 2).astype(float)
        left = 2 * slope(middle) > slope(low) + slope(high)
        low, high = np.where(left, low, middle), np.where(left, middle, high)
    for entry in np.flatnonzero(jump(high, sought)):
        # A kink in several entries together, as of |a - b|, is not there for one alone.
        weights[entry] = jump(high, np.arange(len(theta)) == entry)[entry]
        kinks[entry] = high[entry] * (weights[entry] > 0)
    return weights, kinks
