"""A fit as a list of stages, each a measure and a solver.

There is a stage for each objective: the likelihood is led by score matching where that is valid. A
stage is taken again, from where it ended, if its integrals turn out to need a finer method.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import optax
import pandas as pd
from jax import Array

from sm_latent._numbers import random_key
from sm_latent.data import Table
from sm_latent.errors import Finding
from sm_latent.estimating import Method, Request, Sweep
from sm_latent.estimating.problem import biases_neighbours, context_of
from sm_latent.fitting.loop import HISTORY_COLUMNS, Progress, Run, Stage
from sm_latent.fitting.restarts import break_symmetry, on_trial, starts
from sm_latent.fitting.setup import Setup
from sm_latent.fitting.units import bulk, carry_start
from sm_latent.fitting.verdict import COLLAPSING, after_fitting
from sm_latent.frontends import Model
from sm_latent.inference.findings import has_scores
from sm_latent.integrals.placing import Rule
from sm_latent.model import Params
from sm_latent.objectives import Denoising, Implicit, Likelihood, Objective
from sm_latent.solvers import MANY, Penalty, Status, Task, TrustRegion, choose_solver
from sm_latent.solvers.check import AIM
from sm_latent.solvers.directions import find_directions, sizes_of

_LEAD_STEPS = 100  # The most that the trust region spends on a start.
_NOISE = 0.3  # Of a start by Denoising, in deviations of the data.
_RETREATS = np.array([0, 1 / 8, 1 / 2, 1])  # Shares of the way back from a start that fails.
_EXPLAINED = "collapsing scale", "separation", "precision"


class Settings(NamedTuple):
    """The arguments of `fit` that steer the search."""

    optimizer: optax.GradientTransformation | None
    penalty: Callable[[Params], Array] | None
    max_steps: int | None
    seed: int
    restarts: int | None
    start: np.ndarray
    own_start: bool  # Whether that is the model's, as no `init` was given.


@dataclass(frozen=True)
class Plan:
    """The stages for a model that is bound in one precision."""

    setup: Setup
    held_out: Table | None
    given: Settings
    _sweeps: dict[tuple[int, bool], Sweep] = field(default_factory=dict)
    _runs: dict[bytes, Run] = field(default_factory=dict)

    @cached_property
    def objectives(self) -> list[Objective]:
        bound, last = self.setup.bound, self.setup.objective
        if not isinstance(last, Likelihood):
            return [last]
        if not biases_neighbours(bound) and has_scores(bound):
            return [bound.model._objective or Implicit(scale="data"), last]
        if bound.columns.support.real.all():
            return [Denoising(_NOISE * bound.columns.spread, scale="data"), last]
        return [last]

    @property
    def restarts(self) -> int:
        return self.given.restarts or (
            self.setup.bound.model._restarts if self.given.own_start else 1
        )

    def run(self, stage: Stage, earlier: int = 0) -> Run:
        """That of a stage which comes after so many `earlier` steps."""
        number, _, (anchor, rule, drawn) = stage
        key = np.array([number, *rule, drawn, *anchor]).tobytes()
        if key not in self._runs:
            self._runs[key] = self._run(
                int(number), Method(anchor, Rule(*map(int, rule)), bool(drawn))
            )
        run, allowed = self._runs[key], self.given.max_steps
        if number + 1 == len(self.objectives):
            return replace(run, max_steps=allowed - earlier) if allowed else run
        # A start needs no check, and not many steps.
        steps, final = run.max_steps, run.solver.final
        steps -= isinstance(final, TrustRegion) * (final.max_steps - _LEAD_STEPS)
        return replace(run, max_steps=min(steps, allowed // 2) if allowed else steps, checked=False)

    def _sweep(self, number: int, method: Method) -> Sweep:
        if (key := (number, method.drawn)) not in self._sweeps:
            bound, table, _, engine, devices, _ = self.setup
            settings = self.objectives[number], engine, self.given.seed, devices, method
            controlled = method.drawn and has_scores(bound)
            self._sweeps[key] = Sweep.of(bound, table, *settings, controlled=controlled)
        return self._sweeps[key].by(method)

    def _run(self, number: int, method: Method) -> Run:
        (bound, table, _, engine, devices, _), given = self.setup, self.given
        sweep, objective = self._sweep(number, method), self.objectives[number]
        penalty, batch = (
            Penalty.of(given.penalty, bound, given.start),
            sweep.size * devices.processes,
        )
        if sweep.general.likelihood:
            # The noise of particles gathers in the few directions that the controls do not reach.
            aim, batch = AIM / (3 if method.drawn else 1), sweep.count if method.drawn else batch
            solver = choose_solver(
                Task(sweep, penalty, sweep.count, batch, np.inf, 1.0, aim), None, None
            )
            source = (
                f", with the normaliser from {sweep.normaliser.name}," if sweep.normaliser else ""
            )
            return Run(sweep, solver, solver.max_steps, title=solver.name + source)
        beside = self.held_out and sweep.on(self.held_out)
        if self.held_out and self.held_out.incomplete > table.incomplete:  # Holes need other code.
            beside = Sweep.of(bound, self.held_out, objective, engine, given.seed, None, method)
        units = self._units(objective)
        task = Task(sweep, penalty, sweep.count, batch, *units, AIM)
        solver = choose_solver(task, given.optimizer, given.max_steps)
        return Run(sweep, solver, solver.max_steps, beside or None, title=solver.name)

    def _units(self, objective: Objective) -> tuple[float, float]:
        """The `unit_loss` and `unit_variance` of a task."""
        bound, columns = self.setup.bound, self.setup.bound.columns
        weights = context_of(bound, self.setup.table).weights(getattr(objective, "scale", None))
        spread = np.maximum(columns.spread, columns.discrete)
        return (weights / bulk(bound)[1] ** 2).sum() / 2, (weights / spread**2).min()

    def first(self) -> tuple[np.ndarray, Progress]:
        """The start as it suits the table, and the first stage, in which its symmetries are broken."""
        bound, given, start = self.setup.bound, self.given, self.given.start
        self._sweep(len(self.objectives) - 1, Method(start))  # Any refusal comes before the work.
        theta = start if given.optimizer else break_symmetry(bound, start, given.seed)
        run = self.run(Stage(0, 0, Method(theta)))
        # A family starts itself from the data, and `init` is the user's own choice.
        ignorant = given.own_start and type(bound.model) is Model and len(theta) <= MANY
        if (
            ignorant
            and isinstance(run.solver.final, TrustRegion)
            and not run.sweep.general.likelihood
        ):
            start = theta = carry_start(run.sweep, theta, run.solver.task.unit_loss)
        # The start may be far from the answer, so it says more of the modes than of the nodes.
        level, modes = run.sweep.finer(theta, batches=1).rule
        method = run.sweep.method._replace(rule=Rule(min(level, 1), max(modes, 1)))
        stage = Stage(0, 0, method)
        return start, self.run(stage).start(theta, random_key(given.seed, 0), stage)

    def after(self, now: Progress, start: np.ndarray, show: bool) -> Progress | None:
        """The next stage, once that of `now` has ended, if there is one."""
        (number, attempt, method), theta, run = now.stage, now.state.theta, self.run(now.stage)
        if number + 1 < len(self.objectives):
            sound = (
                now.status in (Status.ARRIVED, Status.RUNNING)
                and (theta > run.solver.task.floor).all()
            )
            # A search that failed, or that ended on a floor, has run off. Its start comes first.
            shares = _RETREATS if sound else _RETREATS[::-1]
            origins = theta + shares[:, None] * (start - theta)
            method = method._replace(anchor=origins[0])
            origins[0] = self._on_highest_hill(
                Stage(number + 1, 0, method), origins[0], start, show
            )
            return self._begin(
                now._replace(origins=np.vstack([theta, origins])), number + 1, 0, method, origins[0]
            )
        if run.sweep.general.likelihood and not np.isfinite(now.history[:, 0]).any():
            # It has not left its start. Each start is tried with each way to the normaliser.
            place, drawn = divmod(attempt + 1, 1 + bool(run.sweep.normaliser))
            if now.status != Status.NOT_FINITE or place + 1 >= len(now.origins):
                return None
            theta = now.origins[place + 1]
            method = method._replace(anchor=theta, drawn=bool(drawn))
            return self._begin(
                now._replace(history=now.history[:0]), number, attempt + 1, method, theta
            )
        if now.status in (Status.RUNNING, Status.NOT_FINITE, Status.COLLAPSED, Status.OVERFITTED):
            return None
        finer = run.sweep.finer(theta)
        if run.sweep.normaliser and now.status == Status.STALLED and not method.drawn:
            finer = finer._replace(drawn=bool(self._obstacle(now)))
        same = finer[1:] == run.sweep.method[1:] and finer.anchor is run.sweep.method.anchor
        return None if same else self._begin(now, number, attempt, finer, theta)

    def _begin(
        self, now: Progress, number: int, attempt: int, method: Method, theta: np.ndarray
    ) -> Progress:
        """A new search that goes on with the history of `now`."""
        stage = Stage(number, attempt, method)
        fresh = self.run(stage).start(theta, random_key(*now.state.key, 2), stage)
        if number == now.stage.number and len(now.history):
            carried = fresh.state.carried._replace(loss=now.history[-1, 0])
            fresh = fresh._replace(state=fresh.state._replace(carried=carried))
        return fresh._replace(earlier=now.whole_history, origins=now.origins)

    def _on_highest_hill(
        self, stage: Stage, theta: np.ndarray, start: np.ndarray, show: bool
    ) -> np.ndarray:
        """With restarts and an exact likelihood, each start has a short climb of its own.

        Score matching hardly sees the weights of modes, so it may lead them all to a low hill.
        """
        if self.restarts == 1 or not self.run(stage).sweep.exact:
            return theta
        trial, ends = replace(on_trial(self.run(stage)), max_steps=_LEAD_STEPS), [(np.inf, theta)]
        for one in (theta, *starts(self.setup.bound, start, self.restarts, self.given.seed)):
            end, stopped = trial.finish(
                trial.start(one, random_key(self.given.seed, 5), stage), show
            )
            if stopped:
                raise KeyboardInterrupt
            if end.status != Status.NOT_FINITE and self._sharpness(end) < COLLAPSING:
                ends.append((end.history[-1, 0], end.state.theta))
        return min(ends, key=lambda end: end[0])[1]

    def outcome(self, now: Progress, start: np.ndarray) -> tuple[Progress, list[Finding]]:
        """The stage whose parameters are the answer, and what is wrong with them."""
        run = self.run(now.stage)
        if not run.sweep.general.likelihood:
            return now, [*after_fitting(run, start, now, run.sharpness(now))]
        sharpness = 0.0 if now.status == Status.INTERRUPTED else self._sharpness(now)
        findings, why = [*after_fitting(run, start, now, sharpness)], ""
        failed = now.status in (Status.NOT_FINITE, Status.NOISY, Status.STALLED)
        if failed and not any(one.name in _EXPLAINED for one in findings):
            noisy = now.status == Status.NOISY and now.stage.method.drawn
            why = self._obstacle(now) or noisy * "the noise of its draws hides the maximum"
        if not why:
            return now, findings
        led, stage = len(self.objectives) > 1, Stage(0, 0, now.stage.method._replace(drawn=False))
        message = (
            f"The likelihood could not be maximised, as {why}. These are the "
            f"{'parameters from score matching' if led else 'starting values'}. Start from a "
            "density that has a finite normaliser with `init=`, or constrain the parameters so "
            "that it always has one."
        )
        return self.run(stage).start(now.origins[0], now.state.key, stage), [
            Finding("not converged", message)
        ]

    def _obstacle(self, now: Progress) -> str:
        """What keeps the likelihood from being measured at the estimate, or a short way uphill."""
        sweep, theta, key = self.run(now.stage).sweep, now.state.theta, now.state.key
        request = Request(theta, sweep.count, 1, by_row=True)
        if why := sweep.obstacle(request, key):
            return why
        seen = sweep.measure(request, sweep.new_state(), key)[0]
        if not (sweep.dense and seen.finite):
            return ""
        axes = find_directions(seen, sizes_of(seen, sweep.reach(theta)), seen.gradient != 0)[0]
        slopes = seen.gradient @ axes
        step = (
            -axes @ slopes / max(np.sqrt(slopes @ slopes * seen.rows), 1)
        )  # A standard error at most.
        return sweep.obstacle(request._replace(theta=theta + step), key)

    def _sharpness(self, now: Progress) -> float:
        """How sharp the density is, at the end of a likelihood's search, as score matching shows."""
        settled = now.status == Status.CONVERGED and not now.verdict.at_edge.any()
        if settled or len(self.objectives) == 1:
            return 0.0
        run = self.run(Stage(0, 0, now.stage.method._replace(drawn=False)))
        request = Request(now.state.theta, run.sweep.count, 1, by_row=True)
        loss = run.sweep.measure(request, run.sweep.new_state(), now.state.key)[0].loss
        # After finite steps, only a density too sharp for the floats makes its score overflow.
        overflows = np.isfinite(now.history[:, 0]).any() and not np.isfinite(loss)
        return np.inf if overflows else run.solver.task.sharpness(loss)

    def table(self, now: Progress) -> pd.DataFrame:
        """The history of all stages. For the likelihood, the objective is minus the gain."""
        *lines, numbers = now.whole_history.T
        steps = pd.RangeIndex(1, len(numbers) + 1, name="step")
        table = pd.DataFrame(dict(zip(HISTORY_COLUMNS, lines, strict=True)), steps)
        if not isinstance(self.setup.objective, Likelihood):
            return table
        climbing = numbers + 1 == len(self.objectives)
        gain = np.where(climbing, np.append(lines[0][climbing], 0)[0] - lines[0], np.nan)
        return table.assign(
            objective=np.where(climbing, 0 - gain, lines[0]),
            stage=np.where(climbing, "likelihood", "score matching").tolist(),
            likelihood_gain=gain,
        )
