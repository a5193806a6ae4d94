"""The record of a search that has ended, and what is wrong with its answer, if anything."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from sm_latent._jax import stage
from sm_latent._numbers import as_float, random_key
from sm_latent.data import Row
from sm_latent.errors import Finding, ModelError
from sm_latent.estimating import Request, Sweep
from sm_latent.estimating.part import CHAINS
from sm_latent.fitting.choice import SHORTFALLS
from sm_latent.fitting.loop import HISTORY_COLUMNS, Progress, Run
from sm_latent.fitting.plan import Plan
from sm_latent.fitting.record import Record
from sm_latent.fitting.setup import Setup
from sm_latent.frontends.tracing import any_point, site_terms
from sm_latent.inference.findings.separation import separation
from sm_latent.inference.findings.validity import breaks_in_x, jumps_in_parameters
from sm_latent.inference.mixing import mixing_findings
from sm_latent.model import Params
from sm_latent.model.parameters import entry_names
from sm_latent.objectives import Likelihood
from sm_latent.posterior import HMC, Orthant
from sm_latent.solvers import Status
from sm_latent.solvers.base import STUCK

# Findings that say why a search failed,
_CAUSES = {"separation", "collapsing scale", "precision"}
# and all under which `converged` is false, beside the faults of the objective itself.
_FATAL = _CAUSES | {"not converged", "stuck chains", "kinks", "jumps", "separated modes"}

_COLLAPSING = 1e5  # The sharpness above which an unfinished search is taken to be collapsing,
_SHRUNK = 4  # and the move in θ for which a constrained entry is named as the cause.
_SPARE = (
    "The objective has stopped falling, but this is no minimum: the data do not determine many of "
    "the parameters, as in a network or among many latents. Judge the density on held-out rows, "
    "and do not interpret single parameters."
)
_NO_PEAK = " A hierarchical prior may leave the posterior no mode, and `sample_params` needs none."
_SEPARATED = (
    "The modes lie so far apart that the score says nothing of {}, which must not be read as "
    "estimates. Use Likelihood()."
)
_AT_EDGE = (
    "The optimum is at the edge of the constraint of {}: the objective flattens on the way there. "
    "The density may be sound, but do not interpret that estimate. A simpler model may fit as well."
)
_ON_FLOOR = (
    "The optimum is at the edge: a floor holds up {}, as the objective keeps falling towards zero "
    "noise. The density may be sound, but do not interpret that estimate. Share the noise between "
    "columns, or use Denoising."
)
_WHY = {
    Status.RUNNING: "it reached max_steps={steps}. Raise that, or start nearer with `init=`.",
    Status.STALLED: "no step lowers the objective, though the minimum seems {distance:.2g} "
    "standard errors away. {remedy}",
    Status.NOISY: "Monte Carlo noise hides the minimum, even after many draws for each row. "
    "Give the engine more `draws`, write funnels in non-centred form, or integrate a latent "
    "out by hand.",
    Status.NOT_FINITE: "the gradient turned non-finite at step {steps}. Constrain any parameter "
    "that must stay positive or in a range, or take smaller steps.",
    Status.OVERFITTED: "the held-out objective began to rise, so the model overfits. Use more "
    "rows, or a penalty.",
    Status.INTERRUPTED: "it was interrupted after {steps} steps. Pass its `params` as `init=` to "
    "go on, or resume from the checkpoint.",
    Status.ROUNDED: "float32 is too coarse for this model and table. In float64 the minimum is "
    "{distance:.2g} standard errors away. Leave out `dtype`.",
    Status.UNBOUNDED: "its many parameters are so nearly collinear that the distance to the "
    "minimum could not be bounded. Leave out some that others determine, or add a `penalty=`.",
    Status.PLATEAU: "it is on a plateau or a ridge, where {dead} hardly change the density at any "
    "row. Start nearer the data with `init=`, or use `restarts=`. If an estimate is infinite, as "
    "for a level with no events, add a `penalty=` or leave that term out.",
}


def record_of(plan: Plan, now: Progress, start: np.ndarray, doubts: list[Finding]) -> Record:
    """`doubts` are the findings that were made before the search left `start`."""
    run, end = plan.run(now.stage), now
    findings = [*_findings(plan, now, start)]
    explained = any(one.name in _CAUSES for one in findings)
    if run.sweep.normaliser and not explained and (why := _why_no_maximum(run, now)):
        run = plan.opening(now.stage)
        end = run.start(now.origins[0], now.key)
        moved = not np.array_equal(end.theta, start)
        message = (
            f"The likelihood could not be maximised, as {why}. These are the "
            f"{'parameters from score matching' if moved else 'starting values'}. Start "
            "from a density that has a finite normaliser with `init=`, or constrain the parameters "
            "so that it always has one."
        )
        findings = [Finding("not converged", message)]

    sweep, theta, kinks, findings = run.sweep, end.theta, plan.penalty.kinks, doubts + findings
    source = f", with the normaliser from {sweep.normaliser.name}," if sweep.normaliser else ""
    long = len(plan.table) > len(plan.bound.sample) or plan.table.dependence.counted
    long &= plan.devices.processes == 1
    # A prior's kink is an edge, at which there is no normal approximation.
    kinked = (theta == kinks) & (plan.penalty.sparse if plan.bound.prior else kinks != 0)
    engine = plan.engine_of(end.stage.number)
    chained = sweep.method.rule == CHAINS or (isinstance(engine, Orthant) and sweep.sampled)
    return Record(
        theta=theta,
        converged=not (plan.choice.faults or any(one.name in _FATAL for one in findings)),
        findings=findings,
        history=_history(plan, now),
        objective=plan.objectives[end.stage.number],
        reason=SHORTFALLS.get(now.stage.shortfall, plan.choice.reason)
        if end is now
        else "the likelihood could not be maximised",
        engine=HMC(**vars(engine)) if chained else engine,
        method=run.solver.name + source,
        seed=plan.seed,
        rows=plan.rows,
        empty_rows=plan.empty_rows,
        averaged=0 if sweep.exact else end.search.averaged,
        at_edge=end.verdict.at_edge | (theta <= plan.bound.floor) | kinked,
        l1=plan.penalty.weights * (not plan.bound.prior),
        curvature=plan.penalty.curvature(theta),
        restarts=now.trials,
        held_out=plan.held_out,
        whole=(plan.table, plan.table.digest())
        if long and now.status != Status.INTERRUPTED
        else None,
    )


def _history(plan: Plan, now: Progress) -> pd.DataFrame:
    """That of all stages. A likelihood that rests on draws is known only from its first step."""
    steps = pd.RangeIndex(1, now.steps + 1, name="step")
    table = pd.DataFrame(now.history[:, :-1], steps, HISTORY_COLUMNS, copy=True)
    if isinstance(plan.objective, Likelihood) or now.stage.number:
        climbing = now.history[:, -1] + 1 == len(plan.objectives)
        losses = table.objective[climbing]
        first = losses[:1].sum()  # Or 0, if it has taken no step.
        table["stage"] = np.where(climbing, "likelihood", "score matching").tolist()
        table["likelihood_gain"] = first - losses
        if not plan.run(now.stage).sweep.exact:
            table.loc[climbing, "objective"] -= first
    return table


def _findings(plan: Plan, now: Progress, start: np.ndarray) -> Iterator[Finding]:
    run, status, verdict, theta = plan.run(now.stage), now.status, now.verdict, now.theta
    bound, space = plan.bound, plan.bound.space
    names = np.array(entry_names(space.free_shapes), object)
    rises = partial(run.rises, now)  # A prior holds an estimate, however weakly.
    if not bound.prior and (separated := [*separation(bound, theta, plan.rows, rises)]):
        yield from separated
        return
    if is_collapsing(plan, now):
        shrunk = space.owners[verdict.dead | space.bounded & (np.abs(theta - start) > _SHRUNK)]
        named = f" ({_list(shrunk)})" if len(shrunk) else ""
        yield Finding(
            "collapsing scale",
            f"The fit did not converge: a scale is collapsing{named}, and the objective "
            "is running to -∞. Tied or rounded values, or a column that others determine, cause "
            "this. Keep the scale above the data's rounding, by its constraint. These are the last "
            "good parameters." + _NO_PEAK * bool(bound.prior),
        )
        return
    dead = _list(names[verdict.dead].ravel())
    if status != Status.CONVERGED:
        why = _WHY[status].format(
            steps=now.steps, distance=verdict.distance, remedy=run.solver.remedy, dead=dead
        )
        message = f"The fit did not converge: {why} These are the last good parameters."
        message += _NO_PEAK * bool(bound.prior)
        yield Finding("precision" if status == Status.ROUNDED else "not converged", message)
    else:
        yield from _breaks_at(plan, run, theta)
        if verdict.spare:
            yield Finding("spare weights", _SPARE)
        if dead:
            yield Finding("separated modes", _SEPARATED.format(dead))
        if verdict.at_edge.any():
            yield Finding("edge", _AT_EDGE.format(_list(space.owners[verdict.at_edge])))
    if run.sweep.sampled and status not in (
        Status.NOT_FINITE,
        Status.OVERFITTED,
        Status.INTERRUPTED,
    ):
        yield from chain_findings(run.sweep, theta, plan.seed)
    if floored := _list(names[theta <= bound.floor]):
        yield Finding("edge", _ON_FLOOR.format(floored))


def _breaks_at(plan: Plan, run: Run, theta: np.ndarray) -> Iterator[Finding]:
    """Those that show only at the estimate. By default, a jump in a parameter is refused."""
    bound, choice = plan.bound, plan.choice
    if choice.faults or (bound.model._objective and not choice.named):
        return
    for finding in jumps_in_parameters(bound.along("theta").near(theta)):
        if not choice.named:
            raise ModelError(finding.message)
        yield finding
    if not run.sweep.general.likelihood:
        yield from breaks_in_x(bound.along("x").near(theta), plan.objective)


def is_collapsing(plan: Plan, now: Progress) -> bool:
    """Whether that is why a search has not ended at a minimum."""
    ended = now.status in (Status.CONVERGED, Status.INTERRUPTED) and not now.verdict.at_edge.any()
    suspect = not ended and now.status != Status.ROUNDED
    return now.status == Status.COLLAPSED or (suspect and collapses(plan, now))


def collapses(plan: Plan, now: Progress) -> bool:
    """Whether the density is far sharper than the data."""
    run = plan.opening(now.stage)
    if run.sweep.general.likelihood:  # No score is at hand, but some row's density is as telling.
        request, spreads = (
            Request(now.theta, run.sweep.count, by_row=True),
            plan.bound.columns.spread,
        )
        batches = run.sweep.unnormalised().once(request, now.key)
        least = min(np.min(one.losses / one.shares.size) for one in batches)
        return bool(least - np.log(spreads).sum() < -np.log(_COLLAPSING))
    if not now.stage.number:
        return run.sharpness(now.loss) > _COLLAPSING
    loss = run.look(now).stats.loss
    # After finite steps, only a density too sharp for the floats makes its score overflow.
    return run.sharpness(loss) > _COLLAPSING if np.isfinite(loss) else np.isfinite(now.loss)


def _why_no_maximum(run: Run, now: Progress) -> str:
    """What makes the end of a likelihood's search worthless, if anything does."""
    if now.status not in (Status.NOT_FINITE, Status.NOISY, *STUCK):
        return ""
    noisy = now.status == Status.NOISY and now.stage.method.drawn
    return obstacle(run, now) or ("the noise of its draws hides the maximum" if noisy else "")


