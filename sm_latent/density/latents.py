"""Draws of each row's latents and missing cells."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array

from sm_latent._jax import Program, stage
from sm_latent._numbers import random_key
from sm_latent._progress import counted
from sm_latent.data import Row, Table
from sm_latent.density.conditioned import BLOCK, Conditioned, Stream
from sm_latent.errors import DataError
from sm_latent.frontends import BoundModel
from sm_latent.frontends.pooling import Piece
from sm_latent.integrals import Shape, Status, completed
from sm_latent.integrals.integrand import take
from sm_latent.model import Params
from sm_latent.posterior.agreement import Agreement, disagree

MEMORY_LIMIT = 2 << 30  # Bytes, for the draws that one call returns.
_LEAST_BLOCKS = 8  # Enough to tell whether chains agree.
_DIVERGENCES = 0.1  # The share of a single row's transitions that puts it in doubt.


class Block(NamedTuple):
    """Draws for the rows at `places`, with the axes (rows, chains, draws, …).

    `doubtful` marks rows whose chains disagree or often diverge, judged on all draws so far.
    """

    places: np.ndarray
    draws: slice
    x: np.ndarray
    latents: dict[str, np.ndarray]
    acceptance: np.ndarray
    diverging: np.ndarray
    doubtful: np.ndarray


class LatentDraws(NamedTuple):
    """Arrays with the axes (chains, draws, rows, …), and the rows whose chains are in doubt."""

    latents: dict[str, np.ndarray]
    acceptance: np.ndarray
    diverging: np.ndarray
    doubtful: np.ndarray


def require_memory(size: int, what: str, advice: str) -> None:
    if size > MEMORY_LIMIT:
        raise DataError(
            f"{what} would take {size / 2**30:,.1f} GiB of memory, and the limit is "
            f"{MEMORY_LIMIT >> 30} GiB. {advice}"
        )


def draw_blocks(rows: Conditioned, draws: int) -> Iterator[Block]:
    """At least `draws` draws of each chain of each row, a block at a time."""
    programs: dict[Shape, Program] = {}
    for stream in rows.streams():
        blocks = max(-(-draws // BLOCK), _LEAST_BLOCKS if stream.sampled else 1)
        count, shape = len(stream.places), (len(stream.rows.x), rows.chains, BLOCK)
        health, agreement, divergences = (np.ones(shape), np.zeros(shape, bool)), Agreement(), 0.0
        doubtful, annealed = np.zeros(shape[0], bool), None
        if stream.shape.discrete:  # Such rows have no chains, so independent draws stand in.
            some, counts = take(rows.rows, stream.places), np.full(count, blocks * shape[1] * BLOCK)
            *annealed, _, status = completed(rows.bound, rows.params, some, counts, rows.seed)
            doubtful = status != Status.SOUND
        for index in counted(range(blocks), "block"):
            if annealed:
                split = count, blocks, *shape[1:]
                found = jax.tree.map(
                    lambda a, s=split, i=index: a.reshape(s + a.shape[1:])[:, i], annealed
                )
            else:
                source = stream.advance()
                u, key = stream.positions(source), random_key(rows.seed, stream.places[0], index, 1)
                arguments = key, stream.params, stream.rows, u, source.bend
                if stream.shape not in programs:
                    programs[stream.shape] = stage(partial(_constrain, stream), *arguments)
                found = programs[stream.shape].run(*arguments)
            if stream.sampled:
                health, agreement = stream.health, agreement.add(u)
                divergences += health[1].mean((1, 2)) / blocks
                doubtful = disagree(agreement.r_hat) | (divergences > _DIVERGENCES)
            own: tuple = take((*found, *health, doubtful), slice(count))
            yield Block(stream.places, slice(index * BLOCK, (index + 1) * BLOCK), *own)


def _constrain(
    stream: Stream, key: Array, params: Params, rows: Row, u: Array, bend: Array
) -> tuple[Array, Params]:
    def one(key: Array, row: Row, u: Array) -> tuple[Array, Params]:
        return stream.bound.draw(key, params, row, u, bend, stream.shape.states)

    of_row = jax.vmap(jax.vmap(one, (0, None, 0)), (0, None, 0))
    return jax.vmap(of_row)(jax.random.split(key, u.shape[:3]), rows, u)


def draw_latents(rows: Conditioned, draws: int) -> LatentDraws:
    latents, shape = rows.bound.description.latents, (rows.chains, draws, len(rows.rows.x))
    each = (sum(latent.size for latent in latents.values()) + 1) * 8 + 1
    what = f"{shape[0]} chains of {draws:,} posterior draws for {len(rows.rows.x):,} rows"
    require_memory(
        rows.chains * draws * len(rows.rows.x) * each, what, "Ask for fewer rows or `draws`."
    )
    result = LatentDraws(
        {
            name: np.empty(shape + one.shape, np.int32 if one.support.is_discrete else float)
            for name, one in latents.items()
        },
        np.empty(shape),
        np.empty(shape, bool),
        np.empty(len(rows.rows.x), bool),
    )
    for block in draw_blocks(rows, draws):
        result.doubtful[block.places] = block.doubtful
        pairs = [(result.latents[name], block.latents[name]) for name in latents]
        for whole, part in (
            *pairs,
            (result.acceptance, block.acceptance),
            (result.diverging, block.diverging),
        ):
            room = whole[:, block.draws]
            room[:, :, block.places] = np.moveaxis(part, 0, 2)[:, : room.shape[1]]
    return result


def row_coordinates(labels: pd.Index) -> np.ndarray:
    """The rows' labels in a form that netCDF holds, or their places. Times with a zone are UTC."""
    if not (labels.is_unique and labels.nlevels == 1):
        return np.arange(len(labels))
    if isinstance(labels, pd.DatetimeIndex):
        return labels.to_numpy("datetime64[ns]")
    values = labels.to_numpy()
    return np.array(list(map(str, values))) if values.dtype == object else values


