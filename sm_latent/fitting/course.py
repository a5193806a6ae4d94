"""The course of a fit: which stage follows which.

| The stage that has ended                          | The next                                    |
|---------------------------------------------------|---------------------------------------------|
| None, with `restarts=`                            | A trial of each start, and then the best    |
| Rough steps, or a leader whose claim failed       | The trust region                            |
| Score matching, on the way to the likelihood      | The likelihood                              |
| Score matching by default, if it has fallen short | The likelihood                              |
| Rough steps by default, on the poster's model     | The likelihood, if they fall short          |
| The first steps of sampled score matching         | The rest, unless a Gaussian is far off      |
| A likelihood that is not finite at its start      | A retreat, or another way to its normaliser |
| A search on a plateau                             | The trust region from elsewhere, once       |
| A search whose integrals need a finer method      | The same from where it ended, by that one   |
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.estimating import Carried, Request
from sm_latent.fitting.choice import Shortfall
from sm_latent.fitting.loop import Progress, Stage
from sm_latent.fitting.plan import Plan
from sm_latent.fitting.starts import log_likelihood, restarts
from sm_latent.fitting.verdict import collapses, is_collapsing, obstacle, refuse_non_finite_start
from sm_latent.inference.findings.distance import is_far_from_rows
from sm_latent.inference.findings.modes import separated_modes
from sm_latent.inference.findings.roughness import is_rough
from sm_latent.integrals.placing import Rule
from sm_latent.model.parameters import flatten
from sm_latent.posterior import Orthant
from sm_latent.solvers import Status, TrustRegion
from sm_latent.solvers.base import STUCK
from sm_latent.solvers.check import AIM, TOLERANCE
from sm_latent.solvers.distance import measure_distance
from sm_latent.solvers.local import Local

_RUN_OFF = 4.0  # A constrained entry that moves further shows that the rough loss has no bottom.
_RETREATS = np.array([0, 1 / 8, 1 / 2, 1])  # Shares of the way back from a start that fails.
_MOST_POINTS = 4  # The last level of weighted points with which a search is run: 64 for each row.
_ASTRAY = Shortfall.FAR, Shortfall.LOST  # From there, a Gaussian's likelihood climbs slowly.


def course(plan: Plan, start: Progress) -> Iterator[Progress]:
    """The progress at the start of each stage and after each measurement, until the fit ends."""
    following: Progress | None = start
    if plan.restarts > 1 and not (len(start.trials) or start.stage.trial):
        best, trials = _best_start(plan, start.stage)
        following = plan.run(start.stage).start(best, start.key)._replace(trials=trials)
    while following:
        yield (now := following)
        for now in plan.run(following.stage).steps(following, plan.show):
            yield now
        following = _after(plan, now)


def _after(plan: Plan, now: Progress) -> Progress | None:
    """The stage that follows the one that has just ended, if any does."""
    stage, status, run = now.stage, now.status, plan.run(now.stage)
    if run.solver.rough and status != Status.OVERFITTED:
        return _after_rough_steps(plan, now)
    if run.leads and status == Status.STALLED:
        return _hand_over(plan, now, now.carried)
    if stage.trial:
        return None
    if status == Status.NOT_FINITE and not stage.number:
        refuse_non_finite_start(plan, plan.first.theta)
    if not plan.is_last(stage):
        return _after_score_matching(plan, now)
    if status == Status.NOT_FINITE and run.sweep.general.likelihood and not np.isfinite(now.loss):
        return _another_attempt(plan, now)
    if run.solver.task.valleys:
        return _more_points(plan, now)
    blocked = status == Status.NOT_FINITE and run.sweep.normaliser
    if (blocked or status in (Status.CONVERGED, Status.NOISY, *STUCK)) and (
        again := _again(plan, now)
    ):
        return again
    provisional = plan.choice.provisional and not stage.number
    paused = status == Status.RUNNING and now.search.steps >= run.max_steps and stage.leading
    if provisional and paused and isinstance(run.solver, TrustRegion):
        if plan.bound.gaussian and _is_far(plan, now):
            return _after_score_matching(plan, now, Shortfall.FAR)
        return now._replace(stage=stage._replace(leading=False))
    if provisional and (why := _shortfall(plan, now)):
        return _after_score_matching(plan, now, why)
    return None


def _shortfall(plan: Plan, now: Progress) -> Shortfall:
    """The first that the end of score matching shows."""
    if is_collapsing(plan, now):
        return Shortfall.COLLAPSED
    if now.status not in (Status.CONVERGED, Status.RUNNING, *STUCK):
        return Shortfall.NONE
    run, in_x = plan.run(now.stage), plan.bound.along("x")
    # Draws of latents would add noise of their own to a row's curvature.
    bends = not in_x.gentle and not plan.bound.flattened.continuous and run.sweep.exact
    # A penalty is the user's own cure for a rough J, and its weight was chosen against J.
    bends &= plan.penalty.program is None and not now.verdict.spare
    if in_x.near(now.theta) or (bends and is_rough(run.look(now))):
        return Shortfall.STEEP
    if now.status == Status.RUNNING:  # Where the steps ran out, only the model's shape tells.
        return Shortfall.NONE
    if bends and now.status in STUCK:
        return Shortfall.LOST
    unseen = now.status == Status.CONVERGED and now.verdict.dead.any()
    if unseen or any(separated_modes(plan.bound)):
        return Shortfall.MODES
    far = _is_far(plan, now)
    return Shortfall.FAR if far else Shortfall.NONE


def _is_far(plan: Plan, now: Progress) -> bool:
    return is_far_from_rows(plan.run(now.stage).sweep, now.theta, bool(plan.penalty.program))


def _again(plan: Plan, now: Progress) -> Progress | None:
    """The same objective from off a plateau, or with finer integrals, if either is called for."""
    stage, status, run = now.stage, now.status, plan.run(now.stage)

    stage = stage._replace(leading=False)
    revivable = status == Status.PLATEAU and not stage.revived
    if revivable and isinstance(plan.run(stage).solver, TrustRegion):
        return _begin(plan, now, stage._replace(revived=True), now.verdict.way_off)
    finer = run.sweep.finer(now.theta)
    if status in (Status.NOT_FINITE, *STUCK) and run.sweep.normaliser and not finer.drawn:
        finer = finer._replace(drawn=bool(obstacle(run, now)))
    if np.array_equal(flatten(finer), flatten(stage.method)):
        return None
    return _begin(plan, now, stage._replace(method=finer), now.theta)


def _more_points(plan: Plan, now: Progress) -> Progress | None:
    """Fixed points can make a maximum of their own, so one must hold with four times as many.

    Otherwise the search goes on with those or, once they are too many, has merely settled.
    """
    if now.status != Status.CONVERGED or now.verdict.spare:
        return None
    method = now.stage.method._replace(rule=Rule(now.stage.method.rule.level + 2))
    run = plan.run(stage := now.stage._replace(method=method, leading=False))
    request = Request(now.theta, run.sweep.count, by_row=True)
    last = method.rule.level > _MOST_POINTS  # They may then leave as much noise as chains do.
    stats = run.measure(request, run.sweep.new_state(), now.key)[0]
    if stats.finite:
        distance = measure_distance(Local(run.solver.task, request, stats, now.verdict.at_edge))
        if distance.beyond(np.full(len(distance.step), last * AIM**2)) <= TOLERANCE:
            return None
        if not last:
            return _begin(plan, now, stage, now.theta)
    return now._replace(verdict=now.verdict._replace(spare=True))


def _begin(plan: Plan, now: Progress, stage: Stage, theta: np.ndarray) -> Progress:
    """A new search from θ, which goes on with the records of `now`."""
    fresh = plan.run(stage).start(theta, random_key(*now.key, 2))
    # A likelihood that is not exact is summed along the path, so it takes up the last value.
    losses = np.append(0, now.history[now.history[:, -1] == stage.number, 0])
    return fresh._replace(
        carried=fresh.carried._replace(loss=losses[-1]),
        origins=now.origins,
        best=now.best,
        history=now.history,
        trials=now.trials,
    )


def _hand_over(plan: Plan, now: Progress, carried: Carried) -> Progress:
    """The trust region, where the leader ended and on as many rows."""
    request = Request(now.theta, now.search.request.rows, 2, by_row=True)
    begun = _begin(plan, now, now.stage._replace(leading=False), now.theta)
    return begun._replace(search=replace(begun.search, request=request), carried=carried)


def _after_rough_steps(plan: Plan, now: Progress) -> Progress:
    """Their end is kept unless it has run off, or its true loss is clearly above the start's."""
    run, start = plan.run(now.stage), now.origins[0]
    task = run.solver.task
    ran_off = (np.abs(now.theta - start)[task.bounded] > _RUN_OFF).any()
    # Where the likelihood is cheap, no draws are spent on a fit that is not going to serve.
    replaceable = plan.choice.provisional and isinstance(plan.engine, Orthant)
    replaceable &= not plan.penalty.program  # Its weight was chosen against J.
    if replaceable and _is_far(plan, now):
        return _after_score_matching(plan, now, Shortfall.FAR)
    if replaceable and not run.sweep.dense:
        return _after_score_matching(plan, now, Shortfall.LOST if ran_off else Shortfall.WIDE)
    if now.status in (Status.ARRIVED, Status.RUNNING) and not ran_off:
        # One batch is enough for this. Its chains find the settings with which all others start.
        rows, carried = min(task.batch, task.rows), run.sweep.new_state()
        rough = run.measure(Request(start, rows, visits=0), carried, now.key)[0]
        true, commit, _ = run.measure(Request(now.theta, rows, 2, by_row=True), carried, now.key)
        fall = rough.loss - true.loss + task.penalty.fall(start, now.theta)
        if true.finite and fall >= -np.sqrt(true.loss_variance / true.rows):
            return _hand_over(plan, now, commit())
    if replaceable:
        return _after_score_matching(plan, now, Shortfall.LOST)
    return _begin(plan, now, now.stage._replace(leading=False), start)


