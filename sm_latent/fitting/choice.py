"""Which objective a fit uses, and why. What no objective can fit is refused here.

| The first line that applies                                    | The default    |
|----------------------------------------------------------------|----------------|
| The model has priors, is normalised, or has a cheap normaliser | The likelihood |
| It has counts, or discrete columns beside continuous latents   | The likelihood |
| The conditions of score matching do not hold                   | The likelihood |
| Any other                                                      | Score matching |

`course.py` goes on to the likelihood if score matching then ends with one of the `SHORTFALLS`.
"""

from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pandas as pd

from sm_latent.errors import Finding, ModelError
from sm_latent.estimating.problem import biases_neighbours
from sm_latent.estimating.sweep import DENSE_PARAMETERS
from sm_latent.fitting.setup import Setup
from sm_latent.frontends import BoundModel, Model
from sm_latent.frontends.smoothness import Along, Breaks
from sm_latent.inference.findings.chances import chances_as_factors, weighted_factors
from sm_latent.inference.findings.holes import informative_holes
from sm_latent.inference.findings.sites import (
    cancelled_factors,
    normalisers_as_priors,
    undeclared_covariates,
)
from sm_latent.inference.findings.validity import atoms, breaks_in_x, jumps_in_parameters
from sm_latent.integrals.integrator import is_within_reach
from sm_latent.model.breaks import Break
from sm_latent.objectives import Likelihood, Objective
from sm_latent.posterior import Orthant

_UNMET = {
    "kinks": "the density has a kink in x, which score matching cannot see",
    "jumps": "the density jumps in x, which score matching cannot see",
    "missing entries": "cells are not missing completely at random, as score matching needs",
}


class Shortfall(IntEnum):
    NONE = 0
    STEEP = 1
    MODES = 2
    COLLAPSED = 3
    FAR = 4
    LOST = 5
    WIDE = 6


SHORTFALLS: dict[int, str] = {
    Shortfall.STEEP: "the density bends too sharply for score matching to see from these rows",
    Shortfall.MODES: "score matching cannot see the weights of separate modes",
    Shortfall.COLLAPSED: "a scale collapsed under score matching",
    Shortfall.FAR: "score matching ended with a density far from the rows",
    Shortfall.LOST: "score matching came to rest at no minimum",
    Shortfall.WIDE: "with so many parameters, score matching would take far more draws to end",
}


class Choice(NamedTuple):
    """An objective, with the end of the sentence "It was chosen because …"."""

    objective: Objective
    reason: str
    named: bool = False  # Whether it is the user's. Its `faults` are then reported, not refused.
    provisional: bool = False  # Whether the likelihood may take over from it.
    faults: tuple[Finding, ...] = ()


def choose(setup: Setup, named: bool) -> Choice:
    """The set-up has the user's objective if one was `named`, and otherwise the model's own."""
    bound, objective = setup.bound, setup.objective
    # With holes there are no rough steps, and chains would take long to show a shortfall.
    gapped = isinstance(setup.engine, Orthant) and bound.sample.incomplete
    if bound.model._objective and not (named or bound.prior or gapped):
        reason, faults = "it is the family's own", [*informative_holes(bound)]
        return Choice(objective, reason, False, bound.model._provisional, tuple(faults))
    bound.joint()  # It refuses code that has no derivatives.
    faults = [*jumps_in_parameters(_breaks(setup, "theta"))]
    if not _is_normalised(bound):
        faults += [*undeclared_covariates(bound)] or chances_as_factors(bound)
        faults += [*cancelled_factors(bound), *weighted_factors(bound)]
        faults += normalisers_as_priors(bound, setup.rows)
    if named:
        return Choice(objective, "you named it", True, faults=(*faults, *_unmet(setup)))
    for fault in faults:
        raise ModelError(fault.message)

    if bound.prior:
        return Choice(Likelihood(), "the model has priors")
    if _is_normalised(bound):
        return Choice(Likelihood(), "the model is made of proper distributions")
    if biases_neighbours(bound):
        return Choice(objective, "score matching is biased by discrete columns beside latents")
    if gapped:
        return Choice(Likelihood(), "cells are missing from a Gaussian joint")
    small = len(bound.floor) <= DENSE_PARAMETERS
    if small and _has_cheap_normaliser(bound):
        return Choice(Likelihood(), "the normaliser is a short sum or a simple integral")
    if small and (bound.columns.discrete & ~bound.columns.categories).any():
        return Choice(Likelihood(), "score matching misplaces counts unless their model is true")
    for fault in _unmet(setup):
        return Choice(Likelihood(), _UNMET[fault.name])
    reason = "the normaliser is costly, and the conditions of score matching hold"
    return Choice(objective, reason, provisional=small or isinstance(setup.engine, Orthant))


def require_posterior(
    bound: BoundModel, objective: Objective | None, penalty: object, init: Collection[str] | None
) -> None:
    """With priors, refuse the arguments of `fit` under which the result would be no posterior."""
    if not bound.prior:
        return
    rows, units = bound.sample.dependence, bound.sample.unit_dependence
    clustered = units.clustered and not (bound.grouped and pd.Index(units.keys).is_unique)
    remedies = {
        f"{objective} is no likelihood. Use Likelihood(), or no priors and a `penalty=`": (
            objective and not isinstance(objective, Likelihood)
        ),
        "a `penalty` is no part of the model. Write it as a prior": penalty,
        "`clusters` say that the model is wrong in taking rows as independent. Give the clusters "
        "latents of their own with `groups=`, or fit without priors": clustered,
        "`lags` say that the model is wrong in taking rows as independent. Name the earlier "
        "values in `given=`, or fit without priors": rows.lags is not None,
        "sampling `weights` make a likelihood that is none. Pass counts as `frequencies=`, name "
        "the design's columns in `given=`, or fit without priors": rows.weighted,
    }
    for why in filter(remedies.get, remedies):
        raise ModelError(f"With priors the result must be a posterior, and {why}.")
    for name in bound.prior.moved if type(bound.model) is Model else ():  # A family starts itself.
        if name not in (init or ()):
            raise ModelError(
                f"Parameter {name!r} starts on or beyond the edge of its prior's support. Give it "
                "a value strictly inside, in the model or with `init=`."
            )


def _is_normalised(bound: BoundModel) -> bool:
    return bound.description.proper and bound.known.normalised


def _has_cheap_normaliser(bound: BoundModel) -> bool:
    """Whether the columns are discrete and few, or all but one of them peel off."""
    discrete = bound.columns.discrete
    if bound.flattened.continuous:
        return False
    left = bound.remainder.unpeeled
    return left.sum() <= 1 or bool(discrete.any() and is_within_reach(bound.remainder))


def _unmet(setup: Setup) -> list[Finding]:
    """The conditions of the set-up's objective that do not hold."""
    bound, objective = setup.bound, setup.objective
    if isinstance(objective, Likelihood):
        return []
    found = [*atoms(bound)] or breaks_in_x(_breaks(setup, "x"), objective)
    return [*found, *informative_holes(bound)]


def _breaks(setup: Setup, along: Along) -> Breaks:
    """Those at the covariates of every row, in every process."""
    measure, table = setup.bound.along(along), setup.table
    whole = setup.devices.processes == 1 and len(table) == len(setup.bound.sample)
    own = measure.anywhere if whole or not table.layout.given else measure.on(table)
    kinds = np.max(setup.devices.gather(np.array([own.get(one, 0) for one in measure.levels])), 0)
    return {name: Break(kind) for name, kind in zip(measure.levels, kinds, strict=True) if kind}
