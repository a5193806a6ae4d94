"""The total variation between two samples, and between a density and held-out rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.data import Table, read_table
from sm_latent.data.frames import abridged
from sm_latent.data.text import merged
from sm_latent.density import Density
from sm_latent.errors import DataError, Finding, ModelError, warn
from sm_latent.inference._shared import covariate_names
from sm_latent.inference.held_out import Rows, read_held_out, settled
from sm_latent.inference.histograms import (
    KINDS,
    Bins,
    Projection,
    distances,
    largest_distances,
    projections,
)

MODEL_DRAWS = 4000  # The fewest that stand for a model. A share of them has an error under 0.01.
_RESAMPLES = 30  # Enough for a standard error that is good to 13%.
_FLOOR_ROWS = 20_000  # The floor is a mean over repeats that draw about this many rows in all.
COPIES = 4, 50  # The fewest and the most copies of a table that are drawn for one purpose.
CONDITIONAL_ROWS = 2000  # Each row with covariates needs draws of its own, so fewer are used.
_REFERENCE_DRAWS = 32  # Among which a value is ranked: a few for each bin.
# A distance is too large if it exceeds its floor both by so many standard deviations, and by a
# share that an estimate's own error would not explain.
_SIGMAS, _EXCESS = 4, 0.25


def total_variation(
    a: Rows, b: Rows, *, kind: Literal["l1", "sup"] = "l1", bins: Bins = None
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
    if kind not in KINDS:
        raise ModelError(f"`kind` must be 'l1' or 'sup', not {kind!r}.")
    first, second = (read_table(one, missing=True, text=True).layout for one in (a, b))
    if first.width != second.width:
        raise DataError(
            f"The samples differ in width: {first.width} and {second.width} columns, "
            f"{abridged(first.names)} and {abridged(second.names)}."
        )
    # Both are read as the first is, with codes for the categories of either.
    like = replace(first, text=merged(first.text, second.text))
    tables = [read_table(one, like, missing=True) for one in (a, b)]
    for table in tables:
        table.refuse(np.isnan, "a missing value (NaN). Drop such rows.")
    found = projections(tables[0].rows(), tables[1].rows(), bins=bins)
    return float(largest_distances(found)[KINDS.index(kind)])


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
        return self.l1 - self.l1_floor > max(_SIGMAS * self.floor_spread, _EXCESS * self.l1_floor)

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
    conditional law. Their last columns are the covariates. If the density cannot be sampled, all
    but the `rows` are NaN.
    """

    table: Table
    draws: np.ndarray
    rows: np.ndarray
    model: np.ndarray
    stand_ins: np.ndarray
    names: list[str]
    findings: list[Finding]

    @property
    def shares(self) -> np.ndarray:
        return self.table.dependence.shares(len(self.rows))

    def resampled(self, seed: int) -> np.ndarray:
        """A bootstrap over rows, clusters or runs, which takes the same ones for every model.

        For each resample it gives the distances of both kinds, and then those that are left once
        the observed gaps are taken off, which are due to chance.
        """
        rng, count = np.random.default_rng(random_key(seed, 3)), len(self.rows)
        chosen = (self.table.dependence.resample(rng, count) for _ in range(_RESAMPLES))
        extra = np.array([np.bincount(one, minlength=count) - 1 for one in chosen])
        # Bessel's correction. Two blocks say nothing of chance.
        freedom = self.table.dependence.degrees_of_freedom(count)
        weights = self.shares * (1 + extra * (np.sqrt(1 + 1 / freedom) if freedom > 1 else np.nan))
        largest = np.array(np.nan)
        for one in self._against(self.rows):
            observed = one.gaps(self.shares)
            each = [distances(gaps) + distances(gaps - observed) for gaps in map(one.gaps, weights)]
            largest = np.fmax(largest, each)
        return largest

    def report(self, seed: int) -> TotalVariation:
        own = self._against(self.rows)
        found = [(*distances(one.gaps(self.shares)), one.columns) for one in own]
        l1, sup = np.fmax.reduce([one[:2] for one in found]).tolist()
        worst = next((columns for value, _, columns in found if value == l1), [])
        if self.table.dependence.independent and not self.table.dependence.weighted:
            floors = np.array([largest_distances(self._against(one)) for one in self.stand_ins])
        else:  # The model cannot draw rows as the design does, so they stand in themselves.
            floors = self.resampled(seed)[:, 2:]
        l1_floor, sup_floor = floors.mean(0).tolist()
        spread, names = float(floors[:, 0].std(ddof=1)), tuple(self.names[i] for i in worst)
        return TotalVariation(
            l1, l1_floor, sup, sup_floor, spread, names, len(self.rows), tuple(self.findings)
        )

    def _against(self, rows: np.ndarray) -> Iterator[Projection]:
        return projections(self.model, rows, len(self.names) - self.table.layout.width)


def total_variation_report(density: Density, held_out: Rows, seed: int = 0) -> TotalVariation:
    """Both kinds of distance from `density` to `held_out`, each with its floor.

    Of a very large table a random part is used. Holes in it are left out of each projection.
    """
    density._bound.require_no_atoms("The total variation", hurdles=False)
    report = draw_samples(density, read_held_out(density, held_out), seed).report(seed)
    for finding in report.findings:
        warn(finding.message)
    return report


def draw_samples(
    density: Density, table: Table, seed: int, others: Sequence[Table] = ()
) -> Samples:
    """What is compared. `others` holds the same rows as each of several models reads them."""
    table, *tables = (one.expanded(table.sample_size) for one in (table, *(others or [table])))
    rng = np.random.default_rng(random_key(seed, 5))
    conditional, dependence = any(one.layout.given for one in tables), table.dependence
    kept = dependence.subset(len(table), CONDITIONAL_ROWS if conditional else table.sample_size)
    context = {
        name: values
        for one in tables
        for name, values in zip(covariate_names(one.layout), one.covariates(kept).T, strict=True)
    }
    table = table.take(kept)
    rows, names = density._bound.units.turn(table.rows()), [*table.layout.names, *context]
    if (holes := np.isnan(rows)).all():
        raise DataError("The held-out data hold no values.")
    table = replace(table, dependence=settled(table.dependence, rows))

    repeats = int(np.clip(_FLOOR_ROWS // len(rows), *COPIES))
    copies = max(-(-MODEL_DRAWS // len(rows)), COPIES[0] * conditional)
    draws, _, findings = density._replicate(
        table, repeats + copies + _REFERENCE_DRAWS * conditional, seed
    )
    if density._bound.description.censored:  # The model does not say how rows come to be censored.
        draws = np.nan * draws
    # The rows come first, then their stand-ins, then the model's own copies.
    compared, reference = np.split(np.vstack([[rows], draws]), [1 + repeats + copies])
    if conditional:
        ties = sum(one == compared for one in reference)  # They are broken at random.
        ranks = sum(one < compared for one in reference) + (1 + ties) * rng.random(compared.shape)
        c = np.tile(np.transpose([*context.values()]), (len(ranks), 1, 1))
        compared = np.dstack([np.where(holes, np.nan, ranks), c])
    else:
        compared[: 1 + repeats, holes] = np.nan
    if np.isnan(draws).any():
        compared[1:] = np.nan
    stand_ins, model = np.split(compared[1:], [repeats])
    return Samples(table, draws, compared[0], np.concatenate(model), stand_ins, names, findings)
