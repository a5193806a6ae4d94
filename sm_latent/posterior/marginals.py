"""The derivatives of log p̃(x): exact where nothing is sampled, and unbiased from draws.

`docs/method.md` derives the formulas. ⟨f⟩ is the mean of f under z | x.
"""

from collections.abc import Callable
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from sm_latent.errors import ModelError
from sm_latent.model import Joint, Marginal, Params
from sm_latent.model.joint import second_derivative
from sm_latent.model.marginal import NEEDS_LIKELIHOOD
from sm_latent.posterior.chains import Draws
from sm_latent.posterior.frame import times
from sm_latent.posterior.motion import Motion, follow


def _curvatures(log_density: Callable[[Array], Array], x: Array, directions: Array | None) -> Array:
    """Second derivatives in x, along the axes or the given directions."""
    directions = jnp.eye(len(x), dtype=x.dtype) if directions is None else directions
    return jax.vmap(lambda v: second_derivative(log_density, x, v))(directions)


class ExactMarginal:
    """The marginal of a joint that has no continuous latents."""

    def __init__(self, joint: Joint, params: Params, x: Array) -> None:
        self.x, self._log_density = x, lambda x: joint(params, x, x[:0], x[:0])
        value, score = jax.value_and_grad(self._log_density)(x)
        self._score = score + 0 * stop_gradient(value)  # NaN where the density is zero.

    def score(self) -> Array:
        return self._score

    def squared_error(self, target: Array | float) -> Array:
        return (self._score - target) ** 2

    def curvature(self, directions: Array | None = None) -> Array:
        return _curvatures(self._log_density, self.x, directions)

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
        return (self._normaliser(1)[:, None] * self._by_chain(f)).mean(0)

    def product(self, f: Array, g: Array) -> Array:
        """⟨f⟩⟨g⟩."""
        pairs = self._normaliser(2) * (1 - np.eye(self.chains)) / (self.chains * (self.chains - 1))
        return (self._by_chain(f) * times(pairs, self._by_chain(g))).sum(0)

    def covariance(self, f: Array, g: Array) -> Array:
        return self.mean(f * g) - self.product(f, g)

    def _by_chain(self, f: Array) -> Array:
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
        frame = draws.frame
        # Each Newton step follows a Gaussian to one more derivative. A bent posterior is not one.
        for _ in range(bool(motion) * (1 if any(joint.bent) else order)):
            frame, self.drift = follow(
                self._derivatives, x, frame, draws.trusted, self.epsilon[0, 0]
            )
        self.u = moved = frame.position(self.epsilon)
        self.frames = draws.frame, frame
        if motion == Motion.CONTROLS:  # u stands still, so ε moves against the frame.
            self.u = stop_gradient(self.u)
            self.epsilon -= jax.vmap(frame.shrink)(moved - self.u)
        self.log_joint, (self.x_gradient, u_gradient) = jax.vmap(
            jax.vmap(partial(self._derivatives, x))
        )(self.u)
        self.g, self.control = self.x_gradient, (u_gradient * (moved - self.u)).sum(2).mean()
        if motion:
            self.g += times(frame.pull_back(u_gradient), self.drift)

    def _log_joint(self, x: Array, u: Array) -> Array:
        """ℓ, with u stretched along with the bend wherever that moves with θ."""
        return self.joint(self.params, x, u * (self.bend / stop_gradient(self.bend)), self.bend)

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

        def at(u: Array) -> Array:
            return _curvatures(lambda x: self._log_joint(x, u), self.x, directions)

        if self.joint.uniform_curvature:
            direct = at(self.centre)
        else:
            direct = means.mean(jax.vmap(jax.vmap(at))(self.u[chains]))
        gradient = along(self.x_gradient[chains])
        if not self.motion:
            return direct + means.covariance(gradient, gradient)
        drift = along(self.drift)
        p = times(self.epsilon[chains], drift)
        spread = means.covariance(p, along(self.g[chains])) + means.covariance(
            gradient - p, gradient
        )
        return direct + (drift**2).sum(0) + spread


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
    return SampledMarginal(joint, params, x, draws, bend, motion, order)
