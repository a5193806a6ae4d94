"""A sweep whose loss is the negative log-likelihood, so that the usual solver can minimise it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sm_latent._linear import root_of
from sm_latent._numbers import random_key
from sm_latent.data import Row, Table
from sm_latent.estimating import Info, Problem, Request, Stats, Sweep, commit
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.problem import biases_neighbours
from sm_latent.estimating.sweep import Halves
from sm_latent.frontends import BoundModel
from sm_latent.likelihood.coverage import missed_rows
from sm_latent.likelihood.exact import ClosedForm, Summed
from sm_latent.likelihood.hessian import rows_hessian
from sm_latent.likelihood.nodes import place_nodes
from sm_latent.likelihood.normaliser import Normaliser, Pool, Slopes
from sm_latent.likelihood.particles import LEAST, Particles, without_directions
from sm_latent.objectives import Implicit, Likelihood
from sm_latent.objectives.likelihood import Control
from sm_latent.posterior import Engine
from sm_latent.posterior.chains import Chains

_LONGEST_STEP = 1.0  # In the information of one row. It moves the model by about half a nat.
# Far from the maximum, the rows overstate that information, and a step gains its length in nats.
_STRIDE = 3  # So it may be this many times as long as the last one's gain.
_LEAST_BATCH = 512  # Of particles, however few the rows are.
_MISSED = "its sampler misses a mode at which rows lie"


class Carried(NamedTuple):
    """What one measurement hands to the next, in place of chains alone.

    A loss that is not exact is the integral of its gradient along the path, whose end is here.
    """

    chains: Chains | None
    pool: Pool
    theta: np.ndarray
    gradient: np.ndarray
    loss: float = 0.0


@dataclass(frozen=True)
class LikelihoodSweep(Sweep):
    """Its `problem` gives -log p̃ of the rows. Each row's whole gradient is also its response: their
    mean outer product is the information (Berndt, Hall, Hall and Hausman 1974)."""

    normaliser: Normaliser

    @classmethod
    def each(
        cls,
        bound: BoundModel,
        table: Table,
        engine: Engine,
        seed: int,
        controlled: bool,
        devices: Devices | None = None,
    ) -> list["LikelihoodSweep"]:
        """One for each normaliser that the model has, the most exact first.

        `controlled` says that the score-matching gradient is valid for this model.
        """
        sweep = Sweep.of(bound, table, Likelihood(), engine, seed, devices, dense=True)
        whole = replace(table, incomplete=False)
        drawn = Sweep.of(bound, whole, Likelihood(), engine, seed, least_rows=_LEAST_BATCH)
        matching = (Control if biases_neighbours(bound) else Implicit)(scale="data")
        control = Problem.of(bound, whole, matching, engine) if controlled else None
        normalisers: list[Normaliser] = [Particles(drawn, control)]
        if place_nodes(bound, bound.typical_rows(np.zeros(1, int))):
            normalisers.insert(0, Summed(bound))
        if bound.description.log_normaliser:
            normalisers.insert(0, ClosedForm(bound))
        return [cls(**vars(sweep), normaliser=one) for one in normalisers]

    @property
    def exact(self) -> bool:
        return self.problem.exact and self.normaliser.exact

    @property
    def rows(self) -> Row:
        """This process's rows, in the sweep's order."""
        return self.rows_at(self.places(self.count))

    def signs(self, places: np.ndarray) -> np.ndarray:
        return without_directions(super().signs(places))

    def new_state(self) -> Carried:
        return Carried(self.new_chains(), Pool.empty(), np.zeros(0), np.zeros(0))

    def commit(self, state: Carried, update: Any) -> Carried:
        moved, after = update
        return after._replace(chains=commit(state.chains, moved))

    def afresh(self, state: Carried) -> Carried:
        return state._replace(pool=Pool.empty())

    def measure(self, request: Request, state: Any, key: np.ndarray) -> Any:
        """The means over all rows, the update for `commit`, and what to report."""
        stats, moved, info, found = self._measure(request, state, key)
        if not self.exact:
            step = request.theta - state.theta if state.theta.size else state.theta
            fall = (state.gradient + stats.gradient[: len(step)]) @ step / 2
            stats = stats._replace(loss=state.loss + fall, losses=np.zeros(0))
        gain = state.loss - stats.loss if state.theta.size else 0.0
        stats = stats._replace(score_square=(np.fmax(_LONGEST_STEP, _STRIDE * gain) / 2) ** 2)
        after = Carried(None, found.pool, request.theta, stats.gradient, stats.loss)
        return stats, (moved, after), info._replace(objective=stats.loss)

    def once(self, request: Request, key: np.ndarray) -> Iterator[Halves]:
        found = self.normaliser.slopes(request.theta, self.rows, request.visits, Pool.empty(), key)
        return _with_normaliser(super().once(request, key), found)

    def hessians(self, theta: np.ndarray, basis: np.ndarray, key: np.ndarray) -> list[np.ndarray]:
        sampled = weights = None
        with np.errstate(all="ignore"):
            if not self.problem.exact:
                batches = super().once(Request(theta, self.count, 2, by_row=True), key)
                sampled = -sum(one.gradients.mean(0).sum(0) for one in batches) / self.count
                weights = 1.0
            parts = self.normaliser.hessians(theta, self.rows, basis, key, sampled)
        return [
            part + rows_hessian(self, theta, basis, random_key(*key, number), weights)
            for number, part in enumerate(parts, 2)
        ]

    def hessian_cost(self, columns: int) -> float:
        """Secants take two passes for each direction, over the rows and any particles."""
        return (self.count + (not self.normaliser.exact) * LEAST) * 2 * columns

    def obstacle(self, request: Request, key: np.ndarray) -> str:
        """Why the likelihood cannot be measured at the requested θ, or nothing."""
        stats, _, _, found = self._measure(request, self.new_state(), key)
        return found.obstacle or ("" if stats.finite else "its gradient is not finite there")

    def _measure(
        self, request: Request, state: Carried, key: np.ndarray
    ) -> tuple[Stats, Any, Info, Slopes]:
        rows, own = self.rows, self._key(key, self.count)
        with np.errstate(all="ignore"):
            found = self.normaliser.slopes(request.theta, rows, request.visits, state.pool, own)
        # Two visits show the rounding of exact rows, and more would show nothing.
        visits = min(request.visits, 2) if self.problem.exact else request.visits
        halves = self.halves(request._replace(visits=visits), state.chains, random_key(*key, 1))
        stats, moved, info = self.summarise(request, _with_normaliser(halves, found))

        noise = found.noise * len(rows.x) ** 2
        missed = found.pool.theta is request.theta and self._misses(rows, stats, found.pool)
        noise, missed = self.devices.total((noise, 1.0 * missed))
        if missed:
            found, stats = Slopes.blocked(request.theta, _MISSED), stats._replace(loss=np.nan)
            stats = stats._replace(gradient=found.slopes[0])
        if stats.finite and np.any(noise):
            root, roots = root_of(noise / stats.rows), stats.roots
            both = {name: np.vstack([getattr(roots, name), root]) for name in ("variance", "noise")}
            variance = stats.variance + (root**2).sum(0)
            stats = stats._replace(variance=variance, roots=roots._replace(**both))
        return stats, moved, info, found

    def _misses(self, rows: Row, stats: Stats, pool: Pool) -> bool:
        """With covariates, each row's own sampler starts from rows like it, and needs no check."""
        if rows.c.size:
            return False
        values = -stats.losses[self.devices.index :: self.devices.processes]
        drawn = pool.x.reshape(-1, rows.x.shape[1]), pool.log_density.ravel()
        return missed_rows(self.bound.columns, (rows.x[: len(values)], values), drawn)


def _with_normaliser(batches: Iterator[Halves], found: Slopes) -> Iterator[Halves]:
    """Where the model's mean is known, the part of a gradient that the row's residual explains is
    replaced by its expected size. For a generalised linear model that gives Fisher's scoring."""
    rows = slice(0)
    for batch in batches:
        rows = slice(rows.stop, rows.stop + batch.losses.shape[1])
        own = rows if len(found.slopes) > 1 else slice(1)
        responses = gradients = batch.gradients + found.slopes[own]
        if found.rates is not None:
            rates = np.broadcast_to(found.rates[rows], gradients.shape)
            responses = np.stack([rates, gradients + found.residuals[rows] * rates], 2)
        log_z = 0.0 if found.log_z is None else np.atleast_1d(found.log_z)[own]
        yield batch._replace(losses=batch.losses + log_z, gradients=gradients, responses=responses)