def _after_score_matching(plan: Plan, now: Progress, shortfall: int = Shortfall.NONE) -> Progress:
    """The likelihood, with points on the way back to the first start in reserve."""
    # A search that failed, or that ended on a floor, has run off. Its start then comes first.
    sound = now.status in (Status.ARRIVED, Status.RUNNING, Status.CONVERGED)
    sound &= not is_collapsing(plan, now) and not (plan.bound.gaussian and shortfall in _ASTRAY)
    shares = _RETREATS if sound and (now.theta > plan.bound.floor).all() else _RETREATS[::-1]
    starts = now.theta + np.outer(shares, plan.first.theta - now.theta)
    stage = Stage(1, now.stage.method._replace(anchor=starts[0].copy()), shortfall=int(shortfall))
    if plan.restarts > 1 and plan.run(stage).sweep.exact:
        # Score matching hardly sees the weights of modes, so it may take all starts to a low hill.
        starts[0] = _best_start(plan, stage, starts[0])[0]
    return _begin(plan, now._replace(origins=np.vstack([now.theta, starts])), stage, starts[0])


def _another_attempt(plan: Plan, now: Progress) -> Progress | None:
    """Each start with the exact normaliser, and then with particles. Failures leave no history."""
    attempt = now.stage.attempt + 1
    drawn, place = divmod(attempt, len(now.origins) - 1)
    if drawn > bool(plan.run(now.stage).sweep.normaliser):
        return None
    theta = now.origins[place + 1]
    method = now.stage.method._replace(anchor=theta, drawn=bool(drawn))
    stage = now.stage._replace(method=method, attempt=attempt)
    return _begin(plan, now._replace(history=now.history[: -now.search.steps]), stage, theta)


