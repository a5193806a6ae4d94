"""`Normalized`: a NumPyro distribution from any formula for the log density of one number."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.util import validate_sample

from sm_latent._jax import held
from sm_latent._types import Shape
from sm_latent.errors import ModelError
from sm_latent.geometry.support import is_circular, read
from sm_latent.model.panels import LEVELS, NODES, Integrand, Panels, integrate

_PANELS = 32  # They hold several modes or kinks. A support with at most so many is simply listed.
# The levels of the first panels of counts: each of the first 80 values, and then ever longer runs.
_LADDER = ((LEVELS - 1) * np.linspace(0, 1, 20) ** 2.5).astype(int)
_FAR = {"float64": 1e30, "float32": 1e9}  # The furthest value. Its fourth power is finite.
_NEGLIGIBLE = 40  # A node this many nats below the whole is dropped, with its overflows.
_HEADROOM = 0.2  # Nats by which a resolved density may exceed its nodes, at most.


class Normalized(Distribution):
    """The distribution of a scalar whose density is in proportion to exp(`log_density(value)`).

    The normaliser comes from a sum or from quadrature, for each element of the batch. Its
    logarithm is right to 10⁻⁶ in float64 and 10⁻³ in float32, or to the rounding of `log_density`
    if that is more. Where it is infinite or cannot be resolved, `log_prob` is NaN.

    Args:
        log_density: A JAX function that broadcasts as a `log_prob` does. It may close over
            parameters, covariates and latents.
        support: A NumPyro constraint: real, bounded on one or both sides, circular, boolean, an
            integer interval, or whole numbers from some least one.

    >>> from numpyro.distributions import constraints
    >>> geometric = Normalized(lambda y: y * jnp.log(0.75), constraints.nonnegative_integer)
    >>> round(float(jnp.exp(geometric.log_prob(0))), 4)
    0.25
    """

    pytree_data_fields = "_support", "_origin", "_unit", "_last", "_panels", "_values", "_shares"
    pytree_data_fields += ("log_normaliser",)
    pytree_aux_fields = "log_density", "_listed", "_sides"

    def __init__(self, log_density: Callable[[Array], ArrayLike], support: Constraint) -> None:
        ends = read(support)[1]
        if not callable(log_density) or ends is None or support.event_dim:
            raise ModelError(
                "Normalized takes a function of one number, and then a NumPyro constraint that is "
                f"real, bounded, circular or of whole numbers. It got {log_density!r}, {support!r}."
            )
        lower, upper = (None if _is_endless(end) else end for end in ends)
        self.log_density, self._support = log_density, support
        self._sides = lower is not None, upper is not None
        # A value is `_origin` + `_unit` · y, where y has a standard range.
        self._origin = jnp.asarray(next(e for e in (lower, upper, 0) if e is not None), float)
        span = upper - self._origin if all(self._sides) else np.inf
        self._last, self._unit, self._listed = np.inf, -1 if self._sides == (False, True) else 1, 0
        if support.is_discrete:
            self._last = span
            if all(self._sides) and not any(isinstance(end, jax.core.Tracer) for end in ends):
                size = int(np.max(np.subtract(upper, lower))) + 1
                self._listed = size * (size <= _PANELS * NODES)
        elif all(self._sides):
            self._unit = span
        own = jax.eval_shape(lambda: jnp.asarray(self._unnormalised(self._origin))).shape
        super().__init__(np.broadcast_shapes(own, jnp.shape(self._origin), jnp.shape(span)))
        self._panels, y, log_weights, total = held(self._place)
        self._values = self._origin + self._unit * y
        terms = jnp.exp(self._unnormalised(self._values) + log_weights)
        self._shares = terms / terms.sum(0)
        self.log_normaliser = _with_slopes(total, jnp.log(terms.sum(0))) + jnp.log(abs(self._unit))

    @property
    def support(self) -> Constraint:
        return self._support

    @property
    def mean(self) -> Array:
        return (self._shares * self._values).sum(0)

    @property
    def variance(self) -> Array:
        return (self._shares * (self._values - self.mean) ** 2).sum(0)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        return self._unnormalised(value) - self.log_normaliser

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        """A panel by its mass, and then a value in it by rejection.

        Where the normaliser is NaN a draw is too or, among whole numbers, lies below the least.
        """
        shape, (first, key) = (*sample_shape, *self.batch_shape), jax.random.split(key)
        start, width, _, mass, _, peak = (jnp.moveaxis(one[:, 0], 0, -1) for one in self._panels)
        chosen = jax.nn.one_hot(jax.random.categorical(first, mass, shape=shape), mass.shape[-1])
        start, width, peak = (jnp.where(chosen, one, 0).sum(-1) for one in (start, width, peak))

        def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
            key, own = jax.random.split(state[0])
            place, coin = jax.random.uniform(own, (2, *shape))
            s = start + (jnp.floor(width * place) if self.support.is_discrete else width * place)
            accepted = (jnp.log(coin) + peak + _HEADROOM < self._log_value(s)) & (s <= self._last)
            return key, jnp.where(accepted & jnp.isinf(state[1]), s, state[1])

        waiting = jnp.where(jnp.isnan(self.log_normaliser), jnp.nan, jnp.full(shape, jnp.inf))
        draw = partial(jax.lax.while_loop, lambda state: jnp.isinf(state[1]).any(), propose)
        y = self._chart(held(lambda: draw((key, waiting))[1]))[0]
        if self.support.is_discrete:
            return (self._origin + jnp.nan_to_num(y, nan=-1)).astype(int)
        return self._origin + self._unit * y

    def _unnormalised(self, value: ArrayLike) -> Array:
        """One of a few listed values is an integer, so that it can be an index."""
        found = self.log_density(jnp.asarray(value).astype(int if self._listed else float))
        return found + jnp.zeros(jnp.shape(value))

    def _chart(self, s: Array) -> tuple[Array, Array | float]:
        """y and the log of its slope. Tails and poles that are powers of y are exponential in s."""
        if self.support.is_discrete or is_circular(self.support):
            return s, 0.0
        if all(self._sides):
            return jax.nn.sigmoid(s), jax.nn.log_sigmoid(s) + jax.nn.log_sigmoid(-s)
        return (jnp.exp(s), s) if any(self._sides) else (jnp.sinh(s), jnp.log(jnp.cosh(s)))

    def _log_value(self, s: Array) -> Array:
        y, log_slope = self._chart(s)
        found = self._unnormalised(self._origin + self._unit * y) + log_slope
        if found.shape != (wanted := np.broadcast_shapes(s.shape, self.batch_shape)):
            raise ModelError(
                "The `log_density` of a Normalized must work on each entry of an array, as a "
                f"`log_prob` does. It gave the shape {found.shape}, and not {wanted}."
            )
        return found

    def _edges(self) -> tuple[Array, Array]:
        """Those of the first panels in s, and the log of about what mass lies beyond them."""
        limits, none = jnp.finfo(self._origin.dtype), jnp.array(-jnp.inf)
        along = partial(jnp.reshape, shape=(-1, *[1] * len(self.batch_shape)))
        if self._listed:
            return along(NODES * jnp.arange(-(-self._listed // NODES) + 1.0)), none
        if self.support.is_discrete:
            edges = along(jnp.asarray(np.append(0, NODES * 2.0**_LADDER).cumsum()))
            tail = self._log_value(edges[-1]) + jnp.log(edges[-1])
            return edges, jnp.where((edges[-1] > self._last) | jnp.isnan(tail), none, tail)
        low, steps = -(high := np.log(_FAR[limits.dtype.name])), along(jnp.arange(_PANELS + 1.0))
        if is_circular(self.support):
            return steps / _PANELS, none
        if any(self._sides):  # As near to a bound as rounding allows.
            share = 2 * limits.eps * jnp.abs(self._origin / self._unit)
            low = jnp.log(share + limits.tiny / limits.eps)
            high = -jnp.log(share + 2 * limits.eps) if all(self._sides) else high
        low, high = jnp.arcsinh(low), jnp.arcsinh(high)
        edges = jnp.sinh(low + (high - low) * steps / _PANELS)
        tails = self._log_value(edges[::_PANELS])
        return edges, jnp.where(jnp.isnan(tails), none, tails).max(0)

    def _place(self) -> tuple[Panels, Array, Array, Array]:
        """The panels, each node's y and its log weight over the total, and the log total."""
        integrand = Integrand(self._log_value, self.support.is_discrete, self._last)
        panels, total = integrate(integrand, *self._edges())
        nodes, weights, _ = integrand.rule(panels.start, panels.width)
        y, log_slope = self._chart(nodes)
        parts = y, jnp.log(weights * panels.width) + log_slope, panels.terms
        y, log_weights, terms = (one.reshape(-1, *self.batch_shape) for one in parts)
        kept, best = terms > total - _NEGLIGIBLE, jnp.take_along_axis(y, terms.argmax(0)[None], 0)
        return (
            panels,
            jnp.where(kept, y, best),
            jnp.where(kept, log_weights, -jnp.inf) - total,
            total,
        )


def _is_endless(end: ArrayLike | None) -> bool:
    return end is None or (not isinstance(end, jax.core.Tracer) and bool(np.isinf(end).all()))


@jax.custom_jvp
def _with_slopes(value: Array, same: Array) -> Array:
    """`value`, with the derivatives of `same`, which is computed only where those are wanted."""
    return value


_with_slopes.defjvp(lambda given, tangents: (_with_slopes(*given), tangents[1]))
