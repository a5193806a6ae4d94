"""Discrete columns beside one or two continuous latents, which a fixed grid integrates out.

The rows' marginals are then exact, as in the usual fit of an item model (Bock and Aitkin 1981), and
the neighbours' score is a valid control. Chains take over where the grid is too coarse for a row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import compiled, stage
from sm_latent._numbers import as_float
from sm_latent.data import Row, Table
from sm_latent.estimating import Request
from sm_latent.estimating.sweep import Halves
from sm_latent.frontends import BoundModel
from sm_latent.likelihood.exact import BATCH_NUMBERS, log_sum_over, resolved
from sm_latent.likelihood.nodes import LATENT_GRIDS, latent_nodes
from sm_latent.likelihood.normaliser import Normaliser, Pool, Slopes
from sm_latent.likelihood.sweep import Carried, LikelihoodSweep
from sm_latent.model import Joint, Params


def likelihood_sweeps(bound: BoundModel, table: Table, *settings: Any) -> list[LikelihoodSweep]:
    """Those of `LikelihoodSweep.each`, after one on a grid if the model allows that."""
    sweeps = LikelihoodSweep.each(bound, table, *settings)
    joint, exact = sweeps[0].problem.joint, sweeps[0].normaliser.exact
    # Particles far outnumber the rows, and a grid in two dimensions would cost more than it saves.
    most = max(LATENT_GRIDS) if exact else 1
    if not (bound.columns.discrete.any() and 0 < joint.size == bound.joint().size <= most):
        return sweeps
    gridded = _Gridded(*(getattr(bound, one.name) for one in fields(bound)))
    first = LikelihoodSweep.each(gridded, table, *settings)[0]
    checked = _Checked(first.normaliser, joint, bound)
    settings_of_first: dict[str, Any] = vars(first) | {"bound": bound, "normaliser": checked}
    return [_GriddedSweep(**settings_of_first, successor=sweeps[0]), *sweeps]


class _Gridded(BoundModel):
    """The same model, in which a `Problem` finds no latents."""

    def joint_for(self, table: Table) -> Joint:
        joint = super().joint_for(table)

        def marginal(params: Params, x: Array, u: Array, bend: Array, c: Array) -> Array:
            return _integral(joint, params, Row(x, c))[0]

        row = Row(*(part[0] for part in self.rows(self.sample, slice(1))))
        program = stage(marginal, as_float(self.description.params), row.x, *[row.x[:0]] * 2, row.c)
        return replace(joint, program=program, bent=(), periodic=(), cost=program.cost)


@dataclass(frozen=True)
class _GriddedSweep(LikelihoodSweep):
    """It carries its `successor`'s chains unused, so that a checkpoint keeps one structure."""

    successor: LikelihoodSweep

    def new_state(self) -> Carried:
        return self.successor.new_state()

    def halves(
        self, request: Request, chains: Any, key: np.ndarray, warm_up: int = 0
    ) -> Iterator[Halves]:
        return super().halves(request, None, key)


class _Checked(Normaliser):
    """Another normaliser, which is blocked where the grid fails at the rows."""

    def __init__(self, inner: Normaliser, joint: Joint, bound: BoundModel) -> None:
        self.name, self.exact = inner.name, inner.exact
        self._inner, self._joint, self._space = inner, joint, bound.space

    def slopes(
        self, theta: np.ndarray, rows: Row, visits: int, pool: Pool, key: np.ndarray
    ) -> Slopes:
        if not resolved(self._errors(theta, rows), len(rows.x)):
            return Slopes.blocked(theta, "quadrature does not resolve a row's latents there")
        return self._inner.slopes(theta, rows, visits, pool, key)

    def hessians(self, *arguments: Any) -> list[np.ndarray]:  # type: ignore[override]
        return self._inner.hessians(*arguments)

    def _errors(self, theta: np.ndarray, rows: Row) -> np.ndarray:
        nodes, count = latent_nodes(self._joint), len(rows.x)
        size = int(np.clip(BATCH_NUMBERS // (self._joint.cost * len(nodes.x)), 1, count))
        params, errors = as_float(self._space.params(theta)), []
        for places in np.resize(np.arange(count), (-(-count // size), size)):
            terms = _terms(self._joint, params, Row(rows.x[places], rows.c[places]))
            errors.append(nodes.integrate(np.asarray(terms, float))[1])
        return np.concatenate(errors)[:count]


def _integral(joint: Joint, params: Params, row: Row) -> tuple[Array, Array]:
    """log p̃ of a row, and each node's term of it."""
    u, log_volumes = as_float(latent_nodes(joint)[:2])

    def terms(inputs: tuple[Params, Array], u: Array) -> Array:
        at = partial(joint.given(row.c), *inputs, bend=jnp.ones(joint.size))
        return jax.vmap(at)(u) + log_volumes

    return log_sum_over(terms, (params, row.x), jnp.asarray(u))


@compiled
def _terms(joint: Joint, params: Params, rows: Row) -> Array:
    return jax.vmap(partial(_integral, joint, params))(rows)[1]
