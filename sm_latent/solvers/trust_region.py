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

from dataclasses import dataclass, replace

import numpy as np
from jax.tree_util import register_dataclass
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
    noisiness,
)
from sm_latent.solvers.directions import find_directions
from sm_latent.solvers.distance import EXACT_AIM, Distance, error_scale, measure_distance
from sm_latent.solvers.edges import faint, outward
from sm_latent.solvers.local import Local
from sm_latent.solvers.quadratic import Quadratic, add_secant, with_secants

_POOR, _GOOD = 0.25, 0.75  # The usual limits on ρ (Nocedal and Wright 2006, algorithm 4.1),
_SHRINK, _GROW = 0.25, 3.0  # and the next radius beyond them, as a multiple of the last step.
_RIDGE = 0.3  # The share of each entry's own effect in a cautious step's squared length.
_HOLD = 100.0  # Responses hold if none changes by this factor more than another.
_RELAX = 0.01  # While they do, the caution is squared and multiplied by this at each step.
_FIRST_SHARE = 0.1  # The residual that a cautious solve by products may leave.
_TELLING = 0.1  # A shorter step of a constrained entry says little of how its influence fades.
_FIRST_ROWS = 400  # And at least `_ROWS_PER_ENTRY` for each parameter.
_ROWS_PER_ENTRY = 10
_MORE = 4  # The factor by which rows or draws grow.
_WINDOW = 25, 8  # Steps over which J must stay level to count as settled, if exact and if sampled.
_MOST_PASSES = 6 * MOST_VISITS


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Region(Search):
    anchor: np.ndarray  # The last point that was accepted,
    seen: Stats  # and what was measured there.
    secants: np.ndarray
    falls: np.ndarray  # Of J in the last steps, in units of its own error.
    caution: float  # From 0 to 1.
    radius: float
    scales: np.ndarray | float = 0.0  # Each entry's own effect.
    outward: np.ndarray | float = 0.0  # The way in which each constrained entry's influence fades.
    predicted: float = 0.0  # The fall of J from the anchor to the point requested,
    length: float = 0.0  # and the length of that step.
    passes: int = 0  # Over all rows.
    resumed: int = 0  # The step at which a check last failed.


