"""The likelihood's log Z and its derivatives, where a closed form or a rule gives them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Program, compiled, evaluate, stage
from sm_latent._numbers import as_float
from sm_latent.estimating.problem import Linear
from sm_latent.frontends import BoundModel
from sm_latent.integrals import Integrand, Integrands, Nodes, Status, in_batches, integrate, shapes
from sm_latent.integrals.integrand import batch_size, take
from sm_latent.integrals.integrator import RULE_ERROR, Placement
from sm_latent.integrals.orthant import log_mass

if TYPE_CHECKING:
    from sm_latent.estimating.sweep import Sweep

IMPROPER = "the density has no finite normaliser there"
_UNRESOLVED = "quadrature does not resolve the density there"
_ERROR = 0.1  # The bound on the error of log Z that is allowed, in units of 1 / √rows.
_POINTS = 1 << 13, 1 << 16  # The fewest and the most for a Gaussian's orthant.


class Pool(NamedTuple):
    """Rows drawn from the model at `theta`, with the axes (copies, covariate rows, columns).

    A rule keeps only the `theta` at which its nodes were placed.
    """

    theta: np.ndarray
    x: np.ndarray
    log_density: np.ndarray
    information: np.ndarray  # The covariance of g among them.

    @classmethod
    def empty(cls) -> "Pool":
        return cls(*np.zeros((4, 0)))


class Measured(NamedTuple):
    """log Z about one θ, for each row of the table or once for all."""

    linear: Linear
    noise: Any = 0.0  # The Monte Carlo covariance of the sum of its slopes, times their shares.
    pool: Pool = Pool.empty()


class Blocked(ArithmeticError):
    """The normaliser cannot be measured at some θ. The message ends the sentence "…, as"."""


@dataclass(frozen=True)
class Normaliser(ABC):
    """At the covariates `c` of a table's rows, which have these `shares`.

    The whole table stands for `total` rows, over all processes.
    """

    bound: BoundModel
    c: np.ndarray
    shares: np.ndarray
    total: int

    name = ""  # As in "the normaliser comes from …".
    moments = 0  # The columns whose means and deviations it gives too.

    @abstractmethod
    def measure(
        self, sweep: "Sweep", theta: np.ndarray, visits: int, pool: Pool, key: np.ndarray
    ) -> Measured:
        """With a variance that falls as 1 / `visits`. An earlier `pool` may save new draws."""

    def products(self, theta: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """The Hessian of Σ share · log Z times each row of `vectors`, or 0 if it is sampled."""
        return 0 * vectors


class ClosedForm(Normaliser):
    name = "a closed form"

    def measure(self, sweep: "Sweep", theta: np.ndarray, *_: Any) -> Measured:
        value, slopes = self._first.run(as_float(theta))
        if not np.isfinite(value):
            raise Blocked(IMPROPER)
        return Measured(Linear(value[None, None], slopes[None, None], np.zeros((1, 0))))

    def products(self, theta: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        found = evaluate(partial(_products, self._log_z), *as_float((theta, vectors)))
        return self.shares.sum() * found

    @cached_property
    def _log_z(self) -> Callable[[Array], Array]:
        formula, constrain = self.bound.description.log_normaliser, self.bound.space.constrain
        return lambda theta: formula(constrain(theta))  # type: ignore[misc]

    @cached_property
    def _first(self) -> Program:
        return stage(jax.value_and_grad(self._log_z), as_float(self.bound.floor))


@dataclass(frozen=True)
class Gaussian(ClosedForm):
    """From fixed points in the orthant. They outnumber the rows, so they add little error."""

    level: int  # Of the rows' own points. These grow too, half as fast.

    name = "weighted points"

    @cached_property
    def _log_z(self) -> Callable[[Array], Array]:
        bound, empty = self.bound.remainder, self.bound.empty(self.c[:1])
        integrand = Integrand.of(bound, shapes(bound, empty.x, True)[0][0])
        chart = take(Integrands.of(bound, integrand, {}, empty).chart, 0)
        count = int(np.clip(1 << self.total.bit_length(), *_POINTS)) << self.level // 2
        return lambda theta: log_mass(integrand, bound.space.constrain(theta), chart, count)


@dataclass(frozen=True)
class Summed(Normaliser):
    """The integrator's sums and rules, on what is left of an empty row.

    Nodes stay where they were placed, at the pool's θ, until their mean error is twice the
    tolerance. That spares the search for modes, and keeps log Z smooth in θ even at a step in x.
    """

    _placed: dict[bytes, list[Placement]] = field(default_factory=dict)  # The last few.

    name, moments = "quadrature or a sum", 1

    def measure(
        self, sweep: "Sweep", theta: np.ndarray, visits: int, pool: Pool, key: np.ndarray
    ) -> Measured:
        if pool.theta.size:
            with suppress(Blocked):
                return Measured(self._linear(theta, pool.theta), pool=pool)
        return Measured(self._linear(theta, theta), pool=pool._replace(theta=theta))

    def _linear(self, theta: np.ndarray, anchor: np.ndarray) -> Linear:
        distinct, groups = self._distinct
        found = Linear(*(np.empty((len(distinct), *one)) for one in [(2,), (2, len(theta)), (1,)]))
        for places, size, inputs, nodes in self._nodes(theta, anchor):
            own = in_batches(partial(_linear, *inputs), size, nodes)
            for whole, part in zip(found, own, strict=True):
                whole[places] = part
        return Linear(*(part[groups] for part in found))

    def products(self, theta: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        shares = np.bincount(np.resize(self._distinct[1], len(self.shares)), self.shares)
        total = 0 * vectors
        for places, size, inputs, nodes in self._nodes(theta, theta):
            for start in range(0, len(places), size):
                own = np.resize(np.arange(start, len(places)), size)
                weights = shares[places[own]] * (np.arange(size) < len(places) - start)
                total += _hessian_products(*inputs, take(nodes, own), *as_float((weights, vectors)))
        return total

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """Each distinct value of the covariates, and each row's place among them."""
        if not self.c.size:
            return self.c[:1], np.zeros(1, int)
        return np.unique(self.c, axis=0, return_inverse=True)

    @cached_property
    def _tolerance(self) -> float:
        """At a kink that moves with θ, the gradient errs by about the root of the error of log Z.

        That averages out over the distinct covariates, as each has its nodes shifted at random.
        """
        kinked, share = self.bound.along("theta").anywhere, len(self._distinct[0]) / self.total
        return min(_ERROR / self.total**0.5, RULE_ERROR, _ERROR**2 * share if kinked else 1)

    def _placements(self, theta: np.ndarray) -> list[Placement]:
        if (key := theta.tobytes()) not in self._placed:
            rows, found = self.bound.empty(self._distinct[0]), list[Placement]()
            settings = self.bound.space.params(theta), rows, 0, self._tolerance
            for one in integrate(self.bound.remainder, *settings, annealed=False):
                if (one.status == Status.INFINITE).any():
                    raise Blocked(IMPROPER)
                found.append(Placement.of(one).shifted(np.random.default_rng(len(found))))
            if sum(len(one.places) for one in found) < len(rows.c):
                raise Blocked(_UNRESOLVED)
            for old in list(self._placed)[:-1]:
                del self._placed[old]
            self._placed[key] = found
        return self._placed[key]

    def _nodes(
        self, theta: np.ndarray, anchor: np.ndarray
    ) -> Iterator[tuple[np.ndarray, int, tuple, Nodes]]:
        """Places among those values, a size for their batches, what they share, and their nodes."""
        params, most = self.bound.space.params(theta), 2 ** len(self._distinct[0]).bit_length() - 1
        for placement in self._placements(anchor):
            found, integrand = placement.at(params), placement.rows.integrand
            worn = theta is not anchor and found.errors.mean() > 2 * self._tolerance
            if worn or found.status.any():
                raise Blocked(_UNRESOLVED)
            size = batch_size(integrand.cost * found.points.shape[1], most)
            inputs = integrand, self.bound.space.constrain, as_float(theta)
            nodes = Nodes(found.rows.chart, found.points, found.log_volumes)
            yield found.places, size, inputs, nodes


