"""The errors to which methods are timed. Each is set anew on every table of data."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .results import Run, select

# An error wanders around its final value. With no margin, the method that ends highest would
# arrive only at its last step, however long before that it had settled.
MARGIN = 1.1
NEAR_BEST = 1.25

Rule = Callable[[list[float]], float]  # From the final errors on one table to a level.


def common(finals: list[float]) -> float:
    """An error that every method reaches, unless it ends with no density at all."""
    return MARGIN * max(filter(math.isfinite, finals), default=0)


def near_best(finals: list[float]) -> float:
    """An error that only the methods which end near the best one reach."""
    return NEAR_BEST * min(filter(math.isfinite, finals), default=0)


class Arrival(NamedTuple):
    """When a fit reached a level for good, and whether its first answer was already that good."""

    time: float
    level: float | None = None
    starts_there: bool = False

    @classmethod
    def at(cls, level: float, run: Run, measure: str = "error") -> "Arrival":
        return cls(run.time_to(level, measure), level, run.errors[measure][0] <= level)


def arrival(run: Run, compared: list[Run], rule: Rule, measure: str = "error") -> Arrival:
    """Its arrival at the level that `rule` sets from the `compared` fits of the same table."""
    finals = [other.final(measure) for other in same_table(run, compared)]
    return Arrival.at(rule(finals), run, measure)


def same_table(run: Run, runs: list[Run]) -> list[Run]:
    """The fits that had the same data as `run`."""
    return select(runs, problem=run.problem, seed=run.seed, phase=run.phase)
