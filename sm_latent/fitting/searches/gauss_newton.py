"""Trust-region quasi-Newton steps from the Gauss-Newton metric M, on a growing share of the rows.

M measures a change of θ by the change that it makes in the score, so nothing here depends on the
parameters' units. In that measure the estimate's own squared error is tr(M⁻¹V)/n, with V the
covariance of the rows' gradients. The search ends when both the distance left and the Monte Carlo
error are a small fraction of it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sm_latent.evaluation import Moments
from sm_latent.fitting.searches.base import Search, State, Status, tail_average
from sm_latent.fitting.searches.quadratic import inverse_of, minimise_quadratic, with_secants

TOLERANCE = 0.11  # In standard errors. It doubles by the 200th averaged pass.
_EXACT_TOLERANCE = 1e-3
_SECANTS = 20


@dataclass(frozen=True, kw_only=True)
class _State(State):
    trial: np.ndarray  # Where to look next,
    anchor: np.ndarray  # and the last point that was accepted, with what was seen there.
    seen: list[np.ndarray]
    metric: np.ndarray
    scales: np.ndarray  # The largest diagonal of M so far.
    sample: int
    radius: float = np.inf
    failures: int = 0
    flat: int = 0  # Steps in a row that found J flat.
    secants: np.ndarray  # Pairs of a step and the change that it made in the gradient.
    tail: np.ndarray  # Pairs of a point and its gradient, since only noise has been left.


class _Sizes(NamedTuple):
    """Squared distances in M: the statistical error, and the Monte Carlo error of one pass."""

    error: float
    noise: float


class GaussNewton(Search):
    name = "Gauss-Newton"
    max_steps = 1000

    def start(self, theta: np.ndarray, rows: int) -> State:
        size, pairs = len(theta), np.zeros((0, 2, len(theta)))
        batch = self.evaluator.size * self.evaluator.devices.processes
        sample = min(batch * -(-max(400, 10 * size) // batch), rows)
        return _State(
            theta=theta, trial=theta, anchor=theta, rows=rows, sample=sample, seen=[],
            metric=np.zeros((size, size)), scales=np.zeros(size), secants=pairs, tail=pairs,
        )  # fmt: skip

    def advance(self, state: State, steps_left: int, report: Callable[[State], None]) -> State:
        assert isinstance(state, _State)
        state = replace(state, steps=state.steps + 1)
        with np.errstate(all="ignore"):
            new = self.evaluator.moments(state.trial, state.sample)
        loss, (value, slope, curvature) = new.loss, self.penalty.expand(state.trial)
        new = Moments(
            new.count,
            loss + value,
            new.gradient + slope,
            new.covariance,
            new.metric + curvature,
            new.losses + value,
            new.gradients + slope,
        )
        old = Moments(*state.seen) if state.seen else None  # type: ignore[arg-type]
        finite = all(np.isfinite(part).all() for part in new)
        if finite and not (old and self._is_worse(new, old, 5 if len(state.tail) else 2.5)):
            return self._accept(replace(state, loss=loss), new, old)
        if old and old.count < new.count:  # Steps are now judged on more rows, from the anchor.
            return replace(state, trial=state.anchor, seen=[])
        return self._reject(state, old, finite)

    def _is_worse(self, new: Moments, old: Moments, deviations: float) -> bool:
        """Whether the loss rose, on the rows that both visits saw, by more than noise would."""
        changes = _changes(new.losses, old.losses)
        rise, count = (
            (new.loss - old.loss, new.count)
            if new.count == old.count
            else (changes.mean(), len(changes))
        )
        allowance = 2e-6 * np.abs(old.losses).mean()
        if not self.evaluator.exact:
            allowance += (
                deviations * min(np.std(changes), 1.5 * np.std(old.losses)) / np.sqrt(count)
            )
        return rise > allowance

    def _reject(self, state: _State, old: Moments | None, finite: bool) -> _State:
        state = replace(state, failures=state.failures + 1, tail=state.tail[:0])
        if state.failures > (25 if old else 2):
            status = (
                Status.NOT_FINITE
                if not finite
                else Status.CONVERGED
                if state.flat
                else Status.STALLED
            )
            return replace(state, status=status)
        if self.evaluator.sampler and not finite:
            self.evaluator.sampler.forget()
        if old is None:
            return state
        radius = _length(state.trial - state.anchor, state.scales) / (4 if finite else 10)
        state = replace(state, radius=radius, secants=state.secants[:0])
        if state.failures % 4 == 0 and not self.evaluator.exact:  # The anchor may have been lucky.
            return replace(state, trial=state.anchor, seen=[], failures=0, radius=16 * radius)
        metric = self._floor(state, self._sizes(state, old, None))
        return replace(state, trial=self._step(state, state.anchor, old.gradient, metric, radius))

    def _accept(self, state: _State, new: Moments, old: Moments | None) -> _State:
        weight = 1.0 if not state.metric.any() else min(0.7, new.count / (10 * len(state.theta)))
        metric = state.metric + weight * (new.metric - state.metric)
        scales = np.maximum(0.9 * state.scales, np.diag(metric))
        state = replace(state, metric=metric, scales=np.maximum(scales, 1e-30), failures=0)
        sizes = self._sizes(state, new, old)
        metric = self._floor(state, sizes)
        if old is not None:
            state = self._learn(state, new, old)
        if not np.isfinite(state.radius):
            state = replace(state, radius=np.sqrt(np.abs(new.losses).mean()) / 2)
        errors = np.sqrt(np.diag(inverse_of(metric, 0 * scales)) * sizes.error / len(scales))
        state = replace(
            state, anchor=state.trial, seen=[np.asarray(part) for part in new], errors=errors
        )

        left = self._distance_left(state, state.anchor, new.gradient, metric)
        curved = with_secants(metric, state.secants)
        ahead = self._step(state, state.anchor, new.gradient, curved, state.radius)
        state = replace(state, theta=state.anchor, trial=ahead, averaged=new.count)
        if state.sample < state.rows:
            if left < sizes.error / 2 + 4 * sizes.noise:
                larger = state.sample * 4 if state.sample * 8 <= state.rows else state.rows
                return replace(state, sample=larger)
            return state
        if self.evaluator.exact:
            flat = (state.flat + 1) * int(left <= TOLERANCE**2 * sizes.error / 4)
            done = flat >= 10 or left <= _EXACT_TOLERANCE**2 * sizes.error
            return replace(state, flat=flat, status=Status(done))
        if old is None or left > (10 if len(state.tail) else 1) * (
            sizes.error / 4 + 4 * sizes.noise
        ):
            return replace(
                state, tail=state.tail[:0], theta=ahead if left < 4 * sizes.error else state.theta
            )
        return self._average(state, new, sizes, metric, curved)

    def _average(
        self, state: _State, new: Moments, sizes: _Sizes, metric: np.ndarray, curved: np.ndarray
    ) -> _State:
        """Take shorter steps, and answer with a Newton step from the mean of the path's end."""
        tail = np.concatenate([state.tail, [[state.anchor, new.gradient]]])
        points, gradients = tail[len(tail) // 4 :].swapaxes(0, 1)
        centre, gradient = tail_average(points, self.penalty.weights > 0), gradients.mean(0)
        allowed = (TOLERANCE * (1 + min(len(tail) / 200, 1))) ** 2 * sizes.error
        noise = sizes.noise / len(points)
        left = self._distance_left(state, centre, gradient, metric)
        gain = min(1, np.sqrt(sizes.error / max(sizes.noise, 1e-300)), 2 / np.sqrt(len(tail)))
        return replace(
            state,
            theta=self._step(state, centre, gradient, curved, state.radius),
            trial=self._step(state, state.anchor, new.gradient, curved / gain, state.radius),
            tail=tail,
            averaged=len(points) * new.count,
            status=Status(len(tail) > 1 and noise <= allowed and left <= allowed + 2 * noise),
        )

    def _sizes(self, state: _State, new: Moments, old: Moments | None) -> _Sizes:
        """Two visits to the same rows tell Monte Carlo noise from the variation between rows."""
        inverse = inverse_of(state.metric, 1e-4 * state.scales)
        total, noise = (inverse * new.covariance).sum(), 0.0
        if old is not None and not self.evaluator.exact:
            changes = _changes(new.gradients, old.gradients)
            changes -= changes.mean(0)
            noise = min(((changes @ inverse) * changes).sum(1).mean() / 2, total)
        rounding = (
            1e-5 * _length(np.abs(state.trial) + 1e-3, state.scales) / _EXACT_TOLERANCE**0.5
        ) ** 2
        return _Sizes(max(total - noise, total / 20) / new.count + rounding, noise / new.count)

    def _floor(self, state: _State, sizes: _Sizes) -> np.ndarray:
        """M, made invertible. A constrained entry is stiffened so that its edge counts as flat."""
        stiffness = self.evaluator.bound.space.bounded * sizes.error / (4 * len(state.theta))
        return state.metric + np.diag(1e-6 * state.scales + stiffness)

    def _learn(self, state: _State, new: Moments, old: Moments) -> _State:
        """Update the trust radius and the secants from the step that was just accepted."""
        step, changes = state.trial - state.anchor, _changes(new.gradients, old.gradients)
        change, count = (
            (new.gradient - old.gradient, new.count)
            if new.count == old.count
            else (changes.mean(0), len(changes))
        )
        blur = 0 if self.evaluator.exact else np.std(changes @ step) / np.sqrt(count)
        length, slope = (
            _length(step, state.scales),
            -step @ self.penalty.steepest(state.anchor, old.gradient),
        )
        overshot = step @ change > 1.5 * slope + 2 * blur
        radius = length / 2 if overshot else max(state.radius, 2 * length)
        secants = state.secants
        if max(step @ state.metric @ step, step @ change) > 3 * blur:
            secants = np.concatenate([secants, [[step, change]]])[
                -_SECANTS if self.evaluator.exact else -3 :
            ]
        return replace(state, radius=radius, secants=secants)

    def _distance_left(
        self, state: _State, theta: np.ndarray, gradient: np.ndarray, metric: np.ndarray
    ) -> float:
        step = minimise_quadratic(self.penalty, theta, gradient, metric) - theta
        return float(step @ metric @ step)

    def _step(
        self,
        state: _State,
        theta: np.ndarray,
        gradient: np.ndarray,
        metric: np.ndarray,
        radius: float,
    ) -> np.ndarray:
        """The least damped step within `radius` that moves no constrained entry by more than 1."""
        bounded, extra = self.evaluator.bound.space.bounded, np.zeros(len(theta))
        damping = 0.0
        for _ in range(100):
            ahead = minimise_quadratic(
                self.penalty, theta, gradient, metric + np.diag(damping * state.scales + extra)
            )
            far = bounded & (np.abs(ahead - theta) > 1)
            if _length(ahead - theta, state.scales) > radius:
                damping = max(2.5 * damping, 1e-4)
            elif far.any():
                extra = np.where(far, 3 * extra + 0.01 * np.diag(metric), extra)
            else:
                return ahead
        return theta


def _changes(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return new[: len(old)] - old


def _length(step: np.ndarray, scales: np.ndarray) -> float:
    return float(np.sqrt(step**2 @ scales))
