"""Reasons to doubt a fit that show in the data or the model, before any step is taken."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import Dependence, dependence
from sm_latent._jax import stage
from sm_latent._numbers import as_float, float_type
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.model import Params
from sm_latent.model.joint import second_derivative
from sm_latent.objectives import Objective

_GRID = 128


def before_fitting(bound: BoundModel, objective: Objective) -> list[Finding]:
    findings = list(_lost_precision(bound))
    if objective._needs_curvature:
        findings += kinks(bound)
        if not objective._noisy:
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


def kinks(bound: BoundModel) -> Iterator[Finding]:
    """Sites whose slope in x jumps. The traced code names suspects, and numbers confirm them."""
    model, state = bound.flattened, bound.discrete.states[-1] + bound.discrete.units

    def terms(params: Params, x: Array, u: Array, c: Array) -> dict[str, Array]:
        return model.given(c).trace(params, x, u, jnp.ones_like(u), jnp.asarray(state))[0]

    u = np.zeros(sum(np.prod(shape, dtype=int) for shape in model.continuous.values()))
    point = bound.description.params, bound.columns.centre, u, bound.sample.covariates(slice(1))[0]
    levels = dependence(terms, *as_float(point), on=(1,))
    suspects = [name for name, level in levels.items() if level == Dependence.KINKED]
    if not suspects:
        return

    def worst_jump(
        params: Params, u: Array, c: Array, start: Array, end: Array
    ) -> tuple[Array, Array, Array]:
        """The largest change of slope that curvature does not explain, and the cell it is in."""
        step = (end - start) / _GRID
        points = start + jnp.arange(_GRID + 1)[:, None] * step

        def along(x: Array) -> Array:
            return sum(map(terms(params, x, u, c).get, suspects))  # type: ignore[arg-type,return-value]

        slopes = jax.vmap(lambda x: jax.jvp(along, (x,), (step,))[1])(points)
        bends = jax.vmap(lambda x: second_derivative(along, x, step))(points)
        jumps = jnp.abs(jnp.diff(slopes) - (bends[1:] + bends[:-1]) / 2)
        cell = jnp.argmax(jumps)
        return jumps[cell] / jnp.abs(slopes).max(), points[cell], points[cell + 1]

    params, x, cs, us = bound.trials()
    with jax.enable_x64(True):
        ends = x, np.roll(x, 1, axis=0)
        zoom = stage(jax.vmap(worst_jump), params, us, cs, *ends)
        for _ in range(4):  # A jump stays as the grid shrinks, and a sharp bend fades.
            jumps, *ends = zoom.run_small(params, us, cs, *ends)  # type: ignore[assignment]
    if (jumps > 1e-5).any():
        yield Finding(
            "kinks",
            f"The model has a kink in x (abs, relu, max or the like) in {suspects}. Its curvature "
            "is invisible to automatic differentiation, so this objective is wrong. Use Denoising, "
            "or a smooth function such as softplus.",
        )
