"""Levenberg-Marquardt steps in a trust region (Moré 1978), on as many rows and draws as they need.

The model of J has the Gauss-Newton matrix, corrected by secants near the minimum. A step is judged
by ρ, its actual fall over the predicted one. Noise counts in the step's favour (Sun and Nocedal
2023), and where it hides what is left to gain, the next measurement takes more rows or draws.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sm_latent._numbers import as_float, float_type
from sm_latent.estimating import Curvature, Request, Stats
from sm_latent.solvers.base import Search, Solver, Status
from sm_latent.solvers.check import AIM, MOST_VISITS, TOLERANCE, even, visits_to_check
from sm_latent.solvers.distance import along, error_scale, faint, measure_distance, outward
from sm_latent.solvers.quadratic import constrained_step, with_secants

_POOR, _GOOD = 0.25, 0.75  # The usual limits on ρ (Nocedal and Wright 2006, algorithm 4.1),
_SHRINK, _GROW = 0.25, 3.0  # and the next radius beyond them, as a multiple of the last step.
_REACH = 1.0  # The longest step of a constrained entry, whose map bends on this scale.
_RIDGE = 0.3  # The share of the diagonal in the metric, which bounds steps along valleys.
_SECANTS, _ROUNDINGS = 20, 8
_FIRST_ROWS = 400  # And at least `_ROWS_PER_ENTRY` for each parameter.
_ROWS_PER_ENTRY = 10
_MORE = 4  # The factor by which rows or draws grow.
_EXACT_AIM = 1e-3  # Standard errors from the minimum.
_WINDOW = 25, 8  # Steps over which J must stay flat to count as settled, if exact and if sampled.
_MOST_PASSES = 6 * MOST_VISITS


class _Memory(NamedTuple):
    anchor: np.ndarray  # The last point that was accepted,
    seen: Stats  # and what was measured there.
    scales: np.ndarray  # Of the entries, in the radius.
    outward: np.ndarray  # The direction in which each constrained entry's influence fades.
    secants: np.ndarray  # Pairs of a step and the change that it made in the gradient.
    falls: np.ndarray  # Of J in the last steps, in units of its own error.
    radius: float = np.inf
    predicted: float = 0.0  # The fall of J from the anchor to the point requested.
    rejections: int = 0
    passes: int = 0  # Over all rows.


@dataclass(frozen=True)
class TrustRegion(Solver):
    aim: float = AIM

    name = "Gauss-Newton"

    def init(self, theta: np.ndarray) -> Search:
        size, batch = len(theta), self.task.batch
        rows = batch * -(-max(_FIRST_ROWS, _ROWS_PER_ENTRY * size) // batch)
        memory = _Memory(theta, Stats(), 0 * theta, 0 * theta, np.zeros((0, 2, size)), np.zeros(0))
        return Search(theta, self._request(theta, rows, 1), memory)

    def step(self, search: Search, stats: Stats) -> Search:
        return self._update(search._replace(steps=search.steps + 1), stats)

    def resume(self, search: Search, stats: Stats) -> Search:
        memory = search.memory
        stalled = memory.rejections and np.array_equal(search.theta, memory.anchor)
        hidden = self._hides(memory, memory.seen) and self._hides(memory, stats)
        if stalled or hidden or memory.passes > _MOST_PASSES:
            return search._replace(status=Status.STALLED if stalled else Status.NOISY)
        memory = memory._replace(outward=0 * memory.outward, falls=memory.falls[:0])
        return self._update(search._replace(memory=memory), stats, may_claim=False)

    def _hides(self, memory: _Memory, stats: Stats) -> bool:
        """Whether noise would fail even the true minimum in a check, at the most visits allowed."""
        if stats.visits < MOST_VISITS or not stats.finite:
            return False
        distance = measure_distance(stats, stats.gradient, self._free(memory)[1], exact=False)
        return visits_to_check(distance, stats.visits) > MOST_VISITS

    def _update(self, search: Search, stats: Stats, may_claim: bool = True) -> Search:
        memory, theta = search.memory, search.request.theta
        memory = memory._replace(
            passes=memory.passes + stats.visits * (stats.rows >= self.task.rows)
        )
        search = search._replace(status=Status.RUNNING, accepted=True, memory=memory)
        if not np.array_equal(theta, memory.anchor):
            memory = self._judge(memory, theta, stats)
        elif stats.finite:
            memory = _anchored(memory, stats)
        else:
            return search._replace(status=Status.NOT_FINITE, accepted=False)
        if not np.array_equal(theta, memory.anchor):
            return self._retry(search._replace(memory=memory, accepted=False))
        averaged = stats.rows * stats.visits
        return self._advance(
            search._replace(theta=theta, memory=memory, averaged=averaged), may_claim
        )

    def _judge(self, memory: _Memory, theta: np.ndarray, new: Stats) -> _Memory:
        """The memory after the step to θ, which is the anchor if the step is accepted."""
        old, step, penalty = memory.seen, theta - memory.anchor, self.task.penalty
        length = np.sqrt(step @ _metric(memory) @ step)
        if not new.finite:
            return memory._replace(radius=_SHRINK**2 * length)
        kinked = penalty.absolute(memory.anchor) - penalty.absolute(theta)
        fall, quadratic = _fall(old, new, step, memory.predicted)
        fall += kinked
        noise, new_noise = (0.0 if self.task.exact else _noise(one, step) for one in (old, new))
        ratio = (fall + 2 * noise) / memory.predicted

        if not ratio > 0:
            return memory._replace(radius=_SHRINK * length, secants=memory.secants[:0])
        # The metric changes with θ, so the radius is carried over as a multiple of this step.
        factor = (
            max(_GROW, memory.radius / length)
            if ratio > _GOOD
            else 1
            if ratio > _POOR
            else 2 * _SHRINK
        )
        memory = _anchored(memory, new)
        outdated = not self.task.exact and _mislead(memory.secants, old, new, step)
        secants = memory.secants[: (quadratic and not outdated) * _SECANTS]
        if quadratic and memory.predicted > 3 * np.hypot(noise, new_noise):
            secants = np.concatenate([secants, [[step, new.gradient - old.gradient]]])[-_SECANTS:]
        error = error_scale(new) * len(step) / new.rows
        return memory._replace(
            anchor=theta,
            radius=factor * np.sqrt(step @ _metric(memory) @ step),
            secants=secants,
            outward=np.where(np.abs(step) > _REACH / 10, outward(old, new, step), memory.outward),
            falls=np.append(memory.falls, fall / error if error else np.inf)[-self._window :],
        )

    def _retry(self, search: Search) -> Search:
        """A shorter step from the anchor. If several fail, the anchor's own draws are in doubt."""
        memory = search.memory._replace(rejections=search.memory.rejections + 1)
        if not self.task.exact and memory.rejections % 3 == 0:
            request = search.request._replace(theta=memory.anchor)
            return search._replace(memory=memory, request=request)
        return self._propose(search._replace(memory=memory), search.request.visits)

    def _advance(self, search: Search, may_claim: bool) -> Search:
        """From a new anchor: more rows, more draws, a step, or the claim to have arrived."""
        task, memory, seen = self.task, search.memory, search.memory.seen
        gradient, free = self._free(memory)
        distance = measure_distance(seen, gradient, free, task.exact)
        size, noise = distance.size, distance.noise.sum()
        settled = len(memory.falls) == self._window and memory.falls.sum() < TOLERANCE
        if seen.rows < task.rows:  # More rows move the minimum by a standard error anyway.
            near = distance.excess < size or settled
            return self._more_rows(search) if near else self._propose(search, 1)

        if task.exact:
            arrived, visits = distance.excess < _EXACT_AIM**2, 1
        else:
            # The step that is taken from here errs by this measurement's noise.
            wanted = max(seen.visits * noise / (size * self.aim**2), 2)
            blurred = distance.excess < 2 * _MORE * noise + size * (self.aim / 2) ** 2
            arrived = blurred and seen.visits >= min(0.8 * wanted, MOST_VISITS)
            visits = even(seen.visits)  # It takes two to measure the noise.
            if blurred:
                visits = even(wanted if wanted < 2 * _MORE * visits else _MORE * visits)
            elif distance.excess > 4 * _MORE * noise:  # Fewer would still show the way.
                visits = even(visits / 2)
            if distance.excess < 2 * noise and noise > size / 4 and visits > seen.visits:
                # The step would be mostly noise, and long enough to do harm.
                return search._replace(request=self._request(memory.anchor, seen.rows, visits))
        if not (may_claim and (arrived or settled)):
            if memory.passes > _MOST_PASSES and not task.exact:
                return search._replace(status=Status.NOISY)
            return self._propose(search, visits)
        if not task.exact:
            search = self._propose(search, 1)
        theta = search.theta if task.exact else search.request.theta
        request = self._request(
            theta, task.rows, even(1.2 * visits_to_check(distance, seen.visits))
        )
        status = Status.SETTLED if settled else Status.ARRIVED
        return search._replace(theta=theta, request=request, status=status)

    def _more_rows(self, search: Search) -> Search:
        rows, memory = _MORE * search.memory.seen.rows, search.memory
        rows = rows if 2 * rows <= self.task.rows else self.task.rows
        visits = 2 if rows == self.task.rows and not self.task.exact else 1
        memory = memory._replace(radius=np.inf, falls=memory.falls[:0])
        return search._replace(request=self._request(memory.anchor, rows, visits), memory=memory)

    def _free(self, memory: _Memory) -> tuple[np.ndarray, np.ndarray]:
        """The anchor's gradient, and the entries that no kink, floor or edge holds."""
        gradient = self.task.gradient(memory.anchor, memory.seen)
        at_edge = faint(memory.seen, self.task.bounded, self.task.exact)
        at_edge &= gradient * memory.outward < 0
        return gradient, ~(at_edge | self.task.held(memory.anchor, gradient))

    def _propose(self, search: Search, visits: int) -> Search:
        memory, theta, seen = search.memory, search.memory.anchor, search.memory.seen
        gradient, free = self._free(memory)
        free &= memory.scales > 0
        matrix = with_secants(seen.curvature + seen.penalty_curvature, memory.secants)
        reach = _REACH * np.where(
            self.task.bounded, 1, 2 * np.maximum(np.abs(theta), self.task.magnitude)
        )
        low, high = self.task.box(theta, gradient)
        low, high, scales = (
            np.maximum(low, theta - reach),
            np.minimum(high, theta + reach),
            memory.scales[free],
        )
        # One step may change the score by twice its own size. Entries that barely affect it, as a
        # network's first weights do, share their reach, or each would be thrown to its end.
        radius = min(memory.radius, 2 * np.sqrt(seen.score_square) or np.inf)
        shared = np.diag(~self.task.bounded * (np.nan_to_num(radius, posinf=0) / reach) ** 2)
        scaled = [
            one[np.ix_(free, free)] / scales / scales[:, None]
            for one in (matrix, _metric(memory) + shared)
        ]
        for _ in range(_ROUNDINGS):
            limits = [(end - theta)[free] * scales for end in (low, high)]
            step = constrained_step(scaled[0], scaled[1], gradient[free] / scales, limits, radius)
            wanted, trial = theta[free] + step / scales, theta.copy()
            ends = [step <= limits[0], step >= limits[1]]
            trial[free] = np.select(ends, [low[free], high[free]], as_float(wanted))
            # J is taken at θ as it is stored. If that spoils the step, the coarsest entry keeps
            # its rounded value, and the others make up for it.
            error = (trial[free] - wanted) * scales
            if error @ scaled[0] @ error <= -(gradient[free] / scales) @ step / 4:
                break
            coarsest = np.flatnonzero(free)[np.abs(error).argmax()]
            low[coarsest] = high[coarsest] = trial[coarsest]
        step = trial - theta
        predicted = -(gradient + matrix @ step / 2) @ step
        search = search._replace(memory=memory._replace(predicted=predicted))
        if predicted > 0 and memory.rejections < _WINDOW[0]:
            return search._replace(request=self._request(trial, seen.rows, visits))
        if seen.rows < self.task.rows:
            return self._more_rows(search)
        memory = memory._replace(rejections=memory.rejections + 1)  # No step is left to try.
        request = self._request(theta, seen.rows, even(visits))
        return search._replace(request=request, memory=memory, status=Status.SETTLED)

    @property
    def _window(self) -> int:
        return _WINDOW[not self.task.exact]

    def _request(self, theta: np.ndarray, rows: int, visits: int) -> Request:
        return Request(theta, min(rows, self.task.rows), visits, Curvature.GAUSS_NEWTON)


