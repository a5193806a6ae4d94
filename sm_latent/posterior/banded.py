"""The frame of latents that form a chain, as in a state-space model. Its cost is linear in them.

Their posterior precision is then a band, and so is its Cholesky factor (Rue and Held 2005). A
symmetric or triangular band is stored by its diagonals: entry [j, m] is that of j and j + m.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import Numbers, static
from sm_latent.model.sparsity import Band
from sm_latent.posterior.frame import Frame, secants, sigma_points

_WIDTH_PROBES = 4
_LEAST_PIVOT = 1e-5  # Of its diagonal entry. A smaller one is lost in the rounding of float32.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BandedFrame(Frame):
    """`root` is the upper factor U of the precision UᵀU, so u = mean + U⁻¹ε in the band's order."""

    band: Band = static()

    def stretch(self, epsilon: Numbers) -> Array:
        return self.band.restored(solve_upper(self.root, epsilon))

    def shrink(self, offsets: Array) -> Array:
        return (_ahead(self.band.ordered(offsets), self.band.width) * self.root).sum(-1)

    def pull_back(self, gradient: Array) -> Array:
        return jax.vjp(self.stretch, jnp.zeros_like(gradient))[1](gradient)[0]

    @property
    def widths(self) -> Array:
        """Roughly, from a few vectors of random signs."""
        signs = np.random.default_rng(0).choice([-1.0, 1], (_WIDTH_PROBES, len(self.mean)))
        return jnp.sqrt((self.stretch(signs) ** 2).mean(0))

    @property
    def scales(self) -> Array:
        return 1 / self.root[:, 0]

    @property
    def spacings(self) -> Array:
        """Each latent's deviation given the others, from the diagonal of UᵀU."""
        squares = (jnp.roll(one**2, offset) for offset, one in enumerate(self.root.T))
        return jax.lax.stop_gradient(jax.lax.rsqrt(sum(squares)))

    def offsets(self) -> Array:
        """The sigma points, less the mean. Latents of one colour move together."""
        colours = self.band.colours
        moves = sigma_points(colours)[:, np.arange(len(self.mean)) % colours]
        return self.band.restored(moves * self.spacings)

    def derivatives(self, values: Array, first: np.ndarray) -> Array:
        """From `values` at the sigma points, the derivatives of each in its own window."""
        places, exist = self.band.windows(first)
        own = secants(values)[places % self.band.colours, np.arange(len(first))[:, None]]
        return exist * own / self.spacings[places]

    def precision(self, gradients: Array) -> Array:
        """The band of the precision, from the gradients at the sigma points."""
        return -self.derivatives(self.band.ordered(gradients), np.arange(len(self.mean)))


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
    """U⁻¹v, along the last axis, by substitution from the last entry to the first."""

    def step(later: tuple, given: tuple) -> tuple:
        row, value = given
        value = (value - sum(row[m] * one for m, one in enumerate(later, 1))) / row[0]
        return (value, *later[:-1]), value

    values = jnp.moveaxis(vectors, -1, 0)
    start = (jnp.zeros_like(values[0]),) * (root.shape[1] - 1)
    return jnp.moveaxis(_scan(step, start, (root, values), reverse=True), 0, -1)


def _scan(step: Callable, start: object, values: object, reverse: bool = False) -> Array:
    with jax.disable_jit(False):  # `inlined` would unroll the loop.
        return jax.lax.scan(step, start, values, reverse=reverse)[1]


def _ahead(values: Array, width: int) -> Array:
    """Each entry and the `width` after it, along a new last axis. Past the end they are 0."""
    padded = jnp.concatenate([values, jnp.zeros_like(values[..., :width])], -1)
    return jnp.stack([padded[..., m : m + values.shape[-1]] for m in range(width + 1)], -1)
