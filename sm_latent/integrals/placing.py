"""Nodes for the rows of a fit, which has one compiled program for each number of them.

A search takes many steps, so it does the least that it can at each: one climb and one rule. The
thorough look for other modes, and the measure of the error, are made between its stages.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from sm_latent.integrals.annealing import anneal, effective_share
from sm_latent.integrals.climbing import first_mode
from sm_latent.integrals.integrand import NUMBERS, TILE, Integrands, Nodes, take
from sm_latent.integrals.integrator import ERROR
from sm_latent.integrals.modes import find_modes
from sm_latent.integrals.rule import apply_rule

PARTICLES = 256  # They leave a sixteenth of the noise that the cells' absence itself causes.
_FINEST = 5  # The last level, which has 1,024 nodes on a line and 180² on a plane.
_MOST_MODES = 4
_ERROR = 0.1  # The mean bound on a row's error that is allowed, in units of 1 / √rows.
_WORN = 0.5  # Particles are drawn again once they are worth less than this share of their number.


class Rule(NamedTuple):
    """Each `level` doubles the nodes about each of so many `modes`."""

    level: int = 0
    modes: int = 1

    def count(self, axes: int) -> int:
        """The nodes along each axis."""
        return 2 * round(TILE / 2 * 2 ** (self.level / axes))

    def place(self, rows: Integrands) -> Nodes:
        """With one mode, the rows may be traced."""
        with np.errstate(all="ignore"):
            if self.modes == 1:
                rows, modes = first_mode(rows)
            else:
                rows, modes, *_ = find_modes(np.random.default_rng(0), rows, NUMBERS)
                modes = modes.padded(self.modes)
            return apply_rule(rows, modes, self.count(modes.size)).nodes

    @np.errstate(all="ignore")
    def needed(self, rows: Integrands, total: int) -> "Rule | None":
        """This rule, or the next that resolves these among `total` rows, if any does."""
        rows, modes, crowded, _ = found = find_modes(np.random.default_rng(0), rows, NUMBERS)
        count, masses = np.isfinite(modes.log_weights).sum(1).max(), None
        for level in range(self.level, _FINEST + 1):
            rule = Rule(level, self.modes)
            nodes = max(count, 1) * rule.count(modes.size) ** modes.size
            parts = np.array_split(np.arange(len(rows)), -(-len(rows) * nodes // NUMBERS))
            ruled = (
                apply_rule(rows[own], take(found.mixture, own), rule.count(modes.size))
                for own in parts
            )
            masses, errors = np.hstack([[logsumexp(a.log_weights, 1), a.errors] for a in ruled])
            if _resolved(np.where(crowded, np.inf, errors), total):
                break
        else:
            return None
        # The climb of a plain step finds one mode, which need not even be the heaviest.
        for held in sorted({self.modes, max(min(count, _MOST_MODES), self.modes)}):
            nodes = rule._replace(modes=held).place(rows) if count > 1 else None
            if nodes is None or _resolved(np.abs(_log_mass(rows, nodes) - masses), total):
                return rule._replace(modes=int(held))
        return None


@np.errstate(all="ignore")
def particles(rng: np.random.Generator, rows: Integrands) -> Nodes:
    """Draws that serve as nodes, for rows whose discrete holes are too many to sum."""
    modes, draws = find_modes(rng, rows, NUMBERS), np.full(len(rows), PARTICLES)
    points = np.empty((len(rows), PARTICLES, rows.integrand.size))
    log_masses = np.empty((len(rows), 1))
    for own, cloud in anneal(rng, modes.rows, modes.base(), NUMBERS, ERROR, draws):
        points[own] = cloud.points[:, :PARTICLES]
        log_masses[own, 0] = logsumexp(cloud.log_weights, 1)
    log_volumes = log_masses - np.log(PARTICLES) - modes.rows.values(points)
    return Nodes(modes.rows.chart, points, log_volumes)


@np.errstate(all="ignore")
def are_worn(rows: Integrands, nodes: Nodes) -> bool:
    """Whether the parameters have moved too far from those at which the particles were drawn."""
    return bool((effective_share(_terms(rows, nodes)) < _WORN).any())


def _terms(rows: Integrands, nodes: Nodes) -> np.ndarray:
    return rows.rechart(**nodes.chart._asdict()).values(nodes.points) + nodes.log_volumes


def _log_mass(rows: Integrands, nodes: Nodes) -> np.ndarray:
    return logsumexp(_terms(rows, nodes), 1)


def _resolved(errors: np.ndarray, total: int) -> bool:
    """Whether these errors are too small to matter to a fit of so many rows."""
    return bool(errors.mean() < _ERROR / np.sqrt(total) and errors.max() < ERROR)
