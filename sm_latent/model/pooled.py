"""The log joint of a whole group, as that of one wide row.

Its x and c are those of its *members* side by side, and each member's c ends with a 1 if it is
present or a 0 if it is padding. The group's sites count once, and all others once for each member.
A member's discrete latents are summed within it, so the cost is linear in the members.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import Numbers
from sm_latent.geometry.support import is_circular
from sm_latent.model.description import Latent, Params
from sm_latent.model.discrete import DiscreteSum
from sm_latent.model.latents import Flattened


@dataclass(frozen=True)
class Pooled(Flattened):
    """Each latent that is not the group's has an axis in front, for the `width` members."""

    member: Flattened = field(kw_only=True)
    member_sum: DiscreteSum = field(kw_only=True)
    width: int = field(kw_only=True)

    @property
    def discrete(self) -> dict[str, Latent]:
        shared = self.description.shared
        return {name: one for name, one in self.member.discrete.items() if name in shared}

    def axes(self, latents: Params) -> dict[str, int | None]:
        """For `vmap` over the members."""
        return {name: None if name in self.description.shared else 0 for name in latents}

    def members(self, x: Array, c: Numbers) -> tuple[Array, Array, Array]:
        """Each one's x, c and presence. Padding takes the first's x, at which ℓ is finite."""
        x, c = x.reshape(self.width, -1), jnp.reshape(c, (self.width, -1))
        return jnp.where(c[:, -1:] > 0, x, x[0]), jax.lax.stop_gradient(c[:, :-1]), c[:, -1]

    def trace(
        self, params: Params, x: Array, u: Array, bend: Array, h: Array, key: Array | None = None
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        shared, states = self.description.shared, self.member_sum.states
        sizes = {name: one.size for name, one in self.member.discrete.items()}
        common = np.isin(np.repeat([*sizes], [*sizes.values()] or 0), shared)
        own = np.unique(states * ~common, axis=0), self.member_sum.units & ~common
        own_sum, fixed = (
            DiscreteSum(*own, self.member_sum.linear),
            np.eye(len(common))[common].T @ h,
        )

        def of_member(x: Array, c: Array, free: Params, bends: Params, key: Array | None) -> tuple:
            def at(h: Array) -> tuple[Array, Array, Params]:
                terms, values = self.member.given(c).at(params, x, free, bends, h + fixed)
                group = sum((terms.pop(name) for name in shared if name in terms), jnp.zeros(()))
                return sum(terms.values(), jnp.zeros(())), group, values

            if common.all():
                return at(own_sum.states[0])
            state = own_sum.states[0] if key is None else own_sum.draw(key, lambda h: at(h)[0])
            return own_sum.log_sum(lambda h: at(h)[0]), *at(state)[1:]

        (x, c, present), axes = self.members(x, self.covariates), self.axes(self.continuous)  # type: ignore[arg-type]
        free, bends = self.by_name(u), self.by_name(bend)
        keys = None if key is None else jax.random.split(key, self.width)
        rows, group, values = jax.vmap(of_member, (0, 0, axes, axes, 0))(x, c, free, bends, keys)
        spare = 0.0  # The latents of padding have a proper density that touches nothing else.
        for name in sorted(free.keys() - shared):
            angle = is_circular(self.description.latents[name].support)
            each = np.log(2 * np.pi) + (
                np.log(2 * np.pi) + 0 * free[name] if angle else free[name] ** 2
            )
            spare -= each.reshape(self.width, -1).sum(1) / 2
        terms = {"group": group[0], "rows": jnp.where(present > 0, present * rows, spare).sum()}
        return terms, {name: one[0] if name in shared else one for name, one in values.items()}
