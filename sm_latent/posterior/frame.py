"""A row's frame: coordinates ε, with u = mean + root · ε, in which its posterior is nearly N(0, I).

A frame follows from θ and x alone, never from the draws, so a poor one costs only efficiency.
Curvature is measured by secants across the posterior's own width, not at its mode. That needs
first derivatives only, and suits skewed and heavy-tailed posteriors.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import Numbers

RADIUS = 3**0.5  # Secants end at the nodes of the three-point Gauss-Hermite rule.
_DIAGONAL_PROBES = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frame:
    """`root` is an upper triangular matrix or, for many latents, the vector of a diagonal one.

    A frame of another kind need only replace the methods that read the root.
    """

    mean: Any
    root: Any

    def position(self, epsilon: Numbers) -> Array:
        """u for each ε along the last axis."""
        return self.mean + self.stretch(epsilon)

    def stretch(self, epsilon: Numbers) -> Array:
        """root · ε, along the last axis."""
        return self.root * epsilon if self.root.ndim == 1 else times(epsilon, self.root.T)

    def shrink(self, offsets: Array) -> Array:
        """The inverse of `stretch`, for each row of `offsets`."""
        if self.root.ndim == 1:
            return offsets / self.root
        return jax.scipy.linalg.solve_triangular(self.root, offsets.T).T

    def pull_back(self, gradient: Array) -> Array:
        """A gradient in u as one in ε, which is the transpose of `stretch`."""
        return Frame(None, self.root.T).stretch(gradient)

    @property
    def widths(self) -> Array:
        """The deviation of each entry of u."""
        return self.root if self.root.ndim == 1 else jnp.linalg.norm(self.root, axis=1)

    @property
    def scales(self) -> Array:
        """The diagonal of the root, whose product is the factor by which it stretches a volume."""
        return self.root if self.root.ndim == 1 else jnp.diag(self.root)


def times(a: Numbers, b: Numbers) -> Array:
    """a @ b. Tiny products are written out, as a batch of library calls would be slower."""
    return jnp.sum(a[..., None] * b, -2) if len(b) <= 4 else jnp.matmul(a, b)


def usable(log_density: Array) -> Array:
    """A log-density, with -∞ for what is not finite. A latent that underflows to 0 can give +∞."""
    return jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf)


def sigma_points(size: int, full: bool = True) -> np.ndarray:
    """The values of ε at which a frame is measured: the centre, then pairs of opposite points."""
    directions = np.eye(size)
    if not full:
        directions = np.random.default_rng(0).choice([-1, 1], (_DIAGONAL_PROBES, size)) / RADIUS
    return RADIUS * np.concatenate([np.zeros((1, size)), directions, -directions])


def secants(values: Array) -> Array:
    """The rate of change across each pair of sigma points."""
    pairs = len(values) // 2
    return (values[1 : pairs + 1] - values[pairs + 1 :]) / (2 * RADIUS)


def distance_from_identity(matrix: Array) -> Array:
    """The 4-norm of the eigenvalues of matrix - I. Small entries can add up to a large one."""
    gap = matrix - np.eye(len(matrix))
    return jnp.sqrt(jnp.sqrt((times(gap, gap) ** 2).sum()))
