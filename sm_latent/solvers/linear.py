"""The minimiser of a quadratic objective."""

from dataclasses import replace

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Solver, Status, claim
from sm_latent.solvers.distance import EXACT_AIM, measure_distance
from sm_latent.solvers.local import Local
from sm_latent.solvers.quadratic import Quadratic

_SOLVES = 4  # The most. Those after the first remove its rounding error.


class LinearSolve(Solver[Search]):
    """All its solves are part of one step."""

    name = "linear solve"

    def init(self, theta: np.ndarray) -> Search:
        return Search(theta, Request(theta, self.task.rows, by_row=True), self.task.rows)

    def step(self, search: Search, stats: Stats) -> Search:
        if not stats.finite:
            return replace(search, steps=1, status=Status.NOT_FINITE)
        local, solves = Local(self.task, search.request, stats), search.retries
        if solves and (solves == _SOLVES or measure_distance(local).excess < EXACT_AIM**2):
            return claim(replace(search, steps=1), stats.rows)
        hessian = self.task.sweep.hessian(search.request, random_key(0)).matvec
        return replace(
            self.init(search.theta + Quadratic(local, hessian).step()), retries=solves + 1
        )
