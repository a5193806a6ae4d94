"""What the loop needs of a solver, which never sees a row: it asks for `Stats`, and gets them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Generic, TypeVar

import numpy as np
from jax.tree_util import register_dataclass

from sm_latent.estimating import Request, Stats, Sweep
from sm_latent.solvers.penalty import Penalty


class Status(IntEnum):
    RUNNING = 0
    ARRIVED = 1  # The solver's claim that it can gain no more, which the loop then checks.
    CONVERGED = 2
    STALLED = 3  # No step lowers J, though the check says that there is more to gain.
    PLATEAU = 4  # It is stuck along flat directions that are no symmetry of the model.
    UNBOUNDED = 5  # The check's solve for the step that is left did not end.
    ROUNDED = 6  # It ended in single precision, and fails the check in double.
    NOISY = 7
    NOT_FINITE = 8
    COLLAPSED = 9
    OVERFITTED = 10
    INTERRUPTED = 11


# The endings at which a search has come to rest, and is not known to be at a minimum.
STUCK = Status.STALLED, Status.PLATEAU, Status.UNBOUNDED


@register_dataclass
@dataclass(frozen=True)
class Search:
    """A solver's state, to which each adds fields of its own. It always has the same structure."""

    theta: np.ndarray  # The answer, if it stopped now.
    request: Request  # The next measurement.
    # Visits to a row whose gradients went into θ, which set its Monte Carlo error.
    averaged: int = 0
    steps: int = 0
    status: Status = Status.RUNNING
    accepted: bool = True  # False if the last measurement was of a step not taken.
    retries: int = 0  # Measurements since it last got on.

    @property
    def settled(self) -> bool:
        """Whether its claim is that J has stopped falling, and not that its steps are spent."""
        return self.steps < Solver.max_steps


State = TypeVar("State", bound=Search)


@dataclass(frozen=True)
class Task:
    """What a solver knows of the problem. The arrays run over the entries of θ."""

    sweep: Sweep  # For what it knows of θ, and for products with matrices too large to measure.
    penalty: Penalty
    rows: int
    batch: int  # Rows in one batch, over all processes.
    unit_loss: float  # -J for independent Gaussian columns,
    unit_variance: float  # and their least ratio of V to C.
    aim: float  # The Monte Carlo error to leave in a typical direction, in standard errors.

    @property
    def exact(self) -> bool:
        return self.sweep.exact

    @property
    def valleys(self) -> bool:
        """Whether it is the likelihood of many cut-off latents, which can turn at little cost.

        Unless the rows show every wall, that has long curved valleys which end at no maximum.
        """
        return bool(self.sweep.problem.points and any(self.sweep.problem.joint.bent))

    @property
    def bounded(self) -> np.ndarray:
        """Constrained entries, whose edges lie at infinity."""
        return self.sweep.bound.space.bounded

    @property
    def floor(self) -> np.ndarray:
        return self.sweep.bound.floor

    @property
    def size(self) -> int:
        """The number of entries."""
        return len(self.floor)

    def about(self, rows: int) -> int:
        """So many rows, or all of them if those are less than twice as many."""
        return rows if 2 * rows <= self.rows else self.rows

    def gradient(self, theta: np.ndarray, stats: Stats) -> np.ndarray:
        """The smallest subgradient, which is zero where a kink or a floor holds an entry."""
        weights, side = self.penalty.weights, np.sign(theta - self.penalty.kinks)
        balance = -np.clip(stats.gradient, -weights, weights)  # A kink has any slope up to these.
        gradient = stats.gradient + np.where(side == 0, balance, weights * side)
        return np.where((theta <= self.floor) & (gradient > 0), 0, gradient)

    def held(self, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The entries that a kink or a floor holds, given the result of `gradient`."""
        kinked = self.penalty.sparse & (theta == self.penalty.kinks)
        return (kinked | (theta <= self.floor)) & (gradient == 0)

    def box(self, theta: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest θ that one step may reach: the floor, and each kink."""
        kinks, sparse = self.penalty.kinks, self.penalty.sparse
        side = np.sign(np.where(theta == kinks, -gradient, theta - kinks))
        low = np.where(sparse & (side >= 0), kinks, -np.inf)
        high = np.where(sparse & (side <= 0), kinks, np.inf)
        return np.maximum(low, np.minimum(self.floor, theta)), high


@dataclass(frozen=True)
class Solver(ABC, Generic[State]):
    task: Task

    name = ""
    max_steps = 1000
    rough = False  # Whether it minimises the rough loss.
    remedy = "The model may have a kink in its parameters."  # For a search that stalls.

    @abstractmethod
    def init(self, theta: np.ndarray) -> State:
        """The state before any measurement."""

    @abstractmethod
    def step(self, search: State, stats: Stats) -> State:
        """The state after the measurement that `search.request` asked for."""

    def resume(self, search: State, stats: Stats) -> State:
        """The state after a claim failed its check, whose measurement is `stats`."""
        return replace(search, status=Status.STALLED)


def claim(search: State, rows: int, visits: int = 2) -> State:
    """The search with its claim, and with the measurement that is to check it."""
    return replace(search, request=Request(search.theta, rows, visits, True), status=Status.ARRIVED)
