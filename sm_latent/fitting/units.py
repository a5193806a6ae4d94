"""A start that knows nothing of the data, carried into the data's units.

Most models can follow a shift or a stretch of x by a change of θ. Least squares on the slopes of ℓ
finds that change, without being told which parameter is a location and which a scale. The start
then suits the table as well as it would suit the standardised one.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import evaluate
from sm_latent._numbers import as_float, random_key
from sm_latent.estimating import Request, Sweep
from sm_latent.frontends import BoundModel

_ORDINARY = 4.0  # Sizes and offsets within this factor of 1 need no carrying.
_SUITS = 0.01, 1000.0  # The size of J, over that for independent Gaussians, at a fair start.
_BEHIND = 1.0  # Likewise, the most nats a column by which a likelihood may be worse.
_NORMAL = np.sqrt(2 * np.pi * np.e)  # The exponential of a standard normal's entropy.
_WIDENINGS = np.linspace(1, 3, 9)  # Multiples of the change in the scales that are tried alone.
_PAIRS = 2048  # Of points, each of which gives one equation.
_NEGLIGIBLE = 1e-4  # The least singular value that counts, as a share of the largest.


def bulk(bound: BoundModel) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and deviation or, where a few rows set those, the same from quartiles."""
    columns = bound.columns
    lower, median, upper = np.quantile(bound.typical_rows(slice(None)), [0.25, 0.5, 0.75], axis=0)
    heavy = (upper > lower) & (columns.spread > _ORDINARY * (upper - lower))
    return np.where(heavy, median, columns.centre), np.where(heavy, upper - lower, columns.spread)


def carry_start(sweep: Sweep, theta: np.ndarray, unit_loss: float) -> np.ndarray:
    """θ as it is if it already suits the table, or if the carried one does not."""
    bound, (centre, spread) = sweep.bound, bulk(sweep.bound)
    shift, stretch = bound.columns.support.real * [centre, np.log(spread)]
    ordinary = (np.abs(stretch) < np.log(_ORDINARY)) & (np.abs(shift) < _ORDINARY * spread)

    def misfit(theta: np.ndarray) -> float:
        """J over that of independent Gaussians, or the likelihood's nats a column behind them."""
        request = Request(theta, sweep.size, by_row=True)
        loss = sweep.measure(request, sweep.new_state(), random_key(0))[0].loss
        if not sweep.general.likelihood:
            return loss / unit_loss
        return np.nan_to_num(loss, nan=np.inf) / len(spread) - np.log(spread * _NORMAL).mean()

    if ordinary.all() or sweep.problem.noisy or (sweep.general.likelihood and not sweep.exact):
        return theta
    if misfit(theta) < (_BEHIND if sweep.general.likelihood else -_SUITS[0]):
        return theta
    with np.errstate(all="ignore"):
        carried = _follow(bound, theta, shift, stretch)
        if not sweep.general.likelihood:
            return carried if _SUITS[0] < abs(misfit(carried)) < _SUITS[1] else theta
        # The author may have placed the locations already, and left only the scales at 1.
        widened = theta + np.outer(_WIDENINGS, bound.space.bounded * (carried - theta))
        return min(theta, carried, *widened, key=misfit)


def _follow(
    bound: BoundModel, theta: np.ndarray, shift: np.ndarray, stretch: np.ndarray
) -> np.ndarray:
    """θ once x has become `shift` + exp(`stretch`) · x.

    The two changes together must leave the density as it was. To first order, that is a linear
    equation for each pair of points (x, u) with the same θ and covariates: the difference in ℓ
    between them must stay the same. The latents u may have to shift and stretch too.
    """
    rng, joint, bounded = np.random.default_rng(0), bound.joint(), bound.space.bounded

    def log_joint(theta: Array, x: Array, u: Array, c: Array) -> Array:
        return joint.given(c)(bound.space.constrain(theta), x, u, jnp.ones_like(u))

    def slopes(theta: Array, x: Array, u: Array, c: Array) -> tuple[Array, ...]:
        """Of ℓ: in a term for each unknown, in a factor for each, in the stretch and the shift."""
        in_theta, in_x, in_u = jax.grad(log_joint, (0, 1, 2))(theta, x, u, c)
        terms, factors = (
            jnp.append(in_theta, in_u),
            jnp.append(~bounded * in_theta * theta, in_u * u),
        )
        return terms, factors, -in_x * x @ stretch, -in_x @ shift

    # The pairs lie at many values of θ, which tells a factor from a term.
    thetas = rng.normal(theta, np.where(bounded, 0.3, 1), (_PAIRS, len(theta)))
    rows = rng.integers(len(bound.sample), size=_PAIRS)
    x, c = bound.typical_rows(rows), bound.sample.covariates(rows)
    x = np.where(bound.columns.support.real, rng.normal(size=(2, *x.shape)), x)
    points = as_float((thetas, x, rng.normal(size=(2, _PAIRS, joint.size)), c))
    terms, factors, stretched, shifted = (
        np.nan_to_num(first - second, posinf=0, neginf=0)
        for first, second in evaluate(jax.vmap(jax.vmap(slopes), (None, 0, 0, None)), *points)
    )
    both = np.linalg.lstsq(np.hstack([terms, factors]), stretched, _NEGLIGIBLE)[0]
    term, factor = both.reshape(2, -1)[:, : len(theta)]
    offset = np.linalg.lstsq(terms, shifted, _NEGLIGIBLE)[0][: len(theta)]
    additive = bounded | (np.abs(term) > np.abs(factor))
    return np.where(additive, theta + term, theta * np.exp(factor)) + ~bounded * offset
