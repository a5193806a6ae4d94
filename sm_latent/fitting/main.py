"""`fit`: check everything, search, and judge the result."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike
from threadpoolctl import threadpool_limits

from sm_latent._numbers import float_type, precision
from sm_latent._types import Data, Given, Lags, PerRow, Transform
from sm_latent.data.design import Design
from sm_latent.errors import ModelError, require_count, warn
from sm_latent.estimating.devices import Devices
from sm_latent.fitting.choice import choose, require_posterior
from sm_latent.fitting.course import course
from sm_latent.fitting.loop import Progress
from sm_latent.fitting.plan import Plan
from sm_latent.fitting.result import Fit, Record
from sm_latent.fitting.setup import set_up
from sm_latent.fitting.starts import usual_restarts
from sm_latent.fitting.storage import Checkpoint
from sm_latent.fitting.verdict import record_of
from sm_latent.frontends import ModelLike, bind
from sm_latent.frontends.priors import Laws
from sm_latent.inference.findings import before_fitting
from sm_latent.model import Params
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.solvers import Status


def fit(
    model: ModelLike,
    data: Data,
    *,
    given: Given = None,
    groups: Hashable = None,
    clusters: PerRow = None,
    lags: Lags = None,
    weights: PerRow = None,
    frequencies: PerRow = None,
    prior: Laws | None = None,
    objective: Objective | None = None,
    posterior: Engine | None = None,
    optimizer: optax.GradientTransformation | None = None,
    init: Mapping[str, Any] | None = None,
    held_out: Data | None = None,
    missing: str = "error",
    max_steps: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    seed: int = 0,
    restarts: int | None = None,
    penalty: Callable[[Params], Array] | None = None,
    devices: int | Sequence[jax.Device] | Mesh | None = None,
    transform: Transform = None,
    callback: Callable[[int, Params], None] | None = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """Fit an unnormalised model to the rows of `data`, by score matching or by likelihood.

    Args:
        model: A NumPyro function of one row or of the whole table, or a `Model`.
        data: An array or a DataFrame with one row for each observation. It may be memory-mapped.
        given: The columns that are covariates, so that the model is p(x, z | c). A list of labels
            or positions reaches the model as one more vector, and a dict as keyword arguments.
        groups: The label of a column in `given` whose levels share latents. The model gets codes
            from 0, and a latent in a plate that they index belongs to the group. The joint is then
            that of a whole group, and errors are clustered by group.
        clusters: The label of a column that is not modelled, or one label for each row. Errors and
            tests then allow rows of one cluster to depend on each other.
        lags: For a time series in the table's order, the number of lags of Newey and West's
            errors, or "auto". Neither this nor `clusters` changes the estimate.
        weights: Sampling weights, whose scale does not matter: the label of a column that is not
            modelled, or one for each row. A zero drops its row.
        frequencies: Likewise, but each row stands for that many equal rows.
        prior: A dict from parameters' names to NumPyro distributions. In a model of the whole
            table, a `sample` site outside the plates of rows and groups is a parameter with that
            prior too. Other parameters get a flat one. The estimate is then the posterior's mode.
        objective: By default `Likelihood()` with priors, if the normaliser is known or cheap, or
            if score matching would be wrong, and otherwise `Implicit()`. A family has its own.
        posterior: The engine for z | x. By default `Quadrature()` for one continuous latent or
            two of a group, `HMC()` for more, and `Enumerate()` for discrete ones.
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
    require_count("seed", seed, 0)
    for name, count in (("max_steps", max_steps), ("restarts", restarts)):
        if count is not None:
            require_count(name, count)

    if dtype not in (None, "float32", "float64", np.float32, np.float64):
        raise ModelError(f'`dtype` must be "float64" or "float32", not {dtype!r}.')
    callers, single = float_type(), np.dtype(dtype) == np.float32

    shared = Devices(devices)
    with precision(), shared.as_default():
        reading = missing, given, held_out, shared, transform, prior
        design: dict = Design(clusters, lags, weights, frequencies)._asdict() | {"groups": groups}
        setup = set_up(model, data, objective, posterior, *reading, **design)
        bound, named = setup.bound, objective is not None
        require_posterior(bound, objective, penalty, init)
        choice = choose(setup, named)
        double = plan = Plan(
            **vars(replace(setup, objective=choice.objective)),
            choice=choice,
            optimizer=optimizer,
            penalty_function=penalty,
            max_steps=max_steps,
            seed=seed,
            restarts=restarts or (usual_restarts(bound) if init is None else 1),
            start=bound.space.free(bound.restore(init, "init")),
            own_start=init is None,
            show=progress,
        )
        doubts = [*choice.faults, *before_fitting(bound, plan.objective)]
        doubts += [] if bound.prior else bound.sample.dependence.findings()

    @precision()
    def judge(end: Progress) -> Record:
        """Always in float64, whatever the precision of the search."""
        with shared.as_default():
            end = double.run(end.stage).confirm(end) if single else end
            return record_of(double, end, first.theta, doubts)

    # The matrices are small, and BLAS threads waiting for work would starve the compiled code.
    with (
        precision(np.float32 if single else np.float64),
        threadpool_limits(1, "blas"),
        shared.as_default(),
    ):
        if single:
            plan = replace(plan, bound=bind(model, bound.sample, transform, prior))
        now = first = plan.first
        for finding in doubts:
            warn(finding.message)
        if keeper := checkpoint is not None and Checkpoint(checkpoint, plan, bound, judge):
            now = keeper.resume()
        try:
            for later in course(plan, now):
                stepped, now = later.steps > now.steps, later
                if stepped and keeper:
                    keeper.now_and_then(now)
                if stepped and callback:
                    params = plan.bound.export(plan.bound.space.params(now.theta))
                    with precision(callers):
                        callback(now.steps, params)
            end = now
        except KeyboardInterrupt:
            end = now.ending(Status.INTERRUPTED)

    record = judge(end)
    if keeper:
        keeper.write(now, record)
    for finding in record.findings[len(doubts) :]:
        if finding.name != "spare weights":  # It is what a network is expected to have.
            warn(finding.message)
    return Fit(bound, record, progress)
