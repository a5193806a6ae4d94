"""The solvers, the rule that picks among them, and the check of what they claim."""

from dataclasses import replace

import optax

from sm_latent.solvers.base import Search, Solver, Status, Task
from sm_latent.solvers.first_order import DEFAULT_OPTIMIZER, FirstOrder
from sm_latent.solvers.limited_memory import LimitedMemory
from sm_latent.solvers.linear import LinearSolve
from sm_latent.solvers.penalty import L1, Penalty
from sm_latent.solvers.trust_region import TrustRegion

__all__ = ["L1", "MANY", "Penalty", "Search", "Solver", "Status", "Task", "TrustRegion"]

MANY = 500  # With more parameters, hundreds of gradients cost less than one Newton step.
_GUIDED_LATENTS = 3  # With fewer, a whole fit takes less time than compiling the rough loss.
_ROUGH_ROWS = 100  # For each parameter. The trust region adds rows by itself.


def choose_solvers(task: Task, optimizer: optax.GradientTransformation | None) -> list[Solver]:
    """One solver, or a *leader* whose steps are cheap and then the trust region."""
    sweep, last = task.sweep, TrustRegion(task)
    bound, problem = sweep.bound, sweep.problem
    if optimizer is not None:
        return [FirstOrder(task, optimizer)]
    if task.penalty.program is None and not sweep.table.incomplete and problem.is_quadratic(bound):
        return [LinearSolve(task)]
    if problem.joint.size >= _GUIDED_LATENTS and sweep.rough:
        fewer = replace(task, rows=task.about(_ROUGH_ROWS * task.size))
        return [LimitedMemory(fewer, rough=True), last]
    if task.valleys:
        return [LimitedMemory(task), last]
    # A wide regression is nearly linear, and Newton's steps do not mind how collinear it is.
    # Only the trust region can ask for more particles.
    if task.size <= MANY or (sweep.exact and bound.layout.given) or sweep.method.drawn:
        return [last]
    return [LimitedMemory(task) if sweep.exact else FirstOrder(task, DEFAULT_OPTIMIZER), last]
