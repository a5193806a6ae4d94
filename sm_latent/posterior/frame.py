"""A row's frame: coordinates ε, with u = mean + root · ε, in which its posterior is nearly N(0, I).

A frame follows from θ and x alone, never from the draws, so a poor one costs only efficiency.
Curvature is measured by secants across the posterior's own width, not at its mode. That needs
first derivatives only, and suits skewed and heavy-tailed posteriors.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import one_at_a_time
from sm_latent._numbers import Numbers
from sm_latent.geometry import softplus
from sm_latent.model import Joint

RADIUS = 3**0.5  # Secants end at the nodes of the three-point Gauss-Hermite rule.
_STEP_LENGTHS = np.array([0, 1, 1 / 3, 1 / 30, 4])
_SET_LENGTHS = np.array([1, 1 / 30])
_DIAGONAL_PROBES = 4
_FLATTEST, _STEEPEST = 1 / 9, 100  # One update widens an axis by 3 at most, or narrows it by 10.
# Shares of the correlations, of which the last that is positive definite is used. With none, a
# convex stretch is crossed one axis at a time. With all, one update could stretch an axis for ever.
_KEPT = np.array([0.7, 0.99])
_NEAR, FAR = np.array([0.5, 1, 1.5]), np.array([4.0, 12, 20])
STRAIGHT = 1 / 200  # Below this `log_curvature`, a bend is so wide that the map is the exponential.


class Frame(NamedTuple):
    """`root` is an upper triangular matrix or, for many latents, the vector of a diagonal one."""

    mean: Array
    root: Array

    @property
    def widths(self) -> Array:
        """The deviation of each entry of u."""
        return self.root if self.root.ndim == 1 else jnp.linalg.norm(self.root, axis=1)

    def stretch(self, epsilon: Numbers) -> Array:
        """root · ε, along the last axis."""
        return self.root * epsilon if self.root.ndim == 1 else times(epsilon, self.root.T)

    def pull_back(self, gradient: Array) -> Array:
        """A gradient in u as one in ε."""
        return gradient * self.root if self.root.ndim == 1 else times(gradient, self.root)

    def position(self, epsilon: Numbers) -> Array:
        return self.mean + self.stretch(epsilon)

    def shrink(self, offsets: Array) -> Array:
        """root⁻¹ times each row of `offsets`."""
        if self.root.ndim == 1:
            return offsets / self.root

        def solve(_: object, columns: Array, trans: int = 0) -> Array:
            lapack = one_at_a_time(lambda a, b: jax.scipy.linalg.solve_triangular(a, b, trans))
            return lapack(self.root, columns)

        # The loop has no reverse derivative, so derivatives come from the equation that it solves.
        product = partial(jnp.matmul, jnp.triu(self.root))
        return jax.lax.custom_linear_solve(product, offsets.T, solve, partial(solve, trans=1)).T

    @property
    def entropy(self) -> Array:
        """That of the normal distribution which the frame whitens."""
        scales = self.root if self.root.ndim == 1 else jnp.diag(self.root)
        return jnp.log(np.sqrt(2 * np.pi * np.e) * jnp.abs(scales)).sum()

    def log_stretch(self, moved: "Frame") -> Array:
        """The log of the ratio of volumes, to first order, for a frame that equals this one."""
        if self.root.ndim == 1:
            return jnp.log(moved.root / self.root).sum()
        inverse = self.shrink(jnp.eye(len(self.root), dtype=self.root.dtype))
        return (inverse * (moved.root - self.root)).sum()

    def whiten(self, u: Array) -> Array:
        """ε for each row of u."""
        return self.shrink(u - self.mean)


def times(a: Numbers, b: Numbers) -> Array:
    """a @ b. Tiny products are written out, as a batch of library calls would be slower."""
    return jnp.sum(a[..., None] * b, -2) if len(b) <= 4 else jnp.matmul(a, b)


def usable(log_density: Array) -> Array:
    """A log-density, with -∞ for what is not finite. A latent that underflows to 0 can give +∞."""
    return jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf)


def unit_frame(joint: Joint) -> Frame:
    root = np.eye(joint.size) if joint.full_frame else np.ones(joint.size)
    return Frame(np.zeros(joint.size), root)  # type: ignore[arg-type]


def sigma_points(size: int, full: bool = True) -> np.ndarray:
    """The values of ε at which a frame is measured: the centre, then pairs of opposite points."""
    directions = np.eye(size)
    if not full:
        directions = np.random.default_rng(0).choice([-1, 1], (_DIAGONAL_PROBES, size)) / RADIUS
    return RADIUS * np.concatenate([np.zeros((1, size)), directions, -directions])


def secants(values: Array) -> Array:
    """The slope across each pair of sigma points."""
    pairs = len(values) // 2
    return (values[1 : pairs + 1] - values[pairs + 1 :]) / (2 * RADIUS)


def refine(
    joint: Joint, log_density: Callable[[Array], Array], frame: Frame, damping: Array
) -> tuple[Frame, Array]:
    """One safeguarded Newton update, and how far the frame was from fitting before it."""
    points = frame.position(sigma_points(joint.size, joint.full_frame).astype(frame.mean.dtype))
    gradients = frame.pull_back(jax.vmap(jax.grad(log_density))(points))
    tilt = _widening(gradients) if joint.full_frame and joint.smooth else 0 * frame.mean
    gradient, tilt = jnp.nan_to_num(jnp.stack([gradients[0], tilt]), posinf=0, neginf=0)
    update = partial(_rescale, joint.separable) if frame.root.ndim == 1 else _rewhiten
    change, misfit = update(-secants(gradients))
    tilt /= jnp.maximum(misfit, 1) ** 2  # It is measured along axes that it takes to be whitened.

    newton = Frame(frame.mean, change)
    step = newton.stretch(newton.pull_back(gradient + tilt))
    # From a flat place every multiple of Newton's step overshoots, so some have a set length.
    lengths = jnp.append(_STEP_LENGTHS, _SET_LENGTHS / jnp.maximum(jnp.abs(step).max(), 1))
    steps = lengths[:, None] * frame.stretch(step)
    widened = lengths * (tilt @ step)  # It cannot go on for ever, so it is taken to level off.
    log_densities = jax.vmap(log_density)(frame.mean + steps) + widened - widened**2 / 2
    best = jnp.argmax(usable(log_densities))
    # At a kink the gradient stays large, so the gain in log density measures the distance left.
    # The compiler may round one value in two ways, so a gain of zero can come out negative.
    distance = jnp.sqrt(2 * jnp.abs(log_densities[best] - log_densities[0]) / joint.size)
    misfit = jnp.nan_to_num(jnp.maximum(misfit, distance), nan=jnp.inf)

    if frame.root.ndim == 1:
        root = frame.root * (1 + damping * (change - 1))
    else:
        root = frame.root + damping * (times(frame.root, change) - frame.root)
    if any(joint.periodic):  # A flat angle has no curvature, and must not widen for ever.
        widths = Frame(frame.mean, root).widths
        root = (root.T / jnp.where(np.array(joint.periodic), jnp.maximum(widths, 1), 1)).T
    keep = ~_all_below(root, 1e15)
    mean = jnp.where(keep, frame.mean, frame.mean + steps[best])
    # A step may end where the density is finite and its gradient overflows. It then turns back.
    mean = jnp.where(jnp.isfinite(gradients[0]).all(), mean, 0.7 * frame.mean)
    return Frame(mean, jnp.where(keep, frame.root, root)), misfit


def _widening(gradients: Array) -> Array:
    """Along each axis, the rate at which the log widths of the others grow.

    Added to the gradient, it centres a frame where the mass is, by Laplace's approximation. The
    mode of a funnel lies deep in its neck, where there is none.
    """
    size = gradients.shape[1]
    bends = (gradients[1:] - gradients[0]).reshape(2, size, size).mean(0) / RADIUS**2
    precisions = -jnp.diagonal(secants(gradients))
    return ((1 - np.eye(size)) * bends / precisions.clip(_FLATTEST)[:, None]).sum(0)


def _all_below(values: Array, limit: float) -> Array:
    """False if there is a NaN, which a compiled maximum may pass over in jaxlib 0.10."""
    return (jnp.abs(values) < limit).all()


def _scales(curvature: Array) -> Array:
    """curvature^(-1/2), within limits: a flat direction widens, and an overflow narrows."""
    return jax.lax.rsqrt(
        jnp.where(jnp.isfinite(curvature), curvature, jnp.inf).clip(_FLATTEST, _STEEPEST)
    )


def _rewhiten(precision: Array) -> tuple[Array, Array]:
    """T with Tᵀ · precision · T ≈ I. Its correlations shrink until it is positive definite."""
    eye = np.eye(len(precision), dtype=precision.dtype)
    precision = (precision + precision.T) / 2
    diagonal = jnp.diagonal(precision)
    norms = jax.lax.rsqrt(jnp.maximum(diagonal, _FLATTEST))
    correlation = eye + (1 - eye) * precision * norms * norms[:, None]

    @one_at_a_time
    def whitening(matrix: Array) -> Array:
        factor = jnp.linalg.cholesky(matrix, upper=True)
        return jax.scipy.linalg.solve_triangular(factor, eye)

    change, kept = jnp.asarray(eye), jnp.asarray(_KEPT, eye.dtype)[:, None, None]
    for inverse in jax.vmap(whitening)(kept * correlation + (1 - kept) * eye):
        change = jnp.where(_all_below(inverse, 30), inverse, change)
    return _scales(diagonal)[:, None] * change, distance_from_identity(precision)


def distance_from_identity(matrix: Array) -> Array:
    """The 4-norm of the eigenvalues of matrix - I. Small entries can add up to a large one."""
    gap = matrix - np.eye(len(matrix), dtype=matrix.dtype)
    return jnp.sqrt(jnp.sqrt((times(gap, gap) ** 2).sum()))


def _rescale(separable: bool, responses: Array) -> tuple[Array, Array]:
    """Scales that give each row of the precision unit length, from its products with signs.

    Those are exact for independent latents, so the worst counts. Otherwise they are noisy.
    """
    curvature = RADIUS * jnp.sqrt((responses**2).mean(0))
    misfit = jnp.nan_to_num(jnp.abs(curvature - 1), nan=jnp.inf)
    return _scales(curvature), misfit.max() if separable else jnp.sqrt((misfit**2).mean())


def choose_bend(
    joint: Joint, log_density: Callable[[Array, Array], Array], mean: Array, bend: Array
) -> Array:
    """The bend that suits a row: 0.6 of each latent's conditional deviation.

    That is measured near the posterior and far above it, and the wider is taken. A Gamma-like
    latent is straight far out, so it gets a wide bend, which is the exponential map.
    """
    measure = partial(log_curvature, joint, log_density, mean, bend)
    near, far = jax.vmap(jax.vmap(measure, (0, None)), (None, 0))(
        np.eye(joint.size), np.array([_NEAR, FAR])
    )
    typical = bend * softplus(mean / bend)
    return jnp.where(
        np.array(joint.bent), 0.6 * typical * jax.lax.rsqrt(jnp.fmin(near, far).clip(STRAIGHT)), 1
    )


def log_curvature(
    joint: Joint,
    log_density: Callable[[Array, Array], Array],
    mean: Array,
    bend: Array,
    axis: Numbers,
    multiples: Numbers,
) -> Array:
    """-z² ∂²ℓ/∂z² for the latent that `axis` marks, by a second difference at `multiples` of z."""
    bent, typical = np.array(joint.bent), bend * softplus(mean / bend)

    def at(multiple: Array) -> Array:
        z = typical * (1 + (multiple - 1) * axis * bent)
        return log_density(
            jnp.where(bent, z * np.log(np.e - 1), mean), z
        )  # The softplus is then 1.

    log_densities = jax.vmap(at)(jnp.asarray(multiples, mean.dtype))
    return (2 * log_densities[1] - log_densities[0] - log_densities[2]) / (
        multiples[1] - multiples[0]
    ) ** 2
