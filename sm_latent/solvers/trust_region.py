"""Gauss-Newton steps in a trust region, on as many rows and draws as they need.

The model of J has the Gauss-Newton matrix, corrected by secants near the minimum. A step is judged
by ρ, its actual fall over the predicted one. Noise counts in the step's favour (Sun and Nocedal
2023), and where it hides what is left to gain, the next measurement takes more rows or draws.

A step's length is the change that it makes in the score, so no linear change of θ alters the path.
That is safe while the responses hold, as a regression's do however collinear it is. Where they do
not, an entry that barely affects the score can be thrown far. The search then turns *cautious*: it
also counts each entry's own effect in the length (Moré 1978), and keeps each within its reach.
With constrained entries it always is, as their maps bend.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from sm_latent._linear import triangle
from sm_latent._numbers import resolution
from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Solver, Status, Task, claim
from sm_latent.solvers.check import (
    AIM,
    INHERITED,
    MOST_VISITS,
    NOISE,
    TOLERANCE,
    even,
    visits_to_check,
)
from sm_latent.solvers.directions import find_directions
from sm_latent.solvers.distance import EXACT_AIM, error_scale, measure_distance
from sm_latent.solvers.edges import faint, outward
from sm_latent.solvers.local import Local
from sm_latent.solvers.quadratic import Quadratic, with_secants

_POOR, _GOOD = 0.25, 0.75  # The usual limits on ρ (Nocedal and Wright 2006, algorithm 4.1),
_SHRINK, _GROW = 0.25, 3.0  # and the next radius beyond them, as a multiple of the last step.
_RIDGE = 0.3  # The share of each entry's own effect in a cautious step's squared length.
_HOLD = 100.0  # Responses hold if none changes by this factor more than another.
_RELAX = 0.01  # While they do, the caution is squared and multiplied by this at each step.
_FIRST_SHARE = 0.1  # The residual that a cautious solve by products may leave.
_TELLING = 0.1  # A shorter step of a constrained entry says little of how its influence fades.
_SECANTS = 20
_FIRST_ROWS = 400  # And at least `_ROWS_PER_ENTRY` for each parameter.
_ROWS_PER_ENTRY = 10
_MORE = 4  # The factor by which rows or draws grow.
_WINDOW = 25, 8  # Steps over which J must stay flat to count as settled, if exact and if sampled.
_MOST_PASSES = 6 * MOST_VISITS


class _Memory(NamedTuple):
    anchor: np.ndarray  # The last point that was accepted,
    seen: Stats  # and what was measured there.
    scales: np.ndarray  # Each entry's own effect.
    outward: np.ndarray  # The direction in which each constrained entry's influence fades.
    secants: np.ndarray  # Pairs of a step and the change that it made in the gradient.
    falls: np.ndarray  # Of J in the last steps, in units of its own error.
    caution: float  # From 0 to 1.
    radius: float = np.inf
    predicted: float = 0.0  # The fall of J from the anchor to the point requested,
    length: float = 0.0  # and the length of that step.
    rejections: int = 0
    passes: int = 0  # Over all rows.
    resumed: int = 0  # The step at which a check last failed.


def first_rows(task: Task) -> int:
    """Whole batches that hold enough rows to show the way."""
    rows = max(_FIRST_ROWS, _ROWS_PER_ENTRY * len(task.floor))
    return min(task.batch * -(-rows // task.batch), task.rows)


@dataclass(frozen=True)
class TrustRegion(Solver):
    _last: list[Local] = field(default_factory=list, init=False, compare=False)

    name = "Gauss-Newton"

    def init(self, theta: np.ndarray) -> Search:
        # Products alone show too little of the responses for the first steps to be bold.
        secants, caution = np.zeros((0, 2, len(theta))), float(not self.task.sweep.dense)
        memory = _Memory(theta, Stats(), 0 * theta, 0 * theta, secants, np.zeros(0), caution)
        if self.task.sweep.general.likelihood:  # It has no score whose size would limit a step.
            memory = memory._replace(radius=1.0)  # This moves the model by about half a nat.
        return Search(theta, Request(theta, first_rows(self.task), 1, True), memory)

    def step(self, search: Search, stats: Stats) -> Search:
        return self._update(search._replace(steps=search.steps + 1), stats)

    def resume(self, search: Search, stats: Stats) -> Search:
        memory = search.memory
        stalled = memory.rejections and np.array_equal(search.theta, memory.anchor)
        hidden = self._hides(memory) and self._hides(memory._replace(seen=stats))
        if stalled or hidden or memory.passes > _MOST_PASSES:
            return search._replace(status=Status.STALLED if stalled else Status.NOISY)
        # The check's draws serve as well as a step's own. But no two checks in a row are free.
        may_claim = not self.task.exact and memory.resumed < search.steps
        memory = memory._replace(
            outward=0 * memory.outward, falls=memory.falls[:0], resumed=search.steps
        )
        return self._update(search._replace(memory=memory), stats, may_claim)

    def _hides(self, memory: _Memory) -> bool:
        """Whether noise would fail even the true minimum in a check, at the most visits allowed."""
        if memory.seen.visits < MOST_VISITS or not memory.seen.finite:
            return False
        return visits_to_check(measure_distance(self._local(memory)), 1) > 1

    def _local(self, memory: _Memory) -> Local:
        """That of the anchor. The last is kept, as it is costly and follows from the memory."""
        seen, task = memory.seen, self.task
        at_edge = faint(task, seen) & (task.gradient(memory.anchor, seen) * memory.outward < 0)
        if not any(one.stats is seen and (one.at_edge == at_edge).all() for one in self._last):
            request = Request(memory.anchor, seen.rows, seen.visits)
            self._last[:] = [Local(task, request, seen, at_edge)]
        return self._last[0]

    def _update(self, search: Search, stats: Stats, may_claim: bool = True) -> Search:
        memory, theta = search.memory, search.request.theta
        passes = memory.passes + stats.visits * (stats.rows >= self.task.rows)
        memory = memory._replace(passes=passes)
        search = search._replace(status=Status.RUNNING, accepted=True, memory=memory)
        if not np.array_equal(theta, memory.anchor):
            memory = self._judge(memory, theta, stats)
        elif stats.finite:
            memory = _anchored(memory, stats)
        else:
            return search._replace(status=Status.NOT_FINITE, accepted=False)
        if not np.array_equal(theta, memory.anchor):
            return self._retry(search._replace(memory=memory, accepted=False))
        search = search._replace(theta=theta, memory=memory, averaged=stats.rows * stats.visits)
        return self._advance(search, may_claim)

    def _judge(self, memory: _Memory, theta: np.ndarray, new: Stats) -> _Memory:
        """The memory after the step to θ, which is the anchor if the step is accepted."""
        old, step, penalty = memory.seen, theta - memory.anchor, self.task.penalty
        local, length = self._local(memory), memory.length
        held = new.finite and _responses_hold(local, new)
        if not held and memory.caution < 1:
            return memory._replace(caution=1.0)
        if not new.finite:
            return memory._replace(radius=_SHRINK**2 * length)
        fall, quadratic = _fall(old, new, step, memory.predicted)
        fall += penalty.absolute(memory.anchor) - penalty.absolute(theta)
        noise, new_noise = (
            0.0 if self.task.exact else np.linalg.norm(_noise_root(one) @ step)
            for one in (old, new)
        )
        ratio = (fall + 2 * noise) / memory.predicted
        if not ratio > 0:
            return memory._replace(radius=_SHRINK * length, secants=memory.secants[:0])

        factor = 1 if ratio > _POOR else 2 * _SHRINK
        factor = max(_GROW, memory.radius / length) if ratio > _GOOD else factor
        outdated = not self.task.exact and _mislead(memory.secants, local, new, step)
        secants = memory.secants[: (quadratic and not outdated) * _SECANTS]
        if quadratic and memory.predicted > 3 * np.hypot(noise, new_noise):
            secants = np.concatenate([secants, [[step, new.gradient - old.gradient]]])[-_SECANTS:]
        error, moved = error_scale(new) * len(step) / new.rows, _anchored(memory, new)
        # The metric changes with θ, so the radius is carried over as a multiple of this step.
        stretch = np.linalg.norm(moved.scales * step) / np.linalg.norm(memory.scales * step)
        return moved._replace(
            anchor=theta,
            radius=factor * length * stretch,
            caution=_RELAX * memory.caution**2 if held and ratio > _POOR else memory.caution,
            secants=secants,
            outward=np.where(np.abs(step) > _TELLING, outward(old, new, step), memory.outward),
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
        final = task.exact and seen.rows == task.rows
        distance = measure_distance(self._local(memory), EXACT_AIM**2 if final else np.inf)
        size, noise = distance.size, distance.noise.sum()
        settled = len(memory.falls) == self._window and memory.falls.sum() < TOLERANCE
        if seen.rows < task.rows:  # More rows move the minimum by a standard error anyway.
            near = distance.excess < size or settled
            return self._more_rows(search) if near else self._propose(search, 1)

        if task.exact:
            arrived, visits = distance.excess < EXACT_AIM**2, 1
        else:
            # The step that is taken from here errs by this measurement's noise.
            # Without whole matrices, draws are too dear to aim any lower than the check needs.
            aim = task.aim**2 if task.sweep.dense else NOISE**2 / INHERITED
            typical = seen.visits * noise / (size * aim)
            wanted = max(typical, visits_to_check(distance, seen.visits), 2)
            blurred = distance.excess < 2 * _MORE * noise + (task.aim / 2) ** 2
            arrived = blurred and seen.visits >= min(0.8 * wanted, MOST_VISITS)
            visits = even(seen.visits)  # It takes two to measure the noise.
            if blurred:
                visits = even(wanted if wanted < 2 * _MORE * visits else _MORE * visits)
            elif distance.excess > 4 * _MORE * noise:  # Fewer would still show the way.
                visits = even(visits * min(4 * _MORE * noise / distance.excess, 1 / 2))
            swamped = distance.excess < 2 * noise and noise > size / 4
            if swamped and visits > seen.visits and not settled:
                # The step would be mostly noise, and long enough to do harm.
                return search._replace(request=Request(memory.anchor, seen.rows, visits, True))
        if not (may_claim and (arrived or settled)):
            if memory.passes > _MOST_PASSES and not task.exact:
                return search._replace(status=Status.NOISY)
            return self._propose(search, visits)
        if not task.exact:
            search = self._propose(search, 1)
            search = search._replace(theta=search.request.theta)
        visits = even(1.2 * visits_to_check(distance, seen.visits))
        return claim(search, task.rows, visits)

    def _more_rows(self, search: Search) -> Search:
        rows, memory = _MORE * search.memory.seen.rows, search.memory
        rows = rows if 2 * rows <= self.task.rows else self.task.rows
        visits = 2 if rows == self.task.rows and not self.task.exact else 1
        memory = memory._replace(radius=np.inf, falls=memory.falls[:0])
        return search._replace(request=Request(memory.anchor, rows, visits, True), memory=memory)

    def _propose(self, search: Search, visits: int) -> Search:
        memory, theta, seen = search.memory, search.memory.anchor, search.memory.seen
        local, bounded = self._local(memory), self.task.bounded
        care = np.where(bounded, 1, max(np.sqrt(memory.caution), resolution()))
        # One step may change the score by twice its own size. Entries that barely affect it, as a
        # network's first weights do, share their reach, or each would be thrown to its end.
        radius = min(memory.radius, 2 * np.sqrt(seen.score_square) or np.inf)
        shared = ~bounded * np.nan_to_num(radius, posinf=0) / local.reach
        ridge = care * np.sqrt(_RIDGE * memory.scales**2 + shared**2)
        reach = local.reach / care
        low, high = self.task.box(theta, local.gradient)
        low, high = np.maximum(low, theta - reach), np.minimum(high, theta + reach)

        share = _FIRST_SHARE * care.min()
        model = Quadratic(local, with_secants(local.curvature, memory.secants), ridge, share)
        step = model.step(low - theta, high - theta, radius)
        trial = np.select([step <= low - theta, step >= high - theta], [low, high], theta + step)
        step = trial - theta
        memory = memory._replace(predicted=model.fall(step), length=model.length(step))
        search = search._replace(memory=memory, request=Request(trial, seen.rows, visits, True))
        if memory.predicted > 0 and memory.rejections < _WINDOW[0]:
            return search
        if seen.rows < self.task.rows:
            return self._more_rows(search)
        memory = memory._replace(rejections=memory.rejections + 1)  # No step is left to try.
        return claim(search._replace(memory=memory), seen.rows, even(visits))

    @property
    def _window(self) -> int:
        return _WINDOW[not self.task.exact]


def _responses_hold(local: Local, new: Stats) -> bool:
    """Whether those to all directions have changed alike or, by products, those to all entries."""
    among = local.free & ~local.task.bounded
    if local.dense:
        axes = find_directions(local.stats, local.sizes, among).determined
        responses = np.vstack([new.roots.curvature, new.roots.penalty]) @ axes
        with np.errstate(all="ignore"):
            changes = np.linalg.eigvalsh(np.nan_to_num(responses.T @ responses))
    else:
        before, after = (one.curvature + one.penalty_curvature for one in (local.stats, new))
        changes = after[among & (before > 0)] / before[among & (before > 0)]
    return bool(changes.max(initial=0) / _HOLD**2 <= changes.min(initial=np.inf))


def _fall(old: Stats, new: Stats, step: np.ndarray, predicted: float) -> tuple[float, bool]:
    """The fall of J along `step`, and whether J looks quadratic there.

    The gradients at both ends give the fall too, with a noise that shrinks with the step. They are
    believed unless the rows' losses, if there are any, contradict them (Hager and Zhang 2005).
    """
    fall, by_gradients = old.loss - new.loss, -(old.gradient + new.gradient) @ step / 2
    if not len(new.losses):
        return by_gradients, True
    gaps = new.losses - old.losses - (old.gradients + new.gradients) @ step / 2
    blur = gaps.std() / np.sqrt(new.rows) + resolution() * np.abs(old.losses).mean()
    quadratic = abs(fall - by_gradients) <= 3 * blur
    if blur > 3 * np.sqrt(old.loss_variance / old.rows) + predicted:
        return fall - 3 * blur, quadratic  # J cannot be measured there, so the worst counts.
    return by_gradients if quadratic else fall, quadratic


def _noise_root(stats: Stats) -> np.ndarray:
    """That of the mean gradient's Monte Carlo error. One visit only gives a bound on it."""
    return (stats.roots.noise if stats.visits > 1 else stats.roots.variance) / np.sqrt(stats.rows)


