"""Rows whose holes are continuous, many at once: their marginals, draws and means.

The few empty rows at which this cheap route is in doubt go to the sampler of a whole model, one by
one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax

from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.geometry.base import resolution
from sm_latent.model import Params
from sm_latent.sampling.exploration import FAR, RIDGE, TAIL_DECAY
from sm_latent.sampling.imputation import MEAN_DRAWS
from sm_latent.sampling.row_marginals import (
    ERROR,
    Integrals,
    batches,
    estimate,
    integrate,
    weighted_nodes,
)
from sm_latent.sampling.row_paths import PARTICLES, RowPaths, Weighted
from sm_latent.sampling.tempered import HIDDEN, TemperedSampler

_MOST_ROUNDS = 256  # Of importance sampling for one normaliser. Annealing gets fewer.
_MOVES = 3  # They part the copies that resampling makes.
_RADII = np.geomspace(30, 1e6, 8)  # At which the tails are probed, in widths of the mode.
_RAYS = 16  # Along axes, and as many in other directions, each followed both ways.
_RELEVANT = 20  # A shell this many nats below the peak is ignored, and one as far above is growth.
_RETRIES = 12  # The most values that are handed to the whole sampler, at a second or more each.
_BLOCKS = 64  # Of draws, that are held at once.

SOUND, IN_DOUBT, INFINITE = range(3)


@dataclass(frozen=True)
class RowLaws:
    bound: BoundModel
    params: Params
    seed: int

    @np.errstate(all="ignore")
    def masses(
        self, rows: Row, allowed: Any, quadrature: bool, near: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's log marginal within about `allowed`, its error, and its status."""
        count = len(rows.x)
        values, errors, status = np.empty(count), np.empty(count), np.empty(count, int)
        for chosen, paths, found, status[chosen] in self._fitted(rows, near, quadrature):
            # The draws are made afresh: those that happened to show a small error are too low.
            excess = found.errors / np.broadcast_to(allowed, count)[chosen]
            wanted = np.fmax(excess**2, 1) * found.rounds
            rounds = np.fmin(2 ** np.ceil(np.log2(wanted)), _MOST_ROUNDS // found.temperatures)
            sampled = (found.temperatures > 0) & (status[chosen] == SOUND)
            for own, plan in by_plan(found.temperatures, rounds, np.flatnonzero(sampled)):
                found.values[own], found.errors[own] = estimate(paths.weighted(own, *plan))
            values[chosen], errors[chosen] = found.values, found.errors
        for place, sampler in self._retries(rows, status):
            values[place], errors[place] = sampler.log_normaliser(quadrature=quadrature)
        return values, errors, status

    @np.errstate(all="ignore")
    def draws(
        self, rows: Row, counts: np.ndarray, means: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's draws one after another in the user's units, its embedded mean, its status."""
        bound, status = self.bound, np.empty(len(counts), int)
        starts = counts.cumsum() - counts
        drawn = np.full((counts.sum(), bound.layout.width), np.nan)
        centres = np.zeros(rows.x.shape, complex)
        error = ERROR if means or counts.max(initial=0) > PARTICLES else 2 * ERROR
        for chosen, paths, found, status[chosen] in self._fitted(rows, rows.x, True, error):
            for own, first, mean, cells in self._blocks(paths, found, counts[chosen]):
                places, numbers = chosen[own], first[:, None] + np.arange(PARTICLES)
                needed = numbers < counts[places, None]
                drawn[(starts[places, None] + numbers)[needed]] = cells[needed]
                np.add.at(centres, places, mean * (needed.sum(1) / counts[places])[:, None])
        centres[status == INFINITE] = np.nan
        for place, sampler in self._retries(rows, status):
            cells = bound.units.decode(sampler.draw(max(counts[place], 4 * MEAN_DRAWS)))
            drawn[starts[place] :][: counts[place]] = cells[: counts[place]]
            centres[place] = bound.columns.embed(cells)[0].mean(0)
        return drawn, centres, status

    def _blocks(
        self, paths: RowPaths, found: Integrals, counts: np.ndarray
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Blocks of draws, by the method that gave each integral, until each row has its count.

        For several at a time: the row, how many draws came before, the mean, and the draws.
        """
        proper = np.flatnonzero(np.isfinite(found.values))
        for rows, (temperatures, rounds) in by_plan(found.temperatures, found.rounds, proper):
            blocks = np.argwhere(
                PARTICLES * np.arange(counts.max() // PARTICLES + 1) < counts[rows, None]
            )
            for part in counted(np.array_split(blocks, -(-len(blocks) // _BLOCKS)), "block"):
                own = rows[part[:, 0]]
                if temperatures:
                    pool = paths.weighted(own, temperatures, rounds).truncated()
                else:
                    pool = weighted_nodes(paths, own, rounds)
                points = self.bound.columns.embed(self._rows(paths, own, pool.position))[0]
                position = paths.moved(own, _resample(paths.rng, pool), _MOVES)
                mean = _mean(points, pool)
                yield own, PARTICLES * part[:, 1], mean, self._rows(paths, own, position)

    def _fitted(
        self, rows: Row, near: np.ndarray, quadrature: bool, error: float = ERROR
    ) -> Iterator[tuple[np.ndarray, RowPaths, Integrals, np.ndarray]]:
        """Batches of rows: their places, paths, integrals and status. Each has an x `near` it."""
        places = np.arange(len(rows.x))
        for chosen, paths in batches(self.bound, self.params, rows, places, self.seed, near):
            everyone = np.arange(len(chosen))
            infinite = _escapes(paths)
            if (paths.line == paths.line[0]).all():
                infinite |= paths.each(partial(heavy_tails, paths.rng), everyone)
            hidden = paths.each(partial(self._hidden_share, paths), everyone)
            infinite |= hidden > 0.5
            found = integrate(paths, ~infinite, quadrature, error)
            infinite |= _escapes(paths) | ~np.isfinite(found.values)
            found.values[infinite] = found.errors[infinite] = np.nan
            doubtful = paths.unfinished | (hidden > HIDDEN) | (found.errors > 3 * ERROR)
            yield chosen, paths, found, np.select([infinite, doubtful], [INFINITE, IN_DOUBT], SOUND)

    def _retries(self, rows: Row, status: np.ndarray) -> Iterator[tuple[int, TemperedSampler]]:
        """The whole sampler at each empty row in doubt, if they are few. It overwrites `status`."""
        places = np.flatnonzero((status == IN_DOUBT) & np.isnan(rows.x).all(1)).tolist()
        for place in counted(places if len(places) <= _RETRIES else (), "hard row"):
            sampler = TemperedSampler(self.bound, self.params, self.seed + place, rows.c[place])
            report = sampler.report
            status[place] = INFINITE if report.escaped else IN_DOUBT if report.problem else SOUND
            yield place, sampler

    def _rows(self, paths: RowPaths, rows: np.ndarray, position: np.ndarray) -> np.ndarray:
        u = paths.u(rows, position)[..., paths.latents :]
        x, drawn = paths.rows.x[rows, None], self.bound.columns.from_free(u, xp=np)[0]
        return self.bound.units.decode(np.where(np.isnan(x), drawn, x))

    def _hidden_share(self, paths: RowPaths, path: Any) -> np.ndarray:
        """The most mass that lies within rounding of any boundary."""
        columns, bent = self.bound.columns, np.array(paths.joint.bent)
        if not (bent.any() or columns.support.bounded.any()):
            return np.zeros(len(path.base.line))
        at = path.place(path.base.draw(paths.rng))
        u = path.target.u(at.position.astype(float))
        hidden = bent & (u / path.target.bend[:, None] < np.log(resolution(0)))
        x = columns.from_free(u[..., paths.latents :], xp=np)[0]
        hidden[..., paths.latents :] = columns.unresolved(columns.natural(x))
        hidden[..., paths.latents :] &= np.isnan(path.target.rows.x)[:, None]
        return (softmax(at.target - at.base, 1)[..., None] * hidden).sum(1).max(1)


def by_plan(
    temperatures: np.ndarray, rounds: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """The `rows` that share their numbers of temperatures and of rounds, with those numbers."""
    plans = np.column_stack([temperatures, rounds])[rows].astype(int)
    for plan in np.unique(plans, axis=0):
        yield rows[(plans == plan).all(1)], plan.tolist()


def _escapes(paths: RowPaths) -> np.ndarray:
    """Whether a row's mode has run off, or has spread without limit along a ridge."""
    roots = paths.roots[:, 0]
    length, steepness = np.linalg.norm(roots, axis=2), np.linalg.norm(np.linalg.inv(roots), axis=1)
    furthest = np.abs(paths.centres[:, 0]) + length * _RADII[0]
    ran_off = (paths.modes.log_peak[:, 0] > FAR) | ~(furthest < FAR).all(1)
    return ran_off | (length * steepness > RIDGE).any(1)


def heavy_tails(rng: np.random.Generator, path: Any) -> np.ndarray:
    """Whether the mass within a factor of a distance stops shrinking, along an axis or a ray."""
    line = path.base.line[0]
    if not line.any():
        return np.zeros(len(path.base.line), bool)
    axes = np.eye(len(line))[np.resize(rng.permutation(np.flatnonzero(line)), _RAYS)]
    axes = axes @ np.linalg.inv(path.target.root).swapaxes(1, 2)
    directions = np.hstack([axes, line * rng.standard_normal(axes.shape)])
    directions = np.hstack([directions, -directions])
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    dimensions = np.tile(np.repeat([1, line.sum()], _RAYS), 2)[:, None]
    position = (directions[:, :, None] * _RADII[:, None]).reshape(len(axes), -1, len(line))
    parts = np.split(position, position.shape[1] // PARTICLES, 1)
    log_density = np.hstack([path.place(part).target for part in parts])
    log_density -= path.place(0 * parts[0]).target[:, :1]
    log_density = log_density.reshape(len(axes), -1, len(_RADII))
    shells = log_density + dimensions * np.log(_RADII)
    # Overflow hides the far end of some rays, so each is judged by its last two values.
    last = np.isfinite(shells).cumprod(2).sum(2, keepdims=True) - 1
    near, far = (np.take_along_axis(shells, (last - back).clip(0), 2) for back in (1, 0))
    level = (last > 0) & (far > near - TAIL_DECAY) & (near > -_RELEVANT)
    return (level | (np.take_along_axis(log_density, last.clip(0), 2) > _RELEVANT)).any((1, 2))


def _mean(points: np.ndarray, found: Weighted) -> np.ndarray:
    """The weighted mean, less the part that the gradient explains, whose own mean is zero.

    This control variate (Mira et al. 2013) makes the mean of a Gaussian exact.
    """
    weights = softmax(found.log_weights, 1)[..., None]
    points, gradient = np.where(weights > 0, points, 0), np.where(weights > 0, found.gradient, 0)
    mean, drift = (
        (weights * points).sum(1, keepdims=True),
        (weights * gradient).sum(1, keepdims=True),
    )
    centred = gradient - drift
    across = (weights * centred).swapaxes(1, 2)
    slopes = np.linalg.pinv(np.nan_to_num(across @ centred), hermitian=True) @ across @ points
    # Fitting the slopes adds noise, unless the weights are worth many more draws than there are.
    enough = (weights**2).sum(1, keepdims=True) * 8 * gradient.shape[2] < 1
    return (mean - enough * (drift @ slopes))[:, 0]


def _resample(rng: np.random.Generator, found: Weighted) -> np.ndarray:
    weights = softmax(np.nan_to_num(found.log_weights), 1)
    copies = rng.multinomial(PARTICLES, weights / (1 + 1e-12))
    chosen = np.repeat(np.arange(copies.size) % copies.shape[1], copies.ravel())
    chosen = rng.permuted(chosen.reshape(-1, PARTICLES), axis=1)
    return np.take_along_axis(found.position, chosen[..., None], 1)
