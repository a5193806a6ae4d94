"""The second stage of a fit by `Likelihood`, which climbs from where score matching ended."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sm_latent._numbers import random_key
from sm_latent.errors import Finding, ModelError
from sm_latent.estimating import Request
from sm_latent.estimating.problem import biases_neighbours
from sm_latent.fitting.loop import Progress, Run
from sm_latent.fitting.restarts import on_trial, starts
from sm_latent.fitting.verdict import COLLAPSING, after_fitting
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings import has_scores
from sm_latent.likelihood import likelihood_sweeps
from sm_latent.objectives import Denoising, Implicit, Objective
from sm_latent.solvers import Status, TrustRegion
from sm_latent.solvers.check import TOLERANCE
from sm_latent.solvers.directions import find_directions, sizes_of

PARAMETER_LIMIT = 2000  # Each step solves a dense system, and each particle has a dense gradient.
_START_STEPS = 100  # The most that the trust region spends on a start.
_AIM = TOLERANCE / 6  # Noise gathers in the few directions that the controls do not reach.
_NOISE = 0.3  # Of a start by Denoising, in deviations of the data.
_RETREATS = 0, 1 / 8, 1 / 2, 1  # Shares of the way back to the first parameters.
_EXPLAINED = "collapsing scale", "separation", "precision"


def start_objective(bound: BoundModel) -> tuple[Objective, bool]:
    """What gives the start, and whether it is valid. If it is not, the first stage is left out."""
    if (size := len(bound.space.owners)) > PARAMETER_LIMIT:
        raise ModelError(
            f"Likelihood is limited to {PARAMETER_LIMIT:,} parameters, and this model has "
            f"{size:,}. Use score matching."
        )
    if has_scores(bound) and not biases_neighbours(bound):
        return bound.model._objective or Implicit(scale="data"), True
    if bound.columns.support.real.all():
        return Denoising(_NOISE * bound.columns.spread, scale="data"), True
    return Implicit(scale="data"), False


@dataclass(frozen=True)
class Ascent:
    """`runs` has one for each normaliser, the most exact first. `matching` is the first stage's.

    Its progress is the `ascent` of that stage's, and `normaliser` there is a place in `runs`.
    """

    matching: Run
    runs: list[Run]
    max_steps: int | None
    seed: int
    restarts: int

    @classmethod
    def after(cls, run: Run, max_steps: int | None, seed: int, restarts: int) -> "Ascent":
        rows, runs = run.sweep, []
        settings = rows.problem.engine, seed, has_scores(rows.bound), rows.devices
        for sweep in likelihood_sweeps(rows.bound, rows.table, *settings):
            # Every step takes all rows. How sharp the density is shows in score matching's loss.
            task = replace(
                run.solver.task, sweep=sweep, batch=sweep.count, unit_loss=np.inf, unit_variance=1.0
            )
            title = f"Gauss-Newton, with the normaliser from {sweep.normaliser.name},"
            runs.append(Run(sweep, TrustRegion(task, _AIM), TrustRegion.max_steps, title=title))
        return cls(run, runs, max_steps, seed, restarts)

    def leading(self, valid: bool) -> Run:
        """The first stage. A start needs no check, and not many steps."""
        run = self.matching
        steps, final = run.solver.max_steps, run.solver.final
        if isinstance(final, TrustRegion):
            steps -= final.max_steps - _START_STEPS
        if self.max_steps:
            steps = min(steps, self.max_steps // 2)
        return replace(run, max_steps=valid * steps, checked=False)

    def begin(self, first: Progress) -> Progress:
        """`first` with a second stage that has not begun, so that its tree keeps one structure."""
        return first._replace(ascent=self.runs[0].start(first.state.theta, first.state.key))

    def finish(
        self, now: Progress, start: np.ndarray, show: bool, after_step: Callable[[Progress], None]
    ) -> tuple[Progress, bool]:
        """Climb until the search ends, or until Ctrl-C, and say whether it was that."""
        left = self.max_steps - len(now.history) if self.max_steps else TrustRegion.max_steps
        try:
            climb = now.ascent
            if left > 0 and not len(climb.history):
                climb = self._on_highest_hill(self._first_step(now, start), start, show)
        except KeyboardInterrupt:
            return now, True
        while True:
            run = replace(self.runs[climb.normaliser], max_steps=left)
            climb, stopped = run.finish(
                climb, show, lambda one: after_step(now._replace(ascent=one))
            )
            stuck = climb.status == Status.STALLED and climb.normaliser + 1 < len(self.runs)
            if stopped or not (stuck and self._obstacle(climb)):
                return now._replace(ascent=climb), stopped
            climb = self._anew(climb, climb.state.theta, climb.normaliser + 1)

    def outcome(self, now: Progress, start: np.ndarray) -> tuple[Run, Progress, list[Finding]]:
        """The stage whose parameters are the answer, and what is wrong with them."""
        climb = now.ascent
        run, failed = self.runs[climb.normaliser], (Status.NOT_FINITE, Status.NOISY, Status.STALLED)
        if now.status == Status.INTERRUPTED:
            climb = climb.with_search(status=Status.INTERRUPTED)
        sharpness = 0.0 if climb.status == Status.INTERRUPTED else self._sharpness(climb)
        findings = [*after_fitting(run, start, climb, sharpness)] if len(climb.history) else []
        why = "" if len(climb.history) else "no step of it was taken"
        if climb.status in failed and not any(one.name in _EXPLAINED for one in findings):
            noisy = climb.status == Status.NOISY and not run.sweep.normaliser.exact  # type: ignore[attr-defined]
            why = self._obstacle(climb) or noisy * "the noise of its draws hides the maximum"
        if not why:
            return run, climb, findings
        message = (
            f"The likelihood could not be maximised, as {why}. These are the parameters from "
            "score matching. Start from a density that has a finite normaliser with `init=`, "
            "constrain the parameters so that it always has one, or raise `max_steps`."
        )
        return self.matching, now, [Finding("not converged", message)]

    def table(self, now: Progress) -> pd.DataFrame:
        """The history of both stages. In the second, the objective is minus the gain."""
        first, second = now.table(), now.ascent.table()
        second["objective"] -= second["objective"].iloc[0] if len(second) else 0
        second = second.assign(stage="likelihood", likelihood_gain=0 - second["objective"])
        both = pd.concat([first.assign(stage="score matching", likelihood_gain=np.nan), second])
        return both.set_axis(pd.RangeIndex(1, len(both) + 1, name="step"))

    def _first_step(self, now: Progress, start: np.ndarray) -> Progress:
        """From the nearest point to score matching's at which the likelihood can be measured."""
        attempts = []
        for theta in self._starts(now, start):
            for place, run in enumerate(self.runs):
                climb = run.start(theta, random_key(*now.state.key, 2))._replace(normaliser=place)
                attempts.append(replace(run, max_steps=1).finish(climb, False)[0])
                if attempts[-1].status != Status.NOT_FINITE:
                    return attempts[-1]
        return attempts[len(self.runs) - 1]

    def _starts(self, now: Progress, start: np.ndarray) -> Iterator[np.ndarray]:
        """A search that failed, or that ended on a floor, has run off. Its start comes first."""
        end, floor = now.state.theta, self.matching.solver.task.floor
        sound = now.status in (Status.ARRIVED, Status.RUNNING) and (end > floor).all()
        for share in (_RETREATS if sound else _RETREATS[::-1])[: 1 if (end == start).all() else 4]:
            yield end + share * (start - end)

    def _on_highest_hill(self, climb: Progress, start: np.ndarray, show: bool) -> Progress:
        """With restarts and an exact likelihood, each start has a short climb of its own.

        Score matching hardly sees the weights of modes, so it may lead them all to a low hill.
        """
        run = self.runs[climb.normaliser]
        if self.restarts == 1 or not run.sweep.exact or not len(climb.history):
            return climb
        trial, ends = replace(on_trial(run), max_steps=_START_STEPS), []
        for theta in (climb.state.theta, *starts(run.sweep.bound, start, self.restarts, self.seed)):
            end, stopped = trial.finish(trial.start(theta, climb.state.key), show)
            if stopped:
                raise KeyboardInterrupt
            if len(end.history) and self._sharpness(end) < COLLAPSING:
                ends.append(end)
        best = min(ends, key=lambda end: end.history[-1, 0], default=climb)
        return self._anew(climb, best.state.theta, climb.normaliser)

    def _anew(self, climb: Progress, theta: np.ndarray, normaliser: int) -> Progress:
        """A new search that goes on with the history of `climb`."""
        fresh = self.runs[normaliser].start(theta, climb.state.key)
        carried = fresh.state.chains._replace(loss=climb.history[-1, 0])
        fresh = fresh._replace(state=fresh.state._replace(chains=carried), history=climb.history)
        return fresh.with_search(steps=len(climb.history))._replace(normaliser=normaliser)

    def _obstacle(self, climb: Progress) -> str:
        """What keeps the likelihood from being measured at the estimate, or a short way uphill."""
        search, sweep = climb.state.search, self.runs[climb.normaliser].sweep
        seen, thetas = search.memory.seen, [search.theta]
        if seen.gradient.size:
            axes = find_directions(
                seen, sizes_of(seen, sweep.reach(search.theta)), seen.gradient != 0
            )[0]
            slopes = seen.gradient @ axes
            step, length = -axes @ slopes, np.sqrt(slopes @ slopes * seen.rows)
            thetas.append(search.theta + step / max(length, 1))  # A standard error at most.
        requests = (search.request._replace(theta=theta, visits=1) for theta in thetas)
        found = (sweep.obstacle(one, climb.state.key) for one in requests)  # type: ignore[attr-defined]
        return next(filter(None, found), "")

    def _sharpness(self, climb: Progress) -> float:
        if climb.status == Status.CONVERGED and not climb.verdict.at_edge.any():
            return 0.0
        sweep = self.matching.sweep
        if sweep.problem.neighbours and sweep.problem.joint.size:  # It has no loss to measure.
            return 0.0
        request = Request(climb.state.theta, sweep.count, 1, by_row=True)
        loss = sweep.measure(request, sweep.new_chains(), climb.state.key)[0].loss
        # After finite steps, only a density too sharp for the floats makes its score overflow.
        overflows = len(climb.history) and not np.isfinite(loss)
        return np.inf if overflows else self.matching.solver.task.sharpness(loss)
