"""The total variation between two samples, and between a density and held-out rows."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sm_latent.data import read_table
from sm_latent.errors import DataError, ModelError
from sm_latent.inference.histograms import distances
from sm_latent.sampling import Density

_LEAST_DRAWS = 4000
_FLOOR_ROWS = 20_000  # The floor is a mean over repeats that draw about this many rows in all.


def total_variation(
    a: Any, b: Any, *, kind: Literal["l1", "sup"] = "l1", bins: Any = None
) -> float:
    """The distance between the histograms p and q of two samples, arrays or DataFrames.

    Above three columns it is the largest over single columns and pairs. Two samples of one law
    are not at distance 0: compare with that floor.

    Args:
        a: One sample.
        b: The other, with the same columns.
        kind: `"l1"` is ½ Σ|p - q|, and `"sup"` is max |p - q|.
        bins: A number of equally full bins for each column, or a list that gives each column a
            number or its edges.

    >>> total_variation([0, 0, 0, 1], [0, 1, 1, 1])
    0.5
    """
    if kind not in ("l1", "sup"):
        raise ModelError(f"`kind` must be 'l1' or 'sup', not {kind!r}.")
    first, second = read_table(a, missing=True), read_table(b, missing=True)
    if first.layout.labels and second.layout.labels and first.layout.shape and second.layout.shape:
        read_table(a, second.layout, missing=True)  # Names any column that it lacks.
        second = read_table(b, first.layout, missing=True)
    if first.layout.width != second.layout.width:
        raise DataError(
            f"The samples differ in width: {first.layout.width} and {second.layout.width} columns."
        )
    for table in (first, second):
        rows = table.rows()
        table.refuse(0, rows, np.isnan(rows), "a missing value (NaN). Drop such rows.")
    return distances(first.rows(), second.rows(), bins)[kind].value


@dataclass(frozen=True)
class TotalVariation:
    """The distance of each kind from a density's draws to held-out rows.

    A floor is the mean distance between two samples of the density itself, at the same sizes, and
    `floor_spread` is the standard deviation of that distance for `l1`. `worst` names the columns
    in which `l1` was found. All are NaN if the density cannot be sampled.
    """

    l1: float
    l1_floor: float
    sup: float
    sup_floor: float
    floor_spread: float
    worst: tuple[str, ...]
    rows: int

    @property
    def above_floor(self) -> bool:
        """Whether `l1` exceeds its floor by more than chance explains."""
        return self.l1 > self.l1_floor + max(4 * self.floor_spread, 0.25 * self.l1_floor)

    def __str__(self) -> str:
        return (
            f"Total variation to {self.rows:,} rows: {self.l1:.3f} (floor {self.l1_floor:.3f} ± "
            f"{self.floor_spread:.3f}), in {', '.join(self.worst) or 'no columns'}. Largest "
            f"difference in a bin: {self.sup:.3f} (floor {self.sup_floor:.3f})."
        )


def total_variation_report(density: Density, held_out: Any, seed: int = 0) -> TotalVariation:
    """Both kinds of distance from `density` to `held_out`, each with its floor.

    Of a very large table a random part is used. Holes in it are left out of each projection.
    """
    rows = held_out_rows(density, held_out)
    size, repeats = max(len(rows), _LEAST_DRAWS), int(np.clip(_FLOOR_ROWS // len(rows), 4, 20))
    draws = density.sample(size + repeats * len(rows), seed).reshape(-1, rows.shape[1])
    if np.isnan(draws).any():
        return TotalVariation(np.nan, np.nan, np.nan, np.nan, np.nan, (), len(rows))
    found = distances(draws[:size], rows)
    stand_ins = np.where(np.isnan(rows), np.nan, draws[size:].reshape(repeats, *rows.shape))
    floors = np.array(
        [[one.value for one in distances(draws[:size], other).values()] for other in stand_ins]
    )
    names = density._bound.layout.names
    return TotalVariation(
        l1=found["l1"].value,
        l1_floor=float(floors[:, 0].mean()),
        sup=found["sup"].value,
        sup_floor=float(floors[:, 1].mean()),
        floor_spread=float(floors[:, 0].std(ddof=1)),
        worst=tuple(names[column] for column in found["l1"].columns),
        rows=len(rows),
    )


def held_out_rows(density: Density, held_out: Any) -> np.ndarray:
    """Flat rows in the density's column order, with angles on the turn that its draws use."""
    units, rows = density._bound.units, density._bound.read(held_out, missing=True).sample().rows()
    if np.isnan(rows).all():
        raise DataError("The held-out data hold no values.")
    return units.turn(rows)
