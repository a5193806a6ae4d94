"""The stages of a fit, for a model that is bound in one precision."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from sm_latent.data import Table
from sm_latent.errors import Finding
from sm_latent.estimating import Sweep
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.problem import context_of
from sm_latent.fitting.ascent import Ascent, start_objective
from sm_latent.fitting.loop import Progress, Run
from sm_latent.fitting.restarts import break_symmetry
from sm_latent.fitting.units import bulk, carry_start
from sm_latent.fitting.verdict import after_fitting
from sm_latent.frontends import BoundModel, Model
from sm_latent.model import Params
from sm_latent.objectives import Likelihood, Objective
from sm_latent.posterior import Engine
from sm_latent.solvers import MANY, Penalty, Task, TrustRegion, choose_solver


class Settings(NamedTuple):
    """The arguments of `fit`, with its choices in place of those that were left out."""

    objective: Objective
    engine: Engine
    optimizer: Any
    penalty: Callable[[Params], Array] | None
    max_steps: int | None
    seed: int
    restarts: int | None
    devices: Devices
    start: np.ndarray
    own_start: bool  # Whether that is the model's, as no `init` was given.


class Plan(NamedTuple):
    """`run` minimises `matching`. Under `Likelihood`, `ascent` goes on from there."""

    matching: Objective
    run: Run
    ascent: Ascent | None
    restarts: int

    @classmethod
    def of(cls, bound: BoundModel, table: Table, held_out: Table | None, given: Settings) -> "Plan":
        climbs, engine, seed = isinstance(given.objective, Likelihood), given.engine, given.seed
        matching, valid = start_objective(bound) if climbs else (given.objective, True)
        sweep = Sweep.of(bound, table, matching, engine, seed, given.devices)
        beside = None if held_out is None else sweep.on(held_out)
        if held_out is not None and held_out.incomplete > table.incomplete:
            beside = Sweep.of(bound, held_out, matching, engine, seed)  # Holes need other code.

        columns, penalty = bound.columns, Penalty.of(given.penalty, bound, given.start)
        weights = context_of(bound, table).weights(getattr(matching, "scale", None))
        unit_loss = (weights / bulk(bound)[1] ** 2).sum() / 2
        unit_variance = (weights / np.maximum(columns.spread, columns.discrete) ** 2).min()
        batch = sweep.size * given.devices.processes
        task = Task(sweep, penalty, sweep.count, batch, unit_loss, unit_variance)
        solver = choose_solver(task, given.optimizer, given.max_steps)
        run = Run(sweep, solver, given.max_steps or solver.max_steps, beside)
        count = given.restarts or (bound.model._restarts if given.own_start and valid else 1)
        ascent = Ascent.after(run, given.max_steps, seed, count) if climbs else None
        return cls(matching, ascent.leading(valid) if ascent else run, ascent, count)

    def starts(self, given: Settings) -> tuple[np.ndarray, np.ndarray]:
        """The start as it suits the table, and the first θ, in which its symmetries are broken."""
        solver, bound, start = self.run.solver, self.run.sweep.bound, given.start
        theta = start if given.optimizer else break_symmetry(bound, start, given.seed)
        # A family starts itself from the data, and `init` is the user's own choice.
        ignorant = given.own_start and type(bound.model) is Model
        searches = self.run.max_steps and isinstance(solver.final, TrustRegion)
        if ignorant and searches and len(theta) <= MANY:
            start = theta = carry_start(self.run.sweep, theta, solver.task.unit_loss)
        return start, theta

    def outcome(
        self, now: Progress, start: np.ndarray, confirm: bool
    ) -> tuple[Run, Progress, list[Finding]]:
        """The stage whose parameters are the answer, and what is wrong with them.

        `confirm` says that the search was made in another precision.
        """
        if self.ascent:
            last = self.ascent.runs[now.ascent.normaliser]
            now = now._replace(ascent=last.confirm(now.ascent)) if confirm else now
            return self.ascent.outcome(now, start)
        now = self.run.confirm(now) if confirm else now
        return self.run, now, [*after_fitting(self.run, start, now, self.run.sharpness(now))]