def _fall(old: Stats, new: Stats, step: np.ndarray, predicted: float) -> tuple[float, bool]:
    """The fall of J along `step`, and whether J looks quadratic there.

    The gradients at both ends give the fall too, with a noise that shrinks with the step. They are
    believed unless the rows' losses, if there are any, contradict them (Hager and Zhang 2005).
    """
    fall, by_gradients = old.loss - new.loss, -(old.gradient + new.gradient) @ step / 2
    if not len(new.losses):
        return by_gradients, True
    gaps = new.losses - old.losses - (old.gradients + new.gradients) @ step / 2
    rounding = 4 * np.finfo(float_type()).eps * np.abs(old.losses).mean()
    blur = gaps.std() / np.sqrt(new.rows) + rounding
    quadratic = abs(fall - by_gradients) <= 3 * blur
    if blur > 3 * np.sqrt(old.loss_variance / old.rows) + predicted:
        return fall - 3 * blur, quadratic  # J cannot be measured there, so the worst counts.
    return by_gradients if quadratic else fall, quadratic


def _noise(stats: Stats, step: np.ndarray) -> float:
    """The Monte Carlo error of the gradient along `step`. One visit only gives a bound on it."""
    variance = stats.noise if stats.visits > 1 else stats.variance
    return np.sqrt(max(step @ variance @ step, 0) / stats.rows)


