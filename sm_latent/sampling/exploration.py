"""Find where a joint's mass lies, by letting dispersed chains fall, or find that they escape.

The chains tune themselves as they go, so they are not draws. They only shape the chart and the
reference from which tempering starts.
"""

import numpy as np

from sm_latent._numbers import float_type
from sm_latent._progress import counted
from sm_latent.frontends import BoundModel
from sm_latent.sampling.chart import Chart
from sm_latent.sampling.hamiltonian import Particles, Path
from sm_latent.sampling.population import fit_metric, robust_weights, unwrap
from sm_latent.sampling.reference import Reference

POPULATION = 1024
_ROUNDS, _MOVES, _STEPS = 30, 5, 6
FAR = 1e15  # Chains beyond this have escaped: squares would soon overflow in float32.
RIDGE = 1e5  # A population this many times longer than wide is spreading without limit.
_LEVELS, _SHIFTS = (0.1, 0.5, 0.9), (0.06, 0.1, 0.06)  # Quantiles, and 4.5 errors of their change.
TAIL_RADII, TAIL_DECAY = (1e4, 1e6), 0.05  # Between these, the log mass in a shell must fall.


class Escape(Exception):
    """The joint cannot be sampled. The message says what the chains did."""


def explore(rng: np.random.Generator, chart: Chart, bound: BoundModel) -> tuple[Chart, Particles]:
    """Chains settled from on and around the data, and again from far around what they found."""
    particles = _path(chart).place(_starts(rng, chart, bound))
    defined = np.isfinite(particles.target)
    if not defined.any():
        raise Escape("its log joint is not finite at any starting point")
    chart, particles = _settle(rng, chart, _replace(rng, particles, ~defined))

    position = particles.position.astype(float)
    centre = np.median(position, axis=0)
    # Half of the chains stay, so that no mode is lost.
    factors = np.where(rng.random(POPULATION) < 0.5, 1, 100 ** rng.random(POPULATION))
    factors = np.where(chart.where("periodic", "interval"), 1, factors[:, None])
    position = centre + factors * (position - centre)
    bent = chart.where("bent")
    position[:, bent] = np.maximum(position[:, bent], particles.position[:, bent].min(0))
    scattered = _path(chart).place(position)
    chart, particles = _settle(rng, chart, particles.swap(np.isfinite(scattered.target), scattered))
    _check_resolution(particles, chart)
    _check_tails(rng, chart, particles)
    return chart, particles


def _path(chart: Chart) -> Path:
    return Path(chart, Reference.unit(chart.where("periodic")))