def _mislead(secants: np.ndarray, local: Local, new: Stats, step: np.ndarray) -> bool:
    """Whether the Gauss-Newton matrix alone foretold the new gradient better, beyond the noise.

    Under noise, short steps give no secants to replace those that were taken far away.
    """
    if not (len(secants) and local.dense):
        return False
    old, axes = local.stats, local.directions.determined
    foretold = [with_secants(local.curvature, secants)(step), local.curvature(step)]
    misses = (new.gradient - old.gradient - foretold) @ axes
    harmless = AIM * new.roots.variance / np.sqrt(new.rows)
    noises = (one @ axes for one in (_noise_root(old), _noise_root(new), harmless))
    root = triangle(resolution() * np.abs(misses).max(initial=0) * np.eye(axes.shape[1]), *noises)
    corrected, plain = (solve_triangular(root, misses.T, "T") ** 2).sum(0)
    return bool(corrected > plain + 2**2)


def _anchored(memory: _Memory, stats: Stats) -> _Memory:
    """Scales fall slowly, so that an entry that fades is not thrown far (Dennis et al. 1981)."""
    scales, before = np.sqrt(stats.curvature + stats.penalty_curvature), memory.seen.score_square
    common = min(np.sqrt(stats.score_square / before), 1) if before else 1
    scales = np.maximum(scales, 0.6 * common * memory.scales)
    return memory._replace(seen=stats, scales=scales, rejections=0)
