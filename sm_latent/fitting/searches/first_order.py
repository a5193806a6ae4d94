"""Any Optax optimiser on mini-batches, with a stopping rule and an averaged answer.

Steps are grouped into windows of whole passes over the rows. When a window gains nothing, the
updates shrink. When they are small and the window's mean gradient is far below its statistical
error, the search ends with the mean of that window.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from sm_latent._jax import Program, evaluate, stage
from sm_latent._numbers import as_float
from sm_latent.errors import ModelError
from sm_latent.estimating import Evaluator
from sm_latent.estimating.problem import Batch, Problem
from sm_latent.fitting.penalty import Penalty
from sm_latent.fitting.searches.base import Search, State, Status, on_floor
from sm_latent.model import Space
from sm_latent.model.parameters import unflatten

_SHORTEST_WINDOW = 60
_SPIKE = 20  # A gradient this many times its usual length is taken again,
_CATCH_UP = 20  # after so many more transitions.
_DECAY, _FINAL_RATE = 0.4, 0.2


def gradient_is_noise(gradient: np.ndarray, variance: np.ndarray, fraction: float) -> bool:
    """Whether a gradient's mean square, in units of its sampling variance, is below `fraction`."""
    return bool(np.mean(gradient**2 / (variance + 1e-4 * np.median(variance) + 1e-300)) <= fraction)


def improvement_is_negligible(improvement: float, spread: float, rows: int) -> bool:
    """Whether J fell by less than a tenth of its own standard error."""
    return bool(improvement <= 0.1 * spread / np.sqrt(rows))


def check_optimizer(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ModelError(
            f"`optimizer` must be an Optax transformation such as optax.adam(0.01), "
            f"not {optimizer!r}."
        )
    return optax.with_extra_args_support(optimizer)


def optax_update(
    optimizer: Any,
    space: Space,
    theta: Array,
    gradient: Array,
    state: Any,
    value: Array,
    objective: Callable[[Array], Array],
) -> tuple[Array, Any]:
    """The change in θ. The optimiser sees a dict of parameters, and a line search the objective."""

    def flat(tree: Any) -> Array:
        return jax.numpy.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])

    params, slopes = (unflatten(vector, space.free_shapes) for vector in (theta, gradient))
    extras = {"value": value, "grad": slopes, "value_fn": lambda params: objective(flat(params))}
    updates, state = optimizer.update(slopes, state, params, **extras)
    return flat(updates), state


@dataclass(frozen=True, kw_only=True)
class _State(State):
    point: np.ndarray
    optimiser: list[np.ndarray]
    rate: float = 1.0
    failures: int = 0
    usual: float = 0.0  # A running mean of the gradient's length.
    opened: int = 0  # The step at which this window began,
    sums: np.ndarray  # and its sums of the point, its square, the gradient and that's variance.
    losses: np.ndarray  # Each step's row count, loss and squared loss.
    previous: float = np.inf


