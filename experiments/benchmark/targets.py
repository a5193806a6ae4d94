"""The project's speed targets, each as a ratio of two times measured on the same machine."""

import math
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from .methods import METHODS
from .problems import PHASES, PROBLEMS
from .results import Run, select

NEAR_MINIMISER = 0.005
MEMORY_BYTES = 2 * 2**30


class Target(NamedTuple):
    """Our time and the rival's on each seed. The rival's median should be `wanted` times ours."""

    name: str
    phase: str
    wanted: float
    ours: list[float]
    rival: list[float]

    @property
    def ratio(self) -> float:
        """How many times sooner we arrive: zero if we never do, infinite if only we do."""
        ours = median(self.ours)
        return 0.0 if math.isinf(ours) else median(self.rival) / ours

    @property
    def met(self) -> bool:
        return self.ratio >= self.wanted


def speed_targets(runs: list[Run]) -> list[Target]:
    """Every target for which both sides were run."""
    targets = [*_against_stock(runs), *_of_likelihood(runs)]
    for case in "abc":
        name = f"Case {case}, to the final error of ebmkit's CD"
        race = runs, case, "ebmkit_cd"
        targets += [
            Target(name, "cold", 1, *_race(*race, "ebmkit_cd", "cold")),
            Target(name, "warm", 5, *_race(*race, "ebmkit_cd", "warm")),
            Target(f"{name}, against compiled CD", "warm", 1, *_race(*race, "jax_pcd", "warm")),
        ]
    name = f"{PROBLEMS['checkerboard'].title}, to ebmkit's final likelihood"
    times = _race(runs, "checkerboard", "ebmkit_sm", "ebmkit_sm", "cold")
    targets.append(Target(name, "cold", 5, *times))
    return [target for target in targets if target.ours and target.rival]


def peak_bytes(runs: list[Run]) -> int | None:
    """Our largest peak memory on case a, cold, which should be under `MEMORY_BYTES`."""
    ours = select(runs, problem="a", method="ours", phase="cold")
    return max((run.peak_bytes for run in ours), default=None)


def _against_stock(runs: list[Run]) -> Iterator[Target]:
    stock = [run.end for run in select(runs, problem="a", method="stock")]
    ours = select(runs, problem="a", method="ours")
    name = f"Case a, to within {NEAR_MINIMISER} of the exact minimiser, against stock NumPyro's end"
    for phase, wanted in zip(PHASES, (15, 100), strict=True):
        times = [run.time_to(NEAR_MINIMISER, "to_minimiser") for run in select(ours, phase=phase)]
        yield Target(name, phase, wanted, times, stock)
    ends = [math.inf if run.stopped else run.end for run in select(ours, phase="cold")]
    yield Target("Case a, the whole fit, against stock NumPyro's", "cold", 4, ends, stock)


def _of_likelihood(runs: list[Run]) -> Iterator[Target]:
    ours, default = (
        [run.end for run in select(runs, problem="a", method=method, phase="warm")]
        for method in ("likelihood", "ours")
    )
    yield Target(
        "Case a, the whole `Likelihood` fit, against our default", "warm", 0.2, ours, default
    )
    for rival in ("ebmkit_cd", "jax_pcd"):
        name = f"Case a, `Likelihood` as near the exact maximum as {METHODS[rival].label} ends"
        times = _race(runs, "a", rival, rival, "warm", "likelihood", "to_maximum")
        yield Target(name, "warm", 1, *times)


def _race(
    runs: list[Run],
    problem: str,
    setter: str,
    rival: str,
    phase: str,
    ours: str = "ours",
    measure: str = "error",
) -> tuple[list[float], list[float]]:
    """Our times and the rival's to the error at which `setter` ends on the same data."""
    runs = select(runs, problem=problem, phase=phase)
    levels = {run.seed: run.final(measure) for run in select(runs, method=setter)}

    def times(method: str) -> list[float]:
        entered = [run for run in select(runs, method=method) if run.seed in levels]
        return [run.time_to(levels[run.seed], measure) for run in entered]

    return times(ours), times(rival)