def joined(bound: BoundModel, table: Table, found: list[tuple[Piece, LatentDraws]]) -> LatentDraws:
    """Those of a table's pieces. A group's are in the order of the codes, and a row's by row."""
    if not table.groups:
        return found[0][1]
    order = np.argsort(table.groups.codes[np.concatenate([piece.units for piece, _ in found])])
    latents, shared = {}, bound.description.shared
    for name in bound.description.latents:
        parts = [draws.latents[name] for _, draws in found]
        if name in shared:
            latents[name] = np.concatenate(parts, 2)[:, :, order]
            continue
        shape = (*parts[0].shape[:2], len(table), *parts[0].shape[4:])
        latents[name] = np.empty(shape, parts[0].dtype)
        for (piece, _), part in zip(found, parts, strict=True):
            piece.scatter(latents[name], part, 2)
    health = zip(*(draws[1:] for _, draws in found), strict=True)
    return LatentDraws(latents, *(np.concatenate(one, -1)[..., order] for one in health))


def to_arviz(draws: LatentDraws, table: Table, shared: Collection[str]) -> Any:
    """With the groups `posterior` and `sample_stats`."""
    import xarray

    axes = ("chain", "draw", "group" if table.groups else "row")
    coords = dict(zip(axes, map(np.arange, draws.diverging.shape), strict=True))
    if table.groups:
        coords["group"] = row_coordinates(table.group_labels[np.argsort(table.groups.codes)])
    if not table.groups or draws.latents.keys() - shared:
        coords["row"] = row_coordinates(table.row_labels)
    variables: dict[str, Any] = {}
    own_coords: dict[str, np.ndarray] = {}
    for name, values in draws.latents.items():
        label = name.replace("/", ".")  # ArviZ takes a slash for a group.
        while label in coords or label in variables:
            label += "_"
        own = {f"{label}_dim_{i}": np.arange(size) for i, size in enumerate(values.shape[3:])}
        variables[label] = (*axes[:2], "group" if name in shared else "row", *own), values
        own_coords |= own
    statistics = {
        "diverging": (axes[:2], draws.diverging.any(2)),
        "acceptance_rate": (axes[:2], draws.acceptance.mean(2)),
        f"{axes[2]}_diverging": (axes, draws.diverging),
        f"{axes[2]}_acceptance_rate": (axes, draws.acceptance),
    }
    return container({
        "posterior": xarray.Dataset(variables, coords | own_coords),
        "sample_stats": xarray.Dataset(statistics, {axis: coords[axis] for axis in axes}),
    })  # fmt: skip


def container(groups: dict) -> Any:
    """The installed ArviZ's own, with these datasets."""
    import arviz
    import xarray

    tree = xarray.DataTree.from_dict(groups)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
