"""The loop within one stage: its step, its checks, its history, and the reasons to end early."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from sm_latent._numbers import next_key, random_key, resolution
from sm_latent.estimating import Carried, Info, Method, Request, Stats, Sweep
from sm_latent.estimating.normaliser import Pool
from sm_latent.posterior.agreement import R_HAT
from sm_latent.solvers import MANY, Search, Solver, Status
from sm_latent.solvers.base import STUCK, claim
from sm_latent.solvers.check import Verdict, check, even
from sm_latent.solvers.local import Local, Measure
from sm_latent.solvers.plateaus import check_flat_directions

# The history has these columns, and then the `number` of each step's stage.
HISTORY_COLUMNS = ["objective", "held_out", "acceptance", "divergences", "r_hat"]
_HELD_OUT_ROWS = 4096  # The history's held-out objective is taken on this many at most.
_OVERFITTED = 0.1  # The share by which it must rise, in three measurements, to end a large fit.
_MIXED_BY = 128  # Visits to a row, after which chains that still disagree are stuck.


class Stage(NamedTuple):
    """Which measure and which solver are at work. `Plan.run` turns this into a `Run`."""

    number: int  # Of the objective.
    method: Method  # Of its integrals.
    leading: bool = True  # Whether it is the leader's turn, if the objective has one.
    trial: bool = False  # Whether it only tries a start, on some of the rows.
    attempt: int = 0  # At starting a likelihood.
    shortfall: int = 0  # The `Shortfall` of score matching that called for the likelihood.
    revived: bool = False  # Whether θ has been moved off a plateau or a ridge, which is done once.


class Progress(NamedTuple):
    """All that changes in a fit. A checkpoint is this tree."""

    stage: Stage  # It comes first, as it decides the structure of the rest.
    search: Search
    carried: Carried  # By the measurements of the training rows,
    held_out: Carried | None  # and by those of the held-out rows.
    key: np.ndarray
    origins: np.ndarray  # The θ that this objective was given, and the starts to try from it.
    best: np.ndarray  # The θ with the lowest held-out objective.
    verdict: Verdict = Verdict()  # Of the last check.
    history: np.ndarray = np.zeros((0, len(HISTORY_COLUMNS) + 1))  # Of all stages.
    trials: np.ndarray = np.zeros((0, 2))  # The objective and log-likelihood of each restart.

    @property
    def theta(self) -> np.ndarray:
        return self.search.theta

    @property
    def status(self) -> Status:
        return self.search.status

    @property
    def steps(self) -> int:
        return len(self.history)

    @property
    def loss(self) -> float:
        """The latest objective of this stage."""
        return self.history[-1, 0] if self.search.steps else np.nan

    def ending(self, status: Status) -> "Progress":
        return self._replace(search=replace(self.search, status=status))


@dataclass(frozen=True)
class Run:
    """All that stays the same in a stage."""

    stage: Stage
    sweep: Sweep
    solver: Solver
    held_out: Sweep | None
    max_steps: float  # Of its own,
    deadline: float  # and of the whole fit by the time that it ends.
    checked: bool  # Otherwise it ends at the solver's own claim.
    leads: bool  # Whether the trust region takes over from it, once a claim fails.

    def start(self, theta: np.ndarray, key: np.ndarray) -> Progress:
        search, carried = self.solver.init(theta), self.sweep.new_state()
        held_out = self.held_out.new_state() if self.held_out else None
        return Progress(self.stage, search, carried, held_out, key, np.stack([theta] * 2), theta)

    def steps(self, now: Progress, show: bool) -> Iterator[Progress]:
        """The progress after each measurement, until the stage ends."""
        title = "Likelihood" if self.sweep.general.likelihood else self.solver.name
        with tqdm(desc=title, initial=now.steps, unit=" steps", disable=not show) as bar:
            while not self._ended(now):
                now = self._step(now)
                bar.set_postfix_str(f"objective {now.loss:.5g}", refresh=False)
                bar.update(now.steps - bar.n)
                yield now

    def measure(
        self, request: Request, carried: Carried, key: np.ndarray
    ) -> tuple[Stats, Callable[[], Carried], Info]:
        """As the sweep does, with the smooth part of the penalty."""
        stats, commit, info = self.sweep.measure(request, carried, key)
        if stats.finite:
            stats = self.solver.task.penalty.add_to(stats, request.theta, self.sweep.dense)
        return stats, commit, info

    def look(self, now: Progress) -> Local:
        """All rows at the estimate, on new chains and without the penalty."""
        request = Request(now.theta, self.sweep.count, by_row=True)
        stats = self.sweep.measure(request, self.sweep.new_state(), now.key)[0]
        return Local(self.solver.task, request, stats)

    def rises(self, now: Progress, step: np.ndarray) -> bool:
        """Whether the objective, with its penalty, clearly rises a `step` beyond the estimate."""
        request = Request(now.theta + step, self.sweep.count, by_row=True)
        stats = self.measure(request, self.sweep.new_state(), now.key)[0]
        slope = self.solver.task.gradient(request.theta, stats) @ step
        return bool(slope * self.sweep.extent.total > 1)

    def sharpness(self, loss: float) -> float:
        """-J, as a multiple of its value for independent Gaussian columns."""
        return -loss / self.solver.task.unit_loss

    def confirm(self, now: Progress) -> Progress:
        """The end of a search in single precision, once it has been checked in this run's own."""
        if now.status not in (Status.CONVERGED, *STUCK):
            return now
        search = claim(now.search, self.sweep.count, even(now.search.request.visits))
        verdict = check(self.solver.task, self._afresh(self.sweep.new_state(), now.key), search)[0]
        if verdict.status != Status.CONVERGED:
            return now.ending(Status.ROUNDED)._replace(verdict=verdict)
        if now.status in (Status.CONVERGED, Status.PLATEAU):  # These looked at flat directions too.
            return now
        return now.ending(Status.CONVERGED)._replace(verdict=verdict)

    def _ended(self, now: Progress) -> bool:
        spent = now.search.steps >= self.max_steps or now.steps + 1 > self.deadline
        return spent or now.status != Status.RUNNING

    def _step(self, before: Progress) -> Progress:
        """Measure what the solver asks for, and let it go on.

        The chains of a step that is not taken are dropped with it.
        """
        request = before.search.request
        stats, commit, info = self.measure(request, before.carried, before.key)
        search = self.solver.step(before.search, stats)
        carried = commit() if search.accepted else before.carried
        now = before._replace(search=search, carried=carried, key=next_key(before.key))
        if request.visits >= _MIXED_BY and info.r_hat > R_HAT:  # More would not mend stuck chains.
            now = now.ending(Status.NOISY)
        while self.checked and now.status == Status.ARRIVED:
            now = self._check(now)
        if search.steps == before.search.steps:
            return now
        loss = info.objective if search.accepted else before.loss
        line = [loss, np.nan, *info[1:], now.stage.number]
        now = now._replace(history=np.vstack([now.history, line]))
        # Past this, the widths of the density are lost in the rounding of the data.
        if self.sharpness(loss) > resolution() ** -2:
            return now.ending(Status.COLLAPSED)
        return self._watch(now)

    def _afresh(self, carried: Carried, key: np.ndarray) -> Measure:
        """Measurements on new draws. Those of one check share them, so that they can be paired."""
        return lambda request: self.measure(request, carried, random_key(*key, request.visits))[0]

    def _check(self, now: Progress) -> Progress:
        """Put a solver's claim to the test. If it fails, the solver goes on from what was seen."""
        carried = now.carried._replace(pools=(Pool.empty(),) * len(now.carried.pools))
        measure = self._afresh(carried, now.key)
        verdict, local = check(self.solver.task, measure, now.search, not self.leads)
        if verdict.status == Status.CONVERGED and not verdict.spare:
            verdict = check_flat_directions(verdict, local, measure, not self.stage.revived)
        search = replace(now.search, request=local.request, status=verdict.status)
        if verdict.status in (Status.RUNNING, Status.NOISY):
            stalled = replace(search, status=Status.STALLED)
            search = stalled if self.leads else self.solver.resume(search, local.stats)
        return now._replace(
            search=search, carried=carried, key=random_key(*now.key), verdict=verdict
        )

    def _watch(self, now: Progress) -> Progress:
        """Note the held-out objective, and end a large fit that has begun to overfit."""
        due = now.steps % 2 ** max(now.steps.bit_length() - 3, 0) == 0  # Four times as they double.
        if not (self.held_out and now.held_out and (due or self._ended(now))):
            return now
        # By the solver's own kind of measurement, which is compiled already.
        true = not self.solver.rough
        request = Request(now.theta, _HELD_OUT_ROWS, int(true), true and now.search.request.by_row)
        stats, commit, _ = self.held_out.measure(request, now.held_out, random_key(*now.key, 1))
        now, (_, losses, acceptance, *_) = now._replace(held_out=commit()), now.history.T
        losses[-1] = stats.loss
        # A rough loss compares only with other rough ones, whose steps have no acceptance rate.
        losses = losses[np.isfinite(losses) & (np.isnan(acceptance) == np.isnan(acceptance[-1]))]
        if not len(losses) or stats.loss == losses.min():
            return now._replace(best=now.theta)
        risen = losses[-3:].min() - losses.min() > _OVERFITTED * abs(losses.min())
        # The first steps may rise and fall before the model fits at all.
        if risen and len(now.theta) > MANY and losses.argmin() > 8:
            return now._replace(
                search=replace(now.search, theta=now.best, status=Status.OVERFITTED)
            )
        return now
