"""The whole joint in unconstrained coordinates that adapt to where its mass lies.

A position holds the continuous latents and then the columns. The coordinates owe nothing to the
data, which may be far from the model or absent.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import as_float, static
from sm_latent.frontends import BoundModel
from sm_latent.geometry import Columns, wrap
from sm_latent.geometry.base import log1p_exp, resolution
from sm_latent.model import Joint, Params

_BENDS = np.array([0.25, 0.5, 1, 2, 4, 16, 256])  # In units of the median distance to the end.
_LOG_TINY = -30  # Below this, softplus is the exponential function to double precision.
_SHEAR_GAIN = 0.8  # A shear must leave at most this share of a coordinate's residual variance.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chart:
    """The log joint at positions v, which stand for u = v + gaps(v) · `shear`.

    A `bent` coordinate is the gap bend · softplus(v / bend) from the end of a half-line. The shear
    keeps volumes, and straightens the narrow ridge along which columns follow positive latents.
    """

    joint: Joint
    params: Params
    columns: Columns
    bend: np.ndarray
    shear: np.ndarray
    kinds: tuple[str, ...] = static()

    @classmethod
    def of(cls, bound: BoundModel, params: Params, c: Any) -> "Chart":
        joint, columns = bound.joint().given(c), bound.columns
        tests = [np.array(joint.periodic, bool), np.array(joint.bent, bool)]
        kinds = np.append(np.select(tests, ["periodic", "bent"], "real"), columns.coordinates)
        bend = np.append(np.ones(joint.size), columns.reach)
        shear = np.zeros(((kinds == "bent").sum(), len(kinds)))
        params, bend, shear = as_float((params, bend, shear))
        return cls(joint, params, columns, bend, shear, tuple(kinds.tolist()))

    def where(self, *kinds: str) -> np.ndarray:
        return np.isin(self.kinds, kinds)

    def __call__(self, position: Array) -> Array:
        size, u = self.joint.size, self._unshear(position, jnp)
        x, log_jacobian = self.columns.constrain(u[:, size:], self.bend[size:])
        joint: Any = jax.vmap(self.joint, (None, 0, 0, None))
        return joint(self.params, x, u[:, :size], self.bend[:size]) + log_jacobian.sum(1)

    def rows(self, position: np.ndarray) -> np.ndarray:
        """The columns' values, in the model's units and double precision."""
        size, u = self.joint.size, self._unshear(position.astype(float), np)
        return self.columns.constrain(u[:, size:], self.bend[size:], xp=np)[0]

    def natural(self, position: np.ndarray) -> np.ndarray:
        """Coordinates that do not depend on the bend or the shear: u, with the log of each gap."""
        u, bent = self._unshear(position.astype(float), np), self.where("bent")
        ratio = u[:, bent] / self.bend[bent]
        u[:, bent] = np.log(self.bend[bent] * np.logaddexp(ratio.clip(min=_LOG_TINY), 0))
        u[:, bent] += np.minimum(ratio - _LOG_TINY, 0)
        return np.where(self.where("periodic"), wrap(u), u)

    def position(self, natural: np.ndarray) -> np.ndarray:
        """The inverse of `natural`."""
        u, bent = natural.copy(), self.where("bent")
        u[:, bent] = self.bend[bent] * _straighten(natural[:, bent] - np.log(self.bend[bent]))[0]
        return u - np.exp(natural[:, bent]) @ self.shear

    def log_jacobian(self, natural: np.ndarray) -> np.ndarray:
        """log |d gaps / dv|, the only part of the log joint that changes with the chart."""
        bent = self.where("bent")
        return _straighten(natural[:, bent] - np.log(self.bend[bent]))[1].sum(1)

    def refit(self, natural: np.ndarray, weights: np.ndarray) -> "Chart":
        """The chart in which a weighted population looks most nearly Gaussian."""
        bent, straight = self.where("bent"), self.where("real")
        if not bent.any():
            return self
        log_gaps, bend = natural[:, bent], self.bend.astype(float)
        bends = _BENDS[:, None] * np.exp(np.median(log_gaps, axis=0).clip(-40, 40))
        scaled, log_jacobians = _straighten(log_gaps[:512, None] - np.log(bends))
        misfit = np.log(bends * scaled.std(0) + 1e-300) + log_jacobians.mean(0)
        bend[bent] = np.take_along_axis(bends, misfit.argmin(0)[None], 0)[0]

        shear = np.zeros(self.shear.shape)
        if straight.any() and 4 * bent.sum() < len(natural):
            v = _straighten(log_gaps - np.log(bend[bent]))[0]
            linear = _regress(v, natural[:, straight], weights)[1]
            slopes, curved = _regress(
                np.hstack([np.exp(log_gaps), v]), natural[:, straight], weights
            )
            shear[:, straight] = slopes[: bent.sum()] * (curved < _SHEAR_GAIN * linear)
        return replace(self, bend=as_float(bend), shear=as_float(shear))

    def at_boundary(self, position: np.ndarray) -> np.ndarray:
        """Which coordinates are so near a boundary that rounding hides the distance to it."""
        latents, columns = np.split(self.natural(position), [self.joint.size], 1)
        underflows = np.array(self.joint.bent, bool) & (latents < np.log(resolution(0)))
        return np.hstack([underflows, self.columns.unresolved(columns)])

    def _unshear(self, v: Any, xp: Any) -> Any:
        bent = np.flatnonzero(self.where("bent"))
        if not len(bent):
            return v
        return v + (self.bend[bent] * log1p_exp(v[:, bent] / self.bend[bent], xp)) @ self.shear


def _straighten(log_gap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The v at which log softplus(v) is `log_gap`, and the log derivative of softplus there."""
    gap = np.exp(log_gap.clip(_LOG_TINY, 300))
    log_jacobian = np.log(-np.expm1(-gap)) + np.minimum(log_gap - _LOG_TINY, 0)
    return gap + log_jacobian, log_jacobian


def _regress(
    inputs: np.ndarray, outputs: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Weighted least squares: the slopes, and each output's mean squared residual."""
    inputs, outputs = (
        np.sqrt(weights)[:, None] * (a - np.average(a, 0, weights)) for a in (inputs, outputs)
    )
    norms = np.linalg.norm(inputs, axis=0) + 1e-300
    inputs = inputs / norms
    slopes = np.linalg.solve(inputs.T @ inputs + 1e-12 * np.eye(len(norms)), inputs.T @ outputs)
    return slopes / norms[:, None], ((outputs - inputs @ slopes) ** 2).mean(0)
