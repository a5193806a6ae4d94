"""Any Optax optimiser on mini-batches: one pure update, and a rule for when to stop."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sm_latent._jax import Program, evaluate, stage
from sm_latent._numbers import as_float
from sm_latent.errors import ModelError
from sm_latent.estimating import Request, Stats
from sm_latent.model import Params
from sm_latent.model.parameters import unflatten
from sm_latent.solvers.base import Search, Solver, Status, claim
from sm_latent.solvers.check import TOLERANCE

DEFAULT_OPTIMIZER = optax.adam(0.01)
_SHORTEST_WINDOW = 60  # Steps. Later windows are a quarter of the run so far.
_FLAT = 0.1  # A window gains nothing if J falls by less than this share of its standard error.
_DECAY = 0.4  # Updates then shrink by this,
_CLAIMING_RATE = 0.2  # and once they are this small, each such window ends with a claim.
_LEAST_RATE = 1e-3
_FAILURES = 5  # Gradients in a row that may be non-finite.


@dataclass(frozen=True)
class Descent:
    """An Optax update as a step that can be traced. `shapes` are those of θ's parts."""

    optimizer: Any
    shapes: Params

    def __post_init__(self) -> None:
        if not all(callable(getattr(self.optimizer, name, None)) for name in ("init", "update")):
            raise ModelError(
                f"`optimizer` must be an Optax transformation such as optax.adam(0.01), "
                f"not {self.optimizer!r}."
            )

    def init(self, theta: Any) -> Search:
        return Search(theta, Request(theta, 0), self.optimizer.init(unflatten(theta, self.shapes)))

    def step(self, search: Search, stats: Stats) -> Search:
        """The optimiser sees a dict of parameters, and a line search sees the batch's objective."""

        def flat(tree: Any) -> Array:
            return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])

        params, gradient = (unflatten(one, self.shapes) for one in (search.theta, stats.gradient))
        extras = {
            "value": stats.loss,
            "grad": gradient,
            "value_fn": lambda p: stats.objective(flat(p)),
        }
        optimizer = self.optimizer
        if isinstance(optimizer, optax.GradientTransformation):
            optimizer = optax.with_extra_args_support(optimizer)
        updates, memory = optimizer.update(gradient, search.memory, params, **extras)
        theta = search.theta + flat(updates)
        request = search.request._replace(theta=theta)
        return search._replace(theta=theta, request=request, memory=memory, steps=search.steps + 1)


class _Memory(NamedTuple):
    point: np.ndarray
    optimizer: Any
    last: np.ndarray  # The last window's mean point.
    sums: np.ndarray  # Over this window's rows: of the point, its square, the gradient and V,
    losses: np.ndarray  # and for each step, the rows, the loss and the rows' variance.
    opened: int = 0
    previous: float = np.inf  # The last window's mean loss.
    ahead: float = 0.0  # The standard errors that were left along its path.
    rate: float = 1.0
    failures: int = 0


