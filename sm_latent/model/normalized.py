"""`Normalized`: a NumPyro distribution from any formula for the log density of one number."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.util import validate_sample

from sm_latent._jax import Program, stage
from sm_latent._numbers import static
from sm_latent._types import Shape
from sm_latent.errors import ModelError
from sm_latent.geometry.support import is_circular, is_infinite, read
from sm_latent.model.panels import LEVELS, NODES, Integrand, Panels, integrate
from sm_latent.model.switches import differences, hides_values

_PANELS = 48  # They hold a few modes or kinks, or a Cauchy's tails.
_SWITCHED = 64  # Further ones for a formula that compares the value, as each jump takes many.
# A support with at most so many values is simply summed, if the formula is not or is periodic.
_LISTED = 512, 1 << 14
_PERIODIC = "rem", "floor", "ceil", "round", "sin", "cos"
# The levels of the first panels of counts: each of the first 80 values, and then ever longer runs.
_LADDER = ((LEVELS - 1) * np.linspace(0, 1, 20) ** 2.5).astype(int)
_FAR = {"float64": 1e30, "float32": 1e9}  # The furthest value. Its fourth power is finite.
_NEGLIGIBLE = 40  # A node this many nats below the whole is dropped, with its overflows.
_HEADROOM = 0.2  # Nats by which a resolved density may exceed its nodes, at most.


class Normalized(Distribution):
    """The distribution of a scalar whose density is in proportion to exp(`log_density(value)`).

    The normaliser comes from a sum or from quadrature, for each element of the batch. Its
    logarithm is right to 10⁻⁶ in float64 and 10⁻³ in float32, or to the rounding of `log_density`
    if that is more. Where it is infinite or cannot be resolved, `log_prob` is NaN. For counts
    heaped at round numbers, give an `integer_interval`, whose values are then all summed.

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

    pytree_data_fields = "_support", "_formula", "_panels", "_values", "_shares", "log_normaliser"

    def __init__(self, log_density: Callable[[Array], ArrayLike], support: Constraint) -> None:
        self._support, self._formula = support, _Formula.of(log_density, support)
        super().__init__(self._formula.program.shapes.shape)
        with jax.disable_jit(False):
            self._panels, y, log_weights, total = _placed(jax.lax.stop_gradient(self._formula))
        self._values = self._formula.value(y)
        terms = jnp.exp(self._formula(self._values) + log_weights)
        self._shares = terms / terms.sum(0)
        log_unit = jnp.log(abs(self._formula.unit))
        self.log_normaliser = _with_slopes(total, jnp.log(terms.sum(0))) + log_unit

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
        return self._formula(value) - self.log_normaliser

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        """A panel by its mass, and then a value in it by rejection.

        Where the normaliser is NaN a draw is too, so whole numbers are floats unless they are few.
        """
        formula, shape = jax.lax.stop_gradient(self._formula), (*sample_shape, *self.batch_shape)
        start, width, _, mass, _, peak = (jnp.moveaxis(one[:, 0], 0, -1) for one in self._panels)
        first, key = jax.random.split(key)
        chosen = jax.nn.one_hot(jax.random.categorical(first, mass, shape=shape), mass.shape[-1])
        start, width, peak = (jnp.where(chosen, one, 0).sum(-1) for one in (start, width, peak))

        def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
            key, own = jax.random.split(state[0])
            place, coin = jax.random.uniform(own, (2, *shape))
            s = start + (jnp.floor(width * place) if formula.whole else width * place)
            accepted = jnp.log(coin) + peak + _HEADROOM < formula.log_value(s)
            return key, jnp.where(accepted & (s <= formula.last) & jnp.isinf(state[1]), s, state[1])

        waiting = jnp.where(jnp.isnan(self.log_normaliser), jnp.nan, jnp.full(shape, jnp.inf))
        s = jax.lax.while_loop(lambda state: jnp.isinf(state[1]).any(), propose, (key, waiting))[1]
        if formula.listed:
            return formula.value(jnp.nan_to_num(s, nan=-1)).astype(int)
        return formula.value(formula.chart(s)[0])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Formula:
    """A value is `origin` + `unit` · y, and y is a function of s, in which the panels lie.

    The support has so many `sides`. A `whole` y is s itself, up to the `last`. If those are few
    they are `listed`. If very few, the `program` gets integers, so that a value can be an index.
    """

    program: Program
    origin: Array
    unit: Any
    last: Any
    sides: int = static()
    whole: bool = static()
    circular: bool = static()
    listed: int = static()

    @classmethod
    def of(cls, log_density: Callable, support: Constraint) -> "_Formula":
        ends = read(support)[1]
        if not callable(log_density) or ends is None or support.event_dim:
            raise ModelError(
                "Normalized takes a function of one number, and then a NumPyro constraint that is "
                f"real, bounded, circular or of whole numbers. It got {log_density!r}, {support!r}."
            )
        finite = [end for end in ends if end is not None and not is_infinite(end)]
        origin, whole, count = jnp.asarray([*finite, 0][0], float), support.is_discrete, np.inf
        unit, last = -1.0 if finite and finite[0] is not ends[0] else 1.0, np.inf
        if len(finite) > 1:
            span = finite[1] - finite[0]
            unit, last = (unit, 1.0 * span) if whole else (1.0 * span, last)
            if whole and not isinstance(span, jax.core.Tracer):
                count = np.max(span) + 1

        def traced(shape: Shape) -> Program:
            kind = int if count <= _LISTED[False] else float
            return stage(lambda value: log_density(value.astype(kind)) + 0 * value, np.zeros(shape))

        program = traced(np.broadcast_shapes(*map(jnp.shape, finite)))
        program = traced(program.shapes.shape) if program.shapes.shape else program
        listed = int(count) if count <= _LISTED[program.graph.uses(*_PERIODIC)] else 0
        return cls(program, origin, unit, last, len(finite), whole, is_circular(support), listed)

    def __call__(self, value: ArrayLike) -> Array:
        """The log density of values that broadcast with the batch."""
        batch = self.program.shapes.shape
        value = jnp.asarray(value, float) + jnp.zeros(batch)
        front = [-1 - axis for axis in range(value.ndim) if batch[::-1][axis:][:1] in ((), (1,))]
        moved = jnp.moveaxis(value, front[::-1], range(len(front)))
        found = jax.vmap(self.program)(moved.reshape(-1, *batch)).reshape(moved.shape)
        return jnp.moveaxis(found, range(len(front)), front[::-1])

    def value(self, y: Array) -> Array:
        return self.origin + self.unit * y

    def chart(self, s: Array) -> tuple[Array, Array | float]:
        """y and the log of its slope. Tails and poles that are powers of y are exponential in s."""
        if self.whole or self.circular:
            return s, 0.0
        if self.sides > 1:
            return jax.nn.sigmoid(s), jax.nn.log_sigmoid(s) + jax.nn.log_sigmoid(-s)
        return (jnp.exp(s), s) if self.sides else (jnp.sinh(s), jnp.log(jnp.cosh(s)))

    def log_value(self, s: Array) -> Array:
        y, log_slope = self.chart(s)
        found = self(self.value(y)) + log_slope
        return jnp.where(jnp.isnan(found), -jnp.inf, found)

    def doubt(self, s: Array) -> Array | float:
        """The log of a panel's least error, over its peak, for what a comparison may hide there.

        A few such places are always sought out. Those that recur count only where the mass is.
        """
        batch = self.program.shapes.shape
        values = self.value(self.chart(s)[0]) + jnp.zeros(batch)
        found = jax.vmap(jax.vmap(partial(differences, self.program, whole=self.whole)))(values)
        if not found.size:
            return -np.inf
        size = 0.0 if self.program.graph.uses(*_PERIODIC) else np.inf
        return jnp.where(hides_values(values, found, self.whole), size, -np.inf)

    def edges(self) -> tuple[Array, Array | float]:
        """Those of the first panels, and the log of about what mass lies beyond them."""
        limits = jnp.finfo(self.origin.dtype)
        along = partial(jnp.reshape, shape=(-1, *[1] * len(self.program.shapes.shape)))
        if self.listed:
            return along(jnp.arange(self.listed + 1.0)), -np.inf
        anywhere = jnp.zeros(self.program.shapes.shape)
        jumps = not self.whole  # Among whole numbers, every switch is sought out as one is.
        more = _SWITCHED * bool(differences(self.program, anywhere, self.whole, jumps).size)
        if self.whole:
            edges = along(jnp.asarray(np.r_[0, [NODES] * more, NODES * 2.0**_LADDER].cumsum()))
            tail = self.log_value(jnp.minimum(edges[-1], self.last)) + jnp.log(edges[-1])
            return edges, jnp.where(edges[-1] > self.last, -jnp.inf, tail)
        steps = along(jnp.linspace(0, 1, _PANELS + more + 1))
        low = -(high := np.log(_FAR[limits.dtype.name]))
        if self.circular:
            return steps, -np.inf
        if self.sides:  # As near to a bound as rounding allows.
            share = 2 * limits.eps * jnp.abs(self.origin / self.unit)
            low = jnp.log(share + limits.tiny / limits.eps)
            high = -jnp.log(share + 2 * limits.eps) if self.sides > 1 else high
        edges = jnp.sinh(jnp.arcsinh(low) * (1 - steps) + jnp.arcsinh(high) * steps)
        return edges, self.log_value(edges[:: len(edges) - 1]).max(0)


