"""The joints of rows with discrete holes, as functions of a position, and moves of those cells.

A position e stands for u = mean + root · e: the continuous latents, then a free coordinate for
each column. That of a discrete column is its value, and there the root is the identity.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit, logsumexp

from sm_latent._jax import compiled
from sm_latent.data import Row
from sm_latent.geometry import Columns
from sm_latent.model import Joint, Params
from sm_latent.sampling.walk_base import log_count_chance


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Target:
    """The joints of some rows, with their holes filled from a position."""

    joint: Joint
    params: Params
    columns: Columns
    rows: Row
    mean: np.ndarray
    root: np.ndarray
    log_volume: np.ndarray

    def u(self, position: Any) -> Any:
        if self.columns.discrete.all() and not self.joint.size:
            return self.mean[:, None] + position
        return self.mean[:, None] + position @ self.root.swapaxes(1, 2)

    def __call__(self, position: Array) -> Array:
        return self.at(*self.split(position))

    def split(self, position: Array) -> tuple[Array, Array, Array]:
        """The completed rows, the latents, and the log volume."""
        size, u, holes = self.joint.size, self.u(position), jnp.isnan(self.rows.x)[:, None]
        # A present cell's coordinate is not used, and 0 may be where a map has no derivative.
        values, log_jacobian = self.columns.from_free(jnp.where(holes, u[..., size:], 1))
        added = jnp.where(holes, log_jacobian, 0).sum(2) + self.log_volume[:, None]
        x, support = jnp.where(holes, values, self.rows.x[:, None]), self.columns.support
        beyond = self.columns.discrete & ((x < support.lower) | (x > support.upper))
        return x, u[..., :size], jnp.where(beyond.any(2), -jnp.inf, added)

    def at(self, x: Array, u: Array, added: Array) -> Array:
        def row(c: Array, x: Array, u: Array) -> Array:
            joint, bend = self.joint.given(c), jnp.ones(self.joint.size)
            return jax.vmap(lambda x, u: joint(self.params, x, u, bend))(x, u)

        found = jax.vmap(row)(self.rows.c, x, u) + added
        return jnp.where(jnp.isnan(found), -jnp.inf, found)


@compiled
def sweep(
    path: Any, position: Array, beta: Array, moving: Array, strides: Array, noise: Array
) -> tuple[Array, Array, Array]:
    """The position and both log densities, after a proposal for each discrete cell if `moving`.

    `noise` has two uniform numbers for each such coordinate and particle. A category is offered
    another at random, and a count a step of any order of size up to its entry of `strides`. They
    are accepted by Barker's (1965) rule, which for a binary cell is a Gibbs step.
    """
    target, base = path
    (x, u, added), size, support = target.split(position), target.joint.size, target.columns.support
    locations = base.locations(position)

    def category(index: Array, place: Array, code: Array, level: Array) -> tuple[Array, Array]:
        count = (support.upper - support.lower + 1)[place - size]
        new = (code + 1 + jnp.floor(level * (count - 1))) % count
        table, values = base.log_chances[:, :, index], np.arange(base.log_chances.shape[3])
        change = (new[:, None] == values[:, None]) * 1.0 - (code[:, None] == values[:, None])
        return new, table @ change

    def count(index: Array, place: Array, code: Array, level: Array) -> tuple[Array, Array]:
        length = jnp.floor(strides[:, place, None] ** jnp.abs(2 * level - 1))
        new = code + jnp.where(level < 0.5, -length, length)
        new = jnp.where(
            (new < 0) | (new > (support.upper - support.lower)[place - size]), code, new
        )
        law = locations[..., index], base.scales[:, :, index, None]
        return new, log_count_chance(new[:, None], *law) - log_count_chance(code[:, None], *law)

    def update(propose: Any, places: Array, noise: Array, index: Array, state: Any) -> Any:
        (x, now, parts), place, (level, coin) = state, places[index], noise[index]
        code = x[..., place - size] - support.lower[place - size]
        new, change = propose(index, place, code, level)
        here = jnp.arange(x.shape[2]) == place - size
        then = target.at(x + (new - code)[..., None] * here, u, added)
        gain = (1 - beta) * (logsumexp(parts + change, 1) - logsumexp(parts, 1))
        accepted = base.gaps[:, place, None] & (gain + beta * (then - now) > logit(coin))
        return (
            x + (accepted * (new - code))[..., None] * here,
            jnp.where(accepted, then, now),
            jnp.where(accepted[:, None], parts + change, parts),
        )

    state = x, target.at(x, u, added), base.components(position)
    for propose, places, own in zip(
        (category, count), base.places[1:], jnp.split(noise, [len(base.places[1])]), strict=True
    ):
        if places:
            step = partial(update, propose, jnp.array(places), own)
            state = jax.lax.fori_loop(0, moving * len(places), step, state)
    change = jnp.where(target.columns.discrete, state[0] - x, 0)
    return position.at[..., size:].add(change), state[1], logsumexp(state[2], 1)
