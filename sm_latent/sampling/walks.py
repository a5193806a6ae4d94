"""Annealed importance sampling for rows whose discrete holes have too many completions to list.

Chains start from training rows and settle on each row's posterior. They only shape the base from
which annealing starts. A move proposes a new value for each discrete cell in turn, and then takes
a Hamiltonian path in the latents and the continuous cells.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy.special import softmax

from sm_latent._numbers import as_float
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.geometry import wrap
from sm_latent.geometry.integers import Categories
from sm_latent.model import Params
from sm_latent.sampling.annealing import anneal, effective_share, log_mean, systematic
from sm_latent.sampling.exploration import FAR
from sm_latent.sampling.hamiltonian import Particles, Path
from sm_latent.sampling.hints import Hints
from sm_latent.sampling.imputation import MEAN_DRAWS, weighted_centres
from sm_latent.sampling.row_laws import IN_DOUBT, INFINITE, SOUND, by_plan, heavy_tails
from sm_latent.sampling.row_paths import hamiltonian_mover
from sm_latent.sampling.walk_base import Base, Places
from sm_latent.sampling.walk_paths import Target, sweep

_BATCH = 4096  # Particles in one compiled call.
_PARTICLES, _FEW_ROWS = (256, 64), 64  # Of a row, if there are few rows and if there are many.
_ROUNDS, _MOVES = 16, 4  # Of settling at most, and the moves in a round or after resampling.
_CLIMBING = 0.5  # Chains have settled if a round gains less than this many deviations of ℓ.
_TEMPERATURES = 1, 4, 16, 64, 256
_ENOUGH, _DEGENERATE = 0.4, 0.05  # The weights' effective share that is sought, and is too little.
_WORK = 1e10  # More rounds for a marginal compute at most about this many numbers.
_OVERHEAD, _HAMILTONIAN = 200, 20  # What an update adds to ℓ's cost, and a path's cost in updates.


class Walks:
    """A batch of `rows`, out of `total` that share the budget. `status` is that of each."""

    def __init__(
        self, rng: np.random.Generator, bound: BoundModel, params: Params, rows: Row, total: int
    ) -> None:
        self.rng, self.bound, self.params, self.rows = rng, bound, as_float(params), rows
        self.joint, self.total, columns = bound.joint(), total, bound.columns
        self.particles, size = _PARTICLES[total > _FEW_ROWS], self.joint.size

        def after_latents(first: Any, rest: np.ndarray) -> np.ndarray:
            return np.concatenate([np.broadcast_to(first, (*rest.shape[:-1], size)), rest], -1)

        discrete = after_latents(False, columns.discrete)
        active = after_latents(True, np.isnan(rows.x))
        periodic = np.array(self.joint.periodic, bool)
        self.angles = active & after_latents(periodic, columns.coordinates == "periodic")
        self.gaps, self.line = active & discrete, active & ~discrete & ~self.angles
        self.lower = after_latents(0, np.where(columns.discrete, columns.support.lower, 0))
        self.sizes = after_latents(1, np.where(columns.discrete, columns.reach, 1)).astype(int)
        few = [columns.support.geometry(i) is Categories for i in range(bound.layout.width)]
        used, listed = active.any(0), after_latents(False, np.array(few))
        kinds = ~discrete, listed, discrete & ~listed
        self.places = Places(*(tuple(np.flatnonzero(used & one).tolist()) for one in kinds))

        self.base: Base
        unsettled, escaped = self._settle()
        if np.isnan(rows.x).all():
            everyone = np.arange(len(escaped))
            escaped |= self._each(lambda path, _: heavy_tails(rng, path), everyone)
        self.temperatures, self.shares, self._rough = self._plan(~escaped)
        doubtful = unsettled | ~(self.shares > _DEGENERATE)
        self.status = np.select([escaped, doubtful], [INFINITE, IN_DOUBT], SOUND)

    def masses(self, allowed: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Log marginals and their errors. Those that chose the plan are too good, so are redone."""
        values, errors = self._rough.copy()
        if allowed is None:
            return values, errors
        wanted = (1 / self.shares - 1) / (allowed**2 * self.particles)
        updates = self.gaps.sum(1) + _HAMILTONIAN * (self.line | self.angles).any(1)
        cost = self.particles * self.temperatures * (self.joint.cost + _OVERHEAD) * updates
        rounds = np.fmax(np.fmin(wanted, _WORK / self.total / cost), self._least_rounds)
        for own, (steps, times) in by_plan(self.temperatures, _power_of_two(rounds), self._proper):
            values[own], errors[own] = _estimate(self._annealed(own, steps, times, keep=False)[1])
        return values, errors

    def draws(self, counts: np.ndarray, means: bool) -> tuple[np.ndarray, np.ndarray]:
        """The embedded means, and each row's draws one after another, in the user's units."""
        width, starts = self.bound.layout.width, counts.cumsum() - counts
        centres = np.full((len(counts), width), np.nan, complex)
        drawn = np.full((counts.sum(), width), np.nan)
        needed = np.maximum(counts / np.fmax(self.shares, _ENOUGH), MEAN_DRAWS * means)
        rounds, wanted = np.ceil(needed / self.particles), self._proper[needed[self._proper] > 0]
        for own, (steps, times) in by_plan(self.temperatures, rounds, wanted):
            position, log_weights = self._annealed(own, steps, times)
            points = self.bound.columns.embed(self._cells(own, position))[0].reshape(-1, width)
            weights = softmax(np.nan_to_num(log_weights), 1).ravel()
            owner = np.repeat(np.arange(len(own)), position.shape[1])
            centres[own] = weighted_centres(self.bound, points, weights, owner, len(own))
            if blocks := -(-counts[own].max() // self.particles):
                chosen = systematic(self.rng, log_weights, blocks * self.particles)
                chosen = self.rng.permuted(chosen, axis=1)[..., None]
                parts = np.take_along_axis(position, chosen, 1).reshape(-1, *self._shape)
                moved = self._each(self._parted, np.repeat(own, blocks), parts)
                cells = self._cells(own, moved.reshape(len(own), -1, moved.shape[2]))
                numbers = np.arange(cells.shape[1])
                used = numbers < counts[own, None]
                drawn[(starts[own, None] + numbers)[used]] = cells[used]
        return centres, drawn

    @property
    def _shape(self) -> tuple[int, int]:
        return self.particles, self.line.shape[1]

    @property
    def _proper(self) -> np.ndarray:
        return np.flatnonzero(self.status != INFINITE)

    @property
    def _least_rounds(self) -> int:
        """So many fill one compiled call."""
        return max(_BATCH // self.particles // len(self.line), 1)

    def _settle(self) -> tuple[np.ndarray, np.ndarray]:
        """Fit the base to settled chains. Returns the rows that still climb, and those lost."""
        u, count = self._starts(), len(self.line)
        waiting, level, lost = np.arange(count), np.full(count, -np.inf), np.zeros(count, bool)
        climbing, visited = np.ones(count, bool), np.tile(u, (1, _MOVES, 1))
        start = self._fit(u)
        for index in counted(range(_ROUNDS), "settling", at_most=True):
            position, target = self._each(self._moved, waiting, start[waiting])
            defined, flat = np.isfinite(target), position.reshape(len(waiting), -1, u.shape[2])
            moved = self._path(waiting).target.u(flat).astype(float).reshape(position.shape)
            lost[waiting] = ~defined.any(1) | ~(np.abs(moved).max((1, 2, 3)) < FAR)
            # A chain with no density takes the place of one that has. If none has, counts shrink.
            copies = systematic(self.rng, np.where(defined, 0, -np.inf), self.particles)
            chosen = np.where(defined, np.arange(self.particles), copies)
            moved = np.take_along_axis(moved, chosen[:, None, :, None], 2)
            target = np.take_along_axis(target, chosen, 1)
            shrunk = np.where(self.gaps[waiting, None], self.lower, u[waiting])[:, None]
            moved = np.where(lost[waiting, None, None, None], shrunk, moved)
            u[waiting], visited[waiting] = moved[:, -1], moved.reshape(flat.shape)

            now = np.median(target, 1) - self.log_volume[waiting]
            low, high = np.quantile(target, [0.16, 0.84], axis=1)
            still = np.abs(now - level[waiting]) < _CLIMBING * np.fmax((high - low) / 2, 1)
            level[waiting], climbing[waiting] = now, ~still
            waiting = waiting[~still & ~(lost[waiting] & (index > 0))]
            if not len(waiting):
                break
            start = self._whiten(u)  # At β = 1 the base plays no part.
            self.base = replace(self.base, codes=self.mean - self.lower)
        self._fit(visited)
        return climbing, lost

    def _starts(self) -> np.ndarray:
        """Training rows like each one. Half get random categories, to find modes that they lack."""
        hints, size = Hints(self.bound).near(self.rows), self.joint.size
        hints = hints[:, np.arange(self.particles) % hints.shape[1]]
        u = self.rng.standard_normal((len(hints), *self._shape))
        free = self.bound.columns.to_free(hints)
        jitter = 0.1 * u[..., size:] * ~self.bound.columns.discrete
        u[..., size:] = np.where(np.isfinite(free), free + jitter, u[..., size:])
        anywhere = self.lower + self.rng.integers(self.sizes, size=u.shape)
        u[:, ::2, self.places.categories] = anywhere[:, ::2, self.places.categories]
        return u * (self.line | self.angles | self.gaps)[:, None]

    def _whiten(self, u: np.ndarray) -> np.ndarray:
        """Choose the coordinates that suit a population, and give its positions in them."""
        u = np.where(self.angles[:, None], wrap(u), u)
        line, eye = self.line[:, None], np.eye(u.shape[2])
        middle = np.quantile(u, 0.5, 1, method="lower")
        self.mean = np.select([self.line, self.gaps], [u.mean(1), middle])
        offsets = u - self.mean[:, None]
        scatter = (offsets * line).mT @ (offsets * line) / u.shape[1]
        # Correlations are shrunk by their own noise.
        trust = self.particles / (self.particles + 2 * line.sum(2, keepdims=True))
        scatter = scatter * (eye + (1 - eye) * trust) + eye * np.where(line, 1e-12, 1)
        self.root = np.linalg.cholesky(scatter)
        self.log_volume, self.strides = np.linalg.slogdet(self.root)[1], 2 + 3 * u.std(1)
        return np.where(line, offsets @ np.linalg.inv(self.root).mT, offsets)

    def _fit(self, u: np.ndarray) -> np.ndarray:
        """The same, with the base that suits it."""
        position = self._whiten(u)
        base = Base(self.line, self.angles, self.gaps, self.mean - self.lower, self.places)
        self.base = base.fitted(self.rng, position, self.sizes[list(self.places.categories)])
        return position

    def _path(self, rows: np.ndarray) -> Any:
        frame = as_float((self.mean[rows], self.root[rows], self.log_volume[rows]))
        some = Row(self.rows.x[rows], self.rows.c[rows])
        base = jax.tree.map(lambda a: a[rows] if a.dtype == bool else as_float(a[rows]), self.base)
        return Path(Target(self.joint, self.params, self.bound.columns, some, *frame), base)

    def _each(self, work: Callable[..., Any], rows: np.ndarray, *arrays: np.ndarray) -> Any:
        """`work(path, rows, *arrays)` for `rows`, which may repeat, in groups of one size."""
        results, size = [], _BATCH // self.particles
        for start in counted(range(0, len(rows), size), "group"):
            own = np.resize(np.arange(start, min(start + size, len(rows))), size)
            results.append(work(self._path(rows[own]), rows[own], *(a[own] for a in arrays)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *results)

    def _mover(self, path: Any, rows: np.ndarray) -> Callable[..., Particles]:
        """From positions to particles, which have made one move if a β is given."""
        hamiltonian, strides = hamiltonian_mover(self.rng, path), as_float(self.strides[rows])
        count = len(self.places.categories) + len(self.places.counts)
        shape = count, 2, len(rows), self.particles

        def move(position: np.ndarray, beta: float | None = None) -> Particles:
            noise = (
                np.zeros(shape, np.float32) if beta is None else self.rng.random(shape, np.float32)
            )
            settings = as_float(beta or 1), np.int32(beta is not None), strides, as_float(noise)
            position, target, base = jax.device_get(sweep(path, as_float(position), *settings))
            if beta is None or not (path.base.line | path.base.angles).any():
                return Particles(position, target, 0 * position, base, 0 * position)
            return hamiltonian(path.place(position), beta)

        return move

    def _moved(self, path: Any, rows: np.ndarray, position: np.ndarray) -> tuple[np.ndarray, ...]:
        """The positions after each of a few moves that keep the posterior, and the last ℓ."""
        move, visited = self._mover(path, rows), []
        for _ in range(_MOVES):
            position, target, *_ = move(position, 1.0)
            visited.append(position)
        return np.stack(visited, 1), target

    def _parted(self, path: Any, rows: np.ndarray, position: np.ndarray) -> np.ndarray:
        return self._moved(path, rows, position)[0][:, -1]

    def _annealed(
        self, rows: np.ndarray, temperatures: int, rounds: int, keep: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Positions and log weights, with the axes (rows, particles of all rounds, …)."""

        def work(path: Any, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            betas = iter(np.linspace(0, 1, temperatures + 1)[1:] ** 1.5)
            move = self._mover(path, rows)
            end, log_weights = anneal(
                move(path.base.draw(self.rng, self.particles)),
                lambda *_: next(betas),
                lambda at, beta: move(at.position, beta) if beta < 1 else at,
            )
            return end.position[..., : None if keep else 1], log_weights

        position, log_weights = self._each(work, np.repeat(rows, rounds))
        log_weights = log_weights.reshape(len(rows), -1)
        return position.reshape(*log_weights.shape, -1), log_weights

    def _plan(self, waiting: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row the fewest temperatures that suffice, their weights' share, and its mass."""
        chosen, shares = np.ones(len(waiting), int), np.zeros(len(waiting))
        rough = np.full((2, len(waiting)), np.nan)
        for temperatures in counted(_TEMPERATURES, "attempt", at_most=True):
            if not len(rows := np.flatnonzero(waiting & ~(shares >= _ENOUGH))):
                break
            position, log_weights = self._annealed(rows, temperatures, self._least_rounds)
            own = self._path(rows).base.reweighted(position, log_weights)
            self.base.log_weights[rows] = own.log_weights
            chosen[rows], rough[:, rows] = temperatures, _estimate(log_weights)
            # No number of temperatures revives the particles that start where there is no mass.
            alive = np.isfinite(log_weights).mean(1).clip(min=_ENOUGH)
            shares[rows] = effective_share(log_weights) / alive
        return chosen, shares, rough

    def _cells(self, rows: np.ndarray, position: np.ndarray) -> np.ndarray:
        """The completed rows, in the user's units."""
        u, x = self._path(rows).target.u(position.astype(float)), self.rows.x[rows, None]
        values = self.bound.columns.from_free(u[..., self.joint.size :], xp=np)[0]
        return self.bound.units.decode(np.where(np.isnan(x), values, x))


def _estimate(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of the mean weight, and its error."""
    variance = (1 / effective_share(log_weights) - 1).clip(0) / log_weights.shape[1]
    return log_mean(log_weights), np.sqrt(variance)


def _power_of_two(rounds: np.ndarray) -> np.ndarray:
    return 2 ** np.floor(np.log2(rounds) + 0.5)
