"""Nodes for the rows of a fit, which has one compiled program for each number of them.

A search takes many steps, so it does the least that it can at each: one climb and one rule. The
thorough look for other modes, and the measure of the error, are made between its stages.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from sm_latent.data import Row
from sm_latent.integrals.annealing import anneal, effective_share
from sm_latent.integrals.climbing import first_mode
from sm_latent.integrals.integrand import TILE, Integrands, Nodes
from sm_latent.integrals.integrator import ERROR, integrate
from sm_latent.integrals.modes import covering, find_modes
from sm_latent.integrals.orthant import FEWEST, weighted_points
from sm_latent.integrals.rule import Ruled, apply_rule

PARTICLES = 256  # They leave a sixteenth of the noise that the cells' absence itself causes.
_FINEST = 5  # The last level, which has 1,024 nodes on a line and 180² on a plane.
_MOST_MODES = 4
_ERROR = 0.1  # The mean bound on a row's error that is allowed, in units of 1 / √rows.
_WORN = 0.5  # Particles are worn out once they are worth less than this share of their number.


class Rule(NamedTuple):
    """Each `level` doubles the nodes about each of so many `modes`."""

    level: int = 0
    modes: int = 1

    def count(self, axes: int) -> int:
        """The nodes along each axis."""
        return 2 * round(TILE / 2 * 2 ** (self.level / axes))

    def place(self, rows: Integrands, between: bool) -> Nodes:
        """With one mode, the rows may be traced."""
        return self._apply(rows, between).nodes

    def needed(self, rows: Integrands, total: int) -> "Rule | None":
        """This rule, or the cheapest finer one that resolves these among `total` rows, if any does.

        Its own bound cannot see a mode that it has missed, so the integrator's answer checks it.
        """
        masses = np.full(len(rows), np.nan)
        for one in integrate(rows.bound, rows.params, Row(*rows.chart[:2]), 0, annealed=False):
            masses[one.places] = one.log_mass
        rules = itertools.product(
            range(self.level, _FINEST + 1), range(self.modes, _MOST_MODES + 1)
        )
        for rule in sorted(itertools.starmap(Rule, rules), key=lambda one: one.modes << one.level):
            _, log_weights, errors = rule._apply(rows)
            errors += np.abs(np.nan_to_num(logsumexp(log_weights, 1) - masses))
            if errors.mean() < _ERROR / np.sqrt(total) and errors.max() < ERROR:
                return rule
        return None

    def for_orthant(self, rows: Integrands, total: int) -> "Rule":
        """The same for weighted points, whose log mass is too low by half its variance."""
        variance = weighted_points(np.random.default_rng(0), rows, FEWEST << _FINEST)[2]
        needed = np.nan_to_num(variance).mean() / 2 / (_ERROR / np.sqrt(total)) / FEWEST
        return Rule(int(np.clip(np.ceil(np.log2(needed + 1)), max(self.level, 2), _FINEST)))

    def _apply(self, rows: Integrands, between: bool = False) -> Ruled:
        rows, modes = (
            find_modes(np.random.default_rng(0), rows) if self.modes > 1 else first_mode(rows)
        )
        modes = modes.padded(self.modes) if self.modes > 1 else modes
        return apply_rule(rows, modes, self.count(modes.size), between)


@np.errstate(all="ignore")
def particles(rng: np.random.Generator, rows: Integrands) -> Nodes:
    """Draws that serve as nodes, for rows whose discrete holes are too many to sum."""
    (rows, modes), draws = find_modes(rng, rows), np.full(len(rows), PARTICLES)
    points, log_masses = np.empty((len(rows), PARTICLES, modes.size)), np.empty((len(rows), 1))
    for own, cloud in anneal(rng, rows, covering(rows, modes), PARTICLES, ERROR, draws):
        points[own] = cloud.points[:, :PARTICLES]
        log_masses[own, 0] = logsumexp(cloud.log_weights, 1)
    return Nodes(rows.chart, points, log_masses - np.log(PARTICLES) - rows.values(points))


@np.errstate(all="ignore")
def wear(rows: Integrands, nodes: Nodes, total: int) -> float:
    """What moving the parameters has cost these particles, as a share of what `total` rows allow.

    A row whose particles are worn out may err by about as much as rows differ.
    """
    terms = replace(rows, chart=nodes.chart).values(nodes.points) + nodes.log_volumes
    return (effective_share(terms) < _WORN).sum() / (_ERROR * np.sqrt(total))
