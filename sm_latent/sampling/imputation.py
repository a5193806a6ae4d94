"""Missing cells drawn from the model, and put back into the caller's own kind of table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sm_latent.data import Layout
from sm_latent.data.frames import as_pandas, like_native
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
        x = bound.units.decode(block.x.astype(float))
        sums[block.places] += bound.columns.embed(x)[0].mean((1, 2))
        counts[block.places] += 1
        here = (step >= block.draws.start) & (step < block.draws.stop)
        kept[here, block.places] = x[:, chain[here], step[here] % BLOCK].swapaxes(0, 1)
        doubtful[block.places] = block.doubtful
    return Cells(bound.units.turn(bound.columns.project(sums / counts)), kept), doubtful


def mean_row(bound: BoundModel, x: np.ndarray) -> np.ndarray:
    """The mean along the first axis, in the user's units. For angles it is the circular mean."""
    return bound.units.turn(bound.columns.project(bound.columns.embed(x)[0].mean(0)))


def refill(data: Any, layout: Layout, holes: np.ndarray, values: np.ndarray) -> Any:
    """A copy of `data` with `values` in its `holes`, which are flat rows in the layout's order."""
    if isinstance(data, Mapping):
        frame = refill(pd.DataFrame(data), layout, holes, values)
        return {
            name: frame[name] if isinstance(old, pd.Series) else frame[name].to_numpy()
            for name, old in data.items()
        }
    if isinstance(data, pd.Series):
        return _refill_column(data, holes[:, 0], values[:, 0])
    if isinstance(data, pd.DataFrame):
        frame = data.copy()
        for i, label in enumerate(layout.labels or data.columns[list(layout.keys)]):
            frame[label] = _refill_column(data[label], holes[:, i], values[:, i]).array
        return frame
    if not isinstance(data, np.ndarray) and (frame := as_pandas(data)) is not data:
        filled = pd.DataFrame(refill(frame, layout, holes, values))
        return like_native(
            filled[list(layout.labels)] if layout.header and layout.labels else filled, data
        )
    array = np.array(data)
    if array.dtype.names:
        frame = refill(pd.DataFrame(array), layout, holes, values)
        for name in array.dtype.names:
            array[name] = frame[name]
        return array
    if holes.any():
        array = array if array.dtype.kind in "fO" else array.astype(float)
        rows, columns = np.nonzero(holes)
        if layout.header and array.shape[-1] == len(layout.header):
            columns = np.array([layout.header.index(key) for key in layout.keys])[columns]
        array.flat[rows * (array.size // len(holes)) + columns] = values[holes]
    return array


def _refill_column(column: pd.Series, holes: np.ndarray, values: np.ndarray) -> pd.Series:
    """Whole numbers with holes become floats of the same family."""
    if not holes.any():
        return column.copy()
    if column.dtype.kind != "f":
        nullable = column.dtype.kind in "biu"
        column = column.astype("Float64") if nullable else pd.to_numeric(column.astype(object))
    filled = column.to_numpy(float, na_value=np.nan, copy=True)
    filled[holes] = values[holes]
    return pd.Series(filled, column.index, name=column.name).astype(column.dtype)