def _best_start(plan: Plan, stage: Stage, *more: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The end of the best trial of the restarts and of `more`, and each one's (J, log-likelihood).

    The likelihood ranks them, because J hardly sees the weights of well separated modes. Where no
    end has a likelihood, J does.
    """
    run, ends, scores = plan.run(stage._replace(trial=True)), [], []
    exact = run.sweep.general.likelihood and run.sweep.exact  # Then it is the objective itself.
    starts = *more, *restarts(plan.bound, plan.first.theta, plan.restarts, plan.seed)
    for number, theta in enumerate(starts):
        end = deque(course(plan, run.start(theta, random_key(plan.seed, 3, number))), 1).pop()
        if end.status in (Status.NOT_FINITE, Status.COLLAPSED) or (exact and collapses(plan, end)):
            merit = -np.inf
        else:
            merit = -end.loss if exact else log_likelihood(plan.bound, end.theta, plan.seed)
            merit -= plan.penalty.smooth(end.theta)[0] if plan.bound.prior and not exact else 0
        # If every climb of the likelihood fails, a start serves better than any of their ends.
        ends.append(theta if exact and merit == -np.inf else end.theta)
        scores.append((end.loss, merit))
    losses, merits = np.transpose(scores)
    return ends[np.lexsort([losses, -merits])[0]], np.array(scores)
