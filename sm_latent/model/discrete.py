"""Exact sums over discrete latents.

Binary units that do not interact, given everything else, sum in closed form: with δⱼ the gain in
ℓ from switching unit j on, log Σ exp ℓ = ℓ(all off) + Σ softplus(δⱼ). The rest are enumerated.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from sm_latent._jax import evaluate
from sm_latent.errors import ModelError
from sm_latent.geometry import softplus
from sm_latent.geometry.support import elementwise
from sm_latent.model.description import Latent, Params
from sm_latent.model.latents import Flattened, is_binary

MAX_STATES = 4096
LogWeight = Callable[[Array], Array]
# Stacked random (params, x, c, u).
Trials = Callable[[], tuple[Params, np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class DiscreteSum:
    """`states` lists the enumerated values of h, with zeros for the independent `units`.

    If ℓ is `linear` in the units, one gradient gives every δⱼ. Otherwise each is switched in turn.
    """

    states: np.ndarray
    units: np.ndarray
    linear: bool = True

    def log_sum(self, log_weight: LogWeight) -> Array:
        if len(self.states) == 1:
            return self._sum_units(log_weight, self.states[0])[0]
        return jax.nn.logsumexp(jax.vmap(lambda h: self._sum_units(log_weight, h)[0])(self.states))

    def draw(self, key: Array, log_weight: LogWeight) -> Array:
        """One exact draw of h."""
        first, second = jax.random.split(key)
        totals, gains = jax.vmap(lambda h: self._sum_units(log_weight, h))(self.states)
        state = jax.random.categorical(first, totals)
        on = jax.random.bernoulli(second, jax.nn.sigmoid(gains[state]))
        return jnp.asarray(self.states)[state] + on * self.units

    def _sum_units(self, log_weight: LogWeight, h: Array | np.ndarray) -> tuple[Array, Array]:
        h = jnp.asarray(h)
        if not self.units.any():
            return log_weight(h), jnp.zeros_like(h)
        off, gains = self._gains(log_weight, h)
        return off + (
            softplus(gains) if self.units.all() else softplus(gains) * self.units
        ).sum(), gains

    def _gains(self, log_weight: LogWeight, h: Array) -> tuple[Array, Array]:
        if self.linear:
            middle, gains = jax.value_and_grad(log_weight)(h + self.units / 2)
            return middle - (gains * self.units).sum() / 2, gains
        off = log_weight(h)
        return off, jax.vmap(log_weight)(h + np.diag(self.units)) - off


def plan_sum(model: Flattened, trials: Trials) -> DiscreteSum:
    """The cheapest sum that is exact at the `trials`."""
    latents = model.discrete
    ranges = [values for name, one in latents.items() for values in _ranges(name, one)]
    owners = np.array([name for name, one in latents.items() for _ in range(one.size)], object)
    binary = sorted(
        (n for n in latents if is_binary(latents[n].support)), key=lambda n: -latents[n].size
    )

    plan = DiscreteSum(np.zeros((1, len(ranges))), np.zeros(len(ranges), bool))
    groups = [binary, *([name] for name in binary if len(binary) > 1)] if binary else []
    for group, linear in itertools.product(groups, (True, False)):
        candidate = replace(plan, units=np.isin(owners, group), linear=linear)
        if _is_exact(candidate, model, ranges, *trials()):
            plan = candidate
            break

    listed = [range(1) if unit else values for unit, values in zip(plan.units, ranges, strict=True)]
    if (count := math.prod(map(len, listed))) > MAX_STATES:
        raise ModelError(
            f"The discrete latents {sorted(set(owners[~plan.units]))} have "
            f"2^{math.log2(count):.1f} joint states, and the limit is {MAX_STATES}. "
            "Any number of binary units can be summed "
            "if they are independent given x; otherwise use fewer, or make them continuous."
        )
    return replace(plan, states=np.array(list(itertools.product(*listed)), float))


def _ranges(name: str, latent: Latent) -> list[range]:
    support = elementwise(latent.support)
    if is_binary(support):
        return [range(2)] * latent.size
    if not isinstance(support, constraints.integer_interval):
        raise ModelError(
            f"Latent {name!r} is discrete with the support {support}. An exact sum needs a boolean "
            f"or an integer interval, within a limit of {MAX_STATES} joint states."
        )
    ends = (
        np.broadcast_to(end, latent.shape).flat
        for end in (support.lower_bound, support.upper_bound)
    )
    return [range(int(low), int(high) + 1) for low, high in zip(*ends, strict=True)]


def _is_exact(
    plan: DiscreteSum,
    model: Flattened,
    ranges: list[range],
    params: Params,
    x: np.ndarray,
    c: np.ndarray,
    u: np.ndarray,
) -> bool:
    """Whether the units' gains predict ℓ at random states, to double precision."""
    rng = np.random.default_rng(0)
    states = np.array(
        [rng.integers(values.start, values.stop, len(x)) for values in ranges], float
    ).T
    states[0, plan.units] = 1

    def error(params: Params, x: Array, c: Array, u: Array, h: Array) -> Array:
        def log_weight(h: Array) -> Array:
            return model.given(c)(params, x, u, jnp.ones_like(u), h)

        off, gains = plan._gains(log_weight, h * ~plan.units)
        size = 1 + jnp.abs(off) + jnp.abs(gains).sum()
        return jnp.abs(log_weight(h) - off - (gains * h * plan.units).sum()) / size

    with jax.enable_x64(True):
        errors = evaluate(jax.vmap(error), params, x, c, u, states)
    finite = np.isfinite(errors)
    return bool(finite.mean() >= 0.5 and errors[finite].max() < 1e-9)
