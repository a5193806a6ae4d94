"""log p̃(x) for each row: exact, by quadrature, or by annealed importance sampling."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from sm_latent._jax import compiled
from sm_latent._numbers import as_float, random_key, static
from sm_latent.model import Joint, Params
from sm_latent.sampling.annealing import anneal, effective_share, log_mean
from sm_latent.sampling.hamiltonian import Particles, Path, identity_root
from sm_latent.sampling.quadrature import TOLERANCE, Grid
from sm_latent.sampling.reference import freedom, student_constant, student_kernel
from sm_latent.sampling.row_chains import Conditioned, RowChains

_PARTICLES = 256
_ROWS = 16  # Annealed together. Few, so that little is spent on rows that are already done.
_SCHEDULES = (1, 1, 1, 1, 4, 4, 16, 16, 64, 256)  # Temperatures in each successive attempt.
_ERROR = 0.05  # A row is done at this error in nats. Its bias, half the square, is negligible.
_FITTING_BLOCKS = 4
_STEPS, _ACCEPTANCE = 4, 0.8  # Of each Hamiltonian move.


class Marginals(NamedTuple):
    """Each row's value, and its Monte Carlo error."""

    values: np.ndarray
    errors: np.ndarray


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Posteriors:
    """The joints of some rows in coordinates e, with u = mean + root · e, up to `offset`."""

    joint: Joint
    params: Params
    bend: np.ndarray
    x: np.ndarray
    mean: np.ndarray
    root: np.ndarray
    offset: np.ndarray

    def __call__(self, position: Array) -> Array:
        u = self.mean[:, None] + position @ self.root.swapaxes(1, 2)
        joint: Any = jax.vmap(jax.vmap(self.joint, (None, None, 0, None)), (None, 0, 0, None))
        return joint(self.params, self.x, u, self.bend) + self.offset[:, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Standard:
    """A standard t on each row's `active` coordinates, but uniform on those that are angles."""

    active: np.ndarray
    log_peak: np.ndarray
    periodic: tuple[bool, ...] = static()

    @property
    def line(self) -> np.ndarray:
        return (self.active & ~np.array(self.periodic))[:, None]

    def __call__(self, position: Array) -> Array:
        size, radii = self.line.sum(2), (self.line * position**2).sum(2)
        return self.log_peak[:, None] + student_kernel(radii, size)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        shape, nu = (len(self.active), _PARTICLES, len(self.periodic)), freedom(self.line.sum(2))
        line = rng.standard_normal(shape) * np.sqrt(nu / rng.chisquare(nu, shape[:2]))[..., None]
        return np.where(self.line, line, rng.uniform(-np.pi, np.pi, shape)) * self.active[:, None]


def log_marginals(rows: Conditioned, *, quadrature: bool) -> Marginals:
    """Rows with nothing to integrate are exact, whatever holes other rows have."""
    result = Marginals(np.empty(len(rows.x)), np.zeros(len(rows.x)))
    exact = ~np.isnan(rows.x).any(1) & (rows.bound.joint().size == 0)
    if exact.any():
        joint, params = rows.bound.joint(), as_float(rows.params)
        batches = rows.take(exact).batches()
        values = np.concatenate([_exact(joint, params, batch.x) for _, batch in batches])
        result.values[exact] = values[: exact.sum()]
    if not exact.all():
        others, positions = rows.take(~exact), np.flatnonzero(~exact)
        for places, batch in others.batches():
            path = _fit_path(others, others.warm(places, batch))
            rng = np.random.default_rng(random_key(rows.seed, places.start))
            found = _integrate(rng, path, places.stop - places.start, quadrature)
            result.values[positions[places]], result.errors[positions[places]] = found
    return result


@compiled
def _exact(joint: Joint, params: Params, x: Array) -> Array:
    return jax.vmap(lambda x: joint(params, x, x[:0], x[:0]))(x)


def _fit_path(rows: Conditioned, chains: RowChains) -> tuple[_Posteriors, _Standard]:
    """Coordinates in which each row's draws have zero mean and about unit covariance."""
    joint, x = chains.joint, chains.rows.x
    periodic, latents = np.array(joint.periodic), rows.bound.joint().size
    active, idle = np.ones((len(x), joint.size), bool), np.zeros(len(x))
    if joint.size > latents:  # The entries of u that stand for present cells are held at zero.
        active[:, latents:] = np.isnan(x)
        idle = ~np.isnan(x) @ rows.bound.columns.spare_log_density(np.zeros(x.shape[1]), xp=np)
    u = np.concatenate([chains.positions(chains.advance()) for _ in range(_FITTING_BLOCKS)], 2)
    u = u.reshape(len(x), -1, joint.size).astype(float)
    line, eye = active & ~periodic, np.eye(joint.size)

    # Sampling noise is shrunk towards the frame, scaled to the draws' own spread.
    frame = np.asarray(chains.frame.root, float)
    frame = frame[:, None] * eye if frame.ndim == 2 else frame
    centred = u - u.mean(1, keepdims=True)
    scales = np.linalg.solve(frame, centred.swapaxes(1, 2)).var(2) + 1e-6
    share = min(4 * joint.size / u.shape[1], 0.5)
    covariance = (1 - share) * centred.swapaxes(1, 2) @ centred / u.shape[1]
    covariance += share * (frame * scales[:, None]) @ frame.swapaxes(1, 2)
    usable = np.isfinite(covariance).all((1, 2), keepdims=True)
    root = np.linalg.cholesky(np.where(usable & line[:, None] & line[:, :, None], covariance, eye))

    offset = np.log(np.diagonal(root, 0, 1, 2)).sum(1) - idle
    arrays = as_float((chains.bend, x, u.mean(1) * active, root * active[:, None], offset))
    log_peak = student_constant(line.sum(1)) - (active & periodic).sum(1) * np.log(2 * np.pi)
    return _Posteriors(joint, chains.params, *arrays), _Standard(
        active, as_float(log_peak), joint.periodic
    )


def _integrate(
    rng: np.random.Generator, ends: tuple[_Posteriors, _Standard], count: int, quadrature: bool
) -> Marginals:
    """The first `count` rows, each by the cheapest method that is accurate enough for it."""
    values, errors = np.full(count, np.nan), np.full(count, np.inf)
    standard = ends[1]
    for size in (1, 2) if quadrature else ():
        small = (standard.active.sum(1) == size) & (standard.line.sum((1, 2)) == size)
        for chosen, path in _groups(ends, small[:count]):
            values[chosen], errors[chosen] = (a[: len(chosen)] for a in _quadrature(path, size))

    waiting = ~(errors < TOLERANCE)
    log_weights, previous = np.empty((count, 0)), 0
    for temperatures in _SCHEDULES:
        new = np.zeros((count, _PARTICLES))
        for chosen, path in _groups(ends, waiting):
            new[chosen] = _anneal(rng, path, temperatures)[: len(chosen)]
        log_weights = np.hstack([log_weights, new]) if temperatures == previous else new
        own, previous = log_weights[waiting], temperatures
        values[waiting] = log_mean(own)
        with np.errstate(invalid="ignore"):
            errors[waiting] = np.sqrt(np.maximum(1 / effective_share(own) - 1, 0) / own.shape[1])
        waiting &= errors > _ERROR
    return Marginals(values, errors)


def _groups(
    ends: tuple[_Posteriors, _Standard], wanted: np.ndarray
) -> list[tuple[np.ndarray, Path]]:
    """The wanted rows in groups, each with its path, which is padded to one size."""
    (target, base), positions, groups = ends, np.flatnonzero(wanted), []
    size = min(_ROWS, len(target.x))
    for start in range(0, len(positions), size):
        rows = np.resize(chosen := positions[start : start + size], size)
        own = {name: getattr(target, name)[rows] for name in ("x", "mean", "root", "offset")}
        standard = replace(base, active=base.active[rows], log_peak=base.log_peak[rows])
        groups.append((chosen, Path(replace(target, **own), standard)))
    return groups


def _quadrature(path: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    grid = Grid.of(np.zeros(size, bool), *((_PARTICLES, 200) if size == 1 else (48, 25)))
    active = path.base.active  # type: ignore[attr-defined]
    axes = np.eye(active.shape[1])[np.argsort(~active, axis=1, kind="stable")[:, :size]]
    parts = np.split(grid.nodes, len(grid.nodes) // _PARTICLES)
    return grid.integrate(np.hstack([path.place(part @ axes).target for part in parts]))


def _anneal(rng: np.random.Generator, path: Path, temperatures: int) -> np.ndarray:
    """Log weights with the axes (rows, particles). One temperature is importance sampling."""
    standard: _Standard = path.base  # type: ignore[assignment]
    start = path.place(standard.draw(rng))
    root = identity_root(start.position.shape) * standard.active[:, None]
    step_size = 0.7 * standard.active.sum(1, keepdims=True).clip(min=1) ** -0.25
    betas = iter(np.linspace(0, 1, temperatures + 1)[1:] ** 2)

    def move(particles: Particles, beta: float) -> Particles:
        if beta < 1:
            sizes = step_size * rng.uniform(0.5, 1.3, particles.target.shape)
            particles, chance = path.move(rng, particles, beta, root, sizes, _STEPS)
            step_size[:] = (step_size * np.exp(chance.mean(1)[:, None] - _ACCEPTANCE)).clip(max=1)
        return particles

    return anneal(start, lambda *_: next(betas), move)[1]
