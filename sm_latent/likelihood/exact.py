"""Normalisers that JAX can differentiate: a family's closed form, and a sum over nodes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from sm_latent._jax import Program, compiled, evaluate, stage
from sm_latent._numbers import as_float
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.likelihood.hessian import by_secants
from sm_latent.likelihood.nodes import Nodes, place_nodes
from sm_latent.likelihood.normaliser import IMPROPER, Normaliser, Pool, Slopes
from sm_latent.model import Joint

BATCH_NUMBERS = 1 << 23
_ERROR = 0.1  # The mean error of log Z that is allowed, in units of 1 / √rows,
_WORST = 0.05  # and the largest at any covariates, in nats.
_NEGLIGIBLE = 30  # A node this many nats below the heaviest is dropped, with its overflows.


@dataclass(frozen=True)
class _Exact(Normaliser):
    bound: BoundModel

    def hessians(
        self, theta: np.ndarray, rows: Row, basis: np.ndarray, key: np.ndarray, sampled: Any
    ) -> list[np.ndarray]:
        def gradient(theta: np.ndarray) -> np.ndarray:
            return self.slopes(theta, rows, 1, Pool.empty(), key).slopes.mean(0)

        if sampled is not None:
            return [by_secants(gradient, theta, basis)] * 2
        return [self._products(theta, rows, basis.T) @ basis]

    @abstractmethod
    def _products(self, theta: np.ndarray, rows: Row, vectors: np.ndarray) -> np.ndarray:
        """The Hessian of the mean log Z, times each row of `vectors`."""


class ClosedForm(_Exact):
    name = "a closed form"

    def slopes(
        self, theta: np.ndarray, rows: Row, visits: int, pool: Pool, key: np.ndarray
    ) -> Slopes:
        value, slopes = self._first.run(as_float(theta))
        if not np.isfinite(value):
            return Slopes.blocked(theta, IMPROPER)
        return Slopes(slopes[None].astype(float), float(value))

    def _products(self, theta: np.ndarray, rows: Row, vectors: np.ndarray) -> np.ndarray:
        return evaluate(partial(_products, self._log_z), *as_float((theta, vectors)))

    def _log_z(self, theta: Array) -> Any:
        assert self.bound.description.log_normaliser
        return self.bound.description.log_normaliser(self.bound.space.constrain(theta))

    @cached_property
    def _first(self) -> Program:
        return stage(jax.value_and_grad(self._log_z), as_float(self.bound.floor))


class Summed(_Exact):
    """For a joint of so few dimensions that `place_nodes` covers it."""

    name = "quadrature or a sum"

    def slopes(
        self, theta: np.ndarray, rows: Row, visits: int, pool: Pool, key: np.ndarray
    ) -> Slopes:
        distinct, groups = _distinct(rows)
        parts = []
        for places, nodes, inputs in self._batches(distinct, theta):
            slopes, log_values, covariances = (np.asarray(one, float) for one in _slopes(*inputs))
            shares, x = softmax(log_values, 1), nodes.x[..., 0]
            mean = (shares * x).sum(1)
            spread = np.sqrt((shares * (x - mean[:, None]) ** 2).sum(1))
            own = slopes, *nodes.integrate(log_values), covariances, mean, spread
            parts.append([one[: len(places)] for one in own])
        slopes, log_z, errors, covariances, mean, spread = (
            np.concatenate(one)[groups] for one in zip(*parts, strict=True)
        )
        if not resolved(errors, len(rows.x)):
            return Slopes.blocked(theta, "quadrature does not resolve the density there")
        residuals = (rows.x[:, :1] - mean[:, None]) / spread[:, None]
        rates = np.where(np.isfinite(residuals), covariances / spread[:, None], 0)
        return Slopes(
            slopes,
            log_z,
            residuals=np.where(rates.any(1, keepdims=True), residuals, 0),
            rates=rates,
        )

    def _products(self, theta: np.ndarray, rows: Row, vectors: np.ndarray) -> np.ndarray:
        distinct, groups = _distinct(rows)
        shares, total = np.bincount(groups) / len(groups), np.zeros(vectors.shape)
        for places, nodes, inputs in self._batches(distinct, theta):
            weights = np.pad(shares[places], (0, len(nodes.x) - len(places)))
            total += _hessian_products(*inputs, *as_float((weights, vectors)))
        return total

    def _batches(self, rows: Row, theta: np.ndarray) -> Iterator[tuple[np.ndarray, Nodes, tuple]]:
        """Places among `rows`, their nodes after padding, and the arguments of compiled code."""
        bound, count = self.bound, len(rows.x)
        joint, one = bound.joint(), place_nodes(bound, rows.x[:1])
        assert one
        size = int(np.clip(BATCH_NUMBERS // (joint.cost * one.x.shape[1]), 1, count))
        for places in np.array_split(np.arange(count), -(-count // size)):
            padded = np.resize(places, size)
            nodes = place_nodes(bound, rows.x[padded])
            assert nodes
            arrays = as_float((theta, Row(nodes.x, rows.c[padded]), nodes.log_volumes))
            yield places, nodes, (joint, bound.space.constrain, *arrays)


def resolved(errors: np.ndarray, rows: int) -> bool:
    """Whether these errors of quadrature are too small to matter to a fit of so many rows."""
    return bool(errors.mean() < _ERROR / np.sqrt(rows) and errors.max() < _WORST)


def _distinct(rows: Row) -> tuple[Row, np.ndarray]:
    """A row for each distinct value of the covariates, and each row's place among them."""
    if not rows.c.size:
        return Row(rows.x[:1], rows.c[:1]), np.zeros(1, int)
    as_bytes = np.ascontiguousarray(rows.c).view(f"V{rows.c[0].nbytes}")[:, 0]
    _, first, groups = np.unique(as_bytes, return_index=True, return_inverse=True)
    return Row(rows.x[first], rows.c[first]), groups


