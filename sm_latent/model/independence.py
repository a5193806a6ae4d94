"""Columns of categories that are independent given all else, as the items of a test are.

Each is then summed by itself, so any number of them cost no more than their values do.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent.geometry import Columns
from sm_latent.model.description import LatentValue, Params, Peeled
from sm_latent.model.interactions import is_additive
from sm_latent.model.latents import Flattened


def independent_cells(model: Flattened, columns: Columns) -> Peeled | None:
    """The way to sum those columns, if the traced model shows that no term holds two of them."""
    description, own = model.description, columns.categories
    places, (u, h) = np.flatnonzero(own), model.blank

    def log_joint(x: Array, c: Array, params: Params, u: Array, h: Array) -> Array:
        return model.given(c)(params, x, u, u, h)

    labels, c = np.where(own, np.arange(len(own)), -1), np.zeros(len(description.covariates))
    if not (own.any() and is_additive(log_joint, 0.0 * own, labels, c, description.params, u, h)):
        return None
    steps, lengths = np.arange(columns.reach[own].max()), columns.reach[own, None]
    values = columns.support.lower[own, None] + steps % lengths

    def table(params: Params, x: Array, z: Params, c: Array) -> tuple[Array, Array]:
        """ℓ at x, and ℓ with each of those cells at each of its values."""

        def at(x: Array) -> Array:
            return jnp.asarray(
                sum(description.terms(params, x, lambda name, _: z[name], c).values())
            )

        changed = jnp.where(places[:, None, None] == np.arange(len(x)), values[..., None], x)
        return at(x), jnp.where(steps < lengths, jax.vmap(jax.vmap(at))(changed), -jnp.inf)

    def terms(absent: Array, params: Params, x: Array, latent: LatentValue, c: Array) -> dict:
        # The latents' values are the same in every term, and must not be traced within a `vmap`.
        z = {name: latent(name, one.support) for name, one in description.latents.items()}
        here, each = table(params, x, z, c)
        gains = jax.nn.logsumexp(each, 1) - here
        return {"log joint": here + jnp.where(absent[places], gains, 0).sum()}

    def draw(key: Array, absent: Array, params: Params, x: Array, z: Params, c: Array) -> Array:
        chosen = jax.random.categorical(key, table(params, x, z, c)[1])
        return x.at[places].set(jnp.where(absent[places], values[:, 0] + chosen, x[places]))

    return Peeled(own, description.latents, terms, draw)
