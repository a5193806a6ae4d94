"""The check behind `converged=True`. It is the same for every solver, and trusts none of them."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from sm_latent._numbers import resolution
from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Task
from sm_latent.solvers.distance import Distance, measure_distance
from sm_latent.solvers.edges import faint, outward
from sm_latent.solvers.local import Local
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

Measure = Callable[[Request], Stats]


class Outcome(IntEnum):
    MINIMUM = 0
    SPARE_WEIGHTS = 1
    SHORT = 2  # Of a minimum.
    UNBOUNDED = 3  # The solve for the step did not end.
    NOISE = 4
    PLATEAU = 5
    UNCHECKED = 6
    SPIKE = 7
    ROUNDED = 8  # It passed in single precision, or stalled there, and fails in double.


class Verdict(NamedTuple):
    """The outcome, the step left in standard errors, and the entries on an edge or of no score."""

    outcome: int
    distance: float
    at_edge: np.ndarray
    dead: np.ndarray

    @property
    def passed(self) -> bool:
        return self.outcome in (Outcome.MINIMUM, Outcome.SPARE_WEIGHTS)


def check(task: Task, measure: Measure, search: Search) -> tuple[Verdict, Local]:
    """Whether the search's claim holds, on all rows and fresh draws, and what was measured.

    The visits grow until the noise is small in every direction.
    """
    request, theta, none = search.request, search.theta, np.zeros(len(search.theta), bool)
    while True:
        stats = measure(request)
        local = Local(task, request, stats, none)
        if not stats.finite:
            return Verdict(Outcome.SHORT, np.inf, none, none), local
        if (spiking := _spikes(local)).any():
            return Verdict(Outcome.SPIKE, np.inf, none, spiking), local
        if (candidates := faint(task, stats)).any():
            # A faint entry is at its edge if it fades further downhill, and else on a plateau.
            downhill = PROBE * candidates * -np.sign(local.gradient)
            beyond = measure(request._replace(theta=theta + downhill))
            at_edge = downhill * outward(stats, beyond, downhill) > 0
            at_edge &= downhill * beyond.gradient < 0  # Or the probe has passed a minimum.
            # It fades on the way to a spike too, but there J has no bottom.
            at_edge &= ~_spikes(Local(task, request, beyond, none))
            local = Local(task, request, stats, at_edge)

        distance = measure_distance(local, enough=len(theta))
        if _outcome(local, distance, search)[0] == Outcome.UNBOUNDED:
            distance = measure_distance(local, enough=len(theta), thorough=True)
        outcome, left = _outcome(local, distance, search)
        if outcome != Outcome.MINIMUM and has_spare_weights(local, measure):
            outcome = Outcome.SPARE_WEIGHTS
        if outcome != Outcome.NOISE or task.exact or request.visits >= MOST_VISITS:
            return Verdict(outcome, left, local.at_edge, none), local
        visits = max(visits_to_check(distance, request.visits), 1.5 * request.visits)
        request = request._replace(visits=even(min(visits, 8 * request.visits)))


def _outcome(local: Local, distance: Distance, search: Search) -> tuple[Outcome, float]:
    """Noise is that of this measurement, and what the search's own draws left in θ."""
    visits = local.stats.rows * local.stats.visits
    searched = np.minimum(INHERITED * distance.noise * visits / max(search.averaged, 1), NOISE**2)
    left = distance.beyond(distance.noise + searched)
    if not left <= TOLERANCE:
        return Outcome.SHORT, left
    if visits_to_check(distance, 1) > 1:
        return Outcome.NOISE, left
    return Outcome.MINIMUM if distance.complete else Outcome.UNBOUNDED, left


def _spikes(local: Local) -> np.ndarray:
    """Entries that lower J and change no row's score: they sharpen peaks on which the rows sit."""
    stats, size = local.stats, abs(local.stats.loss) / local.reach
    unseen = stats.curvature + stats.penalty_curvature <= resolution() ** 2 * size / local.reach
    return unseen & (np.abs(local.gradient) > np.sqrt(resolution()) * size)


def visits_to_check(distance: Distance, visits: int) -> float:
    """The visits that bring the noise of the worst direction down to `NOISE`."""
    return visits * distance.noise.max(initial=0) / NOISE**2


def even(visits: float) -> int:
    """A number of visits that has two halves."""
    return int(np.clip(2 * np.ceil(visits / 2), 2, MOST_VISITS))
