"""Hamiltonian moves for many particles at once, on the densities base^(1-β) · target^β.

Only the leapfrog path is compiled. Random numbers, acceptance and tuning stay on the host, so
one short program serves exploration, tempering and plain evaluation.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import compiled
from sm_latent._numbers import as_float
from sm_latent.geometry import wrap
from sm_latent.posterior.hmc import Point, trajectory

MOST_CORRELATED = 400  # With more coordinates, scales are kept and correlations are not.


class LogDensity(Protocol):
    """A pytree that gives the log density at each position along the last axis."""

    def __call__(self, position: Array) -> Array: ...


class Particles(NamedTuple):
    """Positions, with the log density and its gradient at both ends of the path."""

    position: np.ndarray
    target: np.ndarray
    target_gradient: np.ndarray
    base: np.ndarray
    base_gradient: np.ndarray

    def gradient(self, beta: Any) -> np.ndarray:
        return beta * self.target_gradient + (1 - beta) * self.base_gradient

    def take(self, chosen: np.ndarray) -> "Particles":
        """The particles at the places `chosen` in each population."""
        places = (*np.indices(chosen.shape, sparse=True)[:-1], chosen)
        return Particles(*(part[places] for part in self))

    def join(self, other: "Particles") -> "Particles":
        return Particles(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))

    def wrapped(self, periodic: np.ndarray) -> "Particles":
        """The same particles, with their angles in [-π, π)."""
        if not periodic.any():
            return self
        return self._replace(position=np.where(periodic, wrap(self.position), self.position))

    def swap(self, where: np.ndarray, other: "Particles") -> "Particles":
        """These particles, with those of `other` at the places that `where` marks."""
        masks = {where.ndim: where, where.ndim + 1: where[..., None]}
        pairs = zip(other, self, strict=True)
        return Particles(*(np.where(masks[old.ndim], new, old) for new, old in pairs))


class Path(NamedTuple):
    """The two ends between which particles are tempered. `base` is normalised."""

    target: LogDensity
    base: LogDensity

    def place(self, position: np.ndarray) -> Particles:
        """Particles at given positions, by a path of no length, which needs no other program."""
        position = as_float(position)
        zeros, flat = np.zeros_like(position), np.zeros_like(position[..., 0])
        start = Particles(position, flat, zeros, flat, zeros)
        return self._follow(start, zeros, 1.0, identity_root(position.shape), flat, 1)[0]

    def move(
        self,
        rng: np.random.Generator,
        particles: Particles,
        beta: Any,
        root: np.ndarray,
        step_size: np.ndarray,
        steps: int,
    ) -> tuple[Particles, np.ndarray]:
        """One transition of each particle, and its chance of acceptance.

        `root` maps momentum to velocity, and has the shape that `identity_root` gives.
        """
        momentum = rng.standard_normal(particles.position.shape, particles.position.dtype)
        moved, error = self._follow(particles, momentum, beta, root, step_size, steps)
        return metropolis(rng, particles, moved, -error)

    def _follow(
        self, start: Particles, momentum: Any, beta: Any, root: Any, step_size: Any, steps: int
    ) -> tuple[Particles, np.ndarray]:
        settings = as_float((beta + 0 * step_size, step_size[..., None], root))
        return jax.device_get(_follow(self, start, momentum, np.int32(steps), *settings))


def identity_root(shape: tuple[int, ...]) -> np.ndarray:
    """A matrix for one population, and otherwise factors that broadcast against the positions."""
    if len(shape) == 2 and shape[1] <= MOST_CORRELATED:
        return np.eye(shape[1])
    return np.ones((*shape[:-2], 1, shape[-1]) if len(shape) > 2 else shape[-1])


def metropolis(
    rng: np.random.Generator, old: Particles, new: Particles, gain: np.ndarray
) -> tuple[Particles, np.ndarray]:
    """Accept with probability min(1, exp(gain)), and never a place where the model is undefined."""
    usable = np.isfinite(new.target) & ~np.isnan(gain)
    chance = np.exp(np.minimum(np.where(usable, gain, -np.inf), 0))
    return old.swap(rng.random(chance.shape) < chance, new), chance


@compiled
def _follow(
    path: Path, start: Any, momentum: Array, steps: Array, beta: Array, size: Array, root: Array
) -> tuple[Particles, Array]:
    def differentiate(density: LogDensity, position: Array) -> tuple[Any, Any]:
        value, vjp = jax.vjp(density, position)
        gradient = vjp(jnp.ones_like(value))[0]
        defined = jnp.isfinite(value) & jnp.isfinite(gradient).all(-1)
        return jnp.where(defined, value, -np.inf), jnp.where(defined[..., None], gradient, 0)

    def point(at: Particles) -> Point:
        log_density = beta * at.target + (1 - beta) * at.base
        return Point(at.position, log_density, at.gradient(beta[..., None]), at[1:])

    def evaluate(position: Any) -> Point:
        ends = *differentiate(path.target, position), *differentiate(path.base, position)
        return point(Particles(position, *ends))

    end, error = trajectory(evaluate, point(start), momentum, size, steps, root)
    return Particles(end.position, *end.extra), error
