"""The loop around the step: its checks, its history, and the reasons to stop it early."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from sm_latent._numbers import float_type, random_key
from sm_latent.estimating import Curvature, Info, Request, Stats, Sweep, commit
from sm_latent.estimating.sweep import Update
from sm_latent.fitting.plateaus import dead_entries, revive, weighs_modes
from sm_latent.fitting.state import FitState, step
from sm_latent.posterior.agreement import R_HAT
from sm_latent.posterior.chains import Chains
from sm_latent.solvers import DENSE_LIMIT, Solver, Status, TrustRegion
from sm_latent.solvers.check import Outcome, Verdict, check
from sm_latent.solvers.ridges import way_off_ridge

HISTORY_COLUMNS = ["objective", "held_out", "acceptance", "divergences", "r_hat"]
_HELD_OUT_ROWS = 4096  # The history's held-out objective is taken on this many at most.
_OVERFITTED = 0.1  # The share by which it must rise, in three measurements, to end a large fit.
_MIXED_BY = 128  # Visits to a row, after which chains that still disagree are stuck.


class Progress(NamedTuple):
    """A fit's state, with what the loop has noted on the way. A checkpoint is this tree."""

    state: FitState
    verdict: Verdict  # Of the last check.
    history: np.ndarray
    held_out_chains: Chains | None
    best: np.ndarray  # The θ with the lowest held-out objective.
    revived: bool = False  # Whether θ has been moved off a plateau or a ridge, which is done once.
    ascent: Any = None  # Under `Likelihood`, the progress of the second stage,
    normaliser: int = 0  # in which this says how the normaliser is found.

    @property
    def steps(self) -> int:
        return len(self.history) + (self.ascent.steps if self.ascent else 0)

    @property
    def status(self) -> Status:
        return Status(self.state.search.status)

    def with_search(self, **changes: Any) -> "Progress":
        return self._replace(
            state=self.state._replace(search=self.state.search._replace(**changes))
        )

    def table(self) -> pd.DataFrame:
        steps = pd.RangeIndex(1, len(self.history) + 1, name="step")
        return pd.DataFrame(self.history, steps, HISTORY_COLUMNS)


