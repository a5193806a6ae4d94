"""Any Optax optimiser on mini-batches: one pure update, and a rule for when to stop."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import register_dataclass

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
_IDLE = 0.1  # A window is idle if J falls by less than this share of its standard error.
_DECAY = 0.4  # Updates then shrink by this,
_CLAIMING_RATE = 0.1  # and once they are this small, each idle window ends with a claim.
_LEAST_RATE = 1e-3
_RETRIES = 5  # Gradients in one window that may be non-finite.


def on_vectors(
    optimizer: optax.GradientTransformation, shapes: Params
) -> optax.GradientTransformation:
    """The optimiser for θ as one vector, though it still sees a dict of parts with these `shapes`.

    Its `update` takes `Stats` in place of a gradient, as a line search needs the batch's objective.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ModelError(
            f"`optimizer` must be an Optax transformation such as optax.adam(0.01), "
            f"not {optimizer!r}."
        )
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = optax.with_extra_args_support(optimizer)

    def update(stats: Stats, state: optax.OptState, theta: Array) -> tuple[Array, optax.OptState]:
        gradient = unflatten(stats.gradient, shapes)
        change, state = optimizer.update(
            gradient,
            state,
            unflatten(theta, shapes),
            value=stats.loss,
            grad=gradient,
            value_fn=lambda parts: stats.objective(ravel_pytree(parts)[0]),
        )
        return ravel_pytree(change)[0], state

    return optax.GradientTransformation(lambda at: optimizer.init(unflatten(at, shapes)), update)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Window(Search):
    """The optimiser's own *point* is that of the request. θ is a mean of such points."""

    optimizer: optax.OptState
    last: np.ndarray  # The last window's mean point.
    sums: np.ndarray  # Over this window's rows: of the point, its square, the gradient and V,
    losses: np.ndarray  # and for each step, the rows, the loss and the rows' variance.
    previous: float = np.inf  # The last window's mean loss.
    rate: float = 1.0  # The factor on the optimiser's updates.


@dataclass(frozen=True)
class FirstOrder(Solver[Window]):
    """Steps are grouped in windows of whole passes, and the answer is a window's mean point."""

    optimizer: optax.GradientTransformation
    # One for each shape of a mini-batch, which need not have rows of every part of the table.
    _updates: dict[tuple, Program] = field(default_factory=dict)

    name = "Optax"
    max_steps = 20_000
    remedy = "Try another learning rate, or leave `optimizer` out."

    @cached_property
    def descent(self) -> optax.GradientTransformation:
        return on_vectors(self.optimizer, self.task.sweep.bound.space.free_shapes)

    def init(self, theta: np.ndarray) -> Window:
        return Window(
            theta,
            Request(theta, self.task.rows, batch=0),
            optimizer=evaluate(self.descent.init, as_float(theta)),
            last=theta,
            sums=np.zeros((4, len(theta))),
            losses=np.zeros((0, 3)),
        )

    def step(self, search: Window, stats: Stats) -> Window:
        task, point, steps = self.task, search.request.theta, search.steps + 1
        loss = stats.loss + task.penalty.absolute(point)
        gradient = stats.gradient + task.penalty.weights * np.sign(point - task.penalty.kinks)
        inputs = *as_float((point, loss, gradient)), stats.objective, search.optimizer
        shapes = tuple(map(np.shape, jax.tree.leaves(stats.objective)))
        if shapes not in self._updates:
            self._updates[shapes] = stage(self._update, *inputs)
        change, optimizer = self._updates[shapes].run(*inputs)
        search = replace(search, steps=steps, accepted=stats.finite and np.isfinite(change).all())
        if not search.accepted:  # It goes back to the answer so far.
            status = Status.NOT_FINITE if search.retries >= _RETRIES else Status.RUNNING
            return self._ask(replace(search, retries=search.retries + 1), search.theta, status)

        if search.rate == 1:  # If it is stopped now, the answer averages the path's last tenth.
            weight = min(1, 10 / steps)
            theta = search.theta + weight * (point - search.theta)
            search = replace(search, theta=theta, averaged=int(stats.rows / weight))
        search = replace(
            search,
            optimizer=optimizer,
            sums=search.sums + stats.rows * np.stack([point, point**2, gradient, stats.variance]),
            losses=np.vstack([search.losses, [stats.rows, loss, stats.loss_variance]]),
        )
        point = np.maximum(point + search.rate * change, np.minimum(task.floor, point))
        search = self._ask(search, point)
        period, length = -(-task.rows // task.batch), len(search.losses)
        if steps % period or length < max(_SHORTEST_WINDOW, steps / 5):
            return search
        return self._close_window(search, max(length // period, 1))

    def resume(self, search: Window, stats: Stats) -> Window:
        status = Status.STALLED if search.rate < _LEAST_RATE else Status.RUNNING
        return self._ask(search, search.theta, status)

    def _ask(self, search: Window, point: np.ndarray, status: Status = Status.RUNNING) -> Window:
        request = Request(point, self.task.rows, batch=search.steps)
        return replace(search, request=request, status=status)

    def _update(
        self, point: Array, loss: Array, gradient: Array, objective: Callable, state: optax.OptState
    ) -> tuple[Array, optax.OptState]:
        stats = Stats(loss, gradient, objective=lambda at: objective(at) + self.task.penalty(at))
        return self.descent.update(stats, state, point)

    def _close_window(self, search: Window, passes: int) -> Window:
        task, kinks = self.task, self.task.penalty.kinks
        rows, losses, variances = search.losses.T
        mean, square, gradient, variance = search.sums / rows.sum()
        # An entry that hovers about its floor, or about a kink of the penalty, is on it.
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        theta = np.where(mean - task.floor <= 2 * spread, task.floor, mean)
        theta = np.where(task.penalty.sparse & (np.abs(mean - kinks) <= spread), kinks, theta)

        loss = np.average(losses, weights=rows)
        noise = np.std([one.mean() for one in np.array_split(losses, passes)]) / np.sqrt(passes)
        # With more parameters than rows, J goes on falling by fitting the rows' own noise.
        error = np.sqrt(variances.mean() / task.rows) * max(1, task.size / task.rows)
        # J's own error can hide a slow approach, which the gradient along the path still shows.
        path = theta - search.last
        sloping = -gradient @ path > TOLERANCE * np.sqrt(task.size * variance @ path**2 / task.rows)
        idle = search.previous - loss <= 2 * noise + _IDLE * error and not sloping
        search = replace(
            search,
            theta=theta,
            averaged=int(rows.sum()),
            retries=0,
            last=theta,
            sums=0 * search.sums,
            losses=search.losses[:0],
            previous=loss,
            rate=search.rate * (_DECAY if idle else 1),
        )
        return claim(search, task.rows) if idle and search.rate < _CLAIMING_RATE else search
