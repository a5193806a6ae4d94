"""`fit`: check everything, search, and judge the result."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from sm_latent.data import Table
from sm_latent.errors import ModelError, require_count, warn
from sm_latent.estimating import Evaluator, choose_engine, choose_objective
from sm_latent.estimating.devices import Devices
from sm_latent.fitting.penalty import Penalty
from sm_latent.fitting.restarts import Interrupted, best_of, break_symmetry
from sm_latent.fitting.result import Fit, Record
from sm_latent.fitting.run import Run
from sm_latent.fitting.searches import State, Status, choose_search
from sm_latent.fitting.sharing import common_sample, own_rows, together
from sm_latent.fitting.storage import Checkpoint
from sm_latent.fitting.verdict import FATAL, after_fitting, at_edge, refuse_non_finite_start
from sm_latent.frontends import bind
from sm_latent.inference.findings import before_fitting
from sm_latent.model import Params
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine


def fit(
    model: Any,
    data: Any,
    *,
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
) -> Fit:
    """Fit an unnormalised model to the rows of `data` by score matching.

    Args:
        model: A NumPyro function of one row, or a `Model`.
        data: An array or a DataFrame with one row for each observation. It may be memory-mapped.
        objective: By default `Implicit()`, or a family's own choice.
        posterior: The engine for z | x. By default `HMC()`, or `Enumerate()` if z is discrete.
        optimizer: Any Optax transformation. By default, a method that suits the problem.
        init: Starting values for some or all parameters.
        held_out: Rows that are not fitted, for the history and for the report.
        missing: "marginalize" treats each NaN as a latent; "error" refuses it.
        max_steps: The most updates of the parameters.
        checkpoint: A file in which to keep progress, and from which to resume if it exists.
        progress: Whether to show a progress bar.
        seed: The same seed gives the same fit.
        restarts: The number of starting points. The run with the best likelihood goes on.
        penalty: A function of the parameters, added to the mean objective. See `L1`.
        devices: JAX devices, a mesh, or a count of devices, among which rows are shared.
        transform: "log", "standardize" or "log-standardize", for all columns or as a dict. The
            model and the objective see the new columns; results come back in the original ones.
        callback: Called after each step with its number and the current estimate.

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

    hardware = Devices(devices)
    given = own_rows(data, None, missing == "marginalize", hardware)
    table = given.for_fitting(hardware.gather)
    bound = bind(model, common_sample(table, hardware), transform)
    with together(hardware):
        bound.check(table)
    objective = choose_objective(bound, objective)
    engine = choose_engine(bound, posterior, objective, table.incomplete)
    evaluator = Evaluator(bound, table, objective, engine, seed, devices=hardware)
    unseen = None
    if held_out is not None:
        unseen = common_sample(
            own_rows(held_out, bound.layout, missing == "marginalize", hardware), hardware
        )
        bound.check(unseen)

    start = bound.space.free(bound.restore(init, "init"))
    cost = Penalty.of(penalty, bound, start)
    search = choose_search(evaluator, cost, optimizer)
    findings = before_fitting(bound, objective)
    for finding in findings:
        warn(finding.message)

    def report(step: int, theta: np.ndarray) -> None:
        if callback:
            callback(step, bound.export(bound.space.params(theta)))

    theta = start if optimizer is not None else break_symmetry(bound, start, seed)
    limit, runs = max_steps or search.max_steps, np.zeros((0, 2))
    run = Run(
        search, search.start(theta, evaluator.count), limit, _beside(evaluator, unseen), report
    )
    count = restarts or (bound.model._restarts if init is None else 1)
    empty_rows = int(hardware.total(len(given) - len(table)))

    def judge(state: State) -> Record:
        verdict = after_fitting(evaluator, start, state)
        return Record(
            theta=state.theta,
            converged=not any(finding.name in FATAL for finding in verdict),
            findings=findings + verdict,
            history=run.table(state.steps),
            objective=objective,
            engine=engine,
            method=search.name,
            seed=seed,
            rows=evaluator.count,
            empty_rows=empty_rows,
            averaged=0 if evaluator.exact else state.averaged,
            at_edge=at_edge(bound, start, state),
            penalty=cost,
            restarts=runs,
            held_out=unseen,
        )

    keeper = Checkpoint(checkpoint, run, count, judge)
    try:
        if (resumed := keeper.resume()) is not None:
            runs = resumed
        elif count > 1:
            theta, runs = best_of(search, theta, count, limit, seed, progress)
            run.state = search.start(theta, evaluator.count)
        state = run.finish(progress, keeper.between_steps)
    except Interrupted as interruption:
        state = replace(interruption.args[0], status=Status.INTERRUPTED)
    if state.status == Status.NOT_FINITE:
        refuse_non_finite_start(bound, table, start)

    record = judge(state)
    keeper.write(record)
    for finding in record.findings[len(findings) :]:
        warn(finding.message)
    return Fit(bound, record)


def _beside(training: Evaluator, table: Table | None) -> Evaluator | None:
    """An evaluator for held-out rows, which shares the compiled code of the training rows."""
    if table is None:
        return None
    table = replace(table, incomplete=table.incomplete or training.table.incomplete)
    objective, engine = training.objective, training.engine
    return Evaluator(
        training.bound, table, objective, engine, training.seed + 1, size=training.size
    )
