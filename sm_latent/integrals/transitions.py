"""One Markov transition of many particles, which keeps the density base^(1-β) · integrand^β.

It has three parts: a jump to a new draw of the base, a proposal for each discrete cell in turn, and
a Hamiltonian path in the continuous coordinates. Its random numbers come from the host.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit, logsumexp

from sm_latent._jax import compiled
from sm_latent.integrals.integrand import CATEGORY, Chart, Integrand, Integrands
from sm_latent.integrals.mixture import Mixture
from sm_latent.model import Params
from sm_latent.posterior.frame import usable

_TILE = 256  # Particles that share a copy of their row's mixture.
_MOST_STEPS = 16  # Of a path, which otherwise is a quarter of an orbit long.
_FASTEST = 1.3  # The largest of a step's own random factors. Small ones get into narrow places.
_SHORTEST = 0.01  # Of a count's steps, as a share of the longest.


def transition(
    rng: np.random.Generator,
    rows: Integrands,
    base: Mixture,
    points: np.ndarray,
    ratios: np.ndarray,
    beta: np.ndarray,
    step_size: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The new points, their `ratios` log(integrand / base), and each path's acceptance."""
    others = base.draw(rng, points.shape[1])
    gains = rows.values(others) - base.log_density(others) - ratios
    jumped = beta[:, None] * gains > -rng.exponential(size=ratios.shape)
    coins = rng.random((*ratios.shape, 1 + rows.integrand.shape.discrete, 3))
    particles = np.where(jumped[..., None], others, points), rng.normal(size=points.shape), coins
    return rows.tiled(_transitions, _TILE, particles, base, beta, step_size)


@compiled
def _transitions(
    integrand: Integrand,
    params: Params,
    chart: Chart,
    particles: tuple[Array, Array, Array],
    base: Mixture,
    beta: Array,
    step_size: Array,
) -> tuple[Array, Array, Array]:
    steps = jnp.ceil(np.pi / 2 / step_size).clip(max=_MOST_STEPS)
    one = partial(_transition, integrand, params, steps.max().astype(int))
    each = jax.vmap(jax.vmap(one, (None, None, None, None, 0)))
    return each(chart, base, beta, jnp.minimum(step_size, np.pi / 2 / steps), particles)


def _transition(
    integrand: Integrand,
    params: Params,
    steps: Array,
    chart: Chart,
    base: Mixture,
    beta: Array,
    step_size: Array,
    particle: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array]:
    """`coins` has three uniform numbers for each discrete cell, and then for the path."""
    (point, momentum, coins), size = particle, integrand.shape.continuous

    def tempered(v: Array, white: Array | None = None) -> tuple[Array, tuple[Array, Array]]:
        """The log density, then the log ratio and the log of each component's share of the base."""
        parts = base.log_parts(base.whitened(v[None]) if white is None else white)[:, 0]
        total = parts[0] if len(parts) == 1 else logsumexp(parts)
        ratio = usable(integrand(params, chart, v)) - total
        return total + beta * ratio, (ratio, parts - total)

    def update(place: Array, state: tuple) -> tuple:
        """Barker's (1965) rule accepts, which for a binary cell is a Gibbs step."""
        (first, second, coin), v = coins[place - size], state[0][place]
        cuts = integrand.cuts[chart.places[place]]
        count = 1 + jnp.isfinite(cuts).sum()
        other = ((v > cuts).sum() + 1 + jnp.floor(first * (count - 1))) % count
        category = 2**0.5 * jax.lax.erf_inv(2 * (other + second) / count - 1)
        stride = 3 * jnp.linalg.norm(base.roots[0, place]) * _SHORTEST**second * (2 * first - 1)
        listed = integrand.kinds[chart.places[place]] == CATEGORY
        value = jnp.where(listed, category, v + stride)
        moved = jnp.where(jnp.arange(len(point)) == place, value, state[0])
        white = state[3] + (value - v) * base.inverses[:, None, :, place]
        new = moved, *tempered(moved, white), white
        gain = new[1] - state[1] + listed * (value**2 - v**2) / 2
        return jax.tree.map(partial(jnp.where, gain > logit(coin)), new, state)

    state = point, *tempered(point), base.whitened(point[None])
    if integrand.shape.discrete:
        state = jax.lax.fori_loop(size, len(point), update, state)
    point, before, (ratio, shares), _ = state
    if not size:
        return point, ratio, jnp.ones(())
    # The path is whitened by one of the components, which is drawn as if it had given the point.
    own = (jnp.exp(shares).cumsum()[:-1] < coins[-1, 0]).sum() if len(shares) > 1 else 0
    step_size *= _FASTEST * jnp.sqrt(coins[-1, 1])
    root = step_size * base.roots[own] * (np.arange(len(point)) < size)

    def leapfrog(_: Array, state: tuple) -> tuple:
        """It starts and ends with half a step of the position, so one gradient is compiled."""
        middle = state[0] + root @ state[1] / 2
        pushed = state[1] + jax.grad(tempered, has_aux=True)(middle)[0] @ root
        return middle + root @ pushed / 2, pushed

    end, final = jax.lax.fori_loop(0, steps, leapfrog, (point, momentum))
    after, (new_ratio, new_shares) = tempered(end)
    gain = usable(after - before + (new_shares - shares)[own] + (momentum**2 - final**2).sum() / 2)
    accepted, chance = gain > jnp.log(coins[-1, 2]), jnp.exp(jnp.minimum(gain, 0))
    return jnp.where(accepted, end, point), jnp.where(accepted, new_ratio, ratio), chance
