"""The derivatives of log p̃(x): exact where nothing is sampled, and unbiased from draws.

`docs/method.md` derives the formulas. ⟨f⟩ is the mean of f under z | x.
"""

from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from sm_latent.errors import ModelError
from sm_latent.model import Joint, Marginal, Params
from sm_latent.model.marginal import NEEDS_LIKELIHOOD
from sm_latent.model.split import Mixed, Split, diagonal_hessian
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.frame import times
from sm_latent.posterior.motion import Motion, follow


class ExactMarginal:
    """The marginal of a joint that has no continuous latents."""

    def __init__(self, joint: Joint, params: Params, x: Array) -> None:
        self.x, self._log_density = x, lambda x: joint(params, x, x[:0], x[:0])
        self._curvature = partial(joint.curvature, params, x, x[:0], x[:0])
        self._mixed: Mixed | None = None
        if split := joint.split:  # The score and the curvature then share their products with A.
            self._mixed = split.mix(inputs := joint.inputs(params, x, x[:0], x[:0]))
            self._in_y = partial(split.log_joint, inputs)
            value, slopes = jax.value_and_grad(self._in_y)(self._mixed.y)
            score = self._mixed.gradient(slopes)
        else:
            value, score = jax.value_and_grad(self._log_density)(x)
        self._score = score + 0 * stop_gradient(value)  # NaN where the density is zero.

    def score(self) -> Array:
        return self._score

    def squared_error(self, target: Array | float) -> Array:
        return (self._score - target) ** 2

    def curvature(self, directions: Array | None = None) -> Array:
        if self._mixed:
            return self._mixed.curvature(diagonal_hessian(self._in_y, self._mixed.y), directions)
        return self._curvature(directions)

    def total_curvature(self, weights: Array) -> Array:
        if self._mixed:
            return self._mixed.total_curvature(diagonal_hessian(self._in_y, self._mixed.y), weights)
        return (weights * self.curvature()).sum()

    def log_ratios(self, others: Array) -> Array:
        values = jax.vmap(self._log_density)(jnp.vstack([self.x, others]))
        return values[1:] - values[0]

    def joint_log_ratios(self, others: Array) -> Array:
        return self.log_ratios(others)[None]

    def squared_curvature(self) -> Array:
        return self.curvature() ** 2

    def log_density(self) -> Array:
        return self._log_density(self.x)


class CrossChainMeans:
    """Posterior means and their products, with unbiased derivatives in θ up to `order`.

    The weights w = exp(ℓ - stop_gradient(ℓ)) equal 1, and carry the way that the posterior moves
    with θ: ⟨f⟩ = E[wf] / E[w]. With a = E[w] - 1, 1 / E[w] is 1 - a + a² - …. Each factor in each
    term is taken from a different chain, which makes the term unbiased.
    """

    def __init__(self, log_joint: Array, order: int) -> None:
        self.log_joint, self.order = log_joint, order
        change = log_joint - stop_gradient(log_joint)
        self.weights = 1 + (change if order == 1 else change + change**2 / 2)
        self.chains = len(log_joint)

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