@dataclass(frozen=True)
class Run:
    """All that stays the same in a fit."""

    sweep: Sweep
    solver: Solver
    max_steps: int
    held_out: Sweep | None = None
    checked: bool = True  # Trial runs end at the solver's own claim.
    title: str = ""

    def start(self, theta: np.ndarray, key: np.ndarray) -> Progress:
        state = FitState(self.solver.init(theta), self.sweep.new_state(), key)
        verdict = Verdict(Outcome.UNCHECKED, np.nan, *np.zeros((2, len(theta)), bool))
        history = np.zeros((0, len(HISTORY_COLUMNS)))
        return Progress(
            state, verdict, history, self.held_out.new_chains() if self.held_out else None, theta
        )

    def ended(self, progress: Progress) -> bool:
        return progress.status != Status.RUNNING or len(progress.history) >= self.max_steps

    def finish(
        self,
        progress: Progress,
        show: bool,
        after_step: Callable[[Progress], None] = lambda _: None,
    ) -> tuple[Progress, bool]:
        """Go on until the search ends, or until Ctrl-C, and say whether it was that."""
        bar = tqdm(
            desc="Likelihood" if self.title else self.solver.name,
            initial=len(progress.history),
            unit=" steps",
            disable=not show,
        )
        # The matrices are small, and BLAS threads waiting for work would starve the compiled code.
        with threadpool_limits(1, "blas"), bar:
            try:
                while not self.ended(progress):
                    before, progress = len(progress.history), self._advance(progress)
                    if len(progress.history) > before:
                        bar.set_postfix_str(
                            f"objective {progress.history[-1, 0]:.5g}", refresh=False
                        )
                        bar.update()
                        after_step(progress)
            except KeyboardInterrupt:
                return progress, True
        return progress, False

    def sharpness(self, progress: Progress) -> float:
        return self.solver.task.sharpness(progress.history[-1, 0]) if len(progress.history) else 0.0

    def _advance(self, progress: Progress) -> Progress:
        state, info = step(self.solver.step, self._measure, progress.state, self.sweep.commit)
        visits, progress = progress.state.search.request.visits, progress._replace(state=state)
        if visits >= _MIXED_BY and info.r_hat > R_HAT:  # More visits would not mend stuck chains.
            progress = progress.with_search(status=Status.NOISY)
        if not state.search.accepted and len(progress.history):
            info = info._replace(objective=progress.history[-1, 0])
        while self.checked and progress.status in (Status.ARRIVED, Status.SETTLED):
            progress = self._check(progress)
        if state.search.steps == len(progress.history):
            return progress
        line = [info.objective, np.nan, *info[1:]]
        progress = progress._replace(history=np.vstack([progress.history, line]))
        # Past this, the widths of the density are lost in the rounding of the data.
        if self.sharpness(progress) > np.finfo(float_type()).eps ** -1.2:
            return progress.with_search(status=Status.COLLAPSED)
        return self._watch(progress, rough=not visits)

    def _measure(
        self, request: Request, chains: Chains | None, key: np.ndarray
    ) -> tuple[Stats, Update, Info]:
        stats, update, info = self.sweep.measure(request, chains, key)
        return self.solver.task.penalty.add_to(stats, request.theta), update, info

    def _check(self, progress: Progress) -> Progress:
        """Put a solver's claim to the test. If it fails, the solver goes on from what was seen."""
        search, chains, key = progress.state
        chains = self.sweep.afresh(chains)

        def measure(request: Request) -> Stats:
            nonlocal key
            key = random_key(*key)
            return self._measure(request, chains, key)[0]

        task, elsewhere = self.solver.task, None
        verdict, stats = check(task, measure, search.request, search.status == Status.SETTLED)
        if verdict.passed:
            elsewhere = way_off_ridge(task, measure, search.request, stats, verdict.at_edge)
        if elsewhere is not None:
            verdict = verdict._replace(outcome=Outcome.NOISE)
            search = search._replace(status=Status.NOISY)
        elif verdict.passed:
            dead = dead_entries(self.sweep, task, search.theta, stats, verdict)
            # The weights of modes that no row lies between are unseen, not stuck.
            stuck = dead.any() and not weighs_modes(self.sweep, search.theta)[dead].all()
            verdict = verdict._replace(
                outcome=Outcome.PLATEAU if stuck else verdict.outcome, dead=dead
            )
            search = search._replace(status=Status.STALLED if stuck else Status.CONVERGED)
            elsewhere = revive(self.sweep.bound.space, search.theta, dead, key) if stuck else None
        elif verdict.outcome == Outcome.SPIKE:
            search = search._replace(status=Status.COLLAPSED)
        elif verdict.outcome == Outcome.ROUNDING and np.isnan(verdict.distance):
            search = search._replace(status=Status.STALLED)  # No further step could be judged.
        else:
            search = self.solver.resume(search, stats)
        may_move = isinstance(self.solver.final, TrustRegion) and not progress.revived
        if elsewhere is not None and may_move:
            search = self.solver.init(elsewhere)._replace(steps=search.steps)
            progress = progress._replace(revived=True)
        return progress._replace(state=FitState(search, chains, random_key(*key)), verdict=verdict)

    def _watch(self, progress: Progress, rough: bool) -> Progress:
        """Note the held-out objective, and end a large fit that has begun to overfit."""
        (search, _, key), history, steps = progress.state, progress.history, len(progress.history)
        due = steps % 2 ** max(steps.bit_length() - 3, 0) == 0  # Four times as the steps double.
        if self.held_out is None or not (due or self.ended(progress)):
            return progress
        # By the solver's own kind of measurement, which is compiled already.
        visits = int(not rough or self.ended(progress))
        dense = visits and isinstance(self.solver.final, TrustRegion)
        kind = Curvature.GAUSS_NEWTON if dense else Curvature.NONE
        request = Request(search.theta, _HELD_OUT_ROWS, visits, kind)
        chains = progress.held_out_chains
        stats, update, _ = self.held_out.measure(request, chains, random_key(*key, 1))
        history[-1, 1] = stats.loss
        progress = progress._replace(held_out_chains=commit(chains, update))
        # A rough loss compares only with other rough ones, whose steps have no acceptance rate.
        drawn = np.isfinite(history[:, HISTORY_COLUMNS.index("acceptance")])
        measured = history[np.isfinite(history[:, 1]) & (drawn == drawn[-1]), 1]
        if not len(measured) or stats.loss == measured.min():
            return progress._replace(best=search.theta)
        rise = measured[-3:].min() - measured.min()
        # The first steps may rise and fall before the model fits at all.
        if (
            len(search.theta) > DENSE_LIMIT
            and measured.argmin() > 8
            and rise > _OVERFITTED * abs(measured.min())
        ):
            return progress.with_search(theta=progress.best, status=Status.OVERFITTED)
        return progress
