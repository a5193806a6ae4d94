"""What is asked of integrals: their masses, and draws and means of what the rows lack."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from sm_latent._jax import stage
from sm_latent._numbers import as_float, random_key
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.integrals.integrand import batch_size, in_batches, take
from sm_latent.integrals.integrator import ERROR, Integral, Status, integrate
from sm_latent.model import Params

MEAN_DRAWS = 1024, 8192  # A mean that is not exact rests on so many: of many rows, and in all.
_POPULATION = 1 << 15  # The most draws that one run of the annealer gives.
_BATCH = 4096


class Masses(NamedTuple):
    """Each row's log integral, its error and its status."""

    values: np.ndarray
    errors: np.ndarray
    status: np.ndarray


class Completed(NamedTuple):
    """Each row's draws one after another, in the model's units, its latents, and its status.

    `means` are in the user's units, and are NaN unless they were asked for.
    """

    x: np.ndarray
    latents: dict[str, np.ndarray]
    means: np.ndarray
    status: np.ndarray


def masses(
    bound: BoundModel,
    params: Params,
    rows: Row,
    seed: int,
    tolerance: float = ERROR,
    exact: bool = True,
) -> Masses:
    """Unless they are to be `exact`, nothing is peeled and all is annealed."""
    found = Masses(*np.zeros((2, len(rows.x))), np.zeros(len(rows.x), int))
    for places, model in _peeled(bound, rows.x) if exact else [(np.arange(len(rows.x)), bound)]:
        for one in integrate(model, params, take(rows, places), seed, tolerance, exact=exact):
            own, infinite = places[one.places], one.status == Status.INFINITE
            found.values[own] = np.where(
                infinite & ~np.isneginf(one.log_mass), np.nan, one.log_mass
            )
            found.errors[own], found.status[own] = one.errors, one.status
    return found


def completed(
    bound: BoundModel, params: Params, rows: Row, counts: np.ndarray, seed: int, means: bool = False
) -> Completed:
    """So many independent draws for each row. They are NaN where its integral is infinite."""
    centres, status = np.full(rows.x.shape, np.nan), np.zeros(len(counts), int)
    for one in integrate(bound, params, rows, seed, annealed=False) if means else ():
        if (sound := one.status == Status.SOUND).any():
            with np.errstate(all="ignore"):
                centres[one.places[sound]] = mean_rows(bound, *one[sound].cells()[:2])
    rough = means & np.isnan(centres).any(1)
    sizes = np.maximum(counts, rough * max(MEAN_DRAWS[0], MEAN_DRAWS[1] // max(rough.sum(), 1)))
    starts, latents = sizes.cumsum() - sizes, dict[str, np.ndarray]()
    x = np.full((sizes.sum(), rows.x.shape[1]), np.nan)
    for places, model in _peeled(bound, rows.x):
        # A row that needs many draws is asked for several times over.
        runs = -(-sizes[places] // _POPULATION)
        owners = places.repeat(runs)
        first = _POPULATION * (np.arange(len(owners)) - (runs.cumsum() - runs).repeat(runs))
        wanted, draw = np.minimum(sizes[owners] - first, _POPULATION), _Drawing(model, params, seed)
        for one in integrate(model, params, take(rows, owners), seed, draws=wanted):
            np.maximum.at(status, owners[one.places], one.status)
            if (proper := one.status != Status.INFINITE).any():
                own = one.places[proper]
                slots = np.arange(wanted[own].max())
                slots = ((starts[owners] + first)[own, None] + slots)[slots < wanted[own, None]]
                x[slots], z = draw(one[proper], wanted[own])
                for name, values in z.items():
                    latents.setdefault(name, np.zeros((len(x), *values.shape[1:]), values.dtype))
                    latents[name][slots] = values
    for size in np.unique(sizes[rough]):
        own = np.flatnonzero(rough & (sizes == size))
        shares = np.full((len(own), size), 1 / size)
        centres[own] = mean_rows(bound, shares, x[starts[own, None] + np.arange(size)])
    kept = np.arange(len(x)) - starts.repeat(sizes) < counts.repeat(sizes)
    return Completed(*take((x, latents), kept), centres, status)


def mean_rows(bound: BoundModel, shares: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Each row's mean in the user's units, from points in the model's.

    It is the circular mean of an angle, and the likeliest category of text that has over two.
    """
    x = bound.units.decode(np.where(shares[..., None] > 0, x, bound.columns.centre))
    means = bound.columns.project((shares[:, None] @ bound.columns.embed(x)[0])[:, 0])
    for place, column in bound.layout.levels.items():
        if len(column.levels) > 2:
            chances = shares[:, None] @ (x[..., place, None] == np.arange(len(column.levels)))
            means[:, place] = chances[:, 0].argmax(1) + 0 * means[:, place]
    return bound.units.turn(means)


def _peeled(bound: BoundModel, x: np.ndarray) -> Iterator[tuple[np.ndarray, BoundModel]]:
    """The complete rows, the partial ones and the empty ones, each with what is left of the model."""
    holes = np.isnan(x)
    kinds = holes.any(1) * 1 + holes.all(1)
    for kind in np.unique(kinds):
        yield (
            np.flatnonzero(kinds == kind),
            bound.remainder if kind == 2 else bound.leafless if kind else bound,
        )


class _Drawing:
    """From an integral's points to whole rows, in which what was peeled or summed is drawn too."""

    def __init__(self, bound: BoundModel, params: Params, seed: int) -> None:
        self._params, self._rng = as_float(params), np.random.default_rng(random_key(seed, 1))
        self._size = batch_size(bound.joint().cost, _BATCH)
        each = jax.vmap(bound.draw, (0, None, 0, 0, 0))
        rows, u = (
            take(bound.rows(bound.sample, slice(1)), np.zeros(self._size, int)),
            bound.flattened.blank[0],
        )
        u = as_float(np.tile(u, (self._size, 1)))
        self._program = stage(each, self._keys(self._size), self._params, rows, u, u)

    def __call__(self, found: Integral, counts: np.ndarray) -> tuple[np.ndarray, Params]:
        owners = np.arange(len(counts)).repeat(counts)
        chosen = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        if found.drawn:
            found = found._replace(
                points=found.points[:, : counts.max()],
                log_weights=found.log_weights[:, : counts.max()],
            )
        with np.errstate(all="ignore"):
            shares, x, u = found.cells()
        if not found.drawn:
            chosen = np.searchsorted(shares.cumsum(), owners + self._rng.random(len(owners)))
            chosen = (chosen - owners * shares.shape[1]).clip(0, shares.shape[1] - 1)
        chart = found.rows.chart
        points = (
            Row(x[owners, chosen], chart.c[owners]),
            u[owners, chosen],
            chart.bend[owners, : u.shape[2]],
        )
        return in_batches(self._run, self._size, self._keys(len(owners)), *points)

    def _run(self, keys: Array, *points: Row | Array) -> tuple[np.ndarray, Params]:
        return self._program.run(keys, self._params, *points)

    def _keys(self, count: int) -> np.ndarray:
        return self._rng.integers(2**32, size=(count, 2), dtype=np.uint32)
