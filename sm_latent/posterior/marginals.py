"""The derivatives of log p̃(x): exact where nothing is sampled, and unbiased from draws.

`docs/method.md` derives the formulas. ⟨f⟩ is the mean of f under z | x.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from sm_latent._numbers import change
from sm_latent.model import Joint, Marginal, Params
from sm_latent.model.split import diagonal_hessian
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.frame import times
from sm_latent.posterior.motion import Motion, follow


class ExactMarginal(Marginal):
    """The marginal of a joint that has no continuous latents."""

    def __init__(self, joint: Joint, params: Params, x: Array) -> None:
        self.x, self._log_density = x, lambda x: joint(params, x, x[:0], x[:0])
        self._curvature = partial(joint.curvature, params, x, x[:0], x[:0])
        self._value, score = jax.value_and_grad(self._log_density)(x)
        self._score = score + 0 * stop_gradient(self._value)  # NaN where the density is zero.

    def score(self) -> Array:
        return self._score

    def squared_error(self, target: Array | float) -> Array:
        return (self._score - target) ** 2

    def curvature(self, directions: Array | None = None) -> Array:
        return self._curvature(directions)

    def log_ratios(self, others: Array) -> Array:
        return jax.vmap(self._log_density)(others) - self._value

    def joint_log_ratios(self, others: Array) -> Array:
        return self.log_ratios(others)[None]

    def squared_curvature(self) -> Array:
        return self.curvature() ** 2

    def log_density(self) -> Array:
        return self._value


class MixedMarginal(ExactMarginal):
    """That of a sum over `points`, which links the rows of a group that each point leaves apart.

    So its curvature is taken `at` each of them, and not by a pass for every cell of the group.
    """

    def __init__(
        self,
        joint: Joint,
        params: Params,
        x: Array,
        at: Callable,
        points: Array,
        log_volumes: Array,
    ) -> None:
        super().__init__(joint, params, x)
        self._at, self._points, self._log_volumes = at, points, log_volumes

    def curvature(self, directions: Array | None = None) -> Array:
        def terms(point: Array) -> tuple[Array, Array]:
            own = self._at(point)
            return own.log_density(), own.curvature() + own.squared_error(self._score)

        if directions is not None:
            return super().curvature(directions)
        values, curvatures = jax.vmap(terms)(self._points)
        return jax.nn.softmax(values + self._log_volumes) @ curvatures


class CrossChainMeans:
    """Posterior means and their products, with unbiased derivatives in θ up to `order`.

    The weights w = exp(ℓ - stop_gradient(ℓ)) equal 1, and carry the way that the posterior moves
    with θ: ⟨f⟩ = E[wf] / E[w]. With a = E[w] - 1, 1 / E[w] is 1 - a + a² - …. Each factor in each
    term is taken from a different chain, which makes the term unbiased.
    """

    def __init__(self, log_joint: Array, order: int) -> None:
        self.chains, self.order, log_weights = len(log_joint), order, change(log_joint)
        self.weights = 1 + (log_weights if order == 1 else log_weights + log_weights**2 / 2)

    def mean(self, f: Array) -> Array:
        """⟨f⟩, for f of shape (chains, draws, n)."""
        return (self._normaliser(1)[:, None] * self.by_chain(f)).mean(0)

    def product(self, f: Array, g: Array) -> Array:
        """⟨f⟩⟨g⟩."""
        return self.across(self.by_chain(f), self.by_chain(g))

    def across(self, f: Array, g: Array) -> Array:
        """The same, from the results of `by_chain`."""
        pairs = self._normaliser(2) * (1 - np.eye(self.chains)) / (self.chains * (self.chains - 1))
        return (f * times(pairs, g)).sum(0)

    def covariance(self, f: Array, g: Array) -> Array:
        return self.mean(f * g) - self.product(f, g)

    def by_chain(self, f: Array) -> Array:
        return (self.weights[..., None] * f).mean(1)

    def _normaliser(self, power: int) -> Array:
        """E[w]^-power, for each chain or pair of chains, from all the others."""
        a, others = self.weights.mean(1) - 1, self.chains - power

        def sum_of_others(b: Array) -> Array:
            return b.sum() - (b if power == 1 else b + b[:, None])

        series = 1 - power * sum_of_others(a) / others
        if self.order == 1:
            return series
        squared = (sum_of_others(a) ** 2 - sum_of_others(a**2)) / (others * (others - 1))
        return series + power * (power + 1) / 2 * squared


@dataclass
class SampledMarginal(Marginal):
    """The marginal of a joint, from one row's draws.

    With a moving frame, the draws follow the posterior's mean and scale as θ changes, and `drift`,
    C = ∂⟨ε⟩/∂x, follows its mean as x does. By Stein's identity, with g = ∂ₓℓ + Cᵀ∂εℓ and p = Cᵀε,

        s = ⟨g⟩,    c = ⟨∂²ₓℓ⟩ + ΣC² + Cov(p, g) + Cov(∂ₓℓ - p, ∂ₓℓ).

    This holds for any C, and C = 0 gives the plain formulas. For a Gaussian posterior, g and
    ∂ₓℓ - p do not vary between draws.
    """

    joint: Joint
    params: Params
    x: Array
    draws: Draws
    bend: Array
    motion: Motion
    order: int = 1

    def __post_init__(self) -> None:
        self._measure(self.x, None)

    def _measure(self, point: Array, paired: int | None) -> None:
        """Move the frame, and find ℓ and g at each draw. Derivatives in x are taken at `point`."""
        frame, self.epsilon, trusted = self.draws
        derivatives = jax.value_and_grad(self._log_joint, (0, 1))
        # Each Newton step follows a Gaussian to one more derivative. A bent posterior is not one.
        for _ in range(bool(self.motion) * (1 if any(self.joint.bent) else self.order)):
            self.moving = follow(derivatives, point, frame, trusted, self.epsilon[0, 0], paired)
            frame = self.moving.frame
        self.u = moved = frame.position(self.epsilon)
        if self.motion == Motion.CONTROLS:  # u stands still, so ε moves against the frame.
            self.u = stop_gradient(moved)
            self.epsilon -= jax.vmap(frame.shrink)(change(moved))
        at_draws = jax.vmap(jax.vmap(partial(derivatives, point)))
        self.log_joint, (self.x_gradient, u_gradient) = at_draws(self.u)
        self._means = CrossChainMeans(self.log_joint, self.order)
        # Draws that move with θ stretch the volume that they stand for, and so does the bend.
        self.g, self._growth = self.x_gradient, change(jnp.log(self.bend)).sum()
        if self.motion:
            self.g += self.moving.carry(frame.pull_back(u_gradient))
            self._growth += self.moving.growth
        # If they stand still, what moving would add has a mean of zero, and serves as a control.
        if self.motion == Motion.CONTROLS:
            self._growth += (u_gradient * change(moved)).sum(2).mean()

    def _latents(self, u: Array) -> tuple[Array, Array]:
        """u and the bend, as the joint takes them. u follows the bend if that moves with θ."""
        return u * (self.bend / stop_gradient(self.bend)), self.bend

    def _log_joint(self, x: Array, u: Array) -> Array:
        return self.joint(self.params, x, *self._latents(u))

    def _joint_curvature(self, directions: Array | None, u: Array) -> Array:
        return self.joint.curvature(self.params, self.x, *self._latents(u), directions)

    def score(self) -> Array:
        return self._means.mean(self.g)

    def squared_error(self, target: Array | float) -> Array:
        return self._means.product(self.g - target, self.g - target)

    def curvature(self, directions: Array | None = None, chains: slice = slice(None)) -> Array:
        """From all the draws, or from those of some `chains`."""
        means = CrossChainMeans(self.log_joint[chains], self.order)

        def along(vectors: Array) -> Array:
            return vectors[chains] if directions is None else times(vectors[chains], directions.T)

        # If ∂²ₓℓ does not depend on u, then `vmap` computes it only once.
        each = jax.vmap(jax.vmap(partial(self._joint_curvature, directions)))
        direct, gradient = means.mean(each(self.u[chains])), along(self.x_gradient)
        if not self.motion:
            return direct + means.covariance(gradient, gradient)
        *_, carry, squares = self.moving
        if directions is not None:  # The transpose of `carry` multiplies by C.
            times_drift = jax.vjp(carry, self.epsilon[0, 0])[1]
            squares = (jax.vmap(times_drift)(directions)[0] ** 2).sum(1)
        p = along(carry(self.epsilon))
        spread = means.covariance(p, along(self.g)) + means.covariance(gradient - p, gradient)
        return direct + squares + spread

    def squared_curvature(self) -> Array:
        half = len(self.u) // 2
        return self.curvature(None, slice(half)) * self.curvature(None, slice(half, None))

    def joint_log_ratios(self, others: Array) -> Array:
        def at(u: Array) -> Array:
            each = jax.vmap(self.joint, (None, 0, None, None))
            values = each(self.params, jnp.vstack([self.x, others]), u, stop_gradient(self.bend))
            return values[1:] - values[0]

        return jax.vmap(at)(stop_gradient(self.u).reshape(-1, self.joint.size))

    def log_density(self) -> Array:
        """⟨ℓ⟩ and the entropy of the normal distribution that the frame whitens."""
        entropy = jnp.log(np.sqrt(2 * np.pi * np.e) * jnp.abs(self.draws.frame.scales)).sum()
        return self.log_joint.mean() + entropy + self._growth


class PairedMarginal(SampledMarginal):
    """The same for a joint that is a sum of terms in one latent and one entry of y = Ax + b each.

    The marginal is then a product over y. So its derivatives are taken in y, where the drift is
    diagonal and different entries have no covariance, and are lifted to x at the end.
    """

    def __post_init__(self) -> None:
        self._mixed = self.joint.mixed(self.params, self.x, self.bend, self.bend)
        self._measure(self._mixed.y, self.joint.paired)

    def _log_joint(self, x: Array, u: Array) -> Array:
        return self._mixed.log_joint(x, *self._latents(u))

    def _joint_curvature(self, directions: Array | None, u: Array) -> Array:
        return diagonal_hessian(lambda y: self._log_joint(y, u), self._mixed.y)

    def score(self) -> Array:
        return self._mixed.gradient(super().score())

    def squared_error(self, target: Array | float) -> Array:
        errors = jax.vmap(self._mixed.gradient)(self._means.by_chain(self.g))
        errors -= self._means.weights.mean(1, keepdims=True) * target
        return self._means.across(errors, errors)

    def curvature(self, directions: Array | None = None, chains: slice = slice(None)) -> Array:
        return self._mixed.curvature(super().curvature(None, chains), directions)


def marginal_of(
    joint: Joint,
    params: Params,
    x: Array,
    draws: Draws | None,
    bend: Array,
    motion: Motion,
    order: int = 1,
) -> Marginal:
    """The marginal at x, from `draws` if anything is sampled."""
    joint = joint.along_fields()
    if draws is None:
        return ExactMarginal(joint, params, x)
    kind = SampledMarginal if joint.paired is None else PairedMarginal
    return kind(joint, params, x, draws, bend, motion, order)