class FirstOrder(Search):
    name = "Optax"
    max_steps = 20_000

    def __init__(self, evaluator: Evaluator, penalty: Penalty, optimizer: Any) -> None:
        super().__init__(evaluator, penalty)
        self.optimizer, self.space = check_optimizer(optimizer), evaluator.bound.space
        self.update: Program | None = None

    def start(self, theta: np.ndarray, rows: int) -> State:
        state = evaluate(self.optimizer.init, unflatten(as_float(theta), self.space.free_shapes))
        leaves, self.structure = jax.tree.flatten(state)
        sums, losses = np.zeros((4, len(theta))), np.zeros((0, 3))
        return _State(
            theta=theta, point=theta, rows=rows, optimiser=leaves, sums=sums, losses=losses
        )

    def advance(self, state: State, steps_left: int, report: Callable[[State], None]) -> State:
        assert isinstance(state, _State)
        evaluator, point = self.evaluator, state.point
        period = -(-state.rows // (evaluator.size * evaluator.devices.processes))
        turn, position = divmod(state.steps, period)
        places = evaluator.first(state.rows)
        places = np.array_split(np.roll(places, turn * (evaluator.size // 3)), period)[position]
        losses, gradient, variance = evaluator.gradient(point, places)
        if evaluator.sampler and np.linalg.norm(gradient) > _SPIKE * state.usual > 0:
            # One row whose chains lag can undo the whole fit. A true spike is found again.
            losses, gradient, variance = evaluator.gradient(point, places, _CATCH_UP)
        length = float(np.linalg.norm(gradient))
        count, total, squares = evaluator.devices.total(
            np.array([len(losses), losses.sum(), losses @ losses])
        )
        value, slope = self.penalty.smooth(point)
        gradient = gradient + slope + self.penalty.weights * np.sign(point)
        value += self.penalty.weights @ np.abs(point) + total / count
        change, optimiser = self._update(state, gradient, value)

        state = replace(state, steps=state.steps + 1)
        if not (np.isfinite(value) and np.isfinite(gradient).all() and np.isfinite(change).all()):
            if evaluator.sampler:
                evaluator.sampler.forget()
            status = Status.NOT_FINITE if state.failures >= 5 else Status.RUNNING
            return replace(state, point=state.theta, failures=state.failures + 1, status=status)

        sums = state.sums + count * np.stack([point, point**2, gradient, variance])
        window = np.vstack([state.losses, [count, value * count, squares - total**2 / count]])
        state = replace(
            state,
            point=self.above_floor(point, point + state.rate * change),
            optimiser=optimiser,
            sums=sums,
            losses=window,
            loss=total / count,
            usual=0.9 * state.usual + 0.1 * length if state.usual else length,
        )
        if state.rate == 1:  # If it is stopped now, the answer averages the last tenth of the path.
            weight = min(1, 10 / state.steps)
            theta = state.theta + weight * (point - state.theta)
            state = replace(state, theta=theta, averaged=int(count / weight))
        passes = (state.steps - state.opened) // period
        if state.steps % period == 0 and passes * period >= max(_SHORTEST_WINDOW, state.opened / 4):
            return self._close_window(state, passes)
        return state

    def _update(
        self, state: _State, gradient: np.ndarray, value: float
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        def update(
            problem: Problem, batch: Batch, theta: Array, gradient: Array, value: Array, leaves: Any
        ) -> Any:
            def objective(theta: Array) -> Array:
                return problem.losses(
                    theta, batch
                ) @ batch.counts / batch.counts.sum() + self.penalty(theta)

            before = jax.tree.unflatten(self.structure, leaves)
            change, after = optax_update(
                self.optimizer, self.space, theta, gradient, before, value, objective
            )
            return change, jax.tree.leaves(after)

        inputs = (
            self.evaluator.problem,
            self.evaluator.last_batch,
            *as_float((state.point, gradient, value)),
            state.optimiser,
        )
        self.update = self.update or stage(update, *inputs)
        return self.update.run(*inputs)

    def _close_window(self, state: _State, passes: int) -> _State:
        visits, total, scatter = state.losses.sum(0)
        mean, square, gradient, variance = state.sums / visits
        gradient[on_floor(mean, self.evaluator.bound.floor) & (gradient > 0)] = 0
        hovering = (self.penalty.weights > 0) & (2 * mean**2 <= square)
        blocks = np.array(
            [part.sum(0) for part in np.array_split(state.losses, min(passes, len(state.losses)))]
        )
        noise = np.std(blocks[:, 1] / blocks[:, 0]) / np.sqrt(max(passes - 1, 1))
        gain = state.previous - total / visits - 2 * noise

        spread = np.sqrt(scatter / visits)
        if gradient_is_noise(gradient, variance / state.rows, 0.001):
            # With more parameters than rows, J goes on falling by fitting the rows' own noise.
            spread *= max(1, len(mean) / state.rows)
        final = state.rate < _FINAL_RATE
        at_rest = improvement_is_negligible(gain, spread, state.rows) and gradient_is_noise(
            gradient, variance / state.rows, 0.05 if final else 1
        )

        state = replace(state, theta=np.where(hovering, 0, mean), averaged=int(visits))
        if at_rest and final:  # The window stays open until it has averaged the noise away.
            enough = self.evaluator.exact or visits >= min(10 * state.rows, 200_000)
            return replace(state, status=Status.CONVERGED if enough else Status.RUNNING)
        return replace(
            state,
            rate=state.rate * (_DECAY if at_rest else 1),
            previous=total / visits,
            opened=state.steps,
            failures=0,
            sums=0 * state.sums,
            losses=state.losses[:0],
        )
