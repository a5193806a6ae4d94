"""Adaptive quadrature and sums that JAX can trace, for each element of a batch at once.

The integrator runs on the host, so it cannot serve inside a model or under NumPyro's samplers.
Here a fixed number of panels each have `NODES` nodes. The panel with the largest error is halved,
and its second half takes the place of the lightest. So the panels find the mass wherever it lies,
and gather at kinks, while every array keeps its shape. Arrays have the axes (panels, nodes, batch).
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp
from numpy.polynomial import legendre

NODES = 16
LEVELS = 41  # A panel of whole numbers holds `NODES` · 2^level of them, so at most 10¹³.
ERRORS = {"float64": 1e-6, "float32": 1e-3}  # The most that is allowed in the log of an integral,
_AIM = 0.01  # and the share of that at which the halving stops.
_ROUNDING = 4  # An error may also be so many times what rounding does to the integrand,
_HOPELESS = 0.1  # up to this.
_MOST_HALVINGS = 200  # A mode or a kink takes one for each bit of its place.
_FLANK = 100  # Such a mode may rise so many times as far as the node that betrays it.
_SUMMED = 1 << 14  # With so many whole numbers, a polynomial's mean is its integral to ten digits.


class Panels(NamedTuple):
    """Where each starts and how wide it is. The others are logarithms.

    The `terms` of the nodes add up to its `mass`, and the integrand's `peak` is at one of them.
    """

    start: Array
    width: Array
    terms: Array
    mass: Array
    error: Array
    peak: Array


class Integrand(NamedTuple):
    """`log_value` has a `last` argument. If that is `whole`, the integral is a sum.

    `doubt(nodes)` is the log of each panel's least error, as a share of its peak.
    """

    log_value: Callable[[Array], Array]
    doubt: Callable[[Array], Array | float]
    whole: bool
    last: Array | float = np.inf

    def rule(self, start: Array, width: Array) -> tuple[Array, Array, list[Array]]:
        """The panels' nodes, the weights of a mean, and those of the two highest polynomials."""
        if not self.whole:
            rule = jnp.asarray(_rule(2**LEVELS * NODES), start.dtype)
            places, weights, *gauges = rule.reshape(*rule.shape, *[1] * (start.ndim - 2))
            return start + width * places, weights, gauges
        table = jnp.asarray([_rule(2**level * NODES) for level in range(LEVELS)], start.dtype)
        levels = jnp.round(jnp.log2(width[:, 0] / NODES)).astype(int)
        places, weights, *gauges = jnp.moveaxis(table[levels], (-2, -1), (0, 2))
        return start + jnp.round((width - 1) * places), weights, gauges

    def measure(self, start: Array, width: Array) -> Panels:
        nodes, weights, gauges = self.rule(start, width)
        values = self.log_value(jnp.minimum(nodes, self.last))
        values = jnp.where(start > self.last, -jnp.inf, values)
        peak = values.max(1, keepdims=True)
        values = jnp.where(nodes > self.last, -jnp.inf, values)
        heights = jnp.exp(values - jnp.nan_to_num(peak))
        mean, *roughness = ((one * heights).sum(1, keepdims=True) for one in (weights, *gauges))
        error = jnp.where(start + width - 1 > self.last, 1, sum(map(jnp.abs, roughness)))
        hidden = _hidden(nodes, values)
        error = jnp.where(hidden > peak + 1, hidden, peak + jnp.log(error))
        error = jnp.maximum(error, jnp.nan_to_num(peak) + self.doubt(jnp.minimum(nodes, self.last)))
        error = jnp.where(self.whole & (width == NODES), -jnp.inf, error)
        start, width, _ = jnp.broadcast_arrays(start, width, peak)
        terms, mass = values + jnp.log(weights) + jnp.log(width), peak + jnp.log(mean * width)
        return Panels(start, width, terms, mass, error + jnp.log(width), peak)