def obstacle(run: Run, now: Progress) -> str:
    """What keeps the likelihood from being measured at the estimate, or a short way uphill."""
    local = run.look(now)
    if not (local.stats.finite and local.dense):
        return run.sweep.obstacle(local.request, now.key)
    axes = local.directions.determined
    slopes = local.stats.gradient @ axes
    # Newton's step, but a standard error at most.
    step = -axes @ slopes / max(np.sqrt(slopes @ slopes * run.sweep.count), 1)
    return run.sweep.obstacle(local.request._replace(theta=now.theta + step), now.key)


def _list(names: np.ndarray) -> str:
    return ", ".join(repr(name) for name in dict.fromkeys(names))


def chain_findings(sweep: Sweep, theta: np.ndarray, seed: int) -> Iterator[Finding]:
    """Whether new chains, from dispersed starts, agree. All processes look at the same rows."""
    sweep = sweep.on(sweep.bound.sample) if sweep.devices.processes > 1 else sweep
    parts = [one for one in sweep.parts if one.problem.sampled and len(one.order)]
    if found := [one.mixing(theta, random_key(seed, 6)) for one in parts]:
        positions, r_hat, diverging = map(np.concatenate, zip(*found, strict=True))
        labels = sweep.table.group_labels if sweep.table.groups else sweep.table.row_labels
        table = pd.DataFrame({"r_hat": r_hat, "divergences": diverging}, labels[positions])
        yield from mixing_findings(table.sort_values("r_hat", ascending=False))


