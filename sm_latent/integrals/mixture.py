"""For each row, a mixture of Student-t laws. It says where nodes go, and where annealing starts."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, log_softmax, softmax

from sm_latent._numbers import Numbers

_FURTHEST = 4  # A refit draws points in to this many deviations, as a tail may have no variance.
_PRIOR = 4  # A refit counts the present variances as so many points.
_WRITTEN_OUT = 4  # Up to this size, the arithmetic of a product costs less than a library's call.


def freedom(size: int) -> float:
    """Degrees of freedom that give heavy tails without wasting most draws in many dimensions."""
    return 3 + size / 4


class Mixture(NamedTuple):
    """Arrays with the axes (rows, components, …), or those of one row. Unused ones weigh nothing.

    A component is mean + root · e, for a standard e. Roots are upper triangular, so that their
    first columns move the first coordinates alone.
    """

    log_weights: Any
    means: Any
    roots: Any
    inverses: Any

    @classmethod
    def of(cls, log_weights: Numbers, means: Numbers, roots: Numbers) -> "Mixture":
        return cls(log_weights, means, roots, roots.__array_namespace__().linalg.inv(roots))

    @property
    def size(self) -> int:
        return self.means.shape[-1]

    @property
    def log_volumes(self) -> Any:
        xp = self.roots.__array_namespace__()
        return xp.log(xp.abs(xp.linalg.diagonal(self.roots))).sum(-1)

    @property
    def counts(self) -> np.ndarray:
        """How many of each row's components are used."""
        return np.isfinite(self.log_weights).sum(1)

    @property
    def log_peak(self) -> float:
        """The log density of the standard Student t at its centre."""
        size, nu = self.size, freedom(self.size)
        return gammaln((nu + size) / 2) - gammaln(nu / 2) - size / 2 * np.log(nu * np.pi)

    def placed(self, standard: Numbers) -> Any:
        """Each component's image of the same points, with the axes (…, components, points, k)."""
        return self.means[..., None, :] + _times(standard[..., None, :, :], self.roots)

    def whitened(self, points: Numbers) -> Any:
        """The inverse of that."""
        return _times(points[..., None, :, :] - self.means[..., None, :], self.inverses)

    def log_parts(self, white: Numbers, gaussian: bool = False) -> Any:
        """Each component's weighted log density at `whitened` points: (…, components, points)."""
        radii, size, nu = (white**2).sum(-1), self.size, freedom(self.size)
        peaks = (self.log_weights - self.log_volumes)[..., None]
        if gaussian:
            return peaks - (radii + size * np.log(2 * np.pi)) / 2
        return (
            peaks + self.log_peak - (nu + size) / 2 * radii.__array_namespace__().log1p(radii / nu)
        )

    def log_density(self, points: np.ndarray, gaussian: bool = False) -> np.ndarray:
        return np.logaddexp.reduce(self.log_parts(self.whitened(points), gaussian), 1)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Each component gives its share of the draws, to within one, in a random order."""
        shape, nu = (len(self.means), count), freedom(self.size)
        standard = rng.standard_normal((*shape, self.size))
        placed = self.placed(standard * np.sqrt(nu / rng.chisquare(nu, (*shape, 1))))
        chosen = resample(rng, self.log_weights, count)
        return np.take_along_axis(placed, chosen[:, None, :, None], 1)[:, 0]

    def join(self, other: "Mixture") -> "Mixture":
        """With the components of both."""
        return Mixture(*map(np.hstack, zip(self, other, strict=True)))

    def padded(self, count: int) -> "Mixture":
        """With exactly so many components: the first ones, and then copies that weigh nothing."""
        index, held = np.arange(count), self.means.shape[1]
        found = Mixture(*(part[:, index % held] for part in self))
        return found._replace(log_weights=np.where(index < held, found.log_weights, -np.inf))

    def put(self, rows: np.ndarray, other: "Mixture") -> "Mixture":
        """With `other` in place of these rows."""
        count = max(self.means.shape[1], other.means.shape[1])
        whole = self.padded(count)
        for part, new in zip(whole, other.padded(count), strict=True):
            part[rows] = new
        return whole

    def moved(self, log_weights: np.ndarray, means: np.ndarray, scatter: np.ndarray) -> "Mixture":
        """With other weights, means and covariances, given in each one's own standard coordinates.

        There they are well conditioned, however narrow a ridge is.
        """
        upper = np.linalg.cholesky(scatter[..., ::-1, ::-1])[..., ::-1, ::-1]
        shifted = self.means + _times(means[:, :, None], self.roots)[:, :, 0]
        return Mixture.of(log_softmax(log_weights, 1), shifted, self.roots @ upper)

    def refit(self, points: np.ndarray, weights: np.ndarray) -> "Mixture":
        """The M step of EM, for `weights` with the axes (rows, components, points).

        It is shrunk towards the present mixture by its own noise.
        """
        mass, size, eye = weights.sum(2), self.size, np.eye(self.size)
        weights = np.nan_to_num(weights / mass[..., None])
        worth = np.fmin(1 / (weights**2).sum(2), points.shape[1] * mass)[..., None]
        white = self.whitened(points)
        white *= np.fmin(_FURTHEST * np.sqrt(size / (white**2).sum(3)), 1)[..., None]
        means = (weights[:, :, None] @ white)[:, :, 0] * worth / (worth + size)
        white = (white - means[:, :, None]) * np.sqrt(weights[..., None])
        scatter = white.mT @ white
        # A variance has one unknown, and the correlations have about size² / 2 between them.
        variances, trust = np.linalg.diagonal(scatter), worth / (worth + size**2 / 2 + 1)
        factors = np.sqrt((worth * variances + _PRIOR) / (worth + _PRIOR))
        ratios = np.nan_to_num(np.sqrt(trust / variances), posinf=0) * factors
        scatter = (1 - eye) * scatter * ratios[..., None] * ratios[..., None, :]
        shares = np.log(softmax(np.nan_to_num(self.log_weights), 1) / _PRIOR + mass)
        return self.moved(shares, means, scatter + eye * factors[..., None] ** 2)


def resample(rng: np.random.Generator, log_weights: np.ndarray, count: int) -> np.ndarray:
    """Places in each row, in a random order, each as often as its weight says to within one."""
    bounds = softmax(np.nan_to_num(log_weights), 1).cumsum(1)
    edges = np.floor(count * (bounds / bounds[:, -1:]) + rng.random((len(bounds), 1)))
    copies = np.diff(edges.astype(int), prepend=0)
    places = np.repeat(np.arange(copies.size) % copies.shape[1], copies.ravel())
    return rng.permuted(places.reshape(-1, count), axis=1)


def _times(vectors: Numbers, matrices: Numbers) -> Any:
    """Each matrix times each of its vectors."""
    size = matrices.shape[-1]
    if size == 1 or (0 < size <= _WRITTEN_OUT and not isinstance(vectors, np.ndarray)):
        return sum(vectors[..., j, None] * matrices[..., None, :, j] for j in range(size))
    return vectors @ matrices.mT
