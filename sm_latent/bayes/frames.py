"""Rows' integrals as plain functions of θ, each in a frame that follows its mass as θ moves.

A row's unknowns are mean + root · ε. Both come from a quadratic through a few values of the
integrand at the present θ, so ε is nearly standard normal at every θ, and exactly so in a Gaussian
model. Fixed values of ε then serve as nodes, and a sampler that moves ε beside θ meets no funnel
(Osmundsen, Kleppe and Liesenfeld 2021). The Jacobian is exact, so a poor frame costs only time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from sm_latent._numbers import Numbers, static, upper_triangle
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.integrals import Integrand, Integrands, Nodes, shapes
from sm_latent.integrals.climbing import sheared
from sm_latent.integrals.integrand import batch_size, take
from sm_latent.integrals.modes import find_modes
from sm_latent.integrals.placing import Rule
from sm_latent.integrals.rule import MOST_AXES, apply_rule, grid
from sm_latent.model import Params
from sm_latent.posterior.frame import times, usable

# The most unknowns of a row whose frame follows: in a sampler's step, and beside many nodes. A
# quadratic in more needs too many values.
_MOST_FOLLOWED = 5, 30
CLOSELY = 3  # Steps that find a mode a thousand times narrower than the first frame.
_FLATTEST = 0.1  # The least curvature that is believed, as a share of that in the first frame.
_DEEPEST = 1e6  # Nodes this many nats below the peak are kept: they show an infinite integral.
_NODES = 16  # Along each axis, for a row's likelihood. Each level doubles them.
_POINTS, _TAILS = 512, 1.5  # Points in place of a rule, and the most that they are widened by.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Framed:
    """Rows of one shape, with their first frames, and their nodes as values of ε.

    Those whose unknowns are `sampled` beside θ have no nodes of their own.
    """

    integrand: Integrand
    nodes: Nodes
    means: Any
    roots: Any
    several_modes: bool = static()
    steps: int = static(default=1)  # Newton's, each with a new quadratic.
    level: int = static(default=0)  # Of the standard nodes that stand in for sampled ones.

    @property
    def sampled(self) -> bool:
        return self.nodes.points is None

    def at(self, epsilon: Array) -> "Framed":
        """With one point for each row, which makes its integrand a term of a joint posterior."""
        points = epsilon.reshape(len(self.means), 1, -1)
        return replace(self, nodes=Nodes(self.nodes.chart, points, np.zeros(points.shape[:2])))

    def log_masses(self, params: Params) -> Array:
        size = self.integrand.size
        standard = _standard(size, self.level) if self.sampled else None

        def log_mass(row: tuple[Nodes, Array, Array]) -> Array:
            nodes, mean, root = row
            points, log_volumes = standard or nodes[1:]

            def values(frame: tuple[Array, Array], points: Numbers) -> Array:
                placed = frame[0] + times(points, frame[1].T)
                return jax.vmap(self.integrand, (None, None, 0))(params, nodes.chart, placed)

            def followed(frame: tuple[Array, Array], _: None) -> tuple:
                shift, stretch = _frame(partial(values, frame), size)
                return (frame[0] + times(shift, frame[1].T), times(frame[1], stretch)), None

            if 0 < size <= _MOST_FOLLOWED[self.sampled] and not self.several_modes:
                mean, root = jax.lax.scan(followed, (mean, root), length=self.steps, unroll=True)[0]
            terms = (
                values((mean, root), points) + log_volumes + jnp.log(jnp.abs(jnp.diag(root))).sum()
            )
            return terms[0] if len(terms) == 1 else jax.nn.logsumexp(usable(terms))

        most = batch_size(
            self.sampled * self.integrand.cost * _POINTS << self.level, len(self.means)
        )
        return jax.lax.map(log_mass, (self.nodes, self.means, self.roots), batch_size=most)


def place(
    bound: BoundModel, params: Params, rows: Row, level: int, may_sample: bool
) -> Iterator[tuple[np.ndarray, Framed]]:
    """The rows of each shape, after their places. Each `level` doubles nodes and lists of counts.

    Unknowns with several modes get a rule if they can, as a chain might never cross between them.
    """
    found, kinds = shapes(bound, rows.x, True, 2**level)
    for kind, shape in enumerate(found):
        places, integrand = np.flatnonzero(kinds == kind), Integrand.of(bound, shape, 2**level)
        own = Integrands.of(bound, integrand, params, take(rows, places))
        own, modes = find_modes(np.random.default_rng(0), sheared(own), len(rows.x))
        first, size, several = modes.padded(1), modes.size, bool(modes.counts.max() > 1)
        nodes = Nodes(own.chart, None, None)
        if size <= MOST_AXES and (several or not (size and may_sample)):
            count = Rule(level + 1).count(max(size, 1))
            _, points, log_volumes = apply_rule(own, modes, count, depth=_DEEPEST).nodes
            nodes = Nodes(own.chart, first.whitened(points)[:, 0], log_volumes - first.log_volumes)
        yield places, Framed(integrand, nodes, first.means[:, 0], first.roots[:, 0], several)


def _standard(size: int, level: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes that suit a nearly standard normal integrand, and are exact for one that is."""
    if size <= MOST_AXES:
        return grid(size, _NODES << level, False)[:2]
    width, norm = _TAILS ** (size**-0.5), scipy.stats.norm
    points = width * norm.ppf(scipy.stats.qmc.Sobol(size, seed=0).random(_POINTS << level))
    log_volumes = -norm.logpdf(points, scale=width).sum(1)
    return points, log_volumes - np.logaddexp.reduce(log_volumes + norm.logpdf(points).sum(1))


def _frame(values: Callable[[Numbers], Array], size: int) -> tuple[Array, Array]:
    """The mode of the quadratic through some `values`, and the root of its inverse curvature."""
    eye, (first, second) = np.eye(size), np.triu_indices(size, 1)
    found = values(np.vstack([np.zeros(size), eye, -eye, eye[first] + eye[second]]))
    up, down, both = jnp.split(found[1:] - found[0], [size, 2 * size])
    crossed = upper_triangle(up[first] + up[second] - both, size)
    curvature, root = crossed + crossed.T - eye * (up + down), jnp.zeros(eye.shape)
    for own in eye:  # Gram and Schmidt's steps, with each squared length kept smoothly positive.
        axis = own - times(times(times(own, curvature), root), root.T)
        square = (times(axis, curvature) * axis).sum()
        root += axis[:, None] * own * (square**4 + _FLATTEST**4) ** (-1 / 8)
    return times(times((up - down) / 2, root), root.T), root