def _mislead(secants: np.ndarray, old: Stats, new: Stats, step: np.ndarray) -> bool:
    """Whether the Gauss-Newton matrix alone foretold the new gradient better, beyond the noise.

    Under noise, short steps give no secants to replace those that were taken far away.
    """
    if not len(secants):
        return False
    matrix = old.curvature + old.penalty_curvature
    misses = new.gradient - old.gradient - [with_secants(matrix, secants) @ step, matrix @ step]
    noise = sum(one.noise if one.visits > 1 else one.variance for one in (old, new))
    noise = noise + (TOLERANCE / 2) ** 2 * new.variance  # A smaller miss is harmless.
    unit = 1 / np.sqrt(np.diag(noise).clip(1e-300))
    weights = np.linalg.pinv(noise * unit * unit[:, None], hermitian=True)
    corrected, plain = new.rows * along(weights, (misses * unit).T)
    return bool(corrected > plain + 2**2)


def _anchored(memory: _Memory, stats: Stats) -> _Memory:
    """Scales fall slowly, so that an entry that fades is not thrown far (Dennis et al. 1981)."""
    scales = np.sqrt(np.diag(stats.curvature + stats.penalty_curvature))
    common = (
        min(np.sqrt(stats.score_square / memory.seen.score_square), 1)
        if memory.seen.score_square
        else 1
    )
    return memory._replace(
        seen=stats, scales=np.maximum(scales, 0.6 * common * memory.scales), rejections=0
    )


def _metric(memory: _Memory) -> np.ndarray:
    """A step's length is the change that it makes in the score, whatever the parameters' form."""
    seen = memory.seen
    return seen.curvature + seen.penalty_curvature + _RIDGE * np.diag(memory.scales**2)