def integrate(integrand: Integrand, edges: Array, beyond: Array | float) -> tuple[Panels, Array]:
    """The final panels and the log of the integral, which is NaN if its error is too large.

    The first panels lie between the `edges`, and exp(`beyond`) is the mass outside them.
    """
    limit, slots = ERRORS[edges.dtype.name], jnp.indices(edges[1:, None].shape)[0]

    def choose(panels: Panels, lost: Array) -> tuple[Array, ...]:
        """The worst and the lightest panel, the latter's weight, and whether to trade them."""
        weights = jnp.logaddexp(panels.mass, panels.error)
        worst, least = panels.error.max(0), weights.min(0)
        enough = logsumexp(panels.mass, 0) + np.log(_AIM * limit / len(slots))
        pays = worst > jnp.maximum(jnp.maximum(least, lost - np.log(len(slots))), enough)
        return panels.error.argmax(0), weights.argmin(0), least, pays

    def halve(state: tuple) -> tuple:
        count, panels, lost, (worst, lightest, least, pays) = state
        start, width = (jnp.take_along_axis(one, worst[None], 0) for one in panels[:2])
        halves = integrand.measure(jnp.concatenate([start, start + width / 2]), width / 2)
        for half, slot in enumerate((worst, lightest)):
            chosen = pays & (slots == slot)
            pairs = zip(halves, panels, strict=True)
            panels = Panels(*(jnp.where(chosen, new[half], old) for new, old in pairs))
        lost = jnp.where(pays, jnp.logaddexp(lost, least), lost)
        return count + 1, panels, lost, choose(panels, lost)

    panels = integrand.measure(edges[:-1, None], jnp.diff(edges, axis=0)[:, None])
    lost = jnp.broadcast_to(beyond, panels.mass.shape[1:])
    _, panels, lost, _ = jax.lax.while_loop(
        lambda state: (state[0] < _MOST_HALVINGS) & state[3][3].any(),
        halve,
        (0, panels, lost, choose(panels, lost)),
    )
    total = logsumexp(panels.mass, (0, 1))
    error = jnp.exp(jnp.logaddexp(logsumexp(panels.error, (0, 1)), lost[0]) - total)
    # Rounding moves the nodes as well as the values.
    steepness = (jnp.abs(panels.start) * jnp.exp(panels.peak - total)).max((0, 1))
    rounding = _ROUNDING * jnp.finfo(total.dtype).eps * (jnp.abs(total) + steepness)
    return panels, jnp.where((error < limit + rounding) & (rounding < _HOPELESS), total, jnp.nan)


def _hidden(nodes: Array, values: Array) -> Array:
    """What may lie between the nodes: the most that a concave function could reach there or, if a
    node stands well above the line through the two before it, a mode on whose flank that lies."""
    gaps = jnp.diff(nodes, axis=1)
    slopes = jnp.diff(values, axis=1) / gaps
    slopes = jnp.where(jnp.isfinite(slopes), slopes, jnp.nan)
    none = jnp.full_like(slopes[:, :1], jnp.nan)
    rising = values[:, :-1] + gaps * jnp.concatenate([none, slopes[:, :-1]], 1)
    falling = values[:, 1:] - gaps * jnp.concatenate([slopes[:, 1:], none], 1)
    flank = values[:, 1:] + _FLANK * (values[:, 1:] - rising - 1)
    found = jnp.fmax(jnp.fmin(rising, falling), flank)
    return jnp.nan_to_num(found, nan=-jnp.inf).max(1, keepdims=True)


@cache
def _rule(length: int) -> np.ndarray:
    """For so many whole numbers: nodes near Chebyshev's, from 0 to 1, and three sets of weights.

    The first give the mean of the polynomial through the nodes. On a long panel that is the rule
    of Clenshaw and Curtis (1960), and on the shortest it is the plain mean.
    """
    steps, count = np.arange(NODES), min(length, _SUMMED)
    chebyshev = (1 - np.cos(np.pi * steps / (NODES - 1))) / 2
    places = (np.round(chebyshev * (length - NODES)) + steps) / (length - 1)
    everywhere = ((np.arange(count) + 0.5) * length / count - 0.5) / (length - 1)
    basis, whole = (legendre.legvander(2 * one - 1, NODES - 1) for one in (places, everywhere))
    coefficients = np.linalg.inv(basis)
    return np.vstack([places, whole.mean(0) @ coefficients, coefficients[-2:]])
