"""The check behind `converged=True`. It is the same for every solver, and trusts none of them."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Task
from sm_latent.solvers.distance import (
    Distance,
    faint,
    measure_distance,
    outward,
    rounding_share,
    spikes,
)

TOLERANCE = 0.25  # Standard errors that Newton's step may be long.
AIM = TOLERANCE / 2  # The Monte Carlo error that a search aims to leave, in standard errors.
NOISE = 0.15  # The Monte Carlo error with which a single direction is checked.
MOST_VISITS = 1024  # To each row, in one measurement.
# Influence fades for ever towards an edge, and only dips in a valley such as that of the share of
# two distant modes. This step passes such a dip, and its twentyfold change spares float32.
PROBE = 3.0
_SPARE_ENTRIES = 20  # A model with fewer parameters is not taken to have weights to spare.


class Outcome(IntEnum):
    MINIMUM = 0
    SPARE_WEIGHTS = 1
    SHORT = 2  # Of a minimum.
    ROUNDING = 3
    NOISE = 4
    PLATEAU = 5
    UNCHECKED = 6
    SPIKE = 7


class Verdict(NamedTuple):
    """The outcome, the step left in standard errors, and the entries on an edge or of no score."""

    outcome: int
    distance: float
    at_edge: np.ndarray
    dead: np.ndarray

    @property
    def passed(self) -> bool:
        return self.outcome in (Outcome.MINIMUM, Outcome.SPARE_WEIGHTS)


def check(
    task: Task, measure: Callable[[Request], Stats], request: Request, settled: bool
) -> tuple[Verdict, Stats]:
    """Whether `request.theta` is a minimum, on all rows and fresh draws, and what was measured.

    The visits grow until the answer is clear. `settled` says that J has long stopped falling.
    """
    theta, none = request.theta, np.zeros(len(request.theta), bool)
    while True:
        stats, at_edge = measure(request), none
        if not stats.finite:
            return Verdict(Outcome.SHORT, np.inf, at_edge, none), stats
        gradient = task.gradient(theta, stats)
        if (spiking := spikes(stats, gradient)).any():
            return Verdict(Outcome.SPIKE, np.inf, at_edge, spiking), stats
        if (candidates := faint(stats, task.bounded, task.exact)).any():
            # A faint entry is at its edge if it fades further downhill, and else on a plateau.
            downhill = PROBE * candidates * -np.sign(gradient)
            beyond = measure(request._replace(theta=theta + downhill))
            at_edge = downhill * outward(stats, beyond, downhill) > 0
            at_edge &= ~spikes(beyond, beyond.gradient)  # There it fades too, but J has no bottom.
        free = ~task.held(theta, gradient) & ~at_edge
        distance = measure_distance(stats, gradient, free, task.exact)
        outcome = _judge(distance, task.exact and stats.variance.ndim == 2, settled)
        # A sharp density makes V ill-conditioned, as the cube of its sharpness. A direction that
        # is lost in rounding then looks like one that is flat.
        if not distance.complete and task.sharpness(stats.loss) ** 3 * rounding_share() > 1:
            return Verdict(Outcome.ROUNDING, np.nan, at_edge, none), stats
        if outcome != Outcome.NOISE or request.visits >= MOST_VISITS:
            return Verdict(outcome, np.sqrt(max(distance.excess, 0)), at_edge, none), stats
        visits = max(visits_to_check(distance, request.visits), 1.5 * request.visits)
        request = request._replace(visits=even(min(visits, 8 * request.visits)))


def _judge(distance: Distance, strict: bool, settled: bool) -> Outcome:
    """If `strict`, the step's length is bounded. Otherwise that would ask for a noise that falls
    with the number of parameters, so its mean square is bounded, and each axis on its own."""
    step, noise = distance.step, distance.noise
    allowed = TOLERANCE**2 * (1 if strict else distance.size)
    error = np.sqrt((2 * noise**2 + 4 * noise * allowed / distance.size).sum())  # Of the excess.
    outlying = (np.abs(step) > 2 * TOLERANCE + 4 * np.sqrt(noise + TOLERANCE**2)).any()
    # A network with weights to spare can go on fitting the rows' own noise for ever. It may stop
    # once it has settled and that, one standard error in each direction, is all there is to gain.
    spare = settled and distance.size >= _SPARE_ENTRIES
    if visits_to_check(distance, 1) > 1:
        if distance.excess < (distance.size if spare else allowed) + 3 * error:
            return Outcome.NOISE
    elif distance.excess <= allowed and not outlying:
        return Outcome.MINIMUM
    elif spare and distance.excess <= distance.size:
        return Outcome.SPARE_WEIGHTS
    # A step of a few last bits of θ cannot be taken.
    rounded = not noise.any() and np.linalg.norm(step) < 10 * np.linalg.norm(distance.rounding)
    return Outcome.ROUNDING if rounded else Outcome.SHORT


def visits_to_check(distance: Distance, visits: int) -> float:
    """The visits that a check needs. A mean square over more directions is more precise."""
    return visits * distance.noise.sum() / (NOISE**2 * distance.size**1.5)


def even(visits: float) -> int:
    """A number of visits that has two halves."""
    return int(np.clip(2 * np.ceil(visits / 2), 2, MOST_VISITS))
