"""The check behind `converged=True`. It is the same for every solver, and trusts none of them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sm_latent._numbers import resolution
from sm_latent.solvers.base import Search, Status, Task
from sm_latent.solvers.distance import Distance, measure_distance, slope_square
from sm_latent.solvers.edges import faint, outward
from sm_latent.solvers.kinks import with_least_gradient
from sm_latent.solvers.local import Local, Measure
from sm_latent.solvers.spare import has_spare_weights

TOLERANCE = 0.25  # Standard errors that Newton's step may be long, in its worst direction.
AIM = TOLERANCE / 2  # The Monte Carlo error that a search aims to leave in a typical direction.
NOISE = 1 / 3  # The most that it, or the check, may leave in any.
# A search's last step also inherits noise from those before it, as its Hessian is not exact. The
# variance left in θ was 1.6 times that of its last draws with 111 parameters, and 2.4 with 2,545.
INHERITED = 3
MOST_VISITS = 1024  # To each row, in one measurement.
# Influence fades for ever towards an edge, and only dips in a valley such as that of the share of
# two distant modes. This step, a twentyfold change, passes such a dip.
PROBE = 3.0


class Verdict(NamedTuple):
    """What a check found. Its `status` is RUNNING or NOISY if a solver might yet mend that."""

    status: Status = Status.RUNNING
    distance: float = np.inf  # The step that is left, in standard errors.
    at_edge: np.ndarray | np.bool_ = np.False_  # For each entry, or for all alike.
    dead: np.ndarray | np.bool_ = np.False_  # The entries that change no row's score.
    spare: bool = False  # Whether it has converged only in the weaker sense of a network.
    way_off: np.ndarray = np.zeros(0)  # Of a plateau: a θ that is not on it.


def check(task: Task, measure: Measure, search: Search, last: bool = True) -> tuple[Verdict, Local]:
    """Whether the search's claim holds, on all rows and fresh draws, and what was measured.

    The visits grow until the noise is small in every direction. If the solver is not the `last`,
    Newton's steps may yet follow.
    """
    request = search.request
    while True:
        local = Local(task, request, measure(request))
        if not local.stats.finite:
            return Verdict(), local
        if (spiking := _spikes(local)).any():
            return Verdict(Status.COLLAPSED, dead=spiking), local
        resting = task.valleys and search.settled and slope_square(local.stats, local.gradient) < 1
        if resting and not local.dense:
            return Verdict(Status.CONVERGED, spare=True), local
        local = _with_edges(local, measure)
        plain = task.exact and local.dense and not task.penalty.sparse.any()
        if search.retries and plain and task.sweep.general.likelihood:  # Its steps have failed.
            local = replace(local, stats=with_least_gradient(local, measure))
        for thorough in (False, True):
            distance = measure_distance(local, task.size, thorough)
            verdict = _verdict(local, distance, search.averaged)
            if verdict.status != Status.UNBOUNDED:
                break
        # A step longer than another sample would cause, from where J is level, leads to no minimum.
        resting &= last or verdict.distance**2 > task.size
        if verdict.status != Status.CONVERGED and (resting or has_spare_weights(local, measure)):
            return verdict._replace(status=Status.CONVERGED, spare=True), local
        if verdict.status != Status.NOISY or task.exact or request.visits >= MOST_VISITS:
            return verdict, local
        request = request._replace(
            visits=even(request.visits * np.clip(noisiness(distance), 1.5, 8))
        )


def _with_edges(local: Local, measure: Measure) -> Local:
    """A faint entry is at its edge if it fades further downhill, and else on a plateau."""
    if not (candidates := faint(local.task, local.stats)).any():
        return local
    downhill = PROBE * candidates * -np.sign(local.gradient)
    beyond = measure(local.request._replace(theta=local.request.theta + downhill))
    if not beyond.finite:  # The edge is then that of the floats.
        return replace(local, at_edge=candidates)
    at_edge = downhill * outward(local.stats, beyond, downhill) > 0
    at_edge &= downhill * beyond.gradient < 0  # Or the probe has passed a minimum.
    # It fades on the way to a spike too, but there J has no bottom.
    return replace(local, at_edge=at_edge & ~_spikes(replace(local, stats=beyond)))


def _verdict(local: Local, distance: Distance, averaged: int) -> Verdict:
    """Noise is that of this measurement, and what the search's `averaged` visits left in θ."""
    visits = local.stats.rows * local.stats.visits
    searched = np.minimum(INHERITED * distance.noise * visits / max(averaged, 1), NOISE**2)
    left = distance.beyond(distance.noise + searched)
    if not left <= TOLERANCE:
        status = Status.RUNNING
    elif noisiness(distance) > 1:
        status = Status.NOISY
    else:
        status = Status.CONVERGED if distance.complete else Status.UNBOUNDED
    return Verdict(status, left, local.at_edge)


def _spikes(local: Local) -> np.ndarray:
    """Entries that lower J and change no row's score: they sharpen peaks on which the rows sit."""
    stats, size = local.stats, abs(local.stats.loss) / local.reach
    unseen = stats.curvature + stats.penalty_curvature <= resolution() ** 2 * size / local.reach
    return unseen & (np.abs(local.gradient) > np.sqrt(resolution()) * size)


def noisiness(distance: Distance) -> float:
    """The factor on the visits that brings the noise of the worst direction down to `NOISE`."""
    return distance.noise.max(initial=0) / NOISE**2


def even(visits: float) -> int:
    """A number of visits that has two halves."""
    return int(np.clip(2 * np.ceil(visits / 2), 2, MOST_VISITS))