def refuse_non_finite_start(setup: Setup, theta: np.ndarray) -> None:
    """Raise an error that names the row and the site, if ℓ or a derivative is not finite at θ."""
    bound, table = setup.bound, setup.table
    model, params = bound.flattened, as_float(bound.space.params(theta))
    each_site = stage(site_terms(model), *any_point(model, bound.columns.centre))

    def along_ones(function: Callable) -> Callable:
        """Each site's value plus its slope, which is finite only if all that it sums are."""
        return lambda *at: jax.tree.map(
            jnp.add, *jax.jvp(function, at, jax.tree.map(jnp.ones_like, at))
        )

    def sums(params: Params, row: Row, u: Array) -> dict[str, Array]:
        def terms(params: Params, x: Array, u: Array) -> dict[str, Array]:
            return each_site(x, u, as_float(bound.discrete.states[0]), row.c, params)

        x = bound.columns.interior(jnp.where(jnp.isnan(row.x), bound.columns.centre, row.x))
        return along_ones(along_ones(terms))(params, x, u)

    size, u = min(len(table), 256), as_float(np.full(bound.joint().size, 0.1))
    program = stage(jax.vmap(sums, (None, 0, None)), params, bound.rows(table, slice(size)), u)
    causes = (
        "Check that the row is in the site's support, and that the start is a valid value. A "
        "Normalized site is NaN where its integral is infinite, or cannot be resolved. If it is "
        "of counts that are heaped at round numbers, give it an `integer_interval` of up to 16,384."
    )
    if len(u):
        causes += (
            f" Each site must also be finite all over the supports of {list(model.continuous)}."
        )
    for factor, start in product((1, -10, 30, -30), range(0, len(table), size)):
        places = np.arange(start, start + size) % len(table)
        for site, values in program.run(params, bound.rows(table, places), factor * u).items():
            if len(bad := places[~np.isfinite(values)]):
                raise ModelError(
                    "The log joint or its gradient is not finite at the starting values, in "
                    f"row {table.row_labels[bad[0]]} at site {site!r}. {causes}"
                )
