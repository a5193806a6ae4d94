"""What is wrong at the end of a search, if anything."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import stage
from sm_latent._numbers import as_float
from sm_latent.data import Table
from sm_latent.errors import Finding, ModelError
from sm_latent.estimating import Evaluator
from sm_latent.estimating.sampler import r_hat
from sm_latent.fitting.run import sharpness
from sm_latent.fitting.searches import State, Status
from sm_latent.fitting.searches.base import on_floor
from sm_latent.frontends import BoundModel
from sm_latent.model import Params
from sm_latent.model.parameters import entry_names

FATAL = frozenset({"not converged", "collapsing scale", "stuck chains"})
_CHECK_TRANSITIONS = 40
_WHY = {
    Status.RUNNING: "it reached max_steps={steps}. Raise that, start nearer with `init=`, or, "
    "if the objective in `history` is noisy, give the engine more `draws`.",
    Status.STALLED: "no step lowers the objective, though its gradient is not zero. Look for a "
    'kink in the parameters, try transform="standardize", or turn on float64.',
    Status.NOT_FINITE: "the gradient turned non-finite at step {steps}. Constrain any parameter "
    "that must stay positive or in a range, or take smaller steps.",
    Status.OVERFITTED: "the held-out objective began to rise, so the model overfits. Use more "
    "rows, a penalty, or Denoising.",
    Status.INTERRUPTED: "it was interrupted after {steps} steps. Pass its `params` as `init=` to "
    "go on, or resume from the checkpoint.",
}


def after_fitting(evaluator: Evaluator, start: np.ndarray, state: State) -> list[Finding]:
    space, status = evaluator.bound.space, Status(state.status)
    moved = np.where(space.bounded, state.theta - start, 0)
    settled = status == Status.CONVERGED and not _far_out(start, state, space.bounded).any()
    collapsing = (
        not settled and status != Status.INTERRUPTED and sharpness(evaluator, state.loss) > 1e5
    )
    if status == Status.COLLAPSED or collapsing:
        named = f" ({_names(space.owners[np.abs(moved) > 4])})" if (np.abs(moved) > 4).any() else ""
        message = (
            f"The fit did not converge: a scale is collapsing{named}, and the objective is running "
            "to -∞. Tied or rounded values, or a column that others determine, cause this. Use "
            "Denoising or Implicit(regularization=...). These are the last good parameters."
        )
        return [Finding("collapsing scale", message)]
    findings = []
    if status != Status.CONVERGED:
        why = _WHY[status].format(steps=state.steps)
        findings.append(
            Finding(
                "not converged",
                f"The fit did not converge: {why} These are the last good parameters.",
            )
        )
    if evaluator.sampler and status in (Status.CONVERGED, Status.RUNNING, Status.STALLED):
        transitions = _CHECK_TRANSITIONS + 4 * round(evaluator.sampler.extra)
        next(
            evaluator.batches(
                state.theta, evaluator.first(evaluator.count)[: evaluator.size], transitions
            )
        )
        findings += chain_findings(evaluator)
    low = on_floor(state.theta, evaluator.bound.floor)
    if (edge := _far_out(start, state, space.bounded) & ~low).any():
        message = (
            f"The optimum is at the edge of the constraint of {_names(space.owners[edge])}: the "
            "objective flattens on the way there. The density may be sound, but do not interpret "
            "that estimate. A simpler model may fit as well."
        )
        findings.append(Finding("edge", message))
    if low.any():
        names = np.array(entry_names(space.free_shapes), object)[low]
        message = (
            f"The optimum is at the edge: a floor holds up {_names(names)}, as the objective keeps "
            "falling towards zero noise. The density may be sound, but do not interpret that "
            "estimate. Share the noise between columns, or use Denoising."
        )
        findings.append(Finding("edge", message))
    return findings


def at_edge(bound: BoundModel, start: np.ndarray, state: State) -> np.ndarray:
    return _far_out(start, state, bound.space.bounded) | on_floor(state.theta, bound.floor)


def _far_out(start: np.ndarray, state: State, bounded: np.ndarray) -> np.ndarray:
    """Constrained entries of θ that went far outwards, to where the data no longer hold them."""
    outward = bounded & (np.abs(state.theta) - np.abs(start) > 1) & (np.abs(state.theta) > 2)
    if state.errors.size:
        return outward & (state.errors > 0.6)
    return outward & (np.abs(state.theta - start) > 7)


def _names(owners: np.ndarray) -> str:
    return ", ".join(repr(name) for name in dict.fromkeys(owners))


def chain_findings(evaluator: Evaluator) -> Iterator[Finding]:
    """Whether the chains of the last batch mixed. They must have run for a few dozen steps."""
    if evaluator.sampler is None:
        return
    health = evaluator.last_health
    stuck = (r_hat(health.between, health.within).mean(1) > 1.5) | (health.within.min(1) == 0)
    share, diverging = evaluator.mean(stuck), evaluator.mean(health.diverging.mean(1))
    if share > 0.02 or evaluator.mean(np.ravel(evaluator.sampler.tuning.step_size)) < 1e-3:
        places = evaluator.last_places[
            np.flatnonzero(stuck)[:3] // evaluator.problem.probes_per_row
        ]
        rows = evaluator.table.row_labels[evaluator.order[places]]
        yield Finding(
            "stuck chains",
            f"The chains are stuck or disagree (R-hat above 1.5) in {share:.0%} of rows, such as "
            f"{list(rows)}, so the gradient is biased. The posterior may have separate modes or be "
            "improper. Break its symmetries, write modes as a discrete latent, or try NUTS().",
        )
    elif diverging > 0.02:
        yield Finding(
            "divergences",
            f"{diverging:.0%} of the chains' transitions diverge, so they may miss part of the "
            "posterior. Give each latent its true support, and write funnels in non-centred form.",
        )


def refuse_non_finite_start(bound: BoundModel, table: Table, theta: np.ndarray) -> None:
    """Raise an error that names the row and the site, if ℓ or a derivative is not finite at θ."""
    model, params = bound.flattened, as_float(bound.space.params(theta))
    u = as_float(np.full(bound.joint().size, 0.1))

    def finite(params: Params, x: Array) -> dict[str, Array]:
        x = bound.columns.interior(jnp.where(jnp.isnan(x), bound.columns.centre, x))

        def terms(params: Params, x: Array, u: Array) -> dict[str, Array]:
            return model.trace(
                params, x, u, jnp.ones_like(u), jnp.asarray(bound.discrete.states[0])
            )[0]

        def along_ones(*point: Array) -> tuple[dict[str, Array], dict[str, Array]]:
            return jax.jvp(terms, point, jax.tree.map(jnp.ones_like, point))

        point = params, x, jnp.asarray(u)
        (value, slope), (_, bend) = jax.jvp(along_ones, point, jax.tree.map(jnp.ones_like, point))
        return {name: jnp.isfinite(value[name] + slope[name] + bend[name]) for name in value}

    size = min(len(table), 256)
    check = stage(jax.vmap(finite, (None, 0)), params, bound.encode(table.rows(slice(size))))
    for start in range(0, len(table), size):
        rows = bound.encode(table.rows(slice(start, start + size)))
        for site, good in check.run(params, np.resize(rows, (size, rows.shape[1]))).items():
            if not good.all():
                raise ModelError(
                    f"The log joint or its gradient is not finite at the starting values, in row "
                    f"{table.row_labels[start + np.argmin(good)]} at site {site!r}. Check that the "
                    "row is in the site's support, and that the start is a valid parameter value."
                )
