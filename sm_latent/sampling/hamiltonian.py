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


class LogDensity(Protocol):
    """A pytree that gives the log-density at each position along the last axis."""

    def __call__(self, position: Array) -> Array: ...


class Particles(NamedTuple):
    """Positions, with the log-density and its gradient at both ends of the path."""

    position: np.ndarray
    target: np.ndarray
    target_slope: np.ndarray
    base: np.ndarray
    base_slope: np.ndarray

    def height(self, beta: float) -> np.ndarray:
        return beta * self.target + (1 - beta) * self.base

    def slope(self, beta: Any) -> np.ndarray:
        return beta * self.target_slope + (1 - beta) * self.base_slope

    def take(self, chosen: np.ndarray) -> "Particles":
        return Particles(*(part[chosen] for part in self))

    def join(self, other: "Particles") -> "Particles":
        return Particles(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))

    def wrapped(self, periodic: np.ndarray) -> "Particles":
        """The same particles, with their angles in [-π, π)."""
        if not periodic.any():
            return self
        angles = (self.position + np.pi) % (2 * np.pi) - np.pi
        return self._replace(position=np.where(periodic, angles, self.position))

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
        return self._glide(start, zeros, 1.0, identity_root(position.shape), flat, 1)[0]

    def move(
        self,
        rng: np.random.Generator,
        particles: Particles,
        beta: float,
        root: np.ndarray,
        step_size: np.ndarray,
        steps: int,
    ) -> tuple[Particles, np.ndarray]:
        """One transition of each particle, and its chance of acceptance.

        `root` maps momentum to velocity, and has the shape that `identity_root` gives.
        """
        momentum = rng.standard_normal(particles.position.shape, particles.position.dtype)
        moved, final = self._glide(particles, momentum, beta, root, step_size, steps)
        with np.errstate(all="ignore"):
            gain = moved.height(beta) - particles.height(beta)
            gain += ((momentum - final) * (momentum + final)).sum(-1) / 2
        return metropolis(rng, particles, moved, gain)

    def _glide(
        self,
        start: Particles,
        momentum: np.ndarray,
        beta: float,
        root: np.ndarray,
        step_size: np.ndarray,
        steps: int,
    ) -> tuple[Particles, np.ndarray]:
        settings = as_float((beta, root, step_size[..., None]))
        return jax.device_get(_leapfrog(self, start, momentum, *settings, np.int32(steps)))


DENSE_LIMIT = 400  # With more coordinates, scales are kept and correlations are not.


def identity_root(shape: tuple[int, ...]) -> np.ndarray:
    """A matrix for one population, and otherwise factors that broadcast against the positions."""
    if len(shape) == 2 and shape[1] <= DENSE_LIMIT:
        return np.eye(shape[1])
    return np.ones((*shape[:-2], 1, shape[-1]) if len(shape) > 2 else shape[-1])


def times(vectors: Any, root: Any) -> Any:
    """root · v for each of `vectors`, where `root` is a matrix or holds a diagonal."""
    return vectors @ root.T if root.ndim == 2 else vectors * root


def metropolis(
    rng: np.random.Generator, old: Particles, new: Particles, gain: np.ndarray
) -> tuple[Particles, np.ndarray]:
    """Accept with probability min(1, exp(gain)), and never a place where the model is undefined."""
    usable = np.isfinite(new.target) & ~np.isnan(gain)
    chance = np.exp(np.minimum(np.where(usable, gain, -np.inf), 0))
    return old.swap(rng.random(chance.shape) < chance, new), chance


@compiled
def _leapfrog(
    path: Path, start: Any, momentum: Array, beta: Array, root: Array, size: Array, steps: Array
) -> tuple[Particles, Array]:
    transposed = root.T if root.ndim == 2 else root

    def evaluate(density: LogDensity, position: Array) -> tuple[Array, Array]:
        value, pull_back = jax.vjp(density, position)
        slope = pull_back(jnp.ones_like(value))[0]
        defined = jnp.isfinite(value) & jnp.isfinite(slope).all(-1)
        return jnp.where(defined, value, -np.inf), jnp.where(defined[..., None], slope, 0)

    def step(_: Array, state: tuple[Any, Array]) -> tuple[Any, Array]:
        old, momentum = state
        momentum += size / 2 * times(old.slope(beta), transposed)
        position = old.position + size * times(momentum, root)
        ends = *evaluate(path.target, position), *evaluate(path.base, position)
        new = Particles(position, *ends)  # type: ignore[arg-type]
        return new, momentum + size / 2 * times(new.slope(beta), transposed)

    return jax.lax.fori_loop(0, steps, step, (start, momentum))
