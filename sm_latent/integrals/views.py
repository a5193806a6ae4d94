"""What is asked of integrals: their masses, and draws and means of what the rows lack."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from sm_latent._jax import stage
from sm_latent._numbers import as_float, random_key
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.frontends.pooling import PooledModel
from sm_latent.integrals.integrand import batch_size, in_batches, take
from sm_latent.integrals.integrator import ERROR, Integral, Status, integrate
from sm_latent.model import Params

_MEAN_DRAWS = 1024, 8192  # A mean that is not exact rests on so many: of each row, and in all.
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
    found = Masses(*(np.zeros(len(rows.x), kind) for kind in (float, float, int)))
    for places, model in _peeled(bound, rows) if exact else [(np.arange(len(rows.x)), bound)]:
        for one in integrate(model, params, take(rows, places), seed, tolerance, exact=exact):
            own = places[one.places]
            unknown = (one.status == Status.INFINITE) & (one.log_mass > -np.inf)
            found.values[own] = np.where(unknown, np.nan, one.log_mass)
            found.errors[own], found.status[own] = one.errors, one.status
    return found


@np.errstate(all="ignore")
def completed(
    bound: BoundModel, params: Params, rows: Row, counts: np.ndarray, seed: int, means: bool = False
) -> Completed:
    """So many independent draws for each row. They are NaN where its integral is infinite."""
    centres, status = np.full(rows.x.shape, np.nan), np.zeros(len(counts), int)
    # A rule would take a chance for a density, and a group has too many cells for one.
    ruled = means and not (bound.description.atomic or isinstance(bound, PooledModel))
    for one in integrate(bound, params, rows, seed, annealed=False) if ruled else ():
        centres[one.places] = np.where(one.status[:, None], np.nan, mean_rows(bound, *one.cells()))
    rough = means & np.isnan(centres).any(1)
    sizes = np.maximum(counts, rough * max(_MEAN_DRAWS[0], _MEAN_DRAWS[1] // max(rough.sum(), 1)))
    rng, parts = np.random.default_rng(random_key(seed, 1)), []
    for places, model in _peeled(bound, rows):
        owners, points, found = picked(rng, model, params, take(rows, places), sizes[places], seed)
        status[places] = found.status
        parts.append((places[owners], *_drawn(rng, model, params, *points)))
    # Only a row that has cells keeps all its latents, and none are asked of the others.
    drawn_for, x, latents = _joined(
        [(*part[:2], part[2] if len(parts) == 1 else {}) for part in parts]
    )
    order, x[status[drawn_for] == Status.INFINITE] = np.argsort(drawn_for, kind="stable"), np.nan
    starts = np.searchsorted(drawn_for[order], np.arange(len(counts)))
    for row in np.flatnonzero(rough):
        own = x[order[starts[row] :][: sizes[row]]][None]
        centres[row] = mean_rows(bound, np.full(own.shape[:2], 1 / sizes[row]), own)
    kept = order[_ranges(starts, counts)]
    return Completed(*take((x, latents), kept), centres, status)


def picked(
    rng: np.random.Generator,
    bound: BoundModel,
    params: Params,
    rows: Row,
    sizes: np.ndarray,
    seed: int,
) -> tuple[np.ndarray, tuple, Masses]:
    """At least so many points of each row: the row of each, (row, u, bend), and their integrals."""
    runs = -(-sizes // _POPULATION)  # A row that needs many is asked for several times over.
    owners, points = np.arange(len(sizes)).repeat(runs), []
    wanted, found = -(-sizes // runs)[owners], Masses(0.0 * sizes, 0.0 * sizes, 0 * sizes)
    for one in integrate(bound, params, take(rows, owners), seed, draws=wanted):
        own, counts = owners[one.places], wanted[one.places]
        np.maximum.at(found.status, own, one.status)
        np.add.at(found.values, own, one.log_mass / runs[own])
        points.append((own.repeat(counts), _picked(rng, one, counts)))
    owners, joined = _joined(points)
    return owners, joined, found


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


def _peeled(bound: BoundModel, rows: Row) -> Iterator[tuple[np.ndarray, BoundModel]]:
    """The complete rows, the partial and the empty ones, each with what is left of the model."""
    kinds = np.isnan(rows.x).any(1) * 1 + bound.is_empty(rows)
    for kind in np.unique(kinds):
        model = bound.remainder if kind == 2 else bound.leafless if kind else bound
        yield np.flatnonzero(kinds == kind), model


def _picked(rng: np.random.Generator, found: Integral, counts: np.ndarray) -> tuple:
    """So many of each row's points, as rows with their latents and the bend of those."""
    owners, chart = np.arange(len(counts)).repeat(counts), found.rows.chart
    if found.log_volumes is None:  # They are particles, of equal weight and in a random order.
        chosen = owners, _ranges(0 * counts, counts) % found.points.shape[1]
        _, x, u = take(found.rows.cells(found.points[:, : counts.max()]), chosen)
        return Row(x[:, 0], chart.c[owners]), u, chart.bend[owners, : u.shape[1]]
    (shares, x), none = found.cells(), np.zeros((len(owners), 0))
    bounds = shares.cumsum(1).clip(max=1) + np.arange(len(counts))[:, None]
    chosen = np.searchsorted(bounds.ravel(), owners + rng.random(len(owners))) % shares.shape[1]
    return Row(x[owners, chosen], chart.c[owners]), none, none


def _drawn(
    rng: np.random.Generator, bound: BoundModel, params: Params, *points: Row | np.ndarray
) -> tuple[np.ndarray, Params]:
    """Whole rows and their latents, in which what was peeled or summed is drawn too."""
    keys = rng.integers(2**32, size=(len(points[1]), 2), dtype=np.uint32)
    size, params = batch_size(bound.joint().cost, _BATCH), as_float(params)
    each = jax.vmap(lambda params, key, *point: bound.draw(key, params, *point), (None, 0, 0, 0, 0))
    program = stage(each, params, *take((keys, *points), np.zeros(size, int)))
    return in_batches(lambda *batch: program.run(params, *batch), size, keys, *points)


def _joined(parts: list[tuple]) -> tuple:
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """So many whole numbers from each start, one run after another."""
    return np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)
