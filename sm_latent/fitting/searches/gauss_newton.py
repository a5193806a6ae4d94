"""Trust-region quasi-Newton steps from the Gauss-Newton metric, on a growing share of the rows.

The search ends when both the distance left and the Monte Carlo error are a small fraction of the
estimate's statistical error. The longer J stays flat, the more weakly held directions are given up,
so that a network with weights to spare comes to rest too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sm_latent.estimating import Moments
from sm_latent.fitting.searches.base import Search, State, Status, on_floor, tail_average
from sm_latent.fitting.searches.quadratic import minimise_quadratic, with_secants
from sm_latent.fitting.searches.yardstick import Yardstick

TOLERANCE = 0.11  # In standard errors. It doubles by the 200th averaged pass.
_EXACT_TOLERANCE = 1e-3
_SECANTS = 20
_RIDGES = 1e-6, 3e-2


@dataclass(frozen=True, kw_only=True)
class _State(State):
    trial: np.ndarray  # Where to look next,
    anchor: np.ndarray  # and the last point that was accepted, with what was seen there.
    seen: list[np.ndarray]
    metric: np.ndarray
    yardstick: list[np.ndarray]
    sample: int
    radius: float = np.inf
    ceiling: float = np.inf  # A loss far above that at the best point so far.
    ridge: float = _RIDGES[0]
    held_back: bool = False  # Whether the step to `trial` was shortened.
    failures: int = 0
    flat: int = 0  # Steps in a row that found J flat.
    secants: np.ndarray  # Pairs of a step and the change that it made in the gradient.
    tail: np.ndarray  # Pairs of a point and its gradient, since only noise has been left.


class GaussNewton(Search):
    name = "Gauss-Newton"
    max_steps = 1000

    def start(self, theta: np.ndarray, rows: int) -> State:
        size, pairs = len(theta), np.zeros((0, 2, len(theta)))
        batch = self.evaluator.size * self.evaluator.devices.processes
        sample = min(batch * -(-max(400, 10 * size) // batch), rows)
        return _State(
            theta=theta, trial=theta, anchor=theta, rows=rows, sample=sample, seen=[],
            metric=np.zeros((size, size)), yardstick=[], secants=pairs, tail=pairs,
        )  # fmt: skip

    def advance(self, state: State, steps_left: int, report: Callable[[State], None]) -> State:
        assert isinstance(state, _State)
        state = replace(state, steps=state.steps + 1)
        with np.errstate(all="ignore"):
            new = self.evaluator.moments(state.trial, state.sample)
        loss, (value, slope, curvature) = new.loss, self.penalty.expand(state.trial)
        new = new._replace(
            loss=loss + value,
            gradient=new.gradient + slope,
            losses=new.losses + value,
            gradients=new.gradients + slope,
        )
        old = Moments._make(state.seen) if state.seen else None
        finite = all(np.isfinite(part).all() for part in new)
        if finite and not (old and self._is_worse(state, new, old)):
            state = replace(state, loss=loss, ceiling=min(state.ceiling, _upper_bound(new, 12)))
            return self._accept(state, self._hold_at_floor(state, new), old, curvature)
        if old and old.rows < new.rows:  # Steps are now judged on more rows, from the anchor.
            return replace(state, trial=state.anchor, seen=[])
        return self._reject(state, old, finite)

    def _fall(self, new: Moments, old: Moments) -> tuple[float, float]:
        """How much the loss fell on the rows that both visits saw, and the noise in that."""
        changes = _changes(new.losses, old.losses)
        same = new.rows == old.rows
        fall, count = (old.loss - new.loss, new.rows) if same else (-changes.mean(), len(changes))
        spread = 0 if self.evaluator.exact else min(np.std(changes), 1.5 * np.std(old.losses))
        return fall, spread / np.sqrt(count)

    def _is_worse(self, state: _State, new: Moments, old: Moments) -> bool:
        """Whether the loss rose, or grew so noisy that a fall in it would mean nothing."""
        fall, noise = self._fall(new, old)
        if not self.evaluator.exact and _upper_bound(new, 2.5) > state.ceiling:
            return True
        return -fall > 2e-6 * np.abs(old.losses).mean() + (5 if len(state.tail) else 2.5) * noise

    def _hold_at_floor(self, state: _State, seen: Moments) -> Moments:
        """What was seen, without the entries that press against the model's floor."""
        resting = on_floor(state.trial, self.evaluator.bound.floor)
        if not resting.any():
            return seen
        free = ~resting | (seen.gradient < 0)
        kept = np.outer(free, free)
        return seen._replace(
            gradient=free * seen.gradient,
            gradients=free * seen.gradients,
            covariance=kept * seen.covariance,
            metric=(kept | np.eye(len(free), dtype=bool)) * seen.metric,
        )

    def _reject(self, state: _State, old: Moments | None, finite: bool) -> _State:
        tail = state.tail[:0] if state.failures else state.tail
        state = replace(state, failures=state.failures + 1, tail=tail)
        if state.failures > (25 if old else 2):
            stopped = Status.CONVERGED if state.flat else Status.STALLED
            return replace(state, status=stopped if finite else Status.NOT_FINITE)
        if self.evaluator.sampler and not finite:
            self.evaluator.sampler.forget()
        if old is None:
            return state
        yardstick = Yardstick._make(state.yardstick)
        radius = _length(state.trial - state.anchor, yardstick.scales) / (4 if finite else 10)
        state = replace(state, radius=radius, secants=state.secants[:0])
        if state.failures % 4 == 0 and not self.evaluator.exact:  # The anchor may have been lucky.
            return replace(state, trial=state.anchor, seen=[], failures=0, radius=16 * radius)
        return self._propose(state, old.gradient, yardstick.metric)

    def _accept(
        self, state: _State, new: Moments, old: Moments | None, curvature: np.ndarray | float
    ) -> _State:
        metric = _blend(state.metric, new.metric, new.rows / len(state.theta))
        repeat = None if self.evaluator.exact or not old else _changes(new.gradients, old.gradients)
        last = Yardstick._make(state.yardstick) if state.yardstick else None
        bounded = self.evaluator.bound.space.bounded
        yardstick = Yardstick.measure(
            state.trial, metric + curvature, new, repeat, last, bounded, state.ridge
        )
        if last and len(state.tail) and yardstick.total < last.total / 4:  # It had not settled.
            state = replace(state, tail=state.tail[:0])
        elif last and len(state.tail):
            yardstick = yardstick.steadied(last, max(1 / len(state.tail), 0.1))
        state = replace(state, metric=metric, yardstick=_arrays(yardstick), failures=0)
        if old is not None:
            state = self._learn(state, new, old, yardstick)
        if not np.isfinite(state.radius):
            state = replace(state, radius=np.sqrt(np.abs(new.losses).mean()) / 2)
        state = replace(state, anchor=state.trial, seen=_arrays(new), errors=yardstick.errors)

        left = yardstick.distance_left(self.penalty, state.anchor, new.gradient)
        error, noise = yardstick.error, yardstick.noise
        curved = with_secants(yardstick.metric, state.secants)
        state = replace(
            self._propose(state, new.gradient, curved), theta=state.anchor, averaged=new.rows
        )
        if state.sample < state.rows:
            if left < error / 2 + 4 * noise:
                larger = state.sample * 4 if state.sample * 8 <= state.rows else state.rows
                ridge = max(state.ridge / 4, _RIDGES[0])
                return replace(state, sample=larger, ridge=ridge, ceiling=np.inf)
            return state
        if self.evaluator.exact:
            # Where the metric vanishes at the optimum, only the secants show that it is near.
            step = (
                minimise_quadratic(self.penalty, state.anchor, new.gradient, curved) - state.anchor
            )
            still = (np.abs(step) <= 1e-5 * np.abs(state.anchor)).all()
            flat = (state.flat + 1) * int(still or left <= TOLERANCE**2 * error / 4)
            done = flat >= 10 or left <= (_EXACT_TOLERANCE**2 + _slack(state)) * error
            return replace(state, flat=flat, status=Status(done))
        if old is None or left > (10 if len(state.tail) else 1) * (error / 4 + 4 * noise):
            theta = state.trial if left < 4 * error else state.theta
            return replace(state, tail=state.tail[:0], theta=theta)
        return self._average(state, new, yardstick, curved)

    def _average(
        self, state: _State, new: Moments, yardstick: Yardstick, curved: np.ndarray
    ) -> _State:
        """Take shorter steps, and answer with a Newton step from the mean of the path's end."""
        tail = np.concatenate([state.tail, [[state.anchor, new.gradient]]])
        points, gradients = tail[len(tail) // 4 :].swapaxes(0, 1)
        centre, gradient = tail_average(points, self.penalty.weights > 0), gradients.mean(0)
        tolerance = TOLERANCE * (1 + min(len(tail) / 200, 1))
        allowed = (tolerance**2 + _slack(state)) * yardstick.error
        noise = yardstick.noise / len(points)
        left = yardstick.distance_left(self.penalty, centre, gradient)
        clarity = np.sqrt(yardstick.error / max(yardstick.noise, 1e-300))
        gain = min(1, clarity, 2 / np.sqrt(len(tail)))
        return replace(
            self._propose(state, new.gradient, curved / gain),
            theta=self._step(state, centre, gradient, curved)[0],
            tail=tail,
            averaged=len(points) * new.rows,
            status=Status(len(tail) > 1 and noise <= allowed and left <= allowed + 2 * noise),
        )

    def _learn(self, state: _State, new: Moments, old: Moments, yardstick: Yardstick) -> _State:
        """Update the trust radius, the ridge and the secants from the step just accepted."""
        step, changes = state.trial - state.anchor, _changes(new.gradients, old.gradients)
        change, count = new.gradient - old.gradient, new.rows
        if new.rows != old.rows:
            change, count = changes.mean(0), len(changes)
        blur = 0 if self.evaluator.exact else np.std(changes @ step) / np.sqrt(count)
        length = _length(step, yardstick.scales)
        slope = -step @ self.penalty.steepest(state.anchor, old.gradient)
        overshot = step @ change > 1.5 * slope + 2 * blur
        radius = length / 2 if overshot else max(state.radius, (2 + state.held_back) * length)

        fall, noise = self._fall(new, old)
        gaining = fall > yardstick.error / 10 + 2.5 * noise
        ridge = np.clip(
            state.ridge * (0.3 if gaining else 1.4 if state.held_back else 0.95), *_RIDGES
        )

        secants, kept = state.secants, _SECANTS if self.evaluator.exact else 3
        if max(step @ state.metric @ step, step @ change) > 3 * blur:
            secants = np.concatenate([secants, [[step, change]]])[-kept:]
        return replace(state, radius=radius, ridge=ridge, secants=secants)

    def _propose(self, state: _State, gradient: np.ndarray, metric: np.ndarray) -> _State:
        trial, held_back = self._step(state, state.anchor, gradient, metric)
        return replace(state, trial=trial, held_back=held_back)

    def _step(
        self, state: _State, theta: np.ndarray, gradient: np.ndarray, metric: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """The end of the least damped step within the radius that moves no entry too far.

        That is 1 for a constrained entry, and for any other as much as its own size if greater.
        """
        scales, extra, damping = Yardstick._make(state.yardstick).scales, 0 * theta, 0.0
        reach = np.where(self.evaluator.bound.space.bounded, 1, np.maximum(np.abs(theta), 1))
        for attempt in range(100):
            damped = metric + np.diag(damping * scales + extra)
            ahead = minimise_quadratic(self.penalty, theta, gradient, damped)
            excess = np.abs(ahead - theta) / reach
            if _length(ahead - theta, scales) > state.radius:
                damping = max(2.5 * damping, 1e-4)
            elif (excess > 1).any():
                extra = np.where(excess > 1, 3 * extra + 0.01 * np.diag(metric), extra)
            else:
                return self.above_floor(theta, ahead), attempt > 0
        return theta, True


def _upper_bound(seen: Moments, deviations: float) -> float:
    return seen.loss + deviations * np.std(seen.losses) / np.sqrt(seen.rows)


def _slack(state: _State) -> float:
    """The share of the statistical error that is forgiven where steps have long gained nothing."""
    return min(100 * state.ridge, 0.15) * (state.ridge > 2e-4)


def _blend(old: np.ndarray, new: np.ndarray, rows_per_entry: float) -> np.ndarray:
    """A running mean of the metric, which soon forgets an entry that has shrunk a lot.

    Each row adds one to the rank of `new`, so with few rows the mean starts near its diagonal.
    """
    if not old.any():
        return new if rows_per_entry > 3 else (new + np.diag(np.diag(new))) / 2
    ratio = np.divide(3 * np.diag(new), np.diag(old), np.ones(len(new)), where=np.diag(old) > 0)
    kept, weight = np.sqrt(np.minimum(ratio, 1)), min(0.7, rows_per_entry / 10)
    return weight * new + (1 - weight) * kept * old * kept[:, None]


def _arrays(parts: tuple) -> list[np.ndarray]:
    return [np.asarray(part) for part in parts]


def _changes(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return new[: len(old)] - old


def _length(step: np.ndarray, scales: np.ndarray) -> float:
    return float(np.sqrt(step**2 @ scales))