@compiled
def _linear(integrand: Integrand, constrain: Program, theta: Array, nodes: Nodes) -> Linear:
    def moments(theta: Array, nodes: Nodes) -> tuple[Array, tuple[Array, Array]]:
        """log Z and the first column's mean, which is NaN if that column has been peeled."""
        at = partial(integrand.terms, constrain(theta), nodes.chart)
        terms, x, _ = jax.vmap(at)(nodes.points)
        terms, first = (terms + nodes.log_volumes[:, None]).ravel(), x[..., 0].ravel()
        shares = jax.nn.softmax(terms)
        mean = shares @ jnp.nan_to_num(first)
        both = jnp.stack([jax.nn.logsumexp(terms), mean])
        return both, (both, jnp.sqrt(shares @ (first - mean) ** 2)[None])

    each = jax.vmap(jax.jacrev(moments, has_aux=True), (None, 0))
    gradients, (values, deviations) = each(theta, nodes)
    return Linear(values, gradients, deviations)


@compiled
def _hessian_products(
    integrand: Integrand,
    constrain: Program,
    theta: Array,
    nodes: Nodes,
    weights: Array,
    vectors: Array,
) -> Array:
    def mean(theta: Array) -> Array:
        return weights @ jax.vmap(partial(integrand.log_mass, constrain(theta)))(nodes)

    return _products(mean, theta, vectors)


def _products(function: Callable[[Array], Array], theta: Array, vectors: Array) -> Array:
    """The Hessian times each row of `vectors`, one at a time to save memory."""
    return jax.lax.map(lambda v: jax.jvp(jax.grad(function), (theta,), (v,))[1], vectors)