def first_rows(task: Task) -> int:
    """Whole batches that hold enough rows to show the way."""
    rows = max(_FIRST_ROWS, _ROWS_PER_ENTRY * task.size)
    return min(task.batch * -(-rows // task.batch), task.rows)


class TrustRegion(Solver[Region]):
    name = "Gauss-Newton"

    def init(self, theta: np.ndarray) -> Region:
        sweep = self.task.sweep
        return Region(
            theta,
            Request(theta, first_rows(self.task), 1, True),
            anchor=theta,
            seen=Stats(),
            secants=np.zeros((0, 2, len(theta))),
            falls=np.zeros(0),
            # Products alone show too little of the responses for the first steps to be bold.
            caution=float(not sweep.dense),
            # A likelihood has no score whose size would limit a step. This one is half a nat.
            radius=1.0 if sweep.general.likelihood else np.inf,
        )

    def step(self, search: Region, stats: Stats) -> Region:
        return self._update(replace(search, steps=search.steps + 1), stats, may_claim=True)

    def resume(self, search: Region, stats: Stats) -> Region:
        if search.retries and np.array_equal(search.theta, search.anchor):
            exact = self.task.exact and self.task.sweep.general.likelihood
            if not exact or np.allclose(stats.gradient, search.seen.gradient, 0.01, 0):
                return replace(search, status=Status.STALLED)
            # The check has found a way along some kinks.
            search = replace(search, radius=1 / np.sqrt(stats.rows), secants=search.secants[:0])
        if search.passes > _MOST_PASSES:
            return replace(search, status=Status.NOISY)
        # The check's draws serve as well as a step's own. But no two checks in a row are free.
        may_claim = not self.task.exact and search.resumed < search.steps
        search = replace(search, outward=0.0, falls=search.falls[:0], resumed=search.steps)
        return self._update(search, stats, may_claim)

    def _local(self, search: Region) -> Local:
        """That of the anchor."""
        seen, task = search.seen, self.task
        at_edge = faint(task, seen) & (task.gradient(search.anchor, seen) * search.outward < 0)
        return Local(task, Request(search.anchor, seen.rows, seen.visits), seen, at_edge)

    def _update(self, search: Region, stats: Stats, may_claim: bool) -> Region:
        """After a measurement of a step, or of the anchor itself on more rows or draws."""
        theta = search.request.theta
        passes = search.passes + stats.visits * (stats.rows >= self.task.rows)
        search = replace(search, status=Status.RUNNING, accepted=False, passes=passes)
        if not np.array_equal(theta, search.anchor):
            search = self._judge(search, stats)
        elif stats.finite:
            search = _anchored(search, stats)
        else:
            return replace(search, status=Status.NOT_FINITE)
        if search.accepted:
            return self._advance(search, may_claim)
        # A shorter step comes next. If several fail, the anchor's own draws are in doubt.
        search = replace(search, retries=search.retries + 1)
        if not self.task.exact and search.retries % 3 == 0:
            return replace(search, request=search.request._replace(theta=search.anchor))
        return self._propose(search, self._local(search), search.request.visits)

    def _judge(self, search: Region, new: Stats) -> Region:
        """The search once the requested step has been accepted or refused."""
        task, old, theta = self.task, search.seen, search.request.theta
        local, step, length = self._local(search), theta - search.anchor, search.length
        held = new.finite and _responses_hold(local, new)
        if not held and search.caution < 1:
            return replace(search, caution=1.0)
        if not new.finite:
            return replace(search, radius=_SHRINK**2 * length)
        fall, quadratic = _fall(old, new, step, search.predicted)
        fall += task.penalty.fall(search.anchor, theta)
        noise, new_noise = (
            0.0 if task.exact else np.linalg.norm(_noise_root(one) @ step) for one in (old, new)
        )
        ratio, secants = (fall + 2 * noise) / search.predicted, search.secants
        if not ratio > 0:
            return replace(search, radius=_SHRINK * length, secants=secants[:0])

        if not quadratic or (not task.exact and _mislead(secants, local, new, step)):
            secants = secants[:0]
        if quadratic and search.predicted > 3 * np.hypot(noise, new_noise):
            secants = add_secant(secants, step, new.gradient - old.gradient)
        factor = 1 if ratio > _POOR else 2 * _SHRINK
        factor = max(_GROW, search.radius / length) if ratio > _GOOD else factor
        error, moved = error_scale(new) * task.size / new.rows, _anchored(search, new)
        # The metric changes with θ, so the radius is carried over as a multiple of this step.
        stretch = np.linalg.norm(moved.scales * step) / np.linalg.norm(search.scales * step)
        return replace(
            moved,
            radius=factor * length * stretch,
            caution=_RELAX * search.caution**2 if held and ratio > _POOR else search.caution,
            secants=secants,
            outward=np.where(np.abs(step) > _TELLING, outward(old, new, step), search.outward),
            falls=np.append(search.falls, fall / error if error else np.inf),
        )

    def _advance(self, search: Region, may_claim: bool) -> Region:
        """From a new anchor: more rows, more draws, a step, or the claim to have arrived."""
        task, seen, local = self.task, search.seen, self._local(search)
        final = task.exact and seen.rows == task.rows
        distance = measure_distance(local, EXACT_AIM**2 if final else np.inf)
        window = _WINDOW[not task.exact]
        settled = len(search.falls) >= window and search.falls[-window:].sum() < TOLERANCE
        if seen.rows < task.rows:  # More rows move the minimum by a standard error anyway.
            near = distance.excess < distance.size or settled
            return self._more_rows(search) if near else self._propose(search, local, 1)

        arrived, visits = distance.excess < EXACT_AIM**2, 1
        if not task.exact:
            arrived, visits = self._draws(distance, seen.visits)
            swamped = distance.noise.sum() > max(distance.excess / 2, distance.size / 4)
            if swamped and visits > seen.visits and not settled:
                # The step would be mostly noise, and long enough to do harm.
                return replace(search, request=Request(search.anchor, seen.rows, visits, True))
        if may_claim and (arrived or settled):
            if not task.exact:  # The last draws are the best, so their step is taken unseen.
                search = self._propose(search, local, 1)
                search = replace(search, theta=search.request.theta)
            return claim(search, task.rows, even(1.2 * seen.visits * noisiness(distance)))
        if search.passes > _MOST_PASSES and not task.exact:
            return replace(search, status=Status.NOISY)
        return self._propose(search, local, visits)

    def _draws(self, distance: Distance, made: int) -> tuple[bool, int]:
        """Whether the visits that were `made` end a sampled search, and those for its next step."""
        task, noise = self.task, distance.noise.sum()
        # The step that is taken from here errs by this measurement's noise.
        # Without whole matrices, draws are too dear to aim any lower than the check needs.
        aim = task.aim**2 if task.sweep.dense else NOISE**2 / INHERITED
        wanted = max(made * max(noise / (distance.size * aim), noisiness(distance)), 2)
        visits, clear = even(made), 4 * _MORE * noise  # It takes two to measure the noise.
        if distance.excess < clear / 2 + (task.aim / 2) ** 2:  # Noise blurs what is left to gain.
            arrived = made >= min(0.8 * wanted, MOST_VISITS)
            return arrived, even(wanted if wanted < 2 * _MORE * visits else _MORE * visits)
        if distance.excess > clear:  # Fewer would still show the way.
            visits = even(visits * min(clear / distance.excess, 1 / 2))
        return False, visits

    def _more_rows(self, search: Region) -> Region:
        rows = self.task.about(_MORE * search.seen.rows)
        visits = 2 if rows == self.task.rows and not self.task.exact else 1
        request = Request(search.anchor, rows, visits, True)
        return replace(search, request=request, radius=np.inf, falls=search.falls[:0])

    def _propose(self, search: Region, local: Local, visits: int) -> Region:
        """The search with a request for the best step from the anchor, which `local` describes."""
        task, theta, seen = self.task, search.anchor, search.seen
        care = np.where(task.bounded, 1, max(np.sqrt(search.caution), resolution()))
        # One step may change the score by twice its own size. Entries that barely affect it, as a
        # network's first weights do, share their reach, or each would be thrown to its end.
        radius = min(search.radius, 2 * np.sqrt(seen.score_square) or np.inf)
        shared = ~task.bounded * np.nan_to_num(radius, posinf=0) / local.reach
        ridge = care * np.sqrt(_RIDGE * search.scales**2 + shared**2)
        reach = local.reach / care
        low, high = np.clip(task.box(theta, local.gradient), theta - reach, theta + reach)

        times = local.newton or with_secants(local.curvature, search.secants)
        model = Quadratic(local, times, ridge, _FIRST_SHARE * care.min())
        step = model.step(low - theta, high - theta, radius)
        # An entry that reaches a kink or its floor must lie on it to the last digit.
        trial = np.select([step <= low - theta, step >= high - theta], [low, high], theta + step)
        search = replace(
            search,
            request=Request(trial, seen.rows, visits, True),
            predicted=model.fall(trial - theta),
            length=model.length(trial - theta),
        )
        if search.predicted > 0 and search.retries < _WINDOW[0]:
            return search
        if seen.rows < task.rows:
            return self._more_rows(search)
        # No step is left to try.
        return claim(replace(search, retries=search.retries + 1), seen.rows, even(visits))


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


def _anchored(search: Region, stats: Stats) -> Region:
    """The search with the requested θ accepted.

    Scales fall slowly, so that an entry that fades is not thrown far (Dennis et al. 1981).
    """
    scales, before = np.sqrt(stats.curvature + stats.penalty_curvature), search.seen.score_square
    common = min(np.sqrt(stats.score_square / before), 1) if before else 1
    return replace(
        search,
        theta=search.request.theta,
        anchor=search.request.theta,
        seen=stats,
        scales=np.maximum(scales, 0.6 * common * search.scales),
        averaged=stats.rows * stats.visits,
        accepted=True,
        retries=0,
    )