def _log_sum(
    joint: Joint, constrain: Program, theta: Array, nodes: Row, log_volumes: Array
) -> tuple[Array, Array]:
    """log Z at one value of the covariates, and each node's term of it."""

    def terms(theta: Array, x: Array) -> Array:
        at = jax.vmap(joint.given(nodes.c), (None, 0, 0, None))
        x, u = jnp.split(x, [x.shape[1] - joint.size], 1)
        return at(constrain(theta), x, u, jnp.ones(joint.size)) + log_volumes

    return log_sum_over(terms, theta, nodes.x)


def log_sum_over(
    terms: Callable[[Any, Array], Array], inputs: Any, nodes: Array
) -> tuple[Array, Array]:
    """log Σ exp(terms), with derivatives in `inputs` that no far node spoils, and the terms."""
    values = terms(jax.lax.stop_gradient(inputs), nodes)
    values = jnp.where(jnp.isfinite(values), values, -jnp.inf)
    kept = values > values.max() - _NEGLIGIBLE
    safe = jnp.where(kept[:, None], nodes, nodes[values.argmax()])
    return jax.nn.logsumexp(jnp.where(kept, terms(inputs, safe), -jnp.inf)), values


@compiled
def _slopes(joint: Joint, constrain: Program, theta: Array, nodes: Row, log_volumes: Array) -> Any:
    """∂θ log Z, the nodes' terms, and the covariance of g with the first column under the model."""

    def of_row(nodes: Row, log_volumes: Array) -> tuple[Array, ...]:
        slopes = partial(jax.grad(partial(_log_sum, joint, constrain), has_aux=True), theta, nodes)
        # Tilting the nodes' weights by the column moves the mean of g by that covariance.
        (found, terms), (covariance, _) = jax.jvp(slopes, (log_volumes,), (nodes.x[:, 0],))
        return found, terms, covariance

    return jax.vmap(of_row)(nodes, log_volumes)


@compiled
def _hessian_products(
    joint: Joint,
    constrain: Program,
    theta: Array,
    nodes: Row,
    log_volumes: Array,
    weights: Array,
    vectors: Array,
) -> Array:
    def mean(theta: Array) -> Array:
        each = jax.vmap(partial(_log_sum, joint, constrain, theta))
        return weights @ each(nodes, log_volumes)[0]

    return _products(mean, theta, vectors)


def _products(function: Callable[[Array], Array], theta: Array, vectors: Array) -> Array:
    """The Hessian times each row of `vectors`, one at a time to save memory."""
    return jax.lax.map(lambda v: jax.jvp(jax.grad(function), (theta,), (v,))[1], vectors)
