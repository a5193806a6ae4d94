"""The trapezoid rule about each mode of each row, with a measure of its own error.

Its nodes are even in t, and lie t + a·sinh(t) widths from the mode, so they reach heavy tails too.
On a smooth integrand its error falls exponentially (Trefethen and Weideman 2014).

The nodes stand still as θ and x are differentiated. If the posterior is narrow, the derivatives are
then small differences of large moments, so the rule must be exact to rounding for a Gaussian.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sm_latent.integrals.integrand import Integrands, Nodes
from sm_latent.integrals.mixture import Mixture

MOST_AXES = 2
_EVEN = 7.0  # Widths within which nodes are nearly even. A Gaussian's moments then err by 1e-12.
_SPAN = 1.75, 23.0  # The largest t: over √nodes, and at most, which is ten million widths away.
# The error is read at this frequency, in radians a node. The rule aliases at 2π, so this is about
# the error with every other node left out. At π itself, a symmetric integrand would show none.
_FREQUENCY = 0.9 * np.pi
_RIM = 7 / 8  # Beyond this share of the span there must be next to no mass.
_NEGLIGIBLE = 40  # A node this many nats below the heaviest is dropped, with its overflows.


class Ruled(NamedTuple):
    """Each row's nodes, the log of each one's term of the integral, and a bound on its error."""

    nodes: Nodes
    log_weights: Any
    errors: Any


@np.errstate(all="ignore")
def apply_rule(
    rows: Integrands, modes: Mixture, count: int, between: bool = False, depth: float = _NEGLIGIBLE
) -> Ruled:
    """With `count` nodes along each axis of each mode. With one mode, the rows may be traced.

    Nodes that lie `between` the usual ones make the opposite error.
    """
    xp, length = modes.means.__array_namespace__(), len(rows)
    if not modes.size:  # Nothing is left but the sum within the integrand.
        nodes = Nodes(rows.chart, modes.means, np.zeros((length, 1)))
        return Ruled(nodes, rows.values(modes.means), np.zeros(length))
    standard, log_volumes, gauges = grid(modes.size, count, between)
    points = modes.placed(standard)
    log_volumes = log_volumes + modes.log_volumes[..., None]
    if points.shape[1] > 1:
        log_volumes = log_volumes + _log_shares(modes, points)
    points, log_volumes = points.reshape(length, -1, modes.size), log_volumes.reshape(length, -1)
    terms = rows.values(points) + log_volumes
    top, best = terms.max(1, keepdims=True), points[xp.arange(length), terms.argmax(1)]
    weights, kept = xp.exp(terms - top), terms >= top - depth
    readings = xp.abs(weights.reshape(length, -1, len(standard)) @ gauges)
    errors = 2 * readings.max(2).sum(1) / weights.sum(1)
    safe = xp.where(kept[..., None], points, best[:, None]), xp.where(kept, log_volumes, -np.inf)
    return Ruled(Nodes(rows.chart, *safe), terms, errors)


@cache
def grid(size: int, count: int, between: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Standard nodes, the log of each one's volume, and the weights that read the error.

    More nodes lie both closer together and further out.
    """
    index = np.indices((count,) * size).reshape(size, -1).T - count // 2
    step = 2 * min(_SPAN[0] * count**0.5, _SPAN[1]) / count
    t, a = (index + between / 2) * step, 2 * np.exp(-_EVEN)
    along = np.column_stack([index, index.sum(1), index[:, 0] - index[:, 1:].sum(1)])
    rim = (np.abs(index) >= _RIM * count / 2).any(1)
    gauges = np.column_stack([np.exp(1j * _FREQUENCY * along), rim])
    return t + a * np.sinh(t), np.log(step * (1 + a * np.cosh(t))).sum(1), gauges


def _log_shares(modes: Mixture, points: np.ndarray) -> np.ndarray:
    """Each mode's share of the integrand at its own nodes, by inverse distances (Shepard 1968).

    A narrow mode takes all that lies within a wide one's width of it, so that both resolve the
    border between them.
    """
    flat, own = points.reshape(len(points), -1, modes.size), np.arange(points.shape[1])
    distances = (
        np.log1p((modes.whitened(flat) ** 2).sum(3)) + 2 * modes.log_volumes[..., None] / modes.size
    )
    used = np.isfinite(modes.log_weights) | (own == 0)
    claims = np.where(used[..., None], -2 * distances, -np.inf)
    claims -= np.logaddexp.reduce(claims, 1, keepdims=True)
    return claims.reshape(len(points), len(own), len(own), -1)[:, own, own]