@dataclass(frozen=True)
class FirstOrder(Solver):
    """Steps are grouped in windows of whole passes, and the answer is a window's mean point."""

    descent: Descent

    name = "Optax"
    max_steps = 20_000
    remedy = "Try another learning rate, or leave `optimizer` out."

    def init(self, theta: np.ndarray) -> Search:
        optimizer = evaluate(lambda theta: self.descent.init(theta).memory, as_float(theta))
        memory = _Memory(theta, optimizer, theta, np.zeros((4, len(theta))), np.zeros((0, 3)))
        return self._ask(Search(theta, Request(theta, 0), memory))

    def step(self, search: Search, stats: Stats) -> Search:
        memory, point, penalty = search.memory, search.memory.point, self.task.penalty
        search = search._replace(steps=search.steps + 1, accepted=True)
        loss = stats.loss + penalty.absolute(point)
        gradient = stats.gradient + penalty.weights * np.sign(point - penalty.kinks)
        inputs = *as_float((point, loss, gradient)), memory.optimizer, stats.objective
        # A mini-batch need not have rows of every part of the table.
        parts = tuple(np.shape(leaf) for leaf in jax.tree.leaves(stats.objective))
        if parts not in self._programs:
            self._programs[parts] = stage(self._update, *inputs)
        change, optimizer = self._programs[parts].run(*inputs)
        if not (stats.finite and np.isfinite(change).all()):
            memory = memory._replace(point=search.theta, failures=memory.failures + 1)
            status = Status.NOT_FINITE if memory.failures > _FAILURES else Status.RUNNING
            return self._ask(search._replace(memory=memory, status=status, accepted=False))

        memory = memory._replace(
            point=np.maximum(point + memory.rate * change, np.minimum(self.task.floor, point)),
            optimizer=optimizer,
            sums=memory.sums + stats.rows * np.stack([point, point**2, gradient, stats.variance]),
            losses=np.vstack([memory.losses, [stats.rows, loss, stats.loss_variance]]),
        )
        search = self._ask(search._replace(memory=memory))
        if (
            memory.rate == 1
        ):  # If it is stopped now, the answer averages the last tenth of the path.
            weight = min(1, 10 / search.steps)
            theta = search.theta + weight * (point - search.theta)
            search = search._replace(theta=theta, averaged=int(stats.rows / weight))
        period, length = -(-self.task.rows // self.task.batch), search.steps - memory.opened
        if search.steps % period or length < max(_SHORTEST_WINDOW, memory.opened / 4):
            return search
        return self._close_window(search, length // period)

    def resume(self, search: Search, stats: Stats) -> Search:
        stalled = search.memory.rate < _LEAST_RATE
        return self._ask(search._replace(status=Status.STALLED if stalled else Status.RUNNING))

    def _ask(self, search: Search) -> Search:
        return search._replace(
            request=Request(search.memory.point, self.task.rows, batch=search.steps)
        )

    @cached_property
    def _programs(self) -> dict[tuple, Program]:
        return {}

    def _update(
        self, theta: Array, loss: Array, gradient: Array, memory: Any, objective: Any
    ) -> Any:
        stats = Stats(loss, gradient, objective=lambda at: objective(at) + self.task.penalty(at))
        moved = self.descent.step(Search(theta, Request(theta, 0), memory), stats)
        return moved.theta - theta, moved.memory

    def _close_window(self, search: Search, passes: int) -> Search:
        memory, task = search.memory, self.task
        rows, losses, variances = memory.losses.T
        mean, square, gradient, variance = memory.sums / rows.sum()
        loss = np.average(losses, weights=rows)
        # An entry that hovers about a kink of the penalty, or about its floor, is on it.
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        on_kink = (task.penalty.weights > 0) & (np.abs(mean - task.penalty.kinks) <= spread)
        theta = np.where(
            on_kink, task.penalty.kinks, np.where(mean - task.floor <= 2 * spread, task.floor, mean)
        )

        by_pass = [part.mean() for part in np.array_split(losses, min(passes, len(losses)))]
        gain = memory.previous - loss - 2 * np.std(by_pass) / np.sqrt(max(passes - 1, 1))
        # With more parameters than rows, J goes on falling by fitting the rows' own noise.
        error = np.sqrt(variances.mean() / task.rows) * max(1, len(theta) / task.rows)
        # J's own error can hide a slow approach, which the gradient along the path still shows.
        path = theta - memory.last
        ahead = -gradient @ path / (np.sqrt(variance @ path**2 / task.rows) or np.inf)
        closing = TOLERANCE < ahead < memory.ahead / 2
        flat = gain <= _FLAT * error and ahead <= TOLERANCE * np.sqrt(len(theta)) and not closing
        memory = memory._replace(
            last=theta,
            ahead=ahead,
            sums=0 * memory.sums,
            losses=memory.losses[:0],
            opened=search.steps,
            previous=loss,
            rate=memory.rate * (_DECAY if flat else 1),
            failures=0,
        )
        claims = flat and search.memory.rate < _CLAIMING_RATE
        search = search._replace(theta=theta, memory=memory, averaged=int(rows.sum()))
        return claim(search, task.rows) if claims else search
