"""The solvers, the rule that picks one, and the check of what they claim."""

from typing import Any

from sm_latent.data import Row
from sm_latent.estimating import Sweep
from sm_latent.solvers.base import Search, Solver, Status, Task
from sm_latent.solvers.first_order import DEFAULT_OPTIMIZER, Descent, FirstOrder
from sm_latent.solvers.guided import Guided
from sm_latent.solvers.penalty import L1, Penalty
from sm_latent.solvers.second_order import DENSE_LIMIT, LimitedMemory, LinearSolve
from sm_latent.solvers.trust_region import TrustRegion

__all__ = [
    "DENSE_LIMIT",
    "L1",
    "Guided",
    "Penalty",
    "Search",
    "Solver",
    "Status",
    "TrustRegion",
    "choose_solver",
]

_GUIDED_LATENTS = 4  # With fewer, a whole fit takes less time than compiling the rough loss.


def choose_solver(
    sweep: Sweep, penalty: Penalty, optimizer: Any, unit_loss: float, max_steps: int | None
) -> Solver:
    bound, problem, space = sweep.bound, sweep.problem, sweep.bound.space
    batch = sweep.size * sweep.devices.processes
    magnitude = max((abs(bound.columns.centre) + bound.columns.spread).max(), 1)
    sizes = sweep.count, batch, unit_loss
    task = Task(penalty, space.bounded, bound.floor, magnitude, problem.exact, *sizes)
    if optimizer is not None:
        return FirstOrder(task, Descent(optimizer, space.free_shapes))
    row = Row(*(part[0] for part in bound.rows(bound.sample, slice(1))))
    if penalty.program is None and problem.is_quadratic(penalty.weights, row):
        return LinearSolve(task)
    solver: Solver
    if len(space.owners) <= DENSE_LIMIT:
        solver = TrustRegion(task)
    elif problem.exact:
        solver = LimitedMemory(task)
    else:
        solver = FirstOrder(task, Descent(DEFAULT_OPTIMIZER, space.free_shapes))
    if problem.joint.size >= _GUIDED_LATENTS and sweep.rough:
        return Guided(task, solver, bound.layout.width, max_steps)
    return solver
