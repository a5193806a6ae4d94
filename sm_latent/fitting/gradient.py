"""`value_and_grad`: the objective at given parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from sm_latent._jax import evaluate
from sm_latent._numbers import precision, random_key
from sm_latent.data import read_table
from sm_latent.errors import ModelError, warn
from sm_latent.estimating import Request, Sweep, choose_engine, choose_objective
from sm_latent.fitting.verdict import chain_findings, refuse_non_finite_start
from sm_latent.frontends import bind
from sm_latent.inference.findings import kinks
from sm_latent.model import Params, Space
from sm_latent.model.parameters import flatten, in_double, unflatten
from sm_latent.objectives import Objective
from sm_latent.objectives.likelihood import row_by_row
from sm_latent.posterior import Engine

_WARM_UP = 60


def value_and_grad(
    model: Any,
    params: Mapping[str, Any],
    data: Any,
    *,
    given: Any = None,
    objective: Objective | None = None,
    posterior: Engine | None = None,
    seed: int = 0,
    missing: str = "error",
) -> tuple[float, Params]:
    """The objective's mean over rows, and its gradient in the parameters as they are written.

    Both are unbiased, and come from chains that are warmed anew.

    Args:
        params: Values for some or all parameters. The others keep their starting values.
        model, data, given, objective, posterior, seed, missing: As in `fit`.

    >>> from sm_latent import Model
    >>> gaussian = Model.from_statistics(lambda x, z: -(x**2) / 2, [1.0])
    >>> value_and_grad(gaussian, {"theta": [2.0]}, [1.0, -1.0])
    (0.0, {'theta': array([1.])})
    """
    table = read_table(data, missing=missing == "marginalize", given=given, text=True)
    bound = bind(model, table.sample())
    bound.check(table)
    own = bound.restore(params)
    theta = bound.space.free(own)
    objective = row_by_row(choose_objective(bound, objective), "value_and_grad")
    engine = choose_engine(bound, posterior, objective, table.incomplete)
    for finding in kinks(bound) if objective._needs_curvature else []:
        warn(finding.message)

    direct = replace(bound, space=Space.of(own, {}))  # θ is then the constrained values.
    sweep, key = Sweep.of(direct, table, objective, engine, seed), random_key(seed, 0)
    request = Request(flatten(own), len(table))
    stats = sweep.summarise(request, sweep.halves(request, sweep.new_chains(), key, _WARM_UP))[0]
    if not stats.finite:
        refuse_non_finite_start(bound, table, theta)
        raise ModelError("The objective or its gradient is not finite at these parameters.")
    for finding in chain_findings(sweep, request.theta, key):
        warn(finding.message)

    def pull_back(written: Params, gradient: Params) -> Params:
        return jax.vjp(bound.description.restore, written)[1](gradient)[0]

    written = bound.export(own) | in_double(dict(params))
    with precision():
        gradient = evaluate(pull_back, written, unflatten(stats.gradient, own))
    return stats.loss, {name: gradient[name] for name in written}
