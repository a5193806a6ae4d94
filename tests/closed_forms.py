"""Independent answers to test against, in NumPy and SciPy at double precision.

Parameters are dicts of arrays, and `x` has one row per observation. The score is the gradient
of log p in x, the curvature is the diagonal of its Hessian, and the objective is that of
Hyvärinen (2005): J = mean over rows of Σᵢ ½ scoreᵢ² + curvatureᵢ.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special, stats

Array = NDArray[np.float64]
Params = Mapping[str, Any]
Seed = int | np.random.Generator


def _correlation(r: float) -> Array:
    return np.array([[1.0, r], [r, 1.0]])


CASES = {
    "a": {"W": np.array([[1.0, 0.2], [0.2, 1.0]]), "Sigma": _correlation(0.0), "sigma": 0.25},
    "b": {"W": np.array([[1.0, -0.8], [0.5, 1.0]]), "Sigma": _correlation(-0.7), "sigma": 0.2},
    "c": {"W": np.array([[1.5, -0.3], [-0.4, 1.0]]), "Sigma": _correlation(0.6), "sigma": 0.35},
}


class Marginal(NamedTuple):
    """The log-density of each row, with its first two derivatives in each column."""

    log_density: Array
    score: Array
    curvature: Array

    @property
    def objective(self) -> float:
        """The score-matching objective J."""
        return float((0.5 * self.score**2 + self.curvature).sum(axis=1).mean())


def central_differences(
    function: Callable[[Params], float], params: Params, step: float = 1e-5
) -> dict[str, Array]:
    """The gradient of a function of a parameter dict, moving one entry at a time."""
    gradient = {}
    for name, value in params.items():
        value = np.asarray(value, float)
        nudges = step * np.eye(value.size).reshape(value.size, *value.shape)
        rises = [
            function({**params, name: value + h}) - function({**params, name: value - h})
            for h in nudges
        ]
        gradient[name] = np.reshape(rises, value.shape) / (2 * step)
    return gradient


# Linear Gaussian: z ~ N(0, Sigma) and x | z ~ N(mean + W z, diag(sigma²)).


def _unpack(params: Params) -> tuple[Array, Array, Array, Array]:
    """W, Sigma (symmetrised; I if absent), and each column's sigma and mean (0 if absent)."""
    W = np.asarray(params["W"], float)
    columns, latents = W.shape
    Sigma = np.asarray(params.get("Sigma", np.eye(latents)), float)
    sigma = np.broadcast_to(np.asarray(params["sigma"], float), columns)
    mean = np.broadcast_to(np.asarray(params.get("mean", 0.0), float), columns)
    return W, (Sigma + Sigma.T) / 2, sigma, mean


def linear_simulate(params: Params, rows: int, seed: Seed = 0) -> Array:
    """Exact draws from the linear Gaussian."""
    W, Sigma, sigma, mean = _unpack(params)
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((rows, len(Sigma))) @ np.linalg.cholesky(Sigma).T
    return mean + z @ W.T + sigma * rng.standard_normal((rows, len(W)))


def linear_marginal(params: Params, x: ArrayLike) -> Marginal:
    """The normalised marginal N(mean, W Sigma Wᵀ + diag(sigma²))."""
    W, Sigma, sigma, mean = _unpack(params)
    centred = np.asarray(x, float) - mean
    precision = np.linalg.inv(W @ Sigma @ W.T + np.diag(sigma**2))
    score = -centred @ precision
    log_density = 0.5 * (np.linalg.slogdet(precision / (2 * np.pi))[1] + (centred * score).sum(1))
    return Marginal(log_density, score, np.broadcast_to(-np.diag(precision), score.shape))


# The bivariate normal distribution function, in logs.


def _log_phi(u: Array) -> Array:
    return -0.5 * (u**2 + np.log(2 * np.pi))


