"""Reasons to doubt a fit that lie in the model or the data, and not in the search.

Checks work in the model's units. Those that run before every fit must be cheap.
"""

from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings.discontinuities import discontinuities, kinks
from sm_latent.inference.findings.edges import cut_data, hard_edges, low_edges
from sm_latent.inference.findings.holes import informative_holes
from sm_latent.inference.findings.modes import local_optima, separated_modes
from sm_latent.inference.findings.scales import unequal_units
from sm_latent.inference.findings.sites import ignored_priors, undeclared_covariates
from sm_latent.inference.findings.slants import slanted_edges
from sm_latent.inference.findings.ties import tied_columns, tied_values, zero_shares
from sm_latent.objectives import Likelihood, Objective

__all__ = ["before_fitting", "data_failures", "has_scores", "kinks", "local_optima"]


def before_fitting(bound: BoundModel, objective: Objective) -> list[Finding]:
    """What shows before any step is taken."""
    rows = bound.units.encode(bound.sample.rows())
    findings = [*discontinuities(bound, objective), *undeclared_covariates(bound)]
    findings += [*ignored_priors(bound), *zero_shares(bound, objective, rows)]
    if _integrates_by_parts(objective):
        edges = [*hard_edges(bound, rows), *cut_data(bound, rows)]
        with threadpool_limits(1, "blas"):  # On a busy machine, threads make `eigh` crawl.
            # A tie makes edges too, and the edge of one column shows in its sums with others.
            findings += [*tied_columns(bound)] or edges or slanted_edges(bound, rows)
    if isinstance(objective, Likelihood):
        return findings
    return [*findings, *informative_holes(bound, rows)]


def has_scores(bound: BoundModel) -> bool:
    """Whether Hyvärinen's objective is right for this model's continuous columns."""
    return not any(kinks(bound))


def data_failures(bound: BoundModel, objective: Objective, draws: np.ndarray) -> Iterator[Finding]:
    """What else makes score matching go wrong, given `draws` of the fitted density, or NaN."""
    if isinstance(objective, Likelihood):
        return
    rows = bound.units.encode(bound.sample.rows())
    if _integrates_by_parts(objective):
        yield from low_edges(bound, rows, draws)
        if not getattr(objective, "regularization", 0):
            yield from tied_values(bound, rows)
    yield from separated_modes(bound, objective, rows, draws)
    yield from unequal_units(bound, objective, rows)


def _integrates_by_parts(objective: Objective) -> bool:
    """Whether it needs the data's own density to be smooth, and to vanish at its edges."""
    return objective._needs_curvature and not objective._noisy
