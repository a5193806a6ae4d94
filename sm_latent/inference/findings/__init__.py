"""Reasons to doubt a fit that lie in the model or the data, and not in the search.

Checks work in the model's units. Those that run before every fit must be cheap.
"""

from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings.edges import cut_data, hard_edges, low_edges
from sm_latent.inference.findings.modes import local_optima, separated_modes
from sm_latent.inference.findings.sites import ignored_priors
from sm_latent.inference.findings.ties import tied_columns, tied_values, zero_shares
from sm_latent.inference.findings.validity import has_scores
from sm_latent.objectives import Likelihood, Objective

__all__ = ["before_fitting", "data_failures", "has_scores", "local_optima"]


def before_fitting(bound: BoundModel, objective: Objective) -> list[Finding]:
    """What shows before any step is taken."""
    rows = bound.units.encode(bound.sample.rows())
    findings = [*ignored_priors(bound), *zero_shares(bound, objective, rows)]
    if _needs_density(bound, objective):
        with threadpool_limits(1, "blas"):  # On a busy machine, threads make `eigh` crawl.
            # A tie makes edges too. At an edge, only score matching loses a term of its own.
            matched = hard_edges(bound, rows) if objective._needs_curvature else []
            findings += [*tied_columns(bound)] or [*matched, *cut_data(bound, rows)]
    return findings


def data_failures(bound: BoundModel, objective: Objective, draws: np.ndarray) -> Iterator[Finding]:
    """What else the rows show, given `draws` of the fitted density, or NaN."""
    if not _needs_density(bound, objective):
        return
    rows = bound.units.encode(bound.sample.rows())
    yield from low_edges(bound, rows, draws)
    if not getattr(objective, "regularization", 0):
        yield from tied_values(bound, rows)
    if not isinstance(objective, Likelihood):
        yield from separated_modes(bound)


def _needs_density(bound: BoundModel, objective: Objective) -> bool:
    """Whether the rows must have a density on the whole support. Added noise gives them one."""
    own = isinstance(objective, Likelihood) or objective._needs_curvature
    return own and not (objective._noisy or bound.description.atomic)