def _bisect(function: Callable[[Array], Array], inside: Array, outside: Array) -> Array:
    """Where `function` stops being positive on the way from `inside` to `outside`."""
    for _ in range(24):
        middle = (inside + outside) / 2
        positive = function(middle) > 0
        inside, outside = np.where(positive, middle, inside), np.where(positive, outside, middle)
    return outside


_NODES, _WEIGHTS = special.roots_sh_legendre(48)


def _log_tail(a: Array, b: Array, r: float) -> Array:
    """log ∫ φ(u) Φ((b - r u) / √(1 - r²)) du up to a, by quadrature on each side of the peak."""
    s = np.sqrt(1 - r**2)

    def log_integrand(u: Array) -> Array:
        return _log_phi(u) + special.log_ndtr((b - r * u) / s)

    def slope(u: Array) -> Array:
        v = (b - r * u) / s
        return -u - r / s * np.exp(_log_phi(v) - special.log_ndtr(v))

    # The integrand is at least as concave in logs as φ, which bounds both searches.
    peak = _bisect(slope, a + np.minimum(slope(a), 0), a)
    negligible = log_integrand(peak) - 40
    total = np.zeros_like(a)
    for limit in (peak - 9, np.minimum(peak + 9, a)):
        width = _bisect(lambda u: log_integrand(u) - negligible, peak, limit) - peak
        heights = np.exp(log_integrand(peak + width * _NODES[:, None]) - negligible)
        total += np.abs(width) * (_WEIGHTS @ heights)
    return negligible + np.log(total)


def log_bivariate_cdf(a: ArrayLike, b: ArrayLike, r: float) -> Array:
    """log P(U < a, V < b) for standard normals with correlation r.

    The formula of Owen (1956) serves until its terms cancel; quadrature takes the tail.
    """
    a, b = np.atleast_1d(np.minimum(a, b).astype(float), np.maximum(a, b).astype(float))
    a, b = np.where(a == 0, 1e-100, a), np.where(b == 0, 1e-100, b)
    s = np.sqrt(1 - r**2)
    p = (special.ndtr(a) + special.ndtr(b) - (a * b < 0)) / 2
    p -= special.owens_t(a, (b / a - r) / s) + special.owens_t(b, (a / b - r) / s)
    tail = p < 1e-4
    log_p = np.log(np.where(tail, 1.0, p))
    if tail.any():
        log_p[tail] = _log_tail(a[tail], b[tail], r)
    return log_p


# Rectified Gaussian: the linear Gaussian with z restricted to the positive orthant.


def rectified_simulate(params: Params, rows: int, seed: Seed = 0) -> Array:
    """Exact draws at any size, by rejection within each independent block of latents.

    The cost doubles with each latent in a block, so many latents need a block-diagonal Sigma.
    """
    W, Sigma, sigma, mean = _unpack(params)
    rng = np.random.default_rng(seed)
    linked = np.linalg.matrix_power(Sigma != 0, len(Sigma))
    z = np.empty((rows, len(Sigma)))
    for block in np.unique(linked, axis=0):
        root = np.linalg.cholesky(Sigma[np.ix_(block, block)])
        kept = np.empty((0, len(root)))
        while len(kept) < rows:
            draws = rng.standard_normal((max(rows, 10_000), len(root))) @ root.T
            draws *= np.sign(draws[:, :1])
            kept = np.vstack([kept, draws[(draws > 0).all(axis=1)]])
        z[:, block] = kept[:rows]
    return mean + z @ W.T + sigma * rng.standard_normal((rows, len(W)))


