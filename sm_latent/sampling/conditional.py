"""A model with covariates, at many values of them at once: its normalisers, draws and means.

A row with no x has the model as its posterior and the normaliser as its marginal. The few values
at which that cheap route is in doubt go to the sampler of a whole model, one by one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from sm_latent._numbers import as_float
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.geometry.base import resolution
from sm_latent.model import Params
from sm_latent.sampling.exploration import FAR, RIDGE, TAIL_DECAY
from sm_latent.sampling.model_sampler import (
    HIDDEN,
    IMPROPER,
    NORMALISER_ERROR,
    UNRELIABLE,
    ModelSampler,
)
from sm_latent.sampling.row_marginals import Integrals, batches, estimate, integrate, weighted_nodes
from sm_latent.sampling.row_paths import PARTICLES, RowPaths, Weighted

_LOOSEST = 0.03  # The error in nats that each of many normalisers is allowed,
_DOUBTFUL = 0.15  # and that at which its weights are worth only about 40 draws.
_MOST_ROUNDS = 256  # Of importance sampling for one normaliser. Annealing gets fewer.
_POOL = 4  # Rounds behind a mean, and behind each round's worth of draws.
_MOVES = 3  # They part the copies that resampling makes.
_RADII = np.geomspace(30, 1e6, 8)  # At which the tails are probed, in widths of the mode.
_RAYS = 16  # Along axes, and as many in other directions, each followed both ways.
_RELEVANT = 20  # A shell this many nats below the peak is ignored, and one as far above is growth.
_RETRIES = 12  # The most values that are handed to the whole sampler, at a second or more each.
_JOBS = 64  # Rounds of draws that are held at once.

SOUND, IN_DOUBT, INFINITE = range(3)


class Normalisers(NamedTuple):
    """For each row: log Z, its error, its status, and which distinct covariates it has."""

    values: np.ndarray
    errors: np.ndarray
    status: np.ndarray
    groups: np.ndarray


class Predicted(NamedTuple):
    """Flat rows in the user's units, with the axes (draws, rows, columns) and (rows, columns)."""

    draws: np.ndarray
    means: np.ndarray
    status: np.ndarray


