"""The project's speed targets. Most are a ratio of two times measured on the same machine."""

import math
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from .levels import Arrival, arrival, common, near_best, same_table
from .problems import PHASES, PROBLEMS
from .results import Run, select

NEAR_MINIMISER = 0.005
MEMORY_BYTES = 2 * 2**30
WIDE = [name for name, problem in PROBLEMS.items() if problem.wide]
_RIVALS = {"jax_pcd": "compiled CD", "ebmkit_cd": "ebmkit", "ebmkit_sm": "ebmkit"}


class Target(NamedTuple):
    """Our arrival and the rival's on each table. Its median time should be `wanted` times ours."""

    problem: str
    against: str
    goal: str
    phase: str
    wanted: float
    ours: list[Arrival]
    rival: list[Arrival]

    @property
    def ratio(self) -> float:
        """How many times sooner we arrive: zero if we do not, infinite if only we do."""
        ours, rival = (median(one.time for one in side) for side in (self.ours, self.rival))
        return 0.0 if math.isinf(ours) else rival / ours

    @property
    def met(self) -> bool:
        return self.ratio >= self.wanted


class Ending(NamedTuple):
    """How many of our fits of a problem converged within the time limit. All of them should."""

    problem: str
    phase: str
    ends: list[float]
    converged: int

    @property
    def met(self) -> bool:
        return self.converged == len(self.ends)


def speed_targets(runs: list[Run]) -> list[Target]:
    """Every target for which both sides were run."""
    targets = [*_against_stock(runs)]
    for case in "abc":
        targets += [
            _race(runs, case, "ebmkit_cd", "cold", 1),
            _race(runs, case, "ebmkit_cd", "warm", 5),
            _race(runs, case, "jax_pcd", "warm", 1),
        ]
    for problem in WIDE:
        for race in (_race_to_near_best, _race):
            targets += [
                race(runs, problem, "jax_pcd", "warm", 1 / 3),
                race(runs, problem, "ebmkit_cd", "warm", 1),
            ]
    targets += [_race(runs, "checkerboard", "ebmkit_sm", "cold", 5), *_of_likelihood(runs)]
    return [target for target in targets if target.ours and target.rival]


def endings(runs: list[Run]) -> list[Ending]:
    """Whether our warm fits of the wide problems end by themselves."""
    return [
        Ending(problem, "warm", [run.end for run in own], sum(run.finished for run in own))
        for problem in WIDE
        if (own := select(runs, problem=problem, method="ours", phase="warm"))
    ]


def peak_bytes(runs: list[Run]) -> int | None:
    """Our largest peak memory on case a, cold, which should be under `MEMORY_BYTES`."""
    ours = select(runs, problem="a", method="ours", phase="cold")
    return max((run.peak_bytes for run in ours), default=None)


def _against_stock(runs: list[Run]) -> Iterator[Target]:
    stock = _ends(select(runs, problem="a", method="stock"))
    ours = select(runs, problem="a", method="ours")
    for phase, wanted in zip(PHASES, (20, 250), strict=True):
        own = select(ours, phase=phase)
        arrivals = [Arrival.at(NEAR_MINIMISER, run, "to_minimiser") for run in own]
        yield Target("a", "stock NumPyro", "exact minimiser", phase, wanted, arrivals, stock)
    ends = _ends(select(ours, phase="cold"))
    yield Target("a", "stock NumPyro", "end of the fit", "cold", 4, ends, stock)


def _of_likelihood(runs: list[Run]) -> Iterator[Target]:
    ours, default = (
        _ends(select(runs, problem="a", method=method, phase="warm"))
        for method in ("likelihood", "ours")
    )
    yield Target("a", "our default", "end of the `Likelihood()` fit", "warm", 0.2, ours, default)
    for rival in ("ebmkit_cd", "jax_pcd"):
        race = _race(runs, "a", rival, "warm", 1, "likelihood", "to_maximum")
        yield race._replace(goal="common distance to the exact maximum, by `Likelihood()`")


def _ends(runs: list[Run]) -> list[Arrival]:
    return [Arrival(math.inf if run.stopped else run.end) for run in runs]


def _race(
    runs: list[Run],
    problem: str,
    rival: str,
    phase: str,
    wanted: float,
    ours: str = "ours",
    measure: str = "error",
) -> Target:
    """Both methods' times to an error that both of them reach."""
    sides = _paired(runs, problem, phase, ours, rival)
    both = [run for side in sides for run in side]
    arrivals = ([arrival(run, both, common, measure) for run in side] for side in sides)
    return Target(problem, _RIVALS[rival], "common error", phase, wanted, *arrivals)


def _race_to_near_best(
    runs: list[Run], problem: str, rival: str, phase: str, wanted: float
) -> Target:
    """A rival that ends short of the level counts as arriving when it ends, in its favour."""
    own, others = _paired(runs, problem, phase, "ours", rival)
    ours = [arrival(run, runs, near_best) for run in own]
    theirs = [
        (found := arrival(run, runs, near_best))._replace(time=min(found.time, run.end))
        for run in others
    ]
    return Target(problem, _RIVALS[rival], "near best", phase, wanted, ours, theirs)


def _paired(
    runs: list[Run], problem: str, phase: str, first: str, second: str
) -> tuple[list[Run], list[Run]]:
    """Two methods' fits of the tables that both of them were given."""
    one, other = (select(runs, problem=problem, phase=phase, method=m) for m in (first, second))
    return [r for r in one if same_table(r, other)], [r for r in other if same_table(r, one)]
