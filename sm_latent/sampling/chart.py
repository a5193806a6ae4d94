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

from sm_latent._numbers import as_float, float_type, static
from sm_latent.data.columns import wrap
from sm_latent.frontends import BoundModel
from sm_latent.model import Joint, Params

_BENDS = np.array([0.25, 0.5, 1, 2, 4, 16, 256])  # In units of the median distance to the end.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chart:
    """The log joint at positions v, which stand for u = v + gaps(v) · `shear`.

    A `bent` coordinate is the gap bend · softplus(v / bend) from the end of a half-line. The shear
    keeps volumes, and straightens the narrow ridge along which columns follow positive latents.
    """

    joint: Joint
    params: Params
    anchor: np.ndarray  # Each column's lower end, or else its upper one, or else 0.
    extent: np.ndarray  # The length of an interval, or the direction of a half-line.
    bend: np.ndarray
    shear: np.ndarray
    kinds: tuple[str, ...] = static()

    @classmethod
    def of(cls, bound: BoundModel, params: Params) -> "Chart":
        joint, support = bound.joint(), bound.columns.support
        below, above = np.isfinite(support.lower), np.isfinite(support.upper)
        tests = [support.circular, below & above, below | above]
        kinds = np.append(
            np.select(
                [np.array(joint.periodic, bool), np.array(joint.bent, bool)],
                ["periodic", "bent"],
                "latent",
            ),
            np.select(tests, ["periodic", "interval", "bent"], "real"),
        )
        anchor = np.select([below, above], [support.lower, support.upper], 0.0)
        extent = np.select([below & above, above], [support.upper - support.lower, -1.0], 1.0)
        bend = np.append(np.ones(joint.size), bound.columns.reach)
        shear = np.zeros(((kinds == "bent").sum(), len(kinds)))
        return cls(joint, *as_float((params, anchor, extent, bend, shear)), tuple(kinds.tolist()))  # type: ignore[call-arg]

    def where(self, *kinds: str) -> np.ndarray:
        return np.isin(self.kinds, kinds)

    def __call__(self, position: Array) -> Array:
        size, u = self.joint.size, self._unshear(position, jnp)
        x, log_volume = self._columns(u[:, size:], jnp)
        joint: Any = jax.vmap(self.joint, (None, 0, 0, None))
        return joint(self.params, x, u[:, :size], self.bend[:size]) + log_volume

    def rows(self, position: np.ndarray) -> np.ndarray:
        """The columns' values, in the model's units and double precision."""
        return self._columns(self._unshear(position.astype(float), np)[:, self.joint.size :], np)[0]

    def natural(self, position: np.ndarray) -> np.ndarray:
        """Coordinates that do not depend on the bend or the shear: u, with the log of each gap."""
        u, bent = self._unshear(position.astype(float), np), self.where("bent")
        ratio = u[:, bent] / self.bend[bent]
        u[:, bent] = np.log(self.bend[bent] * np.logaddexp(ratio.clip(min=-30), 0))
        u[:, bent] += np.minimum(ratio + 30, 0)
        return np.where(self.where("periodic"), wrap(u), u)  # type: ignore[arg-type]

    def position(self, natural: np.ndarray) -> np.ndarray:
        """The inverse of `natural`."""
        u, bent = natural.copy(), self.where("bent")
        u[:, bent] = self.bend[bent] * _straighten(natural[:, bent] - np.log(self.bend[bent]))[0]
        return u - np.exp(natural[:, bent]) @ self.shear

    def free(self, x: np.ndarray) -> np.ndarray:
        """The natural coordinates of rows, which are not finite outside the support."""
        bent, interval = (self.where(kind)[self.joint.size :] for kind in ("bent", "interval"))
        share = (x - self.anchor) / self.extent
        with np.errstate(all="ignore"):
            return np.select([bent, interval], [np.log(share), np.log(share / (1 - share))], x)

    def log_slope(self, natural: np.ndarray) -> np.ndarray:
        """log |d gaps / dv|, the only part of the log joint that changes with the chart."""
        bent = self.where("bent")
        return _straighten(natural[:, bent] - np.log(self.bend[bent]))[1].sum(1)

    def refit(self, natural: np.ndarray, weights: np.ndarray) -> "Chart":
        """The chart in which a weighted population looks most nearly Gaussian."""
        bent, straight = self.where("bent"), self.where("latent", "real")
        if not bent.any():
            return self
        log_gaps, bend = natural[:, bent], self.bend.astype(float)
        bends = _BENDS[:, None] * np.exp(np.median(log_gaps, axis=0).clip(-40, 40))
        scaled, log_slopes = _straighten(log_gaps[:512, None] - np.log(bends))
        misfit = np.log(bends * scaled.std(0) + 1e-300) + log_slopes.mean(0)
        bend[bent] = np.take_along_axis(bends, misfit.argmin(0)[None], 0)[0]

        shear = np.zeros(self.shear.shape)
        if straight.any() and 4 * bent.sum() < len(natural):
            v = _straighten(log_gaps - np.log(bend[bent]))[0]
            linear = _regress(v, natural[:, straight], weights)[1]
            slopes, curved = _regress(
                np.hstack([np.exp(log_gaps), v]), natural[:, straight], weights
            )
            shear[:, straight] = slopes[: bent.sum()] * (curved < 0.8 * linear)
        return replace(self, bend=as_float(bend), shear=as_float(shear))

    def at_boundary(self, position: np.ndarray) -> np.ndarray:
        """Which coordinates are so near a boundary that rounding hides the distance to it."""
        size, natural, limits = self.joint.size, self.natural(position), np.finfo(float_type())
        anchor, extent = (
            np.append(np.zeros(size), self.anchor),
            np.append(np.ones(size), self.extent),
        )
        interval = self.where("interval")
        log_gap = np.where(interval, np.log(np.abs(extent)) - np.abs(natural), natural)
        end = anchor + extent * (interval & (natural > 0))
        hidden = np.maximum(8 * limits.eps * np.abs(end), 1e4 * limits.tiny)
        return self.where("bent", "interval") & (log_gap < np.log(hidden))

    def _unshear(self, v: Any, xp: Any) -> Any:
        bent = np.flatnonzero(self.where("bent"))
        if not len(bent):
            return v
        return v + (self.bend[bent] * xp.logaddexp(v[:, bent] / self.bend[bent], 0)) @ self.shear

    def _columns(self, u: Any, xp: Any) -> tuple[Any, Any]:
        columns = slice(self.joint.size, None)
        x, log_slope = u, xp.zeros_like(u)
        if (periodic := self.where("periodic")[columns]).any():
            x = xp.where(periodic, wrap(u), x)
        if (bent := self.where("bent")[columns]).any():
            ratio = u / self.bend[columns]
            gap = self.bend[columns] * xp.logaddexp(ratio, 0)
            x = xp.where(bent, self.anchor + self.extent * gap, x)
            log_slope = xp.where(bent, -xp.logaddexp(-ratio, 0), log_slope)
        if (interval := self.where("interval")[columns]).any():
            log_share = -xp.logaddexp(-u, 0)
            x = xp.where(interval, self.anchor + self.extent * xp.exp(log_share), x)
            log_slope = xp.where(
                interval, xp.log(xp.abs(self.extent)) + 2 * log_share - u, log_slope
            )
        return x, log_slope.sum(1)


def _straighten(log_gap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The v at which log softplus(v) is `log_gap`, and the log of the slope of softplus there."""
    gap = np.exp(log_gap.clip(-30, 300))
    log_slope = np.log(-np.expm1(-gap)) + np.minimum(log_gap + 30, 0)
    return gap + log_slope, log_slope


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
