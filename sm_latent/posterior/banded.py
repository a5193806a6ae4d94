"""The frame of latents that form a chain, as in a state-space model. Its cost is linear in them.

Their posterior precision is then a band, and so is its Cholesky factor (Rue and Held 2005). A
symmetric or triangular band is stored by its diagonals: entry [j, m] is that of j and j + m.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import Numbers, static
from sm_latent.model.sparsity import Band
from sm_latent.posterior.frame import RADIUS, secants

_WIDTH_PROBES = 4
_LEAST_PIVOT = 1e-5  # Of its diagonal entry. A smaller one is lost in the rounding of float32.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BandedFrame:
    """`root` is the upper factor U of the precision UᵀU, so u = mean + U⁻¹ε in the band's order."""

    mean: Array
    root: Array
    band: Band = static()

    @classmethod
    def unit(cls, band: Band) -> "BandedFrame":
        size = len(band.order)
        return cls(np.zeros(size), np.tile(np.eye(1, band.width + 1), (size, 1)), band)  # type: ignore[arg-type]

    def _replace(self, **changes: Any) -> "BandedFrame":
        return replace(self, **changes)

    @property
    def widths(self) -> Array:
        """Roughly the deviation of each entry of u."""
        signs = np.random.default_rng(0).choice([-1.0, 1], (_WIDTH_PROBES, len(self.mean)))
        return jnp.sqrt((self.stretch(signs) ** 2).mean(0))

    def stretch(self, epsilon: Numbers) -> Array:
        return self.band.restored(solve_upper(self.root, epsilon))

    def pull_back(self, gradient: Array) -> Array:
        return solve_lower(self.root, self.band.ordered(gradient))

    def position(self, epsilon: Numbers) -> Array:
        return self.mean + self.stretch(epsilon)

    def shrink(self, offsets: Array) -> Array:
        return (_ahead(self.band.ordered(offsets), self.band.width) * self.root).sum(-1)

    def whiten(self, u: Array) -> Array:
        return self.shrink(u - self.mean)

    @property
    def entropy(self) -> Array:
        return jnp.log(np.sqrt(2 * np.pi * np.e) / self.root[:, 0]).sum()

    def log_stretch(self, moved: "BandedFrame") -> Array:
        return jnp.log(self.root[:, 0] / moved.root[:, 0]).sum()

    @property
    def precisions(self) -> Array:
        """The diagonal of UᵀU: each latent's precision given the others, in the band's order."""
        squares = enumerate((self.root**2).T)
        return sum(jnp.roll(diagonal, offset) for offset, diagonal in squares)  # type: ignore[return-value]

    @property
    def spacings(self) -> Array:
        return jax.lax.stop_gradient(jax.lax.rsqrt(self.precisions))

    def offsets(self) -> Array:
        """The sigma points, less the mean. Latents too far apart to interact move together."""
        count = colour_count(self.band)
        colours = np.arange(len(self.mean)) % count == np.arange(count)[:, None]
        signs = np.concatenate([0 * colours[:1], colours, -1 * colours])
        return self.band.restored(RADIUS * signs * self.spacings)

    def slopes(self, values: Array, first: np.ndarray) -> Array:
        """From `values` at the sigma points, each one's slopes in the latents from its `first`."""
        places, exist = windows(first, self.band)
        own = secants(values)[places % colour_count(self.band), np.arange(len(first))[:, None]]
        return exist * own / self.spacings[places]

    def precision(self, gradients: Array) -> Array:
        """The band of the precision, from the gradients at the sigma points."""
        return -self.slopes(self.band.ordered(gradients), np.arange(len(self.mean)))


def colour_count(band: Band) -> int:
    return 2 * band.width + 1


def windows(first: np.ndarray, band: Band) -> tuple[np.ndarray, np.ndarray]:
    """The places from each of `first` to the band's width beyond it, and which of them exist."""
    places = first[:, None] + np.arange(band.width + 1)
    return places.clip(max=len(band.order) - 1), places < len(band.order)


def rescaled(matrix: Array, factors: Array) -> Array:
    """DAD, for the diagonal D of `factors`."""
    return matrix * factors[:, None] * _ahead(factors, matrix.shape[1] - 1)


def cholesky(matrix: Array) -> Array:
    """U with UᵀU = matrix. Where that is not positive definite, the chain is cut."""
    alone = np.eye(1, matrix.shape[1])[0]

    def step(owed: Array, row: Array) -> tuple[Array, Array]:
        left = row - owed[0]
        left = jnp.where(left[0] > _LEAST_PIVOT * row[0], left, row[0] * alone)
        factor = left * jax.lax.rsqrt(left[0])
        return jnp.pad((owed + factor * factor[:, None])[1:, 1:], (0, 1)), factor

    return _scan(step, jnp.zeros(2 * alone.shape), matrix)


def covariances(root: Array) -> Array:
    """For each j, the block of (UᵀU)⁻¹ from j to a band's width on (Takahashi et al. 1973)."""

    def step(later: Array, row: Array) -> tuple[Array, Array]:
        pull = row[1:] / row[0]
        across = -(later * pull).sum(1)
        own = row[0] ** -2 - (pull * across).sum()
        block = jnp.vstack([jnp.append(own, across), jnp.hstack([across[:, None], later])])
        return block[:-1, :-1], block

    return _scan(step, jnp.zeros((root.shape[1] - 1,) * 2), root, reverse=True)


def solve_upper(root: Array, vectors: Numbers) -> Array:
    """U⁻¹v, along the last axis."""

    def step(later: tuple[Array, ...], given: tuple[Array, Array]) -> Any:
        row, value = given
        value = (value - sum(row[m] * one for m, one in enumerate(later, 1))) / row[0]
        return (value, *later[:-1]), value

    return _solve(step, root, vectors, reverse=True)


def solve_lower(root: Array, vectors: Numbers) -> Array:
    """U⁻ᵀv, along the last axis."""

    def step(owed: tuple[Array, ...], given: tuple[Array, Array]) -> Any:
        row, value = given
        value = (value - owed[0]) / row[0]
        carried = enumerate((*owed[1:], jnp.zeros_like(value)), 1)
        return tuple(one + row[m] * value for m, one in carried), value

    return _solve(step, root, vectors, reverse=False)


def _solve(step: Callable[..., Any], root: Array, vectors: Numbers, reverse: bool) -> Array:
    values = jnp.moveaxis(vectors, -1, 0)
    start = (jnp.zeros_like(values[0]),) * (root.shape[1] - 1)
    return jnp.moveaxis(_scan(step, start, (root, values), reverse), 0, -1)


def _scan(step: Callable[..., Any], start: Any, values: Any, reverse: bool = False) -> Array:
    with jax.disable_jit(False):  # `inlined` would unroll the loop.
        return jax.lax.scan(step, start, values, reverse=reverse)[1]


def _ahead(values: Array, width: int) -> Array:
    """Each entry and the `width` after it, along a new last axis. Past the end they are 0."""
    size = values.shape[-1]
    padded = jnp.concatenate([values, jnp.zeros_like(values[..., :width])], -1)
    return jnp.stack([padded[..., m : m + size] for m in range(width + 1)], -1)
