"""What is wrong at the end of a search, if anything."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import stage
from sm_latent._numbers import as_float, random_key
from sm_latent.data import Row, Table
from sm_latent.errors import Finding, ModelError
from sm_latent.estimating import Sweep
from sm_latent.estimating.batch import draw
from sm_latent.fitting.loop import Progress, Run
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings.separation import separation
from sm_latent.model import Params
from sm_latent.model.parameters import entry_names
from sm_latent.posterior.agreement import LEAST_DRAWS, R_HAT, TOLERATED, Agreement, disagree
from sm_latent.solvers import Status
from sm_latent.solvers.check import Outcome

# Findings under which `converged` is false. With kinks or jumps, the objective itself is wrong.
FATAL = frozenset(
    {
        "not converged",
        "separation",
        "collapsing scale",
        "stuck chains",
        "kinks",
        "jumps",
        "precision",
    }
)
UNWARNED = frozenset({"spare weights"})
COLLAPSING = 1e5  # The sharpness above which an unfinished search is taken to be collapsing,
_SHRUNK = 4  # and the move in θ for which a constrained entry is named as the cause.
_SMOOTH_IT = "Use Likelihood(), Denoising or Implicit(regularization=...)."
_FLOOR_IT = "Keep the scale above the data's rounding, by its constraint or by a penalty."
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
    "rows, a penalty, or Denoising.",
    Status.INTERRUPTED: "it was interrupted after {steps} steps. Pass its `params` as `init=` to "
    "go on, or resume from the checkpoint.",
}
_STALLED_BY = {
    Outcome.ROUNDED: "float32 is too coarse for this model and table. In float64 the minimum is "
    "{distance:.2g} standard errors away. Leave out `dtype`.",
    Outcome.UNBOUNDED: "its many parameters are so nearly collinear that the distance to the "
    "minimum could not be bounded. Leave out some that others determine, or add a `penalty=`.",
    Outcome.PLATEAU: "it is on a plateau or a ridge, where {dead} hardly change the density at any "
    "row. Start nearer the data with `init=`, or use `restarts=`.",
}


def after_fitting(
    run: Run, start: np.ndarray, progress: Progress, sharpness: float
) -> Iterator[Finding]:
    space, status, verdict = run.sweep.bound.space, progress.status, progress.verdict
    theta, names = progress.state.theta, np.array(entry_names(space.free_shapes), object)
    if separated := [*separation(run.sweep.bound, theta, run.sweep.count)]:
        yield from separated
        return
    unfinished = status not in (Status.CONVERGED, Status.INTERRUPTED) or verdict.at_edge.any()
    rounded = status == Status.STALLED and verdict.outcome == Outcome.ROUNDED
    if status == Status.COLLAPSED or (unfinished and not rounded and sharpness > COLLAPSING):
        shrunk = space.owners[verdict.dead | space.bounded & (np.abs(theta - start) > _SHRUNK)]
        named = f" ({_list(shrunk)})" if len(shrunk) else ""
        yield Finding(
            "collapsing scale",
            f"The fit did not converge: a scale is collapsing{named}, and the objective "
            "is running to -∞. Tied or rounded values, or a column that others determine, cause "
            "this. "
            + (_FLOOR_IT if run.sweep.general.likelihood else _SMOOTH_IT)
            + " These are the last good parameters.",
        )
        return
    if status != Status.CONVERGED:
        why = _STALLED_BY.get(Outcome(verdict.outcome)) if status == Status.STALLED else None
        why = (why or _WHY[status]).format(
            steps=len(progress.history),
            distance=verdict.distance,
            remedy=run.solver.remedy,
            dead=_list(names[verdict.dead]),
        )
        message = f"The fit did not converge: {why} These are the last good parameters."
        yield Finding("precision" if rounded else "not converged", message)
    elif verdict.outcome == Outcome.SPARE_WEIGHTS:
        yield Finding(
            "spare weights",
            "The objective has stopped falling, but this is no minimum: the data do not determine "
            "many of the parameters, which could go on fitting the rows' own noise, as a network's "
            "do. Judge the density on held-out rows, and do not interpret single parameters.",
        )
    if status == Status.CONVERGED and verdict.dead.any():
        yield Finding(
            "separated modes",
            "The modes lie so far apart that the score says nothing of "
            f"{_list(names[verdict.dead])}, which must not be read as estimates. Use Likelihood(), "
            "or Denoising with several `levels`, the largest as wide as the gap.",
        )
    if status in (Status.CONVERGED, Status.RUNNING, Status.STALLED, Status.NOISY):
        yield from chain_findings(run.sweep, theta, progress.state.key)
    if status == Status.CONVERGED and verdict.at_edge.any():
        yield Finding(
            "edge",
            "The optimum is at the edge of the constraint of "
            f"{_list(space.owners[verdict.at_edge])}: the objective flattens on the way there. "
            "The density may be sound, but do not interpret that estimate. A simpler model may "
            "fit as well.",
        )
    if (low := theta <= run.solver.task.floor).any():
        yield Finding(
            "edge",
            f"The optimum is at the edge: a floor holds up {_list(names[low])}, as the objective "
            "keeps falling towards zero noise. The density may be sound, but do not interpret that "
            "estimate. Share the noise between columns, or use Denoising.",
        )


def _list(names: np.ndarray) -> str:
    return ", ".join(repr(name) for name in dict.fromkeys(names))


def chain_findings(sweep: Sweep, theta: np.ndarray, key: np.ndarray) -> Iterator[Finding]:
    """Whether new chains, from dispersed starts, agree at θ on one batch of each part."""
    if not sweep.sampled:
        return
    totals, rows = np.zeros(3), []  # Of rows, of those that are stuck, and of divergences.
    for part in (one for one in sweep.parts if one.problem.sampled and len(one.order)):
        (batch, chains), problem = part.warmed(theta, key), part.problem
        own, agreement, diverging = part.order[: part.size], Agreement(), []
        points = len(own) * problem.probes_per_row
        for index in range(-(-LEAST_DRAWS // problem.engine.draws)):
            settings = random_key(*key, index, 1), False
            drawn, chains, health = draw(problem, as_float(theta), batch, chains, *settings)  # type: ignore[assignment]
            agreement = agreement.add(np.asarray(drawn.draws.epsilon)[:points])
            diverging.append(np.asarray(health.diverging)[:points].mean())  # type: ignore[union-attr]
        stuck = disagree(agreement.r_hat).reshape(len(own), -1).any(1)
        totals += len(part.order) * np.array([1, stuck.mean(), np.mean(diverging)])
        rows += list(sweep.table.row_labels[own[stuck]])
    count, *found = sweep.devices.total(totals)
    stuck_share, diverging_share = np.array(found) / count
    if stuck_share > TOLERATED:
        yield Finding(
            "stuck chains",
            f"The chains are stuck or disagree (R-hat above {R_HAT}) in {stuck_share:.0%} of "
            f"rows, such as {rows[:3]}, so the gradient is biased. The posterior may have "
            "separate modes or be improper. Break its symmetries, write modes as a discrete "
            "latent, or try NUTS().",
        )
    elif diverging_share > TOLERATED:
        yield Finding(
            "divergences",
            f"{diverging_share:.0%} of the chains' transitions diverge, so they may miss part of "
            "the posterior. Give each latent its true support, and write funnels in non-centred "
            "form.",
        )


def refuse_non_finite_start(bound: BoundModel, table: Table, theta: np.ndarray) -> None:
    """Raise an error that names the row and the site, if ℓ or a derivative is not finite at θ."""
    model, params = bound.flattened, as_float(bound.space.params(theta))

    def finite(params: Params, row: Row, u: Array) -> dict[str, Array]:
        x = bound.columns.interior(jnp.where(jnp.isnan(row.x), bound.columns.centre, row.x))

        def terms(params: Params, x: Array, u: Array) -> dict[str, Array]:
            h = jnp.asarray(bound.discrete.states[0])
            return model.given(row.c).trace(params, x, u, jnp.ones_like(u), h)[0]

        def along_ones(*point: Array) -> tuple[dict[str, Array], dict[str, Array]]:
            return jax.jvp(terms, point, jax.tree.map(jnp.ones_like, point))

        point = params, x, u
        (value, first), (_, second) = jax.jvp(along_ones, point, jax.tree.map(jnp.ones_like, point))
        return {name: jnp.isfinite(value[name] + first[name] + second[name]) for name in value}

    size, u = min(len(table), 256), as_float(np.full(bound.joint().size, 0.1))
    program = stage(jax.vmap(finite, (None, 0, None)), params, bound.rows(table, slice(size)), u)
    causes = "Check that the row is in the site's support, and that the start is a valid value."
    if len(u):
        causes += f" It must also be finite all over the supports of {list(model.continuous)}."
    for value in (u, -10 * u, 30 * u, -30 * u)[: 4 if len(u) else 1]:
        for start in range(0, len(table), size):
            rows = bound.rows(table, np.arange(start, start + size) % len(table))
            for site, good in program.run(params, rows, value).items():
                if not good.all():
                    raise ModelError(
                        "The log joint or its gradient is not finite at the starting values, in "
                        f"row {table.row_labels[(start + np.argmin(good)) % len(table)]} at site "
                        f"{site!r}. {causes}"
                    )