@dataclass(frozen=True)
class Conditional:
    bound: BoundModel
    params: Params
    seed: int

    @np.errstate(all="ignore")
    def normalisers(self, rows: Row, *, quadrature: bool) -> Normalisers:
        """Each is so accurate that their mean is as good as a whole model's normaliser."""
        c, first, groups = np.unique(rows.c, return_index=True, return_inverse=True, axis=0)
        values, errors, status = np.empty(len(c)), np.empty(len(c)), np.empty(len(c), int)
        allowed = min(NORMALISER_ERROR * np.sqrt(len(c)), _LOOSEST)
        for chosen, paths, found, status[chosen] in self._fitted(c, rows.x[first], quadrature):
            # The number of rounds is settled first: stopping at a small error would understate it.
            wanted = np.fmin((found.errors / allowed) ** 2, _MOST_ROUNDS) * found.rounds
            rounds = np.fmin(2 ** np.ceil(np.log2(wanted)), _MOST_ROUNDS // found.temperatures)
            more = (found.temperatures > 0) & (rounds > found.rounds) & (status[chosen] == SOUND)
            plans = np.column_stack([found.temperatures, rounds])
            for plan in np.unique(plans[more], axis=0):
                own = np.flatnonzero(more & (plans == plan).all(1))
                found.values[own], found.errors[own] = estimate(
                    paths.weighted(own, *map(int, plan))
                )
            values[chosen], errors[chosen] = found.values, found.errors
        for place, sampler in self._retries(c, status):
            values[place], errors[place] = sampler.log_normaliser(quadrature=quadrature)
        return Normalisers(values[groups], errors[groups], status[groups], groups)

    @np.errstate(all="ignore")
    def predict(self, c: np.ndarray, draws: int, *, means: bool = True) -> Predicted:
        """Independent draws for each row of c. Without `means`, those are rough and sooner done."""
        bound, width = self.bound, self.bound.layout.width
        c, groups, counts = np.unique(c, return_inverse=True, return_counts=True, axis=0)
        counts, status = counts * draws, np.empty(len(c), int)
        ends, drawn = counts.cumsum(), np.full((counts.sum(), width), np.nan)
        centres = np.full((len(c), width), np.nan, complex)
        for chosen, paths, found, status[chosen] in self._fitted(
            c, np.full(centres.shape, np.nan), True
        ):
            rows = np.flatnonzero(status[chosen] != INFINITE)
            blocks = -(-counts[chosen] // PARTICLES)
            centres[chosen[rows]] = 0
            jobs = np.repeat(rows, blocks[rows])
            done = PARTICLES * (np.arange(len(jobs)) - np.searchsorted(jobs, jobs))
            plans = np.column_stack([found.temperatures, found.rounds * (found.temperatures == 0)])
            for temperatures, grid in np.unique(plans[rows], axis=0):
                alike = np.flatnonzero((plans[jobs] == (temperatures, grid)).all(1))
                for part in np.array_split(alike, -(-len(alike) // _JOBS)):
                    own, places = jobs[part], chosen[jobs[part]]
                    most = counts[places].max()
                    if temperatures:
                        pool = _POOL if means or most > PARTICLES // _POOL else 1
                        weighted = paths.weighted(own, temperatures, pool)
                    else:
                        weighted = weighted_nodes(paths, own, grid)
                    points = bound.columns.embed(self._rows(paths, own, weighted.position))[0]
                    np.add.at(centres, places, _mean(points, weighted) / blocks[own, None])
                    position = paths.moved(own, _resample(paths.rng, weighted), _MOVES * (most > 1))
                    slots = (ends[places] - counts[places] + done[part])[:, None] + range(PARTICLES)
                    needed = slots < ends[places, None]
                    drawn[slots[needed]] = self._rows(paths, own, position)[needed]
        for place, sampler in self._retries(c, status):
            rows = bound.units.decode(sampler.draw(max(counts[place], 16 * PARTICLES)))
            drawn[ends[place] - counts[place] : ends[place]] = rows[: counts[place]]
            centres[place] = bound.columns.embed(rows)[0].mean(0)
        by_row = drawn.reshape(-1, draws, width)[np.argsort(np.argsort(groups, kind="stable"))]
        centres = bound.units.turn(bound.columns.project(centres))
        return Predicted(by_row.swapaxes(0, 1), centres[groups], status[groups])

    def _fitted(
        self, c: np.ndarray, near: np.ndarray, quadrature: bool
    ) -> Iterator[tuple[np.ndarray, RowPaths, Integrals, np.ndarray]]:
        """Batches of c: their places, paths, integrals and status. `near` holds an x for each."""
        rows, places = as_float(Row(np.full(near.shape, np.nan), c)), np.arange(len(c))
        for chosen, paths in batches(self.bound, self.params, rows, places, self.seed, near):
            everyone = np.arange(len(chosen))
            infinite = _escapes(paths) | paths.each(lambda p, r=paths.rng: _heavy(r, p), everyone)
            hidden = paths.each(self._hidden_share(paths), everyone)
            infinite |= hidden > 0.5
            found = integrate(paths, ~infinite, quadrature)
            infinite |= _escapes(paths) | ~np.isfinite(found.values)
            found.values[infinite] = found.errors[infinite] = np.nan
            doubtful = paths.unfinished | (hidden > HIDDEN) | (found.errors > _DOUBTFUL)
            yield chosen, paths, found, np.select([infinite, doubtful], [INFINITE, IN_DOUBT], SOUND)

    def _retries(self, c: np.ndarray, status: np.ndarray) -> Iterator[tuple[int, ModelSampler]]:
        """The whole sampler at each value in doubt, if they are few. It overwrites `status`."""
        places = np.flatnonzero(status == IN_DOUBT).tolist()
        for place in counted(places if len(places) <= _RETRIES else (), "hard row"):
            sampler = ModelSampler(self.bound, self.params, self.seed + place, as_float(c[place]))
            report = sampler.report
            status[place] = INFINITE if report.escaped else IN_DOUBT if report.problem else SOUND
            yield place, sampler

    def _rows(self, paths: RowPaths, rows: np.ndarray, position: np.ndarray) -> np.ndarray:
        u = paths.u(rows, position)[..., paths.latents :]
        return self.bound.units.decode(self.bound.columns.from_free(u, xp=np)[0])

    def _hidden_share(self, paths: RowPaths) -> Any:
        """The function of a path that gives the most mass within rounding of any boundary."""
        columns, bent = self.bound.columns, np.array(paths.joint.bent)

        def share(path: Any) -> np.ndarray:
            if not (bent.any() or columns.support.bounded.any()):
                return np.zeros(len(path.base.line))
            at = path.place(path.base.draw(paths.rng))
            u = path.target.u(at.position.astype(float))
            hidden = bent & (u / path.target.bend[:, None] < np.log(resolution(0)))
            x = columns.from_free(u[..., paths.latents :], xp=np)[0]
            hidden[..., paths.latents :] = columns.unresolved(columns.natural(x))
            return (softmax(at.target - at.base, 1)[..., None] * hidden).sum(1).max(1)

        return share


def complaints(status: np.ndarray) -> list[tuple[np.ndarray, Finding]]:
    """The rows of each bad status, with the end of a sentence about them."""
    known = {
        INFINITE: Finding(
            IMPROPER,
            "have covariates at which the density seems to have no finite normaliser, or no mass, "
            "so the result is NaN there. Write the model so that it decays in every direction for "
            "all covariates, for instance with a positive precision, or declare the support.",
        ),
        IN_DOUBT: Finding(
            UNRELIABLE,
            "have covariates at which draws and the likelihood are unreliable. The density may "
            "have very many modes, mass within rounding of a boundary, or no finite normaliser. "
            "Compare results between seeds.",
        ),
    }
    return [(status == code, one) for code, one in known.items() if (status == code).any()]


def _escapes(paths: RowPaths) -> np.ndarray:
    """Whether a row's mode has run off, or has spread without limit along a ridge."""
    roots = paths.roots[:, 0]
    length, steepness = np.linalg.norm(roots, axis=2), np.linalg.norm(np.linalg.inv(roots), axis=1)
    furthest = np.abs(paths.centres[:, 0]) + length * _RADII[0]
    ran_off = (paths.modes.log_peak[:, 0] > FAR) | ~(furthest < FAR).all(1)
    return ran_off | (length * steepness > RIDGE).any(1)


def _heavy(rng: np.random.Generator, path: Any) -> np.ndarray:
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
