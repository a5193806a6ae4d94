"""`fit`: check everything, search, and judge the result."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sm_latent._numbers import float_type, precision, random_key
from sm_latent.data import dependence_like
from sm_latent.errors import ModelError, require_count, warn
from sm_latent.estimating import choose_engine, choose_objective
from sm_latent.estimating.devices import Devices
from sm_latent.fitting.loop import Progress
from sm_latent.fitting.plan import Plan, Settings
from sm_latent.fitting.restarts import best_of
from sm_latent.fitting.result import Fit, Record
from sm_latent.fitting.sharing import common_sample, own_rows, together
from sm_latent.fitting.storage import Checkpoint
from sm_latent.fitting.verdict import FATAL, UNWARNED, refuse_non_finite_start
from sm_latent.frontends import bind
from sm_latent.inference.findings import before_fitting
from sm_latent.model import Params
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.solvers import Status


def fit(
    model: Any,
    data: Any,
    *,
    given: Any = None,
    clusters: Any = None,
    lags: int | Literal["auto"] | None = None,
    objective: Objective | None = None,
    posterior: Engine | None = None,
    optimizer: Any = None,
    init: Mapping[str, Any] | None = None,
    held_out: Any = None,
    missing: str = "error",
    max_steps: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    seed: int = 0,
    restarts: int | None = None,
    penalty: Callable[[Params], Array] | None = None,
    devices: int | Sequence[Any] | None = None,
    transform: Any = None,
    callback: Callable[[int, Params], None] | None = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """Fit an unnormalised model to the rows of `data`, by score matching or by likelihood.

    Args:
        model: A NumPyro function of one row, or a `Model`.
        data: An array or a DataFrame with one row for each observation. It may be memory-mapped.
        given: The columns that are covariates, so that the model is p(x, z | c). A list of labels
            or positions reaches the model as one more vector, and a dict as keyword arguments.
        clusters: The label of a column that is not modelled, or one label for each row. Errors and
            tests then allow rows of one cluster to depend on each other.
        lags: For a time series in the table's order, the number of lags of Newey and West's
            errors, or "auto". Neither this nor `clusters` changes the estimate.
        objective: By default `Implicit()`, or a family's own choice. `Likelihood()` goes on from
            there to the maximum of the likelihood.
        posterior: The engine for z | x. By default `HMC()`, or `Enumerate()` if z is discrete.
        optimizer: Any Optax transformation. By default, a method that suits the problem.
        init: Starting values for some or all parameters.
        held_out: Rows that are not fitted, for the history and for the report.
        missing: "marginalize" treats each NaN as a latent; "error" refuses it.
        max_steps: The most updates of the parameters.
        checkpoint: A file in which to keep progress, and from which to resume if it exists.
        progress: Whether to show progress, here and in the long work of the result.
        seed: The same seed gives the same fit.
        restarts: The number of starting points. The run with the best likelihood goes on.
        penalty: A function of the parameters, added to the mean objective. See `L1`.
        devices: JAX devices, a mesh, or a count of devices, among which rows are shared.
        transform: "log", "standardize" or "log-standardize", for all columns or as a dict. The
            model and the objective see the new columns; results come back in the original ones.
        callback: Called after each step with its number and the current estimate.
        dtype: "float32" makes the search quicker, for networks and GPUs. Its result is checked in
            float64, in which all else is computed whatever JAX's own setting.

    >>> import numpyro, numpyro.distributions as dist
    >>> def model(x):
    ...     numpyro.sample("x", dist.Normal(numpyro.param("mean", 0.0)), obs=x)
    >>> round(float(fit(model, [1.0, 2.0, 6.0], progress=False).params["mean"]), 3)
    3.0
    """
    if missing not in ("error", "marginalize"):
        raise ModelError(f'`missing` must be "error" or "marginalize", not {missing!r}.')
    require_count("seed", seed, 0)
    for name, count in (("max_steps", max_steps), ("restarts", restarts)):
        if count is not None:
            require_count(name, count)

    if dtype not in (None, "float32", "float64", np.float32, np.float64):
        raise ModelError(f'`dtype` must be "float64" or "float32", not {dtype!r}.')
    callers, single = float_type(), np.dtype(dtype) == np.float32

    hardware = Devices(devices)
    holes = missing == "marginalize"
    whole = own_rows(data, None, holes, hardware, given=given, clusters=clusters, lags=lags)
    table = whole.for_fitting(hardware.gather)
    with precision():
        bound = bind(model, common_sample(table, hardware), transform)
        bound.sample.dependence.require_two_blocks()
        with together(hardware):
            bound.check(table)
        unseen = None
        if held_out is not None:
            alike = dependence_like(held_out, bound.sample)
            unseen = own_rows(held_out, bound.layout, holes, hardware, **alike)
            bound.check(unseen := common_sample(unseen, hardware))
        objective = choose_objective(bound, objective)
        engine = choose_engine(bound, posterior, objective, table.incomplete)
        start = bound.space.free(bound.restore(init, "init"))
        settings = Settings(
            objective,
            engine,
            optimizer,
            penalty,
            max_steps,
            seed,
            restarts,
            hardware,
            start,
            init is None,
        )
        plan = Plan.of(bound, table, unseen, settings)
        doubts = [*before_fitting(bound, objective), *bound.sample.dependence.findings()]
    for finding in doubts:
        warn(finding.message)
    empty_rows = int(hardware.total(len(whole) - len(table)))
    long = hardware.processes == 1 and len(table) > len(bound.sample)

    @precision()
    def judge(now: Progress, interrupted: bool) -> Record:
        now = now.with_search(status=Status.INTERRUPTED) if interrupted else now
        last, end, findings = plan.outcome(now, start, confirm=single)
        findings, theta, task = [*doubts, *findings], end.state.theta, last.solver.task
        kinks, ascent = task.penalty.kinks, plan.ascent
        return Record(
            theta=theta,
            converged=not any(finding.name in FATAL for finding in findings),
            findings=findings,
            history=ascent.table(now) if ascent else now.table(),
            objective=plan.matching if ascent and last is ascent.matching else objective,
            engine=engine,
            method=last.title or last.solver.name,
            seed=seed,
            rows=last.sweep.count,
            empty_rows=empty_rows,
            averaged=0 if last.sweep.exact else end.state.search.averaged,
            at_edge=end.verdict.at_edge | (theta <= task.floor) | ((theta == kinks) & (kinks != 0)),
            penalty=task.penalty,
            restarts=np.zeros((0, 2)) if trials is None else trials,
            held_out=unseen,
            whole=(table, table.digest()) if long and not interrupted else None,
        )

    def after_step(now: Progress) -> None:
        keeper.now_and_then(now, lambda: judge(now, True))
        if callback:
            latest = now.ascent if now.steps > len(now.history) else now
            params = own.export(own.space.params(latest.state.theta))
            with precision(callers):
                callback(now.steps, params)

    with precision(np.float32 if single else np.float64):
        own = bind(model, bound.sample, transform) if single else bound
        search = Plan.of(own, table, unseen, settings) if single else plan
        run, ascent, count = search.run, search.ascent, search.restarts
        start, theta = search.starts(settings)
        first = run.start(theta, random_key(seed, 0))
        first = ascent.begin(first) if ascent else first
        limit = max_steps or (np.inf if ascent else run.max_steps)
        keeper = Checkpoint(checkpoint, run, bound, first, objective, seed, count, limit)
        now, trials = keeper.resume() or (first, None)
        interrupted = False
        if trials is None and count > 1:
            best, trials = best_of(run, theta, count, seed, progress)
            interrupted = trials is None
            now = best if interrupted else run.start(best.state.theta, first.state.key)
            now = now._replace(ascent=first.ascent)
        resumable = not interrupted
        if resumable:
            now, interrupted = run.finish(now, progress, after_step)
        if now.status == Status.NOT_FINITE:
            refuse_non_finite_start(own, table, start)
        if ascent and not interrupted:
            now, interrupted = ascent.finish(now, first.state.theta, progress, after_step)

    record = judge(now, interrupted)
    keeper.write(now if resumable else None, record)
    for finding in record.findings[len(doubts) :]:
        if finding.name not in UNWARNED:
            warn(finding.message)
    return Fit(bound, record, progress)
