"""Reasons to doubt a fit that show in the data or the model, before any step is taken."""

from collections.abc import Iterator

import numpy as np

from sm_latent._numbers import float_type
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.discontinuities import discontinuities, kinks
from sm_latent.objectives import Objective

__all__ = ["before_fitting", "hard_edges", "kinks"]


def before_fitting(bound: BoundModel, objective: Objective) -> list[Finding]:
    findings = list(_lost_precision(bound))
    findings += discontinuities(bound, objective)
    if objective._needs_curvature and not objective._noisy:
        findings += hard_edges(bound)
    return findings


def hard_edges(bound: BoundModel, height: float = 1.0) -> Iterator[Finding]:
    """Columns on all reals whose density ends abruptly, above `height` times its central level."""
    support, rows = bound.columns.support, bound.units.encode(bound.sample.rows())
    edges = []
    for column in np.flatnonzero(~support.circular):
        values = rows[~np.isnan(rows[:, column]), column]
        for sign, end, word in ((1, support.lower, "lowest"), (-1, support.upper, "highest")):
            if np.isfinite(end[column]) or len(values) < 100:
                continue
            least, near, inner, low, high = np.quantile(sign * values, [0, 0.03, 0.15, 0.25, 0.75])
            central = height * (1 + 2.5 / np.sqrt(0.15 * len(values))) * 0.5
            piled = 0.15 * (high - low) >= central * (inner - least)
            # Separate modes widen the quartiles, so the edge must also be level in itself.
            level = 0.03 * (inner - near) >= 0.4 * 0.12 * (near - least)
            if piled and level and 0.03 * (high - low) >= central / 2 * (near - least):
                edges.append(f"the {word} value of {bound.layout.describe(column)}")
    if edges:
        more = f" and {len(edges) - 3} more" if len(edges) > 3 else ""
        yield Finding(
            "bounded data",
            f"The data pile up at an edge ({', '.join(edges[:3])}{more}), but the model's support "
            "goes on past it, which biases score matching. Declare the boundary with `support=`, "
            'use transform="log", or use Denoising.',
        )


def _lost_precision(bound: BoundModel) -> Iterator[Finding]:
    rounding = np.finfo(float_type()).eps * np.abs(bound.columns.centre)
    for column in np.flatnonzero(rounding > 0.01 * bound.columns.spread)[:1]:
        yield Finding(
            "precision",
            f"The offset of {bound.layout.describe(column)} is so much larger than its spread that "
            f'{float_type()} rounds the data. Use transform="standardize", or subtract it.',
        )
