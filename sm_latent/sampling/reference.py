"""The normalised density from which tempering starts: Student-t components, and uniform angles."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln

from sm_latent._numbers import as_float, static
from sm_latent.posterior.hmc import stretch
from sm_latent.sampling.hamiltonian import Particles, identity_root
from sm_latent.sampling.population import find_clusters, fit_metric, whiten

_COMPONENTS = 12  # A mixture always has this many, so that all share one compiled program.
_DEFENSIVE = 0.2  # The weight of the component that covers all clusters.
_FURTHEST = 4.5  # No particle lies more deviations out: a normal's range in a million draws.


def freedom(size: Any) -> Any:
    """Degrees of freedom that give heavy tails without wasting most draws in many dimensions."""
    return 3 + size / 4


def student_constant(size: int | np.ndarray) -> np.ndarray:
    """The log density of the standard multivariate t at its centre."""
    nu = freedom(size)
    return gammaln((nu + size) / 2) - gammaln(nu / 2) - size / 2 * np.log(nu * np.pi)


def student_kernel(radii: Any, size: Any, xp: Any = jnp) -> Any:
    """What that log density loses at these squared distances from the centre."""
    return -(freedom(size) + size) / 2 * xp.log1p(radii / freedom(size))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reference:
    """A mixture over the coordinates that are not `periodic`, with arrays over its components."""

    weights: np.ndarray
    log_peaks: np.ndarray
    centres: np.ndarray
    roots: np.ndarray
    inverses: np.ndarray
    periodic: tuple[bool, ...] = static()

    @classmethod
    def unit(cls, periodic: np.ndarray) -> "Reference":
        size = int((~periodic).sum())
        return cls._of([1.0], [(np.zeros(size), identity_root((1, size)))], periodic)

    @classmethod
    def fit(cls, particles: Particles, periodic: np.ndarray) -> "Reference":
        """A component that covers the whole population, and one more for each separate cluster."""
        if periodic.all():
            return cls.unit(periodic)
        position, gradient = (
            a[:, ~periodic].astype(float) for a in (particles.position, particles.target_gradient)
        )
        clusters = find_clusters(position, gradient, particles.target, _COMPONENTS - 1)
        whole = _cover(position, gradient)
        if len(clusters) == 1:
            return cls._of([1.0], [whole], periodic)
        # How many particles fell into a mode says little about its mass.
        shares = np.sqrt([len(members) for members in clusters])
        spare = _COMPONENTS - len(clusters)
        components = [whole] * spare + [_cover(position[one], gradient[one]) for one in clusters]
        weights = [*[_DEFENSIVE / spare] * spare, *((1 - _DEFENSIVE) * shares / shares.sum())]
        return cls._of(weights, components, periodic)

    @classmethod
    def _of(
        cls,
        weights: list[float],
        components: list[tuple[np.ndarray, np.ndarray]],
        periodic: np.ndarray,
    ) -> "Reference":
        centres, roots = map(np.stack, zip(*components, strict=True))
        dense = roots.ndim == 3
        inverses = np.linalg.inv(roots) if dense else 1 / roots
        log_volumes = np.linalg.slogdet(roots)[1] if dense else np.log(roots).sum(1)
        constant = student_constant(centres.shape[1]) - periodic.sum() * np.log(2 * np.pi)
        log_peaks = np.log(weights) + constant - log_volumes
        arrays = np.array(weights), log_peaks, centres, roots, inverses
        return cls(*as_float(arrays), tuple(periodic.tolist()))  # type: ignore[call-arg]

    def __call__(self, position: Array) -> Array:
        size = self.centres.shape[1]
        if any(self.periodic):
            position = position[:, np.flatnonzero(~np.array(self.periodic))]
        offsets = position - self.centres[:, None]
        if self.inverses.ndim == 3 and 0 < size <= 4:  # Tiny products are quicker written out.
            radii = sum(
                sum(self.inverses[:, i, j, None] * offsets[..., j] for j in range(size)) ** 2
                for i in range(size)
            )
        else:
            radii = (jax.vmap(stretch)(offsets, self.inverses) ** 2).sum(2)
        components = self.log_peaks[:, None] + student_kernel(radii, size)
        return components[0] if len(components) == 1 else jax.nn.logsumexp(components, 0)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        size, periodic = self.centres.shape[1], np.array(self.periodic)
        widths = np.sqrt(freedom(size) / rng.chisquare(freedom(size), (count, 1)))
        line = widths * rng.standard_normal((count, size))
        components = rng.choice(len(self.weights), count, p=self.weights / self.weights.sum())
        for one in np.unique(components):
            own = components == one
            line[own] = self.centres[one] + stretch(line[own], self.roots[one])
        position = np.empty((count, len(periodic)))
        position[:, ~periodic] = line
        position[:, periodic] = rng.uniform(-np.pi, np.pi, (count, periodic.sum()))
        return position


def _cover(position: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and root of a component that leaves no particle far out along any axis."""
    centre, (root, variances) = position.mean(0), fit_metric(position, gradient)
    noise = (1 + np.sqrt(position.shape[1] / len(position))) ** 2  # The Marchenko-Pastur edge.
    ordinary = np.abs(np.log(variances / np.median(variances))) < 1.2 * np.log(noise)
    if ordinary.any():
        variances = np.where(ordinary, variances[ordinary].mean(), variances)
    furthest = np.abs(whiten(position - centre, root)).max(0)
    return centre, root * np.maximum(np.sqrt(variances), furthest / _FURTHEST)
