"""One Markov transition of many particles, which keeps the density base^(1-β) · integrand^β.

It has three parts: a jump to a new draw of the base, a proposal for each discrete cell in turn, and
a Hamiltonian path in the continuous coordinates. Its random numbers come from the host.
"""

from functools import partial
from typing import NamedTuple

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
from sm_latent.posterior.hmc import Point, trajectory

_TILE = 256  # Particles that share a copy of their row's mixture.
_MOST_STEPS = 16  # Of a path, which otherwise is a quarter of an orbit long.
_PACES = 0.1, 1.3  # The range of a step's own factor. A short one gets into narrow places.
_SHORTEST = 0.01  # Of a count's steps, as a share of the longest.


class _Noise(NamedTuple):
    proposal: Array
    momentum: Array
    coins: Array  # Four uniform numbers, and then three for each discrete cell.


def transition(
    rng: np.random.Generator,
    rows: Integrands,
    base: Mixture,
    points: np.ndarray,
    beta: np.ndarray,
    step_size: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The new points, log(integrand / base) there, and each path's chance of acceptance."""
    shape, count = points.shape[:2], 4 + 3 * rows.integrand.shape.discrete
    noise = _Noise(
        base.draw(rng, shape[1]), rng.normal(size=points.shape), rng.random((*shape, count))
    )  # type: ignore[arg-type]
    steps = np.ceil(np.pi / 2 / step_size).clip(max=_MOST_STEPS).astype(int)
    settings = base, beta, np.minimum(step_size, np.pi / 2 / steps), steps
    return rows.tiled(_transitions, _TILE, (points, noise), settings)


@compiled
def _transitions(
    integrand: Integrand, params: Params, chart: Chart, particles: tuple, settings: tuple
) -> tuple[Array, Array, Array]:
    base, beta, step_size, steps = settings
    one = partial(_transition, integrand, params, steps.max())
    each = jax.vmap(jax.vmap(one, (None, None, None, None, 0, 0)))
    return each(chart, base, beta, step_size, *particles)


def _transition(
    integrand: Integrand,
    params: Params,
    steps: Array,
    chart: Chart,
    base: Mixture,
    beta: Array,
    step_size: Array,
    point: Array,
    noise: _Noise,
) -> tuple[Array, Array, Array]:
    size, coins = integrand.shape.continuous, noise.coins

    def tempered(v: Array) -> tuple[Array, tuple[Array, Array]]:
        """The log density, then the log ratio and the log of each component's share of the base."""
        parts = base.log_parts(v[None])[:, 0]
        total = parts[0] if len(parts) == 1 else logsumexp(parts)
        ratio = usable(integrand(params, chart, v)) - total
        return total + beta * ratio, (ratio, parts - total)

    def either(accepted: Array, new: tuple, old: tuple) -> tuple:
        return jax.tree.map(partial(jnp.where, accepted), new, old)

    pair = jnp.stack([point, noise.proposal])
    both = pair, *jax.vmap(tempered)(pair)
    old, new = (jax.tree.map(lambda leaf, i=i: leaf[i], both) for i in (0, 1))
    state = either(beta * (new[2][0] - old[2][0]) > jnp.log(coins[0]), new, old)

    def update(place: Array, state: tuple) -> tuple:
        """Barker's (1965) rule accepts, which for a binary cell is a Gibbs step."""
        (first, second, coin), v = coins[4:].reshape(-1, 3)[place - size], state[0][place]
        cuts = integrand.cuts[chart.places[place]]
        count = 1 + jnp.isfinite(cuts).sum()
        other = ((v > cuts).sum() + 1 + jnp.floor(first * (count - 1))) % count
        category = 2**0.5 * jax.lax.erf_inv(2 * (other + second) / count - 1)
        stride = 3 * jnp.linalg.norm(base.roots[0, place]) * _SHORTEST**second * (2 * first - 1)
        listed = integrand.kinds[chart.places[place]] == CATEGORY
        value = jnp.where(listed, category, v + stride)
        moved = jnp.where(jnp.arange(len(point)) == place, value, state[0])
        new = moved, *tempered(moved)
        gain = new[1] - state[1] + listed * (value**2 - v**2) / 2
        return either(gain > logit(coin), new, state)

    if integrand.shape.discrete:
        state = jax.lax.fori_loop(size, len(point), update, state)
    if not size:
        return state[0], state[2][0], jnp.ones(())

    def evaluate(v: Array) -> Point:
        (value, extra), gradient = jax.value_and_grad(tempered, has_aux=True)(v)
        return Point(v, value, jnp.where(np.arange(len(v)) < size, gradient, 0), extra)

    # The path is whitened by one of the components, which is drawn as if it had given the point.
    shares = state[2][1]
    own = (jnp.exp(shares).cumsum()[:-1] < coins[1]).sum() if len(shares) > 1 else 0
    root = base.roots[own] * (np.arange(len(point)) < size)
    pace = _PACES[0] + (_PACES[1] - _PACES[0]) * jnp.sqrt(coins[2])
    end, error = trajectory(
        evaluate, evaluate(state[0]), noise.momentum, pace * step_size, steps, root
    )
    gain = usable(end.extra[1][own] - shares[own] - error)
    found = either(gain > jnp.log(coins[3]), (end.position, end.extra[0]), (state[0], state[2][0]))
    return *found, jnp.exp(jnp.minimum(gain, 0))
