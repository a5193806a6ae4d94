"""What the loop needs of an optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from sm_latent.estimating import Evaluator
from sm_latent.fitting.penalty import Penalty


class Status(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    STALLED = 2
    NOT_FINITE = 3
    COLLAPSED = 4
    OVERFITTED = 5
    INTERRUPTED = 6


@dataclass(frozen=True, kw_only=True)
class State:
    """Every field is a number, an array or a list of arrays, so that a checkpoint can hold it.

    `theta` is the answer if the search stopped now. `averaged` is the number of visits to a row
    whose gradients went into it, which sets its Monte Carlo error.
    """

    theta: np.ndarray
    rows: int  # The search is to fit the first so many.
    steps: int = 0
    loss: float = np.nan
    status: int = Status.RUNNING
    averaged: int = 0
    errors: np.ndarray = field(default_factory=lambda: np.zeros(0))  # Rough ones, if known.


class Search(ABC):
    name: str
    max_steps: int

    def __init__(self, evaluator: Evaluator, penalty: Penalty) -> None:
        self.evaluator, self.penalty = evaluator, penalty

    @abstractmethod
    def start(self, theta: np.ndarray, rows: int) -> State:
        """The state before any step."""

    @abstractmethod
    def advance(self, state: State, steps_left: int, report: Callable[[State], None]) -> State:
        """One or more steps, up to a point from which a checkpoint can resume.

        All but the last are passed to `report` as they are taken.
        """

    def above_floor(self, theta: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        """The step from θ to `ahead`, stopped at the model's floor."""
        return np.maximum(ahead, np.minimum(self.evaluator.bound.floor, theta))


def on_floor(theta: np.ndarray, floor: np.ndarray) -> np.ndarray:
    return theta < floor + 0.05


def tail_average(path: np.ndarray, sparse: np.ndarray) -> np.ndarray:
    """The mean of iterates. An L1-penalised entry that hovers about zero is exactly zero."""
    mean = path.mean(0)
    return np.where(sparse & (np.abs(mean) <= path.std(0)), 0, mean)
