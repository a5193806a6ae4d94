"""The solvers, the rule that picks one, and the check of what they claim."""

from typing import Any

from sm_latent.solvers.base import Search, Solver, Status, Task
from sm_latent.solvers.first_order import DEFAULT_OPTIMIZER, Descent, FirstOrder
from sm_latent.solvers.limited_memory import LimitedMemory
from sm_latent.solvers.linear import LinearSolve
from sm_latent.solvers.penalty import L1, Penalty
from sm_latent.solvers.relay import Guided, Relay
from sm_latent.solvers.trust_region import TrustRegion

__all__ = [
    "L1",
    "MANY",
    "Penalty",
    "Search",
    "Solver",
    "Status",
    "Task",
    "TrustRegion",
    "choose_solver",
]

MANY = 500  # With more parameters, hundreds of gradients cost less than one Newton step.
_GUIDED_LATENTS = 4  # With fewer, a whole fit takes less time than compiling the rough loss.


def choose_solver(task: Task, optimizer: Any, max_steps: int | None) -> Solver:
    sweep, penalty = task.sweep, task.penalty
    bound, problem, shapes = sweep.bound, sweep.problem, sweep.bound.space.free_shapes
    if optimizer is not None:
        return FirstOrder(task, Descent(optimizer, shapes))
    if penalty.program is None and not sweep.table.incomplete and problem.is_quadratic(bound):
        return LinearSolve(task)
    if problem.joint.size >= _GUIDED_LATENTS and sweep.rough:
        return Guided(task, LimitedMemory(task, 0), max_steps)
    # A wide regression is nearly linear, and Newton's steps do not mind how collinear it is.
    # Only the trust region can ask for more particles.
    if len(task.floor) <= MANY or (sweep.exact and bound.layout.given) or sweep.method.drawn:
        return TrustRegion(task)
    adam = FirstOrder(task, Descent(DEFAULT_OPTIMIZER, shapes))
    return Relay(task, LimitedMemory(task, 1) if sweep.exact else adam)
