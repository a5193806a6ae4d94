"""`value_and_grad`: the objective at given parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from sm_latent._jax import evaluate
from sm_latent._numbers import precision, random_key
from sm_latent._types import Data, Given
from sm_latent.errors import ModelError, warn
from sm_latent.estimating import Request
from sm_latent.fitting.setup import set_up
from sm_latent.fitting.verdict import chain_findings, refuse_non_finite_start
from sm_latent.frontends import ModelLike
from sm_latent.inference.findings.validity import atoms, breaks_in_x
from sm_latent.model import Params, Space
from sm_latent.model.parameters import flatten, in_double, unflatten
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.posterior.chains import WARM_UP


def value_and_grad(
    model: ModelLike,
    params: Mapping[str, Any],
    data: Data,
    *,
    given: Given = None,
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
    setup = set_up(model, data, objective, posterior, missing, given, learning=False)
    bound, key = setup.bound, random_key(seed, 0)
    own = bound.restore(params)
    free = bound.space.free(own)  # It refuses values outside their constraints.
    matched = setup.objective._needs_curvature
    for finding in (
        [*atoms(bound)] or breaks_in_x(bound.along("x").anywhere, setup.objective)
        if matched
        else []
    ):
        warn(finding.message)

    # In a space with no constraints, θ is the parameters themselves.
    theta, direct = flatten(own), replace(bound, space=Space.of(own, {}))
    sweep = replace(setup, bound=direct).sweep_at(theta, seed)
    if sweep.general.likelihood and not sweep.exact:
        raise ModelError(
            "value_and_grad cannot use Likelihood() here, as its value would need draws. Maximise "
            "it with `fit`, and evaluate it with `Density.log_prob`."
        )
    chains = sweep.tuned_state(theta)
    stats = sweep.measure(Request(theta, sweep.count), chains, key, WARM_UP)[0]
    if not stats.finite:
        refuse_non_finite_start(setup, free)
        raise ModelError("The objective or its gradient is not finite at these parameters.")
    for finding in chain_findings(sweep, theta, seed) if sweep.sampled else []:
        warn(finding.message)

    def pull_back(written: Params, gradient: Params) -> Params:
        return jax.vjp(bound.description.restore, written)[1](gradient)[0]

    written = bound.export(own) | in_double(dict(params))
    with precision():
        gradient = evaluate(pull_back, written, unflatten(stats.gradient, own))
    return stats.loss, {name: gradient[name] for name in written}
