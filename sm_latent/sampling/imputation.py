"""Missing cells drawn from the model, and put back into the caller's own kind of table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sm_latent.data import Layout
from sm_latent.data.frames import as_pandas, is_numeric, like_native
from sm_latent.frontends import BoundModel
from sm_latent.sampling.latents import draw_blocks
from sm_latent.sampling.row_chains import BLOCK, Conditioned

MEAN_DRAWS = 1024  # A mean rests on at least this many draws, however few are returned.


class Imputation(NamedTuple):
    """`mean` is the table with conditional means in its holes, and `draws` holds completed tables.

    For an array `draws` is an array with one more axis in front, and otherwise it is a list.
    """

    mean: Any
    draws: Any


class Cells(NamedTuple):
    """Flat rows in the user's units: `means` has the axes (rows, columns), `draws` one before."""

    means: np.ndarray
    draws: np.ndarray


def draw_cells(rows: Conditioned, draws: int) -> tuple[Cells, np.ndarray]:
    """Each row's cells given those that are present, and which rows' chains are in doubt."""
    bound, length = rows.bound, BLOCK * -(-max(draws, MEAN_DRAWS) // (BLOCK * rows.chains))
    # The draws that are kept come from all chains, as far apart as they can be.
    chain, step = np.arange(draws) % rows.chains, np.arange(draws) // rows.chains
    step = (step + 1) * length // (step[-1] + 1) - 1
    sums, counts = np.zeros(rows.x.shape, complex), np.zeros((len(rows.x), 1))
    kept, doubtful = np.empty((draws, *rows.x.shape)), np.empty(len(rows.x), bool)
    for block in draw_blocks(rows, length):
        x = bound.units.decode(block.x)
        sums[block.places] += bound.columns.embed(x)[0].mean((1, 2))
        counts[block.places] += 1
        here = (step >= block.draws.start) & (step < block.draws.stop)
        kept[here, block.places] = x[:, chain[here], step[here] % BLOCK].swapaxes(0, 1)
        doubtful[block.places] = block.doubtful
    return Cells(bound.units.turn(bound.columns.project(sums / counts)), kept), doubtful


def mean_row(bound: BoundModel, x: np.ndarray) -> np.ndarray:
    """The mean along the first axis, in the user's units. For angles it is the circular mean."""
    points, count = bound.columns.embed(x.reshape(-1, x.shape[-1]))[0], x[0].size // x.shape[-1]
    owner = np.arange(len(points)) % count
    centres = weighted_centres(bound, points, np.ones(len(points)), owner, count)
    return bound.units.turn(bound.columns.project(centres)).reshape(x.shape[1:])


def weighted_centres(
    bound: BoundModel, points: np.ndarray, weights: np.ndarray, owner: np.ndarray, count: int
) -> np.ndarray:
    """The mean of each owner's embedded points. Text of over two categories gets its likeliest."""
    sums, used = np.zeros((count, points.shape[1]), complex), ~(weights <= 0)
    points, weights, owner = points[used], weights[used], owner[used]
    np.add.at(sums, owner, weights[:, None] * points)
    with np.errstate(invalid="ignore", divide="ignore"):
        centres = sums / np.bincount(owner, weights, count)[:, None]
    for place, column in bound.layout.levels.items():
        if len(column.levels) > 2:
            chances = np.zeros((count, len(column.levels)))
            codes = np.nan_to_num(points[:, place].real).round().astype(int)
            np.add.at(chances, (owner, codes), weights)
            centres[:, place] = chances.argmax(1) + 0 * centres[:, place]
    return centres


def with_labels(layout: Layout, rows: np.ndarray) -> Any:
    """Flat rows in a row's shape or, if some columns are text, as a DataFrame with its labels."""
    if not layout.text:
        return rows.reshape(len(rows), *layout.shape)
    frame = pd.DataFrame(rows, columns=pd.Index(list(layout.keys), tupleize_cols=False))
    for place, column in layout.levels.items():
        frame[column.key] = column.decode(rows[:, place])
    return frame


def refill(data: Any, layout: Layout, holes: np.ndarray, values: np.ndarray, whole: Any) -> Any:
    """A copy of `data` with `values` in its `holes`, which are flat rows in the layout's order.

    The columns that are marked as `whole` keep their type.
    """
    levels = layout.levels

    def filled_column(old: pd.Series, i: int) -> pd.Series:
        if holes[:, i].any() and i in levels and not is_numeric(old):
            new = np.asarray(levels[i].decode(values[:, i]), object)
            return old.mask(holes[:, i], new)
        return _refill_column(old, holes[:, i], values[:, i], whole[i])

    if isinstance(data, Mapping):
        frame = refill(pd.DataFrame(data), layout, holes, values, whole)
        return {
            name: frame[name] if isinstance(old, pd.Series) else frame[name].to_numpy()
            for name, old in data.items()
        }
    if isinstance(data, pd.Series):
        return filled_column(data, 0)
    if isinstance(data, pd.DataFrame):
        frame = data.copy()
        for i, label in enumerate(layout.labels or data.columns[list(layout.keys)]):
            frame[label] = filled_column(data[label], i).array
        return frame
    if not isinstance(data, np.ndarray) and (frame := as_pandas(data)) is not data:
        filled = pd.DataFrame(refill(frame, layout, holes, values, whole))
        return like_native(
            filled[list(layout.labels)] if layout.header and layout.labels else filled, data
        )
    array = np.array(data)
    if array.dtype.names:
        frame = refill(pd.DataFrame(array), layout, holes, values, whole)
        for name in array.dtype.names:
            array[name] = frame[name]
        return array
    if holes.any():
        array = array if array.dtype.kind in "fO" else array.astype(float)
        if levels and array.dtype.kind == "O":
            values = with_labels(layout, values).to_numpy(object)
        rows, columns = np.nonzero(holes)
        if layout.header and array.shape[-1] == len(layout.header):
            columns = np.array([layout.header.index(key) for key in layout.keys])[columns]
        array.flat[rows * (array.size // len(holes)) + columns] = values[holes]
    return array


def _refill_column(
    column: pd.Series, holes: np.ndarray, values: np.ndarray, whole: bool
) -> pd.Series:
    """Whole numbers with holes become floats of the same family, unless the values are `whole`."""
    if not holes.any():
        return column.copy()
    boolean = pd.api.types.infer_dtype(column) == "boolean"
    if whole and (boolean or column.dtype.kind in "iu") and not np.isnan(values[holes]).any():
        return column.mask(holes, np.nan_to_num(values).astype(bool if boolean else int))
    if column.dtype.kind != "f":
        nullable = column.dtype.kind in "biu"
        column = column.astype("Float64") if nullable else pd.to_numeric(column.astype(object))
    filled = column.to_numpy(float, na_value=np.nan, copy=True)
    filled[holes] = values[holes]
    return pd.Series(filled, column.index, name=column.name).astype(column.dtype)
