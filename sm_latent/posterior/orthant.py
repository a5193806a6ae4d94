"""A rough score-matching loss, with no draws, for a joint that is quadratic in x and z.

The latents are real or positive. With ℓ = a(x) + b(x)·z - ½zᵀPz, log p̃(x) is that of a factor
model plus the log of the chance that N(P⁻¹b, P⁻¹) is positive. With t the standardised mean of that
normal law, and R its correlations less I,

    log P(z > 0) ≈ Σ log Φ(t) + ½ hᵀRh,    h = φ(t) / Φ(t),

which is right to first order in R. All rows share the Hessian of ℓ, so this takes only a few matrix
products over rows. It guides a search, and never decides where that ends.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent.data import Row
from sm_latent.model import Joint, Params
from sm_latent.model.sparsity import SHARP

_TAIL = 5.0  # Beyond this many deviations, h follows its continued fraction.


def orthant_losses(joint: Joint, params: Params, rows: Row, weights: Array) -> tuple[Array, Array]:
    """Σ wᵢ(½sᵢ² + cᵢ) for each row, with one weight for each column, and the scores s."""
    ones, bent = jnp.ones(joint.size), np.array(joint.bent)

    def gradients(row: Row, u: Array = ones) -> tuple[Array, Array]:
        return jax.grad(joint.given(row.c), (1, 2))(params, row.x, u, SHARP * ones)

    first = Row(rows.x[0], rows.c[0])
    mixed, hessian = jax.jacfwd(gradients, 1)(first, ones)
    root = jax.scipy.linalg.cho_factor(-hessian)
    covariance = jax.scipy.linalg.cho_solve(root, np.eye(joint.size))
    deviations = jnp.sqrt(jnp.diagonal(covariance))
    pairs = np.outer(bent, bent) & ~np.eye(joint.size, dtype=bool)
    correlations = pairs * covariance / deviations / deviations[:, None]
    t_rates = mixed @ covariance / deviations  # Those of t in x.
    direct = joint.given(first.c).curvature(params, first.x, ones, SHARP * ones)
    shared = weights @ (direct + (mixed @ covariance * mixed).sum(1))

    in_x, in_u = jax.vmap(gradients)(rows)
    t = (1 + in_u @ covariance) / deviations
    h, gap = _hazard(t)
    h = bent * h
    # The first two derivatives of h in t carry the correction ½hᵀRh into s and c.
    first_rate, pull = -h * gap, h @ correlations
    second_rate = -first_rate * (gap + h) - h
    scores = in_x + (in_u * deviations + h + first_rate * pull) @ t_rates.T

    metric = t_rates.T * weights @ t_rates
    own = (first_rate + second_rate * pull) @ jnp.diagonal(metric)
    across = (first_rate @ (correlations * metric) * first_rate).sum(1)
    return scores**2 @ weights / 2 + shared + own + across, scores


def _hazard(t: Array) -> tuple[Array, Array]:
    """h, and h + t, which would be lost in rounding far below zero."""
    near, far = jnp.maximum(t, -_TAIL), jnp.maximum(-t, _TAIL)
    h = np.sqrt(2 / np.pi) * jnp.exp(-(near**2) / 2) / jax.lax.erfc(-near / np.sqrt(2))
    gap = 1 / (far + 2 / (far + 3 / (far + 4 / (far + 5 / (far + 6 / far)))))
    return jnp.where(t > -_TAIL, h, gap - t), jnp.where(t > -_TAIL, h + t, gap)
