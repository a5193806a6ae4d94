"""Exact sums over discrete latents.

Binary units that do not interact, given everything else, sum in closed form: with δⱼ the gain in
ℓ from switching unit j on, log Σ exp ℓ = ℓ(all off) + Σ softplus(δⱼ). The rest are enumerated.
That units do not interact is proven from the traced model, as it must stay true while θ moves.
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
from sm_latent._numbers import as_float, precision
from sm_latent.errors import ModelError
from sm_latent.geometry import softplus
from sm_latent.geometry.support import elementwise
from sm_latent.model.description import Latent, Params
from sm_latent.model.interactions import Form, structure
from sm_latent.model.latents import Flattened, is_binary

MAX_STATES = 4096
_ROUNDING = 1e-11  # The relative error of a long sum in float64.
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

    def any_states(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Random values of h."""
        units = self.units * rng.integers(2, size=(count, len(self.units)))
        return 1.0 * rng.choice(self.states, count) + units

    def _sum_units(self, log_weight: LogWeight, h: Array | np.ndarray) -> tuple[Array, Array]:
        """The log of the sum over the units at one state of the rest, and each unit's δ."""
        h = jnp.asarray(h)
        if not self.units.any():
            return log_weight(h), jnp.zeros_like(h)
        off, gains = self._gains(log_weight, h)
        return off + (softplus(gains) * self.units).sum(), gains

    def _gains(self, log_weight: LogWeight, h: Array) -> tuple[Array, Array]:
        """ℓ with all units off, and each δ."""
        if self.linear:
            middle, gains = jax.value_and_grad(log_weight)(h + self.units / 2)
            return middle - (gains * self.units).sum() / 2, gains
        off = log_weight(h)
        return off, jax.vmap(log_weight)(h + np.diag(self.units)) - off


def plan_sum(model: Flattened, trials: Trials) -> DiscreteSum:
    """The cheapest sum that is exact for all values of θ, x and u."""
    latents = model.discrete
    ranges = [values for name, one in latents.items() for values in _ranges(name, one)]
    owners = np.array([name for name, one in latents.items() for _ in range(one.size)], object)
    binary = sorted(
        (n for n in latents if is_binary(latents[n].support)), key=lambda n: -latents[n].size
    )

    # The units are all the binary latents if that can be proven, and else the largest that can.
    groups = [binary, *([name] for name in binary if len(binary) > 1)]
    proofs = (_prove(model, np.isin(owners, group), trials) for group in groups if group)
    plan = next(filter(None, proofs), DiscreteSum(np.zeros(0), np.zeros(len(owners), bool)))

    listed = [range(1) if unit else values for unit, values in zip(plan.units, ranges, strict=True)]
    if (count := math.prod(map(len, listed))) > MAX_STATES:
        raise ModelError(
            f"The discrete latents {sorted(set(owners[~plan.units]))} have "
            f"2^{math.log2(count):.1f} joint states, and the limit is {MAX_STATES}. "
            "Any number of binary units can be summed if each term of the log joint has only one "
            "of them, as in x @ W @ h. Write it so, use fewer, or make them continuous."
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


def _prove(model: Flattened, units: np.ndarray, trials: Trials) -> DiscreteSum | None:
    """The closed form for the `units`, if they cannot interact whatever else is given.

    Its `states` are left to the caller.
    """

    def log_joint(h: Array, params: Params, x: Array, c: Array, u: Array) -> Array:
        return model.given(c)(params, x, u, jnp.ones_like(u), h)

    points = trials()
    first = jax.tree.map(lambda leaf: leaf[0], points)
    found = structure(log_joint, as_float(0 * units), units, *first)
    for form in (Form.LINEAR, Form.ADDITIVE):
        plan = DiscreteSum(np.zeros(0), units, linear=form == Form.LINEAR)
        if found.form <= Form.LINEAR or (
            found.irrational <= form and _rational_terms_cancel(plan, log_joint, points)
        ):
            return plan
    return None


def _rational_terms_cancel(plan: DiscreteSum, log_joint: Callable, points: tuple) -> bool:
    """Whether the units' gains predict ℓ to double precision, at real values of h.

    An identity between rational functions holds everywhere or almost nowhere. It is tried at the
    `points`, and with every number of order 1, so that no term is hidden by its size.
    """
    rng = np.random.default_rng(0)
    points = jax.tree.map(lambda leaf: np.r_[leaf, rng.uniform(0.3, 0.9, leaf.shape)], points)
    sizes = np.exp(0.1 * rng.normal(size=(len(points[1]), len(plan.units))))

    def error(size: Array, *point: Params | Array) -> Array:
        def log_weight(h: Array) -> Array:
            return log_joint(size * h, *point)

        off, gains = plan._gains(log_weight, jnp.asarray(1.0 * ~plan.units))
        gains *= plan.units
        ends = jax.vmap(log_weight)(jnp.stack([1.0 * ~plan.units, jnp.ones_like(size)]))
        miss = jnp.abs(ends[0] - off) + jnp.abs(ends[1] - off - gains.sum())
        return miss / (1 + jnp.abs(off) + jnp.abs(gains).sum())

    with precision():
        errors = evaluate(jax.vmap(error), sizes, *points)
    finite = np.isfinite(errors)
    return bool(finite.mean() >= 0.25 and errors[finite].max() < _ROUNDING)