def rectified_marginal(params: Params, x: ArrayLike) -> Marginal:
    """The normalised marginal with two latents and any number of columns.

    It is the linear Gaussian's, times the orthant's probability under the unrestricted
    posterior N(m, C), over its probability under the unrestricted prior.
    """
    W, Sigma, sigma, mean = _unpack(params)
    if W.shape[1] != 2:
        raise ValueError(f"The closed form needs two latents, not {W.shape[1]}.")
    C = np.linalg.inv(np.linalg.inv(Sigma) + (W.T / sigma**2) @ W)
    sd = np.sqrt(np.diag(C))
    r = C[0, 1] / sd.prod()
    s = np.sqrt(1 - r**2)
    A = C @ (W.T / sigma**2) / sd[:, None]
    t = (np.asarray(x, float) - mean) @ A.T  # m in units of sd
    log_posterior_mass = log_bivariate_cdf(t[:, 0], t[:, 1], r)
    prior_mass = np.arccos(-Sigma[0, 1] / np.sqrt(Sigma[0, 0] * Sigma[1, 1])) / (2 * np.pi)

    # Derivatives of the posterior mass in t, each divided by that mass.
    other = (t[:, ::-1] - r * t) / s
    log_edge = _log_phi(t) - log_posterior_mass[:, None]
    first = np.exp(log_edge + special.log_ndtr(other))
    mixed = np.exp(log_edge + _log_phi(other))[:, :1] / s
    second = -t * first - r * mixed

    linear = linear_marginal(params, x)
    return Marginal(
        linear.log_density + log_posterior_mass - np.log(prior_mass),
        linear.score + first @ A,
        linear.curvature + second @ A**2 + 2 * mixed * A[0] * A[1] - (first @ A) ** 2,
    )


def rectified_gradient(params: Params, x: ArrayLike) -> dict[str, Array]:
    """The gradient of J in every entry of the parameters; that in Sigma is symmetric."""
    return central_differences(lambda p: rectified_marginal(p, x).objective, params)


def rectified_minimiser(start: Params, x: ArrayLike, likelihood: bool = False) -> dict[str, Array]:
    """The minimiser of J, or the maximum of the `likelihood`, that BFGS finds from `start`.

    Sigma has a unit diagonal. There is a mean if `start` has one, and sigma keeps its shape.
    """
    W, Sigma, _, mean = _unpack(start)
    sd = np.sqrt(np.diag(Sigma))
    free = [np.arctanh(Sigma[0, 1] / sd.prod()), W * sd, np.log(start["sigma"])]
    cuts = np.cumsum([np.size(part) for part in free])
    if "mean" in start:
        free.append(mean)

    def constrain(vector: Array) -> dict[str, Array]:
        angle, loadings, log_sigma, shift = np.split(vector, cuts)
        return {
            "W": loadings.reshape(W.shape),
            "Sigma": _correlation(np.tanh(np.clip(angle[0], -8, 8))),
            "sigma": np.exp(log_sigma).reshape(np.shape(start["sigma"])),
        } | ({"mean": shift} if shift.size else {})

    def loss(vector: Array) -> float:
        marginal = rectified_marginal(constrain(vector), x)
        return -marginal.log_density.mean() if likelihood else marginal.objective

    first = np.concatenate([np.ravel(part) for part in free])
    return constrain(optimize.minimize(loss, first, method="BFGS", jac="3-point").x)


def rectified_total_variation(first: Params, second: Params, points: int = 160) -> float:
    """Half the integral of |p - q| for two columns, on a grid that covers both densities."""
    corners = []
    for W, Sigma, sigma, mean in map(_unpack, (first, second)):
        reach = W * np.sqrt(np.diag(Sigma))
        for side, part in ((-1, np.minimum(reach, 0)), (1, np.maximum(reach, 0))):
            variance = (part**2).sum(axis=1) + 2 * max(Sigma[0, 1], 0) * part.prod(axis=1)
            corners.append(mean + side * 5 * np.sqrt(variance + sigma**2))
    axes = np.linspace(np.min(corners, axis=0), np.max(corners, axis=0), points).T
    p, q = (np.exp(rectified_marginal(one, _grid(axes)).log_density) for one in (first, second))
    return float(0.5 * np.abs(p - q).sum() * (axes[:, 1] - axes[:, 0]).prod())


# Any model with one or two latents.


