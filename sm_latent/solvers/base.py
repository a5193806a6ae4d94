"""What the loop needs of a solver, which never sees a row: it asks for `Stats`, and gets them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from sm_latent.estimating import Request, Stats, Sweep
from sm_latent.solvers.penalty import Penalty


class Status(IntEnum):
    RUNNING = 0
    ARRIVED = 1  # The solver's claim that it can gain no more, which the loop then checks.
    CONVERGED = 2
    STALLED = 3
    NOISY = 4
    NOT_FINITE = 5
    COLLAPSED = 6
    OVERFITTED = 7
    INTERRUPTED = 8


class Search(NamedTuple):
    """A solver's state. `theta` is the answer if it stopped now, and `request` its next question.

    `averaged` is the number of visits to a row whose gradients went into `theta`, which sets its
    Monte Carlo error. `accepted` is false if the last measurement was of a step not taken.
    """

    theta: Any
    request: Request
    memory: Any = ()  # The solver's own.
    steps: Any = 0
    status: int = Status.RUNNING
    averaged: int = 0
    accepted: bool = True


@dataclass(frozen=True)
class Task:
    """What a solver knows of the problem. The arrays run over the entries of θ."""

    sweep: Sweep  # For what it knows of θ, and for products with matrices too large to measure.
    penalty: Penalty
    rows: int
    batch: int  # Rows in one batch, over all processes.
    unit_loss: float  # -J for independent Gaussian columns,
    unit_variance: float  # and their least ratio of V to C.
    aim: (
        float  # The Monte Carlo error that it may leave in a typical direction, in standard errors.
    )

    @property
    def exact(self) -> bool:
        return self.sweep.exact

    @property
    def bounded(self) -> np.ndarray:
        """Constrained entries, whose edges lie at infinity."""
        return self.sweep.bound.space.bounded

    @property
    def floor(self) -> np.ndarray:
        return self.sweep.bound.floor

    def sharpness(self, loss: float) -> float:
        """-J, as a multiple of its value for independent Gaussian columns."""
        return -loss / self.unit_loss

    def gradient(self, theta: np.ndarray, stats: Stats) -> np.ndarray:
        """The smallest subgradient, which is zero where a kink or a floor holds an entry."""
        gradient = self.penalty.steepest(theta, stats.gradient)
        return np.where((theta <= self.floor) & (gradient > 0), 0, gradient)

    def held(self, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The entries that a kink or a floor holds, given the result of `gradient`."""
        kinked = (self.penalty.weights > 0) & (theta == self.penalty.kinks)
        return (kinked | (theta <= self.floor)) & (gradient == 0)

    def box(self, theta: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest θ that one step may reach: the floor, and each kink."""
        kinks, kinked = self.penalty.kinks, self.penalty.weights > 0
        side = np.sign(np.where(theta == kinks, -gradient, theta - kinks))
        low = np.where(kinked & (side >= 0), kinks, -np.inf)
        high = np.where(kinked & (side <= 0), kinks, np.inf)
        return np.maximum(low, np.minimum(self.floor, theta)), high


@dataclass(frozen=True)
class Solver(ABC):
    task: Task

    name = ""
    max_steps = 1000
    remedy = "The model may have a kink in its parameters."  # For a search that stalls.

    @property
    def final(self) -> "Solver":
        """The one that takes the last steps."""
        return self

    @abstractmethod
    def init(self, theta: np.ndarray) -> Search:
        """The state before any measurement. Later ones are trees of the same structure."""

    @abstractmethod
    def step(self, search: Search, stats: Stats) -> Search:
        """The state after the measurement that `search.request` asked for."""

    def resume(self, search: Search, stats: Stats) -> Search:
        """The state after a claim failed its check, whose measurement is `stats`."""
        return search._replace(status=Status.STALLED)


def claim(search: Search, rows: int, visits: int = 2) -> Search:
    """The search with its claim, and with the measurement that is to check it."""
    return search._replace(request=Request(search.theta, rows, visits, True), status=Status.ARRIVED)
