"""What each stage of a fit is: a measure and a solver. `course.py` says which follows which."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import optax
from jax import Array

from sm_latent._numbers import random_key
from sm_latent.estimating import Method, Sweep
from sm_latent.estimating.problem import biases_neighbours, context_of, has_one_orthant
from sm_latent.fitting.choice import Choice
from sm_latent.fitting.loop import Progress, Run, Stage
from sm_latent.fitting.setup import Setup
from sm_latent.fitting.starts import break_symmetry
from sm_latent.fitting.units import bulk, carry_start
from sm_latent.frontends import Model
from sm_latent.inference.findings import has_scores
from sm_latent.integrals.placing import Rule
from sm_latent.model import Params
from sm_latent.model.parameters import flatten
from sm_latent.objectives import Denoising, Implicit, Likelihood, Objective
from sm_latent.posterior import HMC, Engine, Orthant, Quadrature
from sm_latent.solvers import MANY, Penalty, Task, TrustRegion, choose_solvers
from sm_latent.solvers.check import AIM

_START_STEPS = 100  # The most that the trust region spends on a start for the likelihood.
_FIRST_STEPS = 30  # Most sampled fits end within these. One that does not may be going astray.
_NOISE = 0.3  # Of a start by Denoising, in deviations of the data.
_TRIAL_ROWS = 4096  # Or ten for each parameter, if that is more.


@dataclass(frozen=True)
class Plan(Setup):
    """A set-up in one precision, with the arguments of `fit` that steer the search."""

    choice: Choice
    optimizer: optax.GradientTransformation | None
    penalty_function: Callable[[Params], Array] | None
    max_steps: int | None
    seed: int
    restarts: int
    start: np.ndarray
    own_start: bool  # Whether that is the model's, as no `init` was given.
    show: bool
    _sweeps: dict[tuple[int, bool], Sweep] = field(default_factory=dict, init=False)
    _runs: dict[bytes, Run] = field(default_factory=dict, init=False)

    @cached_property
    def objectives(self) -> list[Objective]:
        """Those that the stages may have. Score matching starts a likelihood that is costly."""
        bound, last = self.bound, self.objective
        if not isinstance(last, Likelihood):
            return [last, Likelihood()] if self.choice.provisional else [last]
        sampled = bound.flattened.continuous and not isinstance(self.engine, Quadrature)
        quick = bound.description.atomic or isinstance(self.engine, Orthant)
        if quick or (bound.known.normalised and not sampled):
            return [last]
        if not biases_neighbours(bound) and has_scores(bound):
            return [bound.model._objective or Implicit(scale="data"), last]
        if bound.columns.support.real.all():
            return [Denoising(_NOISE * bound.columns.spread, scale="data"), last]
        return [last]

    @cached_property
    def penalty(self) -> Penalty:
        return Penalty.of(self.penalty_function, self.bound, self.start, self.rows)

    @cached_property
    def first(self) -> Progress:
        """The first stage, from a start that suits the table and has its symmetries broken."""
        bound, theta = self.bound, self.start
        if not self.choice.provisional:  # Any refusal comes before the work.
            self._sweep(len(self.objectives) - 1, Method(theta))
        if not self.optimizer:
            theta = break_symmetry(bound, theta, self.seed)
        run = self.run(Stage(0, Method(theta), leading=False))
        # A family starts itself from the data, and `init` is the user's own choice.
        ignorant = self.own_start and type(bound.model) is Model and len(theta) <= MANY
        if ignorant and isinstance(run.solver, TrustRegion) and not run.sweep.normaliser:
            theta = carry_start(run.sweep, theta, run.solver.task.unit_loss)
        # The start may be far from the answer, so it says more of the modes than of the nodes.
        level, modes = Rule() if run.sweep.problem.points else run.sweep.finer(theta, 1).rule
        method = run.sweep.method._replace(rule=Rule(min(level, 1), max(modes, 1)))
        return self.run(Stage(0, method)).start(theta, random_key(self.seed, 0))

    def engine_of(self, number: int) -> Engine:
        """In a Gaussian, weighted points take over from HMC once score matching falls short."""
        taken = number and self.choice.provisional and type(self.engine) is HMC
        return Orthant() if taken and has_one_orthant(self.bound) else self.engine

    def is_last(self, stage: Stage) -> bool:
        """Whether the fit may end with it, as it is more than a start."""
        return self.choice.provisional or stage.number + 1 == len(self.objectives)

    def opening(self, stage: Stage) -> Run:
        """A run of the first objective, with the rule of a later `stage`."""
        return self.run(Stage(0, stage.method._replace(drawn=False), leading=False))

    def run(self, stage: Stage) -> Run:
        key = flatten(stage).tobytes()
        if key not in self._runs:
            self._runs[key] = self._run(stage)
        return self._runs[key]

    def _run(self, stage: Stage) -> Run:
        task, allowed, last = self._task(stage), self.max_steps, self.is_last(stage)
        # A normaliser costs as much for a mini-batch as for all rows.
        costly = bool(task.sweep.normaliser or stage.number)
        solvers = choose_solvers(task, None if costly else self.optimizer)
        solver = solvers[0 if stage.leading else -1]
        max_steps = np.inf if allowed else solver.max_steps
        if isinstance(solver, TrustRegion) and (
            not last or (stage.trial and task.sweep.general.likelihood)
        ):
            max_steps = _START_STEPS
        first = self.choice.provisional and stage.leading and not (costly or stage.trial)
        if first and isinstance(solver, TrustRegion) and task.sweep.sampled:
            max_steps = _FIRST_STEPS
        return Run(
            stage,
            task.sweep,
            solver,
            held_out=None if costly or stage.trial else self._held_out(stage, task.sweep),
            max_steps=max_steps,
            # Of the user's steps, a start for the likelihood has half, and rough steps a quarter.
            deadline=(allowed or np.inf) / (1 if last else 2) / (4 if solver.rough else 1),
            checked=last and not (stage.trial or solver.rough),
            leads=solver is not solvers[-1],
        )

    def _sweep(self, number: int, method: Method) -> Sweep:
        """Stages with the same objective and method share one, and so its traced code."""
        key = number, method.drawn
        if key not in self._sweeps:
            engine = self.engine_of(number)
            settings = self.objectives[number], engine, self.seed, self.devices, method
            controlled = method.drawn and has_scores(self.bound, method.anchor)
            self._sweeps[key] = Sweep.of(self.bound, self.table, *settings, controlled=controlled)
        self._sweeps[key] = self._sweeps[key].by(method)
        return self._sweeps[key]

    def _held_out(self, stage: Stage, sweep: Sweep) -> Sweep | None:
        rows = self.held_out
        if rows and rows.incomplete > sweep.table.incomplete:  # Holes need other code.
            settings = self.objectives[stage.number], self.engine, self.seed
            return Sweep.of(sweep.bound, rows, *settings, method=stage.method)
        return sweep.on(rows) if rows else None

    def _task(self, stage: Stage) -> Task:
        sweep = self._sweep(stage.number, stage.method)
        bound, rows, batch = sweep.bound, sweep.count, sweep.size * sweep.devices.processes
        if stage.trial or (sweep.general.noisy and not self.is_last(stage)):
            rows = min(max(_TRIAL_ROWS, 10 * len(bound.floor)), rows)
        if stage.method.drawn:
            # The noise of particles gathers in the few directions that the controls do not reach.
            return Task(sweep, self.penalty, rows, sweep.count, np.inf, 1.0, AIM / 3)
        if sweep.general.likelihood:  # It has no units, and its V equals its C.
            return Task(sweep, self.penalty, rows, batch, np.inf, 1.0, AIM)
        scale = getattr(self.objectives[stage.number], "scale", None)
        weights = context_of(bound, sweep.table).weights(scale)
        unit_loss = (weights / bulk(bound)[1] ** 2).sum() / 2
        unit_variance = (
            weights / np.maximum(bound.columns.spread, bound.columns.discrete) ** 2
        ).min()
        return Task(sweep, self.penalty, rows, batch, unit_loss, unit_variance, AIM)
