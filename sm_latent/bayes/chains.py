"""NumPyro's NUTS on a `Target`, in blocks of transitions that all share one compiled program.

θ is whitened, by a metric that takes both the draws and their gradients into account (as nutpie's
does). That is exact for a Gaussian before the chains have mixed, so a short
warm-up will do. The latents are nearly standard normal as they are.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from sm_latent._jax import compiled
from sm_latent.bayes.target import Target
from sm_latent.estimating.devices import Devices

BLOCK = 25
_ACCEPTANCE = 0.85
_SETTLING = 4  # The age of the last block that adapts the step size, which then moves only gently.
_DEPTHS = 6, 10  # Of a tree: while the metric is still poor, and after that.
_NEAR = 1e-9  # The first metric comes from points this close, as a share of their `reach`.
_ROUNDING, _TINY = 1e-12, 1e-40  # The least shrinkage, and the least deviation.
_SHRINKAGE = 0.1  # Of a new metric towards the last, times entries of θ over draws.


class Draws(NamedTuple):
    """With the axes (chain, draw, …). The `gradient` is in the whitened θ."""

    theta: Any
    gradient: Any
    statistics: dict[str, Any]


class Chains:
    """So many chains, which start near θ. A change of an entry by its `reach` is very large."""

    def __init__(
        self,
        target: Target,
        theta: np.ndarray,
        reach: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self._rng, self._devices, size = rng, Devices(), len(theta)
        self.theta, self.root = np.tile(theta, (count, 1)), np.diag(_NEAR * reach)
        self.aim_at(target)
        self.step_size = (size + self._epsilon.shape[1]) ** -0.25 / 2
        white = rng.normal(size=(2 * size + 2, size))
        slopes = [self.evaluate(theta + one)[1] for one in white @ self.root] - _NEAR**2 * white
        self.whiten(white @ self.root, slopes, _ROUNDING)

    def aim_at(self, target: Target) -> None:
        self._target = jax.device_put(target)
        self._epsilon = self._rng.normal(size=(len(self.theta), sum(target.sizes)))

    def evaluate(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The log posterior and its whitened gradient, with any latents at their centres."""
        position = np.zeros(len(theta) + self._epsilon.shape[1])
        energy, gradient = _evaluate(self._target, theta, self.root, position)
        return -float(energy), -np.asarray(gradient)[: len(theta)]

    def whiten(
        self, thetas: np.ndarray, slopes: np.ndarray, shrinkage: float = _SHRINKAGE
    ) -> float:
        """Adapt the metric. Returns the largest factor by which a width has changed."""
        white = np.linalg.solve(self.root, (thetas - thetas[0]).T).T
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
        scales = np.sqrt((white.std(0) + _TINY) / (slopes.std(0) + _TINY))
        spread, steepness = (
            np.atleast_2d(np.cov(one.T)) for one in (white / scales, slopes * scales)
        )
        ridge = np.diag(np.diag(spread + steepness) * shrinkage * len(scales) / len(thetas) + _TINY)
        # The geometric mean of the draws' covariance and the inverse of the gradients'.
        half = np.linalg.cholesky(spread + ridge)
        turns, values, _ = np.linalg.svd(half.T @ np.linalg.cholesky(steepness + ridge))
        change = scales[:, None] * half @ turns / np.sqrt(values)
        self.root = self.root @ change
        return np.exp(np.abs(np.log(np.linalg.svdvals(change))).max())

    def settle(self) -> None:
        """Find the step size for the present metric and target."""
        self.advance(0)
        self.advance(_SETTLING)

    def advance(self, age: float = np.inf, shallow: bool = False) -> Draws:
        """A block of each chain. The step size adapts, ever less with its `age` in blocks."""
        rates = 2 / np.sqrt(4 + BLOCK * age + np.arange(BLOCK))
        keys = self._rng.integers(2**32, size=(len(self.theta), 2), dtype=np.uint32)

        def one(chain: int) -> Any:
            position = np.append(0 * self.theta[chain], self._epsilon[chain])
            given = self._target, self.theta[chain], self.root
            start = ParamInfo(position, *_evaluate(*given, position))
            settings = np.float64(self.step_size), rates, np.bool_(shallow), keys[chain]
            return jax.device_get(_block(*given, start, *settings))

        tasks: list = [partial(one, chain) for chain in range(len(self.theta))]
        found = self._devices.side_by_side(tasks, id(self._target))
        self._epsilon, draws = jax.tree.map(lambda *each: np.stack(each), *found)
        self.theta = draws.theta[:, -1]
        self.step_size = np.exp(np.log(draws.statistics["step_size"][:, BLOCK // 2 :]).mean())
        return draws


def _energy(target: Target, centre: Array, root: Array, position: Array) -> Array:
    white, epsilon = jnp.split(position, [len(centre)])
    value = target(centre + root @ white, epsilon)
    return jnp.where(jnp.isfinite(value), -value, jnp.inf)


_evaluate = compiled(jax.value_and_grad(_energy, 3))


@partial(compiled, effort=3)
def _block(
    target: Target,
    centre: Array,
    root: Array,
    start: ParamInfo,
    step_size: Array,
    rates: Array,
    shallow: Array,
    key: Array,
) -> tuple[Array, Draws]:
    """The last ε, and the draws. NumPyro adapts nothing, and its "warm-up" only picks the depth."""
    begin, transition = hmc(partial(_energy, target, centre, root), algo="NUTS")
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}
    state = begin(start, 1, step_size, max_tree_depth=_DEPTHS, rng_key=key, **fixed)

    def step(state: Any, rate: Array) -> tuple[Any, Draws]:
        state = transition(state._replace(i=1 - shallow.astype(int)))
        size, own = state.adapt_state.step_size, slice(len(centre))
        statistics = {
            "diverging": state.diverging,
            "energy": state.energy,
            "lp": -state.potential_energy,
            "acceptance_rate": state.accept_prob,
            "n_steps": state.num_steps,
            "step_size": size,
        }
        size *= jnp.exp(rate * (state.accept_prob - _ACCEPTANCE))
        state = state._replace(adapt_state=state.adapt_state._replace(step_size=size))
        return state, Draws(centre + root @ state.z[own], -state.z_grad[own], statistics)

    state, draws = jax.lax.scan(step, state, rates)
    return state.z[len(centre) :], draws
