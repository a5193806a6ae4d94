"""The total variation between two samples, and between a density and held-out rows."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.data import Layout, Table, read_table
from sm_latent.data.text import TextColumn, merged
from sm_latent.errors import DataError, Finding, ModelError, warn
from sm_latent.inference.held_out import read_held_out, settled
from sm_latent.inference.histograms import Bootstrap, bootstrap, distances
from sm_latent.density import Density

_LEAST_DRAWS, _RESAMPLES = 4000, 30
_FLOOR_ROWS = 20_000  # The floor is a mean over repeats that draw about this many rows in all.
CONDITIONAL_ROWS = 2000  # Each row with covariates needs draws of its own, so fewer are used.
_REFERENCE_DRAWS = 32  # Among which a value is ranked: a few for each bin.
_LEAST_COPIES = 4  # Of such a table, in the model's own sample.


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
    first, second = (read_table(one, missing=True, text=True) for one in (a, b))
    if first.layout.text or second.layout.text:  # Both get the codes of all categories.
        columns = merged(first.layout.text, second.layout.text)
        first, second = (
            read_table(one, _with_text(table.layout, columns), missing=True)
            for one, table in ((a, first), (b, second))
        )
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


def _with_text(layout: Layout, columns: tuple[TextColumn, ...]) -> Layout:
    return replace(layout, text=tuple(one for one in columns if one.key in layout.keys))


@dataclass(frozen=True)
class TotalVariation:
    """The distance of each kind from a density's draws to held-out rows.

    A floor is the mean distance between two samples of the density itself, at the same sizes, and
    `floor_spread` is the standard deviation of that distance for `l1`. Both allow for clusters and
    lags. `worst` names the columns in which `l1` was found. All are NaN if the density cannot be
    sampled.
    """

    l1: float
    l1_floor: float
    sup: float
    sup_floor: float
    floor_spread: float
    worst: tuple[str, ...]
    rows: int
    findings: tuple[Finding, ...] = field(default=(), repr=False)  # The sampler's trouble.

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


class Samples(NamedTuple):
    """A held-out `table`, and `draws` of it from the model, with the axes (copies, rows, columns).

    What is compared are its `rows`, the `model`'s copies one after another, and `stand_ins` for
    the rows from the model too. With covariates, each modelled column of these holds its value's
    rank among draws at that row's own. That changes no total variation, and bins then follow the
    conditional law. Their last `given` columns are the covariates.
    """

    table: Table
    draws: np.ndarray
    rows: np.ndarray
    model: np.ndarray
    stand_ins: np.ndarray
    names: list[str]
    findings: list[Finding]

    @property
    def given(self) -> int:
        return len(self.names) - self.table.layout.width

    def resampled(self, seed: int) -> Bootstrap:
        """A bootstrap over rows, clusters or runs, which takes the same ones for every model."""
        if not len(self.model):
            return Bootstrap(np.full(_RESAMPLES, np.nan), np.full((_RESAMPLES, 2), np.nan))
        rng, count = np.random.default_rng(random_key(seed, 3)), len(self.rows)
        chosen = (self.table.dependence.resample(rng, count) for _ in range(_RESAMPLES))
        extra = np.array([np.bincount(one, minlength=count) - 1 for one in chosen])
        # Bessel's correction. Two blocks say nothing of chance.
        freedom = self.table.dependence.degrees_of_freedom(count)
        factor = np.sqrt(1 + 1 / freedom) if freedom > 1 else np.nan
        return bootstrap(self.model, self.rows, self.given, 1 + factor * extra)

    def report(self, seed: int) -> TotalVariation:
        count, findings = len(self.rows), tuple(self.findings)
        if not len(self.model):
            return TotalVariation(np.nan, np.nan, np.nan, np.nan, np.nan, (), count, findings)
        found = distances(self.model, self.rows, given=self.given)
        if self.table.dependence.independent:
            each = (distances(self.model, one, given=self.given) for one in self.stand_ins)
            floors = np.array([[one["l1"].value, one["sup"].value] for one in each])
        else:  # The model cannot draw rows that depend on each other, so they stand in themselves.
            floors = self.resampled(seed).chance
        return TotalVariation(
            l1=found["l1"].value,
            l1_floor=float(floors[:, 0].mean()),
            sup=found["sup"].value,
            sup_floor=float(floors[:, 1].mean()),
            floor_spread=float(floors[:, 0].std(ddof=1)),
            worst=tuple(self.names[column] for column in found["l1"].columns),
            rows=count,
            findings=findings,
        )


def total_variation_report(density: Density, held_out: Any, seed: int = 0) -> TotalVariation:
    """Both kinds of distance from `density` to `held_out`, each with its floor.

    Of a very large table a random part is used. Holes in it are left out of each projection.
    """
    report = draw_samples(density, read_held_out(density, held_out), seed).report(seed)
    for finding in report.findings:
        warn(finding.message)
    return report


def draw_samples(density: Density, table: Table, seed: int, others: Any = ()) -> Samples:
    """What is compared. `others` holds the same rows as each of several models reads them."""
    tables, rng = others or [table], np.random.default_rng(random_key(seed, 5))
    conditional, dependence = any(one.layout.given for one in tables), table.dependence
    kept = dependence.subset(len(table), CONDITIONAL_ROWS if conditional else table.sample_size)
    context: dict[str, np.ndarray] = {}
    for one in tables:
        keys = [str(key) if one.layout.labels else f"x[{key}]" for key in one.layout.given.keys]
        context |= dict(zip(keys, one.covariates(kept).T, strict=True))
    table = table.take(kept)
    rows, names = density._bound.units.turn(table.rows()), [*table.layout.names, *context]
    if (holes := np.isnan(rows)).all():
        raise DataError("The held-out data hold no values.")
    table = replace(table, dependence=settled(table.dependence, rows))

    repeats = int(np.clip(_FLOOR_ROWS // len(rows), 4, 40))
    copies = max(-(-_LEAST_DRAWS // len(rows)), _LEAST_COPIES if context else 1)
    reference = _REFERENCE_DRAWS if context else 0
    draws, _, findings = density._replicate(table, repeats + copies + reference, seed)
    if np.isnan(draws).any():
        return Samples(table, draws, rows, rows[:0], rows[:0], names, findings)
    compared = np.concatenate([rows[None], draws[: repeats + copies]])
    if context:
        ties = sum(one == compared for one in draws[-reference:])  # They are broken at random.
        ranks = sum(one < compared for one in draws[-reference:])
        ranks = ranks + (1 + ties) * rng.random(compared.shape)
        c = np.broadcast_to(np.transpose([*context.values()]), (*ranks.shape[:2], len(context)))
        compared = np.dstack([np.where(holes, np.nan, ranks), c])
    else:
        compared[: 1 + repeats, holes] = np.nan
    model = compared[1 + repeats :].reshape(-1, len(names))
    return Samples(table, draws, compared[0], model, compared[1 : 1 + repeats], names, findings)
