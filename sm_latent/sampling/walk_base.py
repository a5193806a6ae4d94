"""The normalised density from which rows with discrete holes are annealed.

It is a mixture, as a product would follow only one of a model's modes. In each component the
coordinates on a line have a Student t law, angles are uniform, and the discrete cells are
independent given those. A category has a table. A count is the whole part of a log-logistic
variable, whose tail is heavier than a count's and whose location is linear in the line.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from sm_latent._numbers import static
from sm_latent.geometry.base import log1p_exp
from sm_latent.sampling.annealing import systematic
from sm_latent.sampling.reference import freedom, student_constant, student_kernel

_COMPONENTS, _ITERATIONS = 4, 4  # Of the mixture, and of the EM that fits it.
_PRIOR = 4  # Each component also counts this many particles that are spread like all of them.
_UNIFORM = 0.04  # The share of a table's chances that is spread over all values.
_WIDTH = 0.6  # The scale over the deviation of a count's logarithm. 0.55 would match it.
_LARGEST = 1e7  # Of a drawn count, so that float32 holds it exactly.


class Places(NamedTuple):
    """Which coordinates are of each kind."""

    continuous: tuple[int, ...]
    categories: tuple[int, ...]
    counts: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Base:
    """`line`, `angles` and `gaps` mark each row's unknown coordinates of each kind.

    A position plus `codes` is a discrete cell's distance from its least value. The other arrays
    have the axes (rows, components, …).
    """

    line: np.ndarray
    angles: np.ndarray
    gaps: np.ndarray
    codes: np.ndarray
    places: Places = static()
    log_weights: Any = None
    log_peaks: Any = None
    centres: Any = None
    inverses: Any = None
    log_chances: Any = None  # (…, categories, values)
    intercepts: Any = None  # (…, counts)
    slopes: Any = None  # (…, continuous, counts)
    scales: Any = None

    def __call__(self, position: Array) -> Array:
        return jax.nn.logsumexp(self.components(position), 1)

    def components(self, position: Any, xp: Any = jnp) -> Any:
        """Each one's weighted log density, with the axes (rows, components, particles)."""
        offsets, gaps = self._offsets(position), self.gaps[:, None, None]
        radii = ((offsets @ self.inverses.swapaxes(2, 3)) ** 2).sum(3)
        kernel = student_kernel(radii, self.line.sum(1)[:, None, None], xp)
        total = (self.log_weights + self.log_peaks)[..., None] + kernel
        held = jax.lax.stop_gradient(position) if xp is jnp else position
        codes = (held + self.codes[:, None])[:, None]
        _, categories, counts = (np.array(one, int) for one in self.places)
        if len(categories):
            chosen = codes[:, 0][..., categories, None] == np.arange(self.log_chances.shape[3])
            tables = self.log_chances * self.gaps[:, None, categories, None]
            flat = (
                one.reshape(*one.shape[:2], -1) for one in (tables, chosen.astype(tables.dtype))
            )
            total += next(flat) @ next(flat).swapaxes(1, 2)
        if len(counts):
            laws = self.locations(position), self.scales[:, :, None]
            logs = log_count_chance(codes[..., counts], *laws, xp)
            total += xp.where(gaps[..., counts], logs, 0).sum(3)
        return total

    def locations(self, position: Any) -> Any:
        """Of the counts' logarithms, with the axes (rows, components, particles, counts)."""
        return self.intercepts[:, :, None] + self._offsets(position) @ self.slopes

    def _offsets(self, position: Any) -> Any:
        on_line = (position * self.line[:, None])[..., np.array(self.places.continuous, int)]
        return on_line[:, None] - self.centres[:, :, None]

    def draw(self, rng: np.random.Generator, particles: int) -> np.ndarray:
        continuous, categories, counts = (np.array(one, int) for one in self.places)
        rows, shape = np.arange(len(self.line))[:, None], (len(self.line), particles)
        own = rows, systematic(rng, self.log_weights.astype(float), particles)
        nu = freedom(self.line.sum(1))[:, None]
        white = rng.standard_normal((*shape, len(continuous)))
        white *= np.sqrt(nu / rng.chisquare(nu, shape))[..., None]
        placed = self.centres[:, :, None] + white[:, None] @ np.linalg.inv(self.inverses).mT
        position = np.zeros((*shape, self.line.shape[1]))
        position[..., continuous] = placed[*own, np.arange(particles)]
        position *= self.line[:, None]
        if self.angles.any():
            position += self.angles[:, None] * rng.uniform(-np.pi, np.pi, position.shape)

        codes, bounds = np.zeros(position.shape), np.exp(self.log_chances, dtype=float).cumsum(3)
        levels = rng.random((*shape, len(categories), 1))
        codes[..., categories] = (levels > (bounds / bounds[..., -1:])[own]).sum(3)
        logs = self.locations(position)[*own, np.arange(particles)]
        logs += self.scales[own] * rng.logistic(size=logs.shape)
        codes[..., counts] = np.floor(np.exp(logs.clip(max=np.log(_LARGEST))))
        return position + self.gaps[:, None] * (codes - self.codes[:, None])

    def fitted(self, rng: np.random.Generator, position: np.ndarray, sizes: np.ndarray) -> "Base":
        """The mixture for a population. `sizes` has each category's number of values.

        It starts from equal slices along the population's widest direction.
        """
        points = (position - position.mean(1, keepdims=True)) * (self.line | self.gaps)[:, None]
        points /= np.fmax(points.std(1, keepdims=True), 1e-6)
        along = (points @ np.linalg.eigh(points.mT @ points)[1][..., -1:])[..., 0]
        slices = along.argsort(1).argsort(1) * _COMPONENTS // along.shape[1]
        shares = 1.0 * (slices[:, None] == np.arange(_COMPONENTS)[:, None])
        codes = position + self.codes[:, None]
        counts = codes[..., self.places.counts].clip(0)
        logs = np.log(counts + rng.uniform(0.05, 1, counts.shape))
        seen = codes[..., self.places.categories, None] == np.arange(sizes.max(initial=1))
        for _ in range(_ITERATIONS):
            base = self._maximised(position, logs, seen, sizes, shares)
            shares = softmax(base.components(position, np), 1)
        return base

    def reweighted(self, position: np.ndarray, log_weights: np.ndarray) -> "Base":
        """With weights halfway to the components' shares of weighted particles."""
        shares = softmax(self.components(position, np), 1) @ softmax(log_weights, 1)[..., None]
        mixed = np.where(np.isfinite(shares[..., 0]), shares[..., 0], 0) + np.exp(self.log_weights)
        return replace(self, log_weights=np.log(mixed / mixed.sum(1, keepdims=True)))

    def _maximised(
        self, position: Any, logs: Any, seen: Any, sizes: np.ndarray, shares: np.ndarray
    ) -> "Base":
        shares = shares + _PRIOR / shares.shape[2]
        worth = shares.sum(2, keepdims=True)
        weights, line = shares / worth, self.line[:, None][..., self.places.continuous]
        points = position[..., self.places.continuous] * line
        centres, intercepts, eye = weights @ points, weights @ logs, np.eye(line.shape[2])
        offsets = points[:, None] - centres[:, :, None]
        weighted = (weights[..., None] * offsets).mT
        # Correlations are shrunk by their own noise.
        trust = (worth / (worth + 2 * line.sum(2, keepdims=True)))[..., None]
        scatter = weighted @ offsets * (eye + (1 - eye) * trust)
        scatter += eye * np.where(line, 1e-8, 1)[..., None]
        root, spare = np.linalg.cholesky(scatter), logs[:, None] - intercepts[:, :, None]
        slopes = np.linalg.solve(scatter, weighted @ spare)
        variances = (weights[..., None] * (spare - offsets @ slopes) ** 2).sum(2)

        chances = weights @ seen.reshape(*seen.shape[:2], -1)
        chances = chances.reshape(*weights.shape[:2], *seen.shape[2:])
        possible = np.arange(seen.shape[3]) < sizes[:, None]
        chances = (1 - _UNIFORM) * chances + _UNIFORM / sizes[:, None]
        constant = student_constant(self.line.sum(1)) - self.angles.sum(1) * np.log(2 * np.pi)
        # How many chains fell into a mode says little about its mass.
        masses = np.sqrt(worth[..., 0])
        return replace(
            self,
            log_weights=np.log(masses / masses.sum(1, keepdims=True)),
            log_peaks=constant[:, None] - np.linalg.slogdet(root)[1],
            centres=centres,
            inverses=np.linalg.inv(root),
            log_chances=np.log(np.where(possible, chances, 1e-30)),
            intercepts=intercepts,
            slopes=slopes,
            scales=_WIDTH * np.sqrt(variances),
        )


def log_count_chance(k: Any, location: Any, scale: Any, xp: Any = jnp) -> Any:
    """log(σ(high) - σ(low)) between log k and log(k + 1), without the cancellation."""
    positive = xp.maximum(k, 1)
    low, high = (xp.log(positive) - location) / scale, (xp.log1p(xp.abs(k)) - location) / scale
    rest = xp.log(-xp.expm1(-xp.log1p(1 / positive) / scale)) - log1p_exp(low, xp)
    return xp.where(k > 0, rest, 0) - log1p_exp(-high, xp)