def _starts(rng: np.random.Generator, chart: Chart, bound: BoundModel) -> np.ndarray:
    columns = bound.columns
    size, noise = chart.joint.size, rng.standard_normal((POPULATION, len(chart.kinds)))
    scale = 30 ** rng.random((POPULATION, 1))
    natural = noise * np.minimum(scale, 2)
    natural[:, size:] = np.where(
        chart.where("real")[size:],
        columns.centre + columns.spread * scale * noise[:, size:],
        natural[:, size:],
    )
    natural += chart.where("bent") * np.log(chart.bend)
    natural = np.where(chart.where("periodic"), rng.uniform(-np.pi, np.pi, noise.shape), natural)
    # A narrow mode is found only from within, and a fitted model has its modes at the data.
    count = min(POPULATION // 4, 8 * len(bound.sample))
    with np.errstate(all="ignore"):
        on_data = columns.natural(bound.typical_rows(rng.integers(len(bound.sample), size=count)))
    on_data += 1e-6 * noise[:count, size:]
    natural[:count, size:] = np.where(np.isfinite(on_data), on_data, natural[:count, size:])
    return chart.position(natural)


def _replace(rng: np.random.Generator, particles: Particles, lost: np.ndarray) -> Particles:
    copies = rng.choice(np.flatnonzero(~lost), len(lost))
    return particles.take(np.where(lost, copies, np.arange(len(lost))))


def _settle(
    rng: np.random.Generator, chart: Chart, particles: Particles
) -> tuple[Chart, Particles]:
    """Move the chains until the population stops changing, and drop those left far below."""
    size, periodic = len(chart.kinds), chart.where("periodic")
    step_size, before = np.full(POPULATION, 0.3), None
    for _ in counted(range(_ROUNDS), "exploring", at_most=True):
        particles, step_size = _wander(rng, chart, particles, step_size)
        natural = chart.natural(particles.position)
        state = np.column_stack([natural, particles.target - chart.log_jacobian(natural)])
        weights = robust_weights(unwrap(particles.position, periodic), particles.target_gradient)
        refitted = chart.refit(natural, weights)
        moved = _path(refitted).place(refitted.position(natural))
        if (defined := np.isfinite(moved.target)).mean() > 0.9:
            chart, particles = refitted, _replace(rng, moved, ~defined)
        if before is not None and _is_steady(before, state):
            break
        before = state
    else:
        _check_resolution(particles, chart)
        _check_tails(rng, chart, particles)
    # No mode this far below the highest matters, unless it is hundreds of times as wide.
    return chart, _replace(
        rng, particles, particles.target < particles.target.max() - 30 - 6 * size
    )


def _wander(
    rng: np.random.Generator, chart: Chart, particles: Particles, step_size: np.ndarray
) -> tuple[Particles, np.ndarray]:
    """A few transitions, in which each chain finds its own step size."""
    path, periodic = _path(chart), chart.where("periodic")
    for _ in range(_MOVES):
        position = unwrap(particles.position, periodic)
        weights = robust_weights(position, particles.target_gradient)
        root = fit_metric(position, particles.target_gradient, weights).root
        jitter = rng.uniform(0.4, 1, POPULATION)
        particles, chance = path.move(rng, particles, 1.0, root, step_size * jitter, _STEPS)
        step_size = step_size * np.select([chance < 0.01, chance < 0.6], [0.3, 0.7], 1.4)
        step_size = step_size.clip(1e-8, 1.0 if periodic.all() else 1e3)
        particles = particles.wrapped(periodic)
        if np.abs(particles.position).max() > FAR or particles.target.max() > FAR:
            raise Escape("its chains escape to infinity")
    return particles, step_size


def _is_steady(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether no column's quantiles have moved, and hardly any chain is still climbing."""
    levels = np.quantile(before, _LEVELS, axis=0)[:, None]
    shift = np.abs((after <= levels).mean(1) - (before <= levels).mean(1)).max(1)
    climbing = after[:, -1] - before[:, -1] > 15 + before.shape[1]
    return bool((shift < _SHIFTS).all() and climbing.mean() < 0.005)


def _check_resolution(particles: Particles, chart: Chart) -> None:
    """Refuse a population whose width across a ridge is lost in its length or in rounding."""
    line = ~chart.where("periodic")
    position = particles.position[:, line].astype(float)
    steepness = np.median(np.abs(particles.target_gradient[:, line]), axis=0)
    length = np.median(np.abs(position - np.median(position, axis=0)), axis=0)
    if (length * steepness > RIDGE).any():
        raise Escape("its chains spread without limit along a ridge")
    if (np.finfo(float_type()).eps * np.median(np.abs(position), axis=0) * steepness > 0.1).any():
        raise Escape(f"its chains run to where {float_type()} cannot resolve the density")


def _check_tails(rng: np.random.Generator, chart: Chart, particles: Particles) -> None:
    """Refuse tails too heavy to integrate, from which chains would escape only slowly.

    The mass within a factor of a distance r must shrink as r grows, along an axis or a ray.
    """
    position, open_ended = particles.position.astype(float), chart.where("real", "bent")
    if not open_ended.any():
        return
    offsets = (position - np.median(position, axis=0)) * open_ended
    axes = np.resize(rng.permutation(np.flatnonzero(open_ended)), POPULATION)
    along_axes = offsets * (np.arange(len(open_ended)) == axes[:, None])
    for directions, dimension in ((along_axes, 1), (offsets, open_ended.sum())):
        near, far = (
            _path(chart).place(position + r * directions).target + dimension * np.log(r)
            for r in TAIL_RADII
        )
        heavy = np.isfinite(near) & (far > near - TAIL_DECAY) & (near > particles.target - 100)
        if heavy.mean() > 0.25 / open_ended.sum():
            raise Escape("its tails fall too slowly to be integrated")