@jax.jit
def _placed(formula: _Formula) -> tuple[Panels, Array, Array, Array]:
    """The panels, each node's y and its log weight over the total, and the log total.

    No derivative passes through here, so the analysis of smoothness knows not to look inside.
    """
    edges, beyond = formula.edges()
    if formula.listed:  # Each value is a panel, and its one node.
        nodes, weights = jnp.minimum(edges[:-1, None], formula.last), jnp.ones(())
        terms = jnp.where(edges[:-1, None] > nodes, -jnp.inf, formula.log_value(nodes))
        nodes, width, _ = jnp.broadcast_arrays(nodes, 1.0, terms)
        panels, total = Panels(nodes, width, *[terms] * 4), logsumexp(terms, (0, 1))
        total = jnp.where(jnp.isfinite(total), total, jnp.nan)
    else:
        integrand = Integrand(formula.log_value, formula.doubt, formula.whole, formula.last)
        panels, total = integrate(integrand, edges, beyond)
        nodes, weights, _ = integrand.rule(panels.start, panels.width)
    y, log_slope = formula.chart(nodes)
    parts = y, jnp.log(weights * panels.width) + log_slope, panels.terms
    y, log_weights, terms = (one.reshape(-1, *total.shape) for one in parts)
    kept, best = terms > total - _NEGLIGIBLE, jnp.take_along_axis(y, terms.argmax(0)[None], 0)
    return panels, jnp.where(kept, y, best), jnp.where(kept, log_weights, -jnp.inf) - total, total


@jax.custom_jvp
def _with_slopes(value: Array, same: Array) -> Array:
    """`value`, with the derivatives of `same`, which is computed only where those are wanted."""
    return value


_with_slopes.defjvp(lambda given, tangents: (_with_slopes(*given), tangents[1]))
