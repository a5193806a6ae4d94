"""From a start to the mode above it, and the Gaussian that fits the integrand there."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import compiled, inlined
from sm_latent._numbers import Numbers, as_float
from sm_latent.geometry import softplus
from sm_latent.integrals.integrand import (
    ANGLE,
    BENT,
    REAL,
    TILE,
    Chart,
    Integrand,
    Integrands,
    batch_size,
    in_batches,
    unbent,
)
from sm_latent.integrals.mixture import Mixture
from sm_latent.model import Params
from sm_latent.posterior.bend import choose_bend
from sm_latent.posterior.frame import Frame, usable
from sm_latent.posterior.refinement import refine

DENSE = 400  # With more coordinates, a climb keeps scales and no correlations.
_SCANNED = np.geomspace(0.03, 100, TILE)  # Distances from the centre, in units, at which to look.
# Frames are fitted to this power of the density. Under heavy tails they would widen for ever.
_POWER = 4
_UPDATES, _BEND_UPDATES = 48, 24  # A frame at most triples in one, so it can reach 10¹⁵.
_FITS = 0.05  # The misfit at which a frame, or a bend, is left alone.
_MOST_CLIMBS = 128  # In a compiled call, where all wait for the slowest.
_SAME = 1e-6  # The relative difference within which a shear is the same in two places.


def first_mode(rows: Integrands) -> tuple[Integrands, Mixture]:
    """The mode above the best of a few fixed points, and the charts that suit it."""
    chart, xp = rows.chart, rows.chart.x.__array_namespace__()
    offsets = np.random.default_rng(0).normal(size=(TILE, rows.integrand.size)) * _SCANNED[:, None]
    points = chart.origin[:, None] + chart.bend[:, None] * offsets
    best = points[xp.arange(len(rows)), rows.values(points).argmax(1)]
    return climb(rows, best, 1.0)


def climb(rows: Integrands, starts: Numbers, width: float) -> tuple[Integrands, Mixture]:
    """One start for each row, whose first frame is so many units wide. Discrete cells stay still.

    At a `width` of 1 the charts' bends and origins adapt too.
    """
    integrand, count = rows.integrand, rows.integrand.shape.continuous
    size = batch_size(integrand.cost * (2 * min(count, DENSE) + TILE), _MOST_CLIMBS)
    kernel = partial(_climbs, integrand, rows.params, as_float(width))
    bend, origin, *mode = in_batches(kernel, size, rows.chart, starts)
    return rows.rechart(bend=bend, origin=origin), Mixture.of(*(part[:, None] for part in mode))


def sheared(rows: Integrands) -> Integrands:
    """With straight ridges, where real unknowns follow those on half-lines linearly.

    That is so if the slopes of their conditional mode are the same in two places. The shear keeps
    volumes, so it changes no integral.
    """
    if not {REAL, BENT} <= rows.integrand.present or rows.integrand.size > DENSE:
        return rows
    chart, kinds, found = rows.chart, rows.kinds, []
    real, bent = kinds == REAL, kinds == BENT
    for offset in np.random.default_rng(0).random((2, rows.integrand.size)):
        point = chart.origin + chart.bend * offset
        kernel = partial(_hessians, rows.integrand, rows.params)
        size = batch_size(rows.integrand.cost * rows.integrand.size, TILE)
        hessians = np.nan_to_num(in_batches(kernel, size, chart, point), posinf=0, neginf=0)
        among = np.linalg.pinv(hessians * real * real.mT, hermitian=True)
        found.append(-(hessians * bent.mT) @ among * (1 + np.exp(-offset))[:, None])
    gaps = np.abs(found[0] - found[1]) <= _SAME * np.abs(found[0]).max(1, keepdims=True)
    return rows.rechart(shear=found[0] * gaps.all(1, keepdims=True))


@compiled
def _hessians(integrand: Integrand, params: Params, chart: Chart, points: Array) -> Array:
    return jax.vmap(jax.hessian(integrand, 2), (None, 0, 0))(params, chart, points)


@compiled
def _climbs(integrand: Integrand, params: Params, width: Array, chart: Chart, starts: Array) -> Any:
    return jax.vmap(partial(_climb, integrand, params, width))(chart, starts)


def _climb(
    integrand: Integrand, params: Params, width: Array, chart: Chart, start: Array
) -> tuple[Array, ...]:
    """The chart's bend and origin, and the log mass, mean and root by Laplace's approximation."""
    size, adapt, joint = integrand.shape.continuous, width == 1, integrand.joint
    kinds = jnp.take(integrand.kinds, chart.places)
    units = width * jnp.take(integrand.units, chart.places[:size])
    dense = size <= DENSE and not (joint.separable and size == joint.size)
    plain = replace(joint, periodic=(), smooth=False, band=None, separable=joint.separable > dense)

    def whole(part: Array, rest: Array = start) -> Array:
        return jnp.append(part, rest[size:])

    def log_density(chart: Chart, v: Array, bend: Array | None = None) -> Array:
        own = chart if bend is None else chart._replace(bend=whole(bend, chart.bend))
        return integrand(params, own, whole(v))

    @inlined
    def update(state: tuple[Array, Frame, Chart, Array]) -> tuple[Array, Frame, Chart, Array]:
        count, frame, chart, _ = state
        bending = jnp.array(False)
        if ANGLE in integrand.present:
            origin = jnp.where(adapt, whole(frame.mean, chart.origin), chart.origin)
            chart = chart._replace(origin=origin)
        if BENT in integrand.present:
            bend, own = chart.bend[:size], partial(log_density, chart)
            change = jnp.log(choose_bend(kinds[:size] == BENT, own, frame.mean, bend) / bend)
            changed = adapt & (jnp.abs(change) > _FITS) & (count < _BEND_UPDATES)
            z, new = bend * softplus(frame.mean / bend), bend * jnp.exp(change.clip(-2, 2))
            frame = replace(frame, mean=jnp.where(changed, unbent(z, new), frame.mean))
            chart = chart._replace(bend=whole(jnp.where(changed, new, bend), chart.bend))
            bending = changed.any()
        damping = jnp.where(count % 3 == 2, 0.5, 1)  # Full steps alone can cycle.
        frame, misfit = refine(plain, lambda v: _POWER * log_density(chart, v), frame, damping)
        return count + 1, frame, chart, bending | (misfit > _FITS)

    frame = Frame(start[:size], jnp.diag(units) if dense else units)
    state = jnp.array(0), frame, chart, jnp.array(True)
    _, frame, chart, _ = jax.lax.while_loop(lambda s: s[3] & (s[0] < _UPDATES), update, state)
    root = (frame.root if dense else jnp.diag(frame.root)) * _POWER**0.5
    log_mass = log_density(chart, frame.mean) + jnp.log(jnp.abs(jnp.diag(root))).sum()
    # Discrete cells, and a climb that has failed, get a standard law.
    valid, standard = jnp.isfinite(log_mass), jnp.eye(len(start))
    mean = jnp.where(valid, whole(frame.mean, chart.origin), chart.origin)
    root = jnp.where(valid, standard.at[:size, :size].set(root), standard)
    return chart.bend, chart.origin, usable(log_mass), mean, root