def _grid(axes: Sequence[Array] | Array) -> Array:
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def quadrature_marginal(
    log_joint: Callable[[Array, Array], Array],
    x: ArrayLike,
    bounds: Sequence[tuple[float, float]],
    points: int = 100,
    step: float = 1e-3,
) -> Marginal:
    """The unnormalised marginal by Gauss-Legendre quadrature, differentiated numerically.

    `log_joint(x, z)` takes one row and nodes of shape (nodes, latents), and returns one value a
    node. `bounds` holds each latent's (lower, upper), and `points` is the nodes per latent.
    """
    x = np.asarray(x, float)
    nodes, weights = special.roots_sh_legendre(points)
    z = _grid([low + (high - low) * nodes for low, high in bounds])
    log_weights = np.log(_grid([(high - low) * weights for low, high in bounds])).sum(axis=1)

    def log_density(rows: Array) -> Array:
        return np.array([np.logaddexp.reduce(log_joint(row, z) + log_weights) for row in rows])

    centre = log_density(x)[:, None]
    far_left, left, right, far_right = (
        np.column_stack([log_density(x + k * step * unit) for unit in np.eye(x.shape[1])]) - centre
        for k in (-2, -1, 1, 2)
    )
    score = (8 * (right - left) - (far_right - far_left)) / (12 * step)
    curvature = (16 * (right + left) - (far_right + far_left)) / (12 * step**2)
    return Marginal(centre[:, 0], score, curvature)


# Gaussian-Bernoulli RBM: log p̃(x, h) = -½ Σ((x - b) / sigma)² + c·h + (x / sigma²)ᵀ W h.


def _unpack_rbm(params: Params) -> tuple[Array, Array, Array, Array]:
    W, b, c, sigma = (np.asarray(params[name], float) for name in ("W", "b", "c", "sigma"))
    return W, b, c, np.broadcast_to(sigma, len(W))


def _rbm_mixture(params: Params) -> tuple[Array, Array]:
    """The RBM as a Gaussian mixture: each hidden state's mean and unnormalised log weight."""
    W, b, c, sigma = _unpack_rbm(params)
    h = np.array(list(itertools.product((0.0, 1.0), repeat=len(c))))
    means = b + h @ W.T
    log_volume = -stats.norm.logpdf(0, scale=sigma).sum()
    return means, h @ c + 0.5 * ((means**2 - b**2) / sigma**2).sum(axis=1) + log_volume


def rbm_marginal(params: Params, x: ArrayLike) -> Marginal:
    """The unnormalised marginal, with the hidden units summed out."""
    W, b, c, sigma = _unpack_rbm(params)
    x = np.asarray(x, float)
    logits = c + (x / sigma**2) @ W
    on = special.expit(logits)
    return Marginal(
        np.logaddexp(0, logits).sum(axis=1) - 0.5 * (((x - b) / sigma) ** 2).sum(axis=1),
        (b + on @ W.T - x) / sigma**2,
        (on * (1 - on)) @ (W.T / sigma**2) ** 2 - 1 / sigma**2,
    )


def rbm_free_energy(params: Params, x: ArrayLike) -> Array:
    """Minus the unnormalised log-density of each row."""
    return -rbm_marginal(params, x).log_density


def rbm_log_likelihood(params: Params, x: ArrayLike) -> Array:
    """The normalised log-density of each row, for few hidden units."""
    return -rbm_free_energy(params, x) - special.logsumexp(_rbm_mixture(params)[1])


def rbm_simulate(params: Params, rows: int, seed: Seed = 0) -> Array:
    """Exact draws, for few hidden units."""
    rng = np.random.default_rng(seed)
    means, log_weights = _rbm_mixture(params)
    centres = rng.choice(means, rows, p=special.softmax(log_weights))
    return rng.normal(centres, _unpack_rbm(params)[3])


def checkerboard_simulate(rows: int, seed: Seed = 0) -> Array:
    """Uniform draws on the squares [0, ½]² and [½, 1]², as in Bao et al. (2020)."""
    rng = np.random.default_rng(seed)
    return (rng.random((rows, 2)) + rng.integers(2, size=(rows, 1))) / 2
