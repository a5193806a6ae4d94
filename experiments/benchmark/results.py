"""A measured fit, and the times that are read from it."""

import math
from typing import NamedTuple


class Run(NamedTuple):
    """One fit: each measure's error at each time, in seconds. The last point is the answer."""

    problem: str
    method: str
    seed: int
    phase: str
    times: list[float]
    errors: dict[str, list[float]]
    stopped: bool
    peak_bytes: int
    unconverged: bool = False

    @property
    def finished(self) -> bool:
        """Whether the fit ended by itself, and not at a limit on its time or its steps."""
        return not (self.stopped or self.unconverged)

    @property
    def end(self) -> float:
        """When the fit returned."""
        return self.times[-1]

    def final(self, measure: str = "error") -> float:
        """The error of the answer."""
        return self.errors[measure][-1]

    def time_to(self, level: float, measure: str = "error") -> float:
        """The first time after which the error stays at or below `level`; infinite if none."""
        reached = math.inf
        for time, error in zip(self.times[::-1], self.errors[measure][::-1], strict=True):
            if error > level:
                break
            reached = time
        return reached


def select(runs: list[Run], **wanted: str | int) -> list[Run]:
    """The runs whose fields have the given values."""
    return [run for run in runs if all(getattr(run, k) == v for k, v in wanted.items())]