class SampledMarginal:
    """The marginal of a joint, from one row's draws.

    With a moving frame, the draws follow the posterior's mean and scale as θ changes, and `drift`,
    C = ∂⟨ε⟩/∂x, follows its mean as x does. By Stein's identity, with g = ∂ₓℓ + Cᵀ∂εℓ and p = Cᵀε,

        s = ⟨g⟩,    c = ⟨∂²ₓℓ⟩ + ΣC² + Cov(p, g) + Cov(∂ₓℓ - p, ∂ₓℓ).

    This holds for any C, and C = 0 gives the plain formulas. For a Gaussian posterior, g and
    ∂ₓℓ - p do not vary between draws.
    """

    _paired: int | None = None

    def __init__(
        self,
        joint: Joint,
        params: Params,
        x: Array,
        draws: Draws,
        bend: Array,
        motion: Motion,
        order: int = 1,
    ) -> None:
        self.joint, self.params, self.x, self.bend, self.order = joint, params, x, bend, order
        self.epsilon, self.centre, self.motion = draws.epsilon, draws.frame.mean, motion
        frame, point = draws.frame, self._point
        # Each Newton step follows a Gaussian to one more derivative. A bent posterior is not one.
        for _ in range(bool(motion) * (1 if any(joint.bent) else order)):
            frame, self.drift = follow(
                self._derivatives, point, frame, draws.trusted, self.epsilon[0, 0], self._paired
            )
        self.u = moved = frame.position(self.epsilon)
        self.frames = draws.frame, frame
        if motion == Motion.CONTROLS:  # u stands still, so ε moves against the frame.
            self.u = stop_gradient(self.u)
            self.epsilon -= jax.vmap(frame.shrink)(moved - self.u)
        self.log_joint, (self.x_gradient, u_gradient) = jax.vmap(
            jax.vmap(partial(self._derivatives, point))
        )(self.u)
        self.g, self.control = self.x_gradient, (u_gradient * (moved - self.u)).sum(2).mean()
        if motion:
            self.g += self.drift.carry(frame.pull_back(u_gradient))

    @property
    def _point(self) -> Array:
        """Where derivatives are taken."""
        return self.x

    def _stretched(self, u: Array) -> Array:
        """u follows the bend wherever that moves with θ."""
        return u * (self.bend / stop_gradient(self.bend))

    def _log_joint(self, x: Array, u: Array) -> Array:
        return self.joint(self.params, x, self._stretched(u), self.bend)

    def _joint_curvature(self, directions: Array | None, u: Array) -> Array:
        return self.joint.curvature(self.params, self.x, self._stretched(u), self.bend, directions)

    def _derivatives(self, x: Array, u: Array) -> tuple[Array, tuple[Array, Array]]:
        return jax.value_and_grad(self._log_joint, (0, 1))(x, u)

    @cached_property
    def _means(self) -> CrossChainMeans:
        return CrossChainMeans(self.log_joint, self.order)

    def score(self) -> Array:
        return self._means.mean(self.g)

    def squared_error(self, target: Array | float) -> Array:
        return self._means.product(self.g - target, self.g - target)

    def curvature(self, directions: Array | None = None) -> Array:
        return self._curvature(directions, slice(None))

    def total_curvature(self, weights: Array) -> Array:
        return (weights * self.curvature()).sum()

    def log_ratios(self, others: Array) -> Array:
        raise ModelError(NEEDS_LIKELIHOOD)

    def joint_log_ratios(self, others: Array) -> Array:
        u, bend = stop_gradient((self.u.reshape(-1, self.u.shape[-1]), self.bend))
        at = jax.vmap(lambda x, u: self.joint(self.params, x, u, bend), (0, None))
        values = jax.vmap(at, (None, 0))(jnp.vstack([self.x, others]), u)
        return values[:, 1:] - values[:, :1]

    def squared_curvature(self) -> Array:
        half = len(self.u) // 2
        return self._curvature(None, slice(half)) * self._curvature(None, slice(half, None))

    def log_density(self) -> Array:
        """Draws that move with θ stretch the volume that they stand for. If they stand still, the
        terms that moving would add have a mean of zero, and serve as a control."""
        before, after = self.frames
        stretch = jnp.log(self.bend / stop_gradient(self.bend)).sum() + before.log_stretch(after)
        control = self.control if self.motion == Motion.CONTROLS else 0
        return self.log_joint.mean() + before.entropy + stretch + control

    def _curvature(self, directions: Array | None, chains: slice) -> Array:
        means = CrossChainMeans(self.log_joint[chains], self.order)

        def along(vectors: Array) -> Array:
            return vectors if directions is None else times(vectors, directions.T)

        at = partial(self._joint_curvature, directions)
        if self.joint.uniform_curvature:
            direct = at(self.centre)
        else:
            direct = means.mean(jax.vmap(jax.vmap(at))(self.u[chains]))
        gradient = along(self.x_gradient[chains])
        if not self.motion:
            return direct + means.covariance(gradient, gradient)
        p, squares = along(self.drift.carry(self.epsilon[chains])), self.drift.squares
        if directions is not None:
            times_drift = jax.vjp(self.drift.carry, self.epsilon[0, 0])[1]
            squares = (jax.vmap(times_drift)(directions)[0] ** 2).sum(1)
        spread = means.covariance(p, along(self.g[chains])) + means.covariance(
            gradient - p, gradient
        )
        return direct + squares + spread


class PairedMarginal(SampledMarginal):
    """The same for a joint that is a sum of terms in one latent and one entry of y = Ax + b each.

    The marginal is then a product over y. So its derivatives are taken in y, where the drift is
    diagonal and different entries have no covariance, and are lifted to x at the end.
    """

    def __init__(
        self, split: Split, joint: Joint, params: Params, x: Array, *rest: Draws | Array | int
    ) -> None:
        self._split, self._paired, ones = split, split.paired, jnp.ones(joint.size)
        self._mixed = split.mix(joint.inputs(params, x, ones, ones))
        super().__init__(joint, params, x, *rest)

    @property
    def _point(self) -> Array:
        return self._mixed.y

    def _log_joint(self, x: Array, u: Array) -> Array:
        inputs = self.joint.inputs(self.params, self.x, self._stretched(u), self.bend)
        return self._split.log_joint(inputs, x)

    def _joint_curvature(self, directions: Array | None, u: Array) -> Array:
        return diagonal_hessian(lambda y: self._log_joint(y, u), self._mixed.y)

    def score(self) -> Array:
        return self._mixed.gradient(super().score())

    def squared_error(self, target: Array | float) -> Array:
        errors = jax.vmap(self._mixed.gradient)(self._means.by_chain(self.g))
        errors -= self._means.by_chain(jnp.ones_like(self.g[..., :1])) * target
        return self._means.across(errors, errors)

    def _curvature(self, directions: Array | None, chains: slice) -> Array:
        return self._mixed.curvature(super()._curvature(None, chains), directions)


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
    if joint.separable and (split := joint.split) and split.paired is not None:
        return PairedMarginal(split, joint, params, x, draws, bend, motion, order)
    return SampledMarginal(joint, params, x, draws, bend, motion, order)
