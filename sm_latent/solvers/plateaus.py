"""Flat directions that are no symmetry of the model, but a plateau or a ridge on which θ is stuck.

A component far from every row has no response, and nor does Student's t, beyond noise, as its
degrees of freedom shrink while its scale grows. A symmetry is flat everywhere, and these are not.
"""

from collections.abc import Iterator

import numpy as np

from sm_latent.solvers.base import Status
from sm_latent.solvers.check import PROBE, Verdict
from sm_latent.solvers.directions import CLEAR, FLAT, find_directions, sizes_of
from sm_latent.solvers.distance import error_scale
from sm_latent.solvers.local import Local, Measure
from sm_latent.solvers.trust_region import first_rows

_REACHES = 1, -1, 2, -2, 4, -4  # Multiples of `PROBE`. The last changes a scale 160,000-fold.
_VISITS = 16  # Chains catch up in the first half of these, so their lag counts as noise.
_TAKES_PART = 0.1  # The least effect of an entry in a flat direction, as a share of the largest.
_NAMED = 0.1  # An entry is named as part of a plateau if it has this share of the way off it.
_SPLIT = 0.02  # How far a revived entry lies from the one that it copies.
_WEIGHS = 0.01  # The least change in log density, between rows, of an entry that weighs modes.


def check_flat_directions(verdict: Verdict, local: Local, measure: Measure, first: bool) -> Verdict:
    """The `verdict` of a minimum, once it has been told from a plateau.

    A component that no row reaches also loses its share. So the `first` time, edges are left too.
    """
    theta, unseen = local.request.theta, local.dead
    if unseen.any():
        # The weights of modes that no row lies between are unseen, not stuck. They change no
        # score, but they move the log density of some rows against that of others.
        bound = local.task.sweep.bound
        slopes = bound.slopes(theta, bound.sample)[1]
        unseen = unseen & (np.ptp(slopes, axis=0) > _WEIGHS)
    if (way_off := _way_off(local, measure, local.free & ~unseen, first & local.at_edge)) is None:
        return verdict._replace(dead=unseen)
    moved = np.abs(way_off - theta)
    return verdict._replace(
        status=Status.PLATEAU, dead=moved > _NAMED * moved.max(), way_off=way_off
    )


def _way_off(
    local: Local, measure: Measure, among: np.ndarray, edges: np.ndarray | np.bool_
) -> np.ndarray | None:
    """A θ at which fewer directions `among` these entries are flat, if one is found."""
    task, theta = local.task, local.request.theta
    request = local.request._replace(rows=first_rows(task), visits=2 if task.exact else _VISITS)

    def flat(theta: np.ndarray, share: float) -> float:
        stats = measure(request._replace(theta=theta))
        if not stats.finite:
            return np.inf
        return (find_directions(stats, sizes_of(stats, local.reach), among).shares > share).sum()

    if not (local.dense and local.directions.flat[among].any()):
        return None
    if (dead := among & local.dead).any():
        # A response also vanishes at a fold, as that of t² does at 0. There J rises both ways.
        here, *sides = (
            measure(request._replace(theta=theta + way * dead * local.reach)) for way in (0, 1, -1)
        )
        if not any(one.loss <= here.loss + error_scale(here) / here.rows for one in sides):
            among = among & ~dead
    count = flat(theta, FLAT)
    return next(
        (one for one in _elsewhere(local, among, edges) if count and flat(one, CLEAR) < count), None
    )


def _elsewhere(
    local: Local, among: np.ndarray, edges: np.ndarray | np.bool_
) -> Iterator[np.ndarray]:
    theta, bound = local.request.theta, local.task.sweep.bound
    space, noise = bound.space, np.random.default_rng(0).normal(0, _SPLIT, len(theta))
    if (dead := among & local.dead).any():
        # Each dead entry goes beside a live one of its parameter, which splits a component.
        revived = np.where(edges, space.free(bound.description.params), theta)
        for name in set(space.owners[dead]):
            own = space.owners == name
            revived[own & dead] = np.resize(theta[own & ~dead], (own & dead).sum())
        yield revived + dead * noise * np.where(space.bounded, 1, revived)
    flat = among[:, None] * local.directions.flat
    effects = np.abs(flat) * local.sizes[:, None]
    cancelling = effects > _TAKES_PART * effects.max(0)  # The other entries may be in any units.
    # Near an edge a constraint's map is an exponential, as a user's own often is. So a ridge that
    # leads there is straight in θ.
    lengths = np.abs(flat * cancelling).max(0).clip(1e-300)
    yield from theta + np.outer(_REACHES, PROBE * (flat / lengths).sum(1))
    # One that leads to infinity, as that of a ratio does, may have been followed much further.
    yield np.where(cancelling.any(1), space.free(bound.description.params) + noise, theta)
