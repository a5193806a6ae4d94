"""The minimiser of a quadratic objective."""

import numpy as np

from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Solver, Status, claim
from sm_latent.solvers.distance import EXACT_AIM, measure_distance
from sm_latent.solvers.local import Local
from sm_latent.solvers.quadratic import Quadratic

_SOLVES = 4  # The most. Those after the first remove its rounding error.


class LinearSolve(Solver):
    """All its solves are part of one step."""

    name = "linear solve"
    max_steps = 1

    def init(self, theta: np.ndarray) -> Search:
        return Search(
            theta, Request(theta, self.task.rows, by_row=True), 0, averaged=self.task.rows
        )

    def step(self, search: Search, stats: Stats) -> Search:
        if not stats.finite:
            return search._replace(steps=1, status=Status.NOT_FINITE)
        request, solves, none = search.request, search.memory, 0 * search.theta
        local = Local(self.task, request, stats, none > 0)
        if solves and (solves == _SOLVES or measure_distance(local).excess < EXACT_AIM**2):
            return claim(search._replace(steps=1), stats.rows)
        hessian = self.task.sweep.hessian(request, np.zeros(2, int)).matvec
        theta = search.theta + Quadratic(local, hessian, none, 0).step()
        return search._replace(
            theta=theta, request=request._replace(theta=theta), memory=solves + 1
        )
