"""Markov transitions for one chain. `chains.py` vectorises, whitens and tunes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from sm_latent._numbers import normals
from sm_latent.errors import require_count
from sm_latent.posterior.hmc import Point, trajectory

LogDensity = Callable[[Array], Array]
_DIVERGENCE = 1000.0  # The energy error that NumPyro and Stan call a divergence.


class Transition(NamedTuple):
    """Where a chain went, the probability with which it accepted, and whether it diverged."""

    position: Array
    acceptance: Array
    diverging: Array


@dataclass(frozen=True)
class Engine(ABC):
    """The base of all engines. To add one, subclass it and write `transition`.

    Args:
        chains: The number for each row.
        draws: The number that each chain gives at a gradient step.
        frame: False keeps the latents' coordinates still while differentiating: the same answer,
            with more noise.

    >>> class RandomWalk(Engine):
    ...     def transition(self, key, log_density, position, step_size):
    ...         noise, coin = jax.random.split(key)
    ...         proposal = position + step_size * jax.random.normal(noise, position.shape)
    ...         chance = jnp.exp(jnp.minimum(log_density(proposal) - log_density(position), 0))
    ...         moved = jax.random.uniform(coin) < chance
    ...         return Transition(jnp.where(moved, proposal, position), chance, jnp.array(False))
    """

    chains: int = 4
    draws: int = 2
    frame: bool = True

    # The step size is tuned towards this mean acceptance.
    target_acceptance = 0.85

    def __post_init__(self) -> None:
        require_count("chains", self.chains)
        require_count("draws", self.draws)

    @abstractmethod
    def transition(
        self, key: Array, log_density: LogDensity, position: Array, step_size: Array
    ) -> Transition:
        """One step that leaves `log_density` invariant. It is close to a standard normal."""


@dataclass(frozen=True)
class HMC(Engine):
    """Hamiltonian Monte Carlo of fixed length: the default for two or more continuous latents.

    Args:
        steps: The leapfrog steps in a path. By default, enough for a quarter of an orbit of the
            whitened posterior, which gives an independent draw if that is Gaussian.
    """

    steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None:
            require_count("steps", self.steps)

    def transition(
        self, key: Array, log_density: LogDensity, position: Array, step_size: Array
    ) -> Transition:
        steps = self.steps or jnp.ceil(jnp.pi / 2 / step_size).clip(1, 32).astype(int)
        if self.steps is None:
            step_size = jnp.minimum(step_size, jnp.pi / 2 / steps)
        noise = normals(key, len(position) + 2)

        def evaluate(position: Array) -> Point:
            return Point(position, *jax.value_and_grad(log_density)(position))

        end, error = trajectory(evaluate, evaluate(position), noise[2:], step_size, steps)
        accepted = error < (noise[:2] ** 2).sum() / 2  # The right side is exponential.
        position = jnp.where(accepted, end.position, position)
        return Transition(position, jnp.exp(-jnp.maximum(error, 0)), error > _DIVERGENCE)


@dataclass(frozen=True)
class NUTS(Engine):
    """NumPyro's No-U-Turn sampler, for posteriors whose best path length varies.

    A batch waits for its deepest tree, so it is slower.

    Args:
        max_tree_depth: A path has at most 2 to this power of steps.
    """

    max_tree_depth: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_tree_depth", self.max_tree_depth)

    def transition(
        self, key: Array, log_density: LogDensity, position: Array, step_size: Array
    ) -> Transition:
        first, second = jax.random.split(key)
        momentum = jax.random.normal(first, position.shape)
        initialise, leapfrog = velocity_verlet(lambda z: -log_density(z), euclidean_kinetic_energy)
        start, ones = initialise(position, momentum), jnp.ones_like(position)
        limits = _DIVERGENCE, self.max_tree_depth
        tree = build_tree(
            leapfrog, euclidean_kinetic_energy, start, ones, step_size, second, *limits
        )
        return Transition(
            tree.z_proposal, tree.sum_accept_probs / tree.num_proposals, tree.diverging
        )


@dataclass(frozen=True)
class Enumerate(HMC):
    """Exact sums over discrete latents: the default for a model that has them.

    Binary units that are independent given x cost time linear in their number. Other discrete
    latents may have 4,096 joint states. Continuous latents beside them are drawn as by `HMC`.
    """


@dataclass(frozen=True)
class Quadrature(HMC):
    """Nodes in place of draws, for one or two continuous latents. It is the default for one.

    The nodes are placed on each row's own modes, and their error is measured. So the fit has no
    Monte Carlo noise. Where that error stays too large, `HMC` takes over with these arguments, as
    it does for a row whose missing cells make more than two unknowns in all.
    """


@dataclass(frozen=True)
class Orthant(HMC):
    """The default for a Gaussian joint with many latents, which may be cut off at zero.

    Its likelihood takes weighted points in place of chains. Every other objective gets `HMC`.
    """
