"""`Density`: checked input and the user's units, around the algorithms of this package."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from sm_latent._numbers import as_float, precision, random_key
from sm_latent._progress import long_work
from sm_latent._types import Data, Given, Transform
from sm_latent.data import Row, Table, dependence_like, read_table
from sm_latent.data.units import transform_names
from sm_latent.density.conditioned import Conditioned
from sm_latent.density.derivatives import estimate_scores
from sm_latent.density.imputation import Imputation, refill, with_labels
from sm_latent.density.latents import draw_latents, joined, require_memory, to_arviz
from sm_latent.errors import Finding, ModelError, require_count, warn
from sm_latent.frontends import BoundModel, ModelLike, bind
from sm_latent.frontends.pooling import Piece, pieces
from sm_latent.integrals import Status, completed, masses
from sm_latent.integrals.integrand import take
from sm_latent.integrals.integrator import ERROR
from sm_latent.integrals.views import Masses
from sm_latent.model import Params
from sm_latent.posterior import Engine

IMPROPER, UNRELIABLE = "no finite normaliser", "unreliable draws"
_NORMALISER_ERROR = 0.004  # What the mean log normaliser of a table's rows aims at, in nats.
# The ends of sentences about the model, at some covariates, and about rows that lack something.
_OF_MODEL = {
    Status.INFINITE: Finding(
        IMPROPER,
        "seems to have no finite normaliser, or no mass, so the result is NaN. Constrain the "
        "parameters so that it decays in every direction, or declare the columns' support.",
    ),
    Status.IN_DOUBT: Finding(
        UNRELIABLE,
        "has draws and a likelihood that are unreliable. It may have very many modes, mass within "
        "rounding of a boundary, or no finite normaliser. Compare results between seeds.",
    ),
}
_OF_ROWS = {
    Status.INFINITE: "have latents or missing cells with no finite normaliser, or no mass.",
    Status.IN_DOUBT: "have latents or missing cells whose importance weights degenerate, or whose "
    "mass lies within rounding of a boundary, so the result is unreliable there. Break the "
    "latents' symmetries, or write separate modes as a discrete latent.",
}
_DISAGREE = (
    "have chains that disagree or diverge, so the result is unreliable there. The posterior may "
    "have several modes or a narrow neck: break the latents' symmetry, or rescale them."
)


class LogDensities(NamedTuple):
    """Each row's log density and its Monte Carlo error, and what normalisers add to the mean's."""

    values: np.ndarray
    errors: np.ndarray
    shared_error: float


class Prediction(NamedTuple):
    """`mean` has the axes (rows, modelled columns), and `draws` has one more in front."""

    mean: np.ndarray
    draws: np.ndarray


class Replicas(NamedTuple):
    """Draws at the covariates of a table's rows, as in a `Prediction`, and any trouble they met."""

    draws: np.ndarray
    means: np.ndarray
    findings: list[Finding]

    def told(self) -> "Replicas":
        """The same, once the user has been warned."""
        for finding in self.findings:
            warn(finding.message)
        return self


class Density:
    """A model at given parameters.

    Args:
        model: A `Model` or a NumPyro function.
        params: A value for each of its parameters.
        like: Data, of one row or more, that gives the shape and labels of the columns, and the
            units and order of results. Its values matter only as a hint of their size, to
            `transform="standardize"`, and for whether angles start at 0 or at -π.
        transform: As in `fit`.
        given: As in `fit`. The density is then conditional on these columns of `like`, and every
            table that it is asked about must hold them.
        groups: As in `fit`. The groups of `like` are those that `predict` knows.

    >>> from sm_latent import Model
    >>> model = Model.from_log_joint(lambda p, x, z: -((x - p["m"]) ** 2).sum() / 2, {"m": 0.0})
    >>> normal = Density(model, {"m": 1.0}, like=np.zeros((1, 2)))
    >>> normal.score([[0.0, 3.0]])
    array([[ 1., -2.]])
    >>> normal.log_prob([[1.0, 1.0]]).round(3)
    array([-1.838])
    """

    @precision()
    def __init__(
        self,
        model: ModelLike,
        params: Params,
        *,
        like: Data,
        transform: Transform = None,
        given: Given = None,
        groups: Hashable = None,
    ) -> None:
        self._like = read_table(like, missing=True, given=given, groups=groups, text=True)
        sample = self._like.sample()
        logged = np.array(
            ["log" in str(name) for name in transform_names(transform, sample.layout)]
        )
        values = np.where(logged & (sample.values <= 0), np.nan, sample.values)
        bound = bind(model, replace(sample, values=values), transform)
        own = bound.restore({} if params is None else params)
        if absent := [name for name in own if name not in (params or {})]:
            raise ModelError(f"`params` lacks {absent}. A density needs all of {list(own)}.")
        bound.space.free(own)
        self._set(bound, own, None, True)

    @classmethod
    def _of(cls, bound: BoundModel, params: Params, engine: Engine | None = None) -> "Density":
        """The density of a model that is already bound, at `params` in the model's own form."""
        density = object.__new__(Density)
        density._set(bound, params, engine, False)
        return density

    def _set(
        self, bound: BoundModel, params: Params, engine: Engine | None, progress: bool
    ) -> None:
        self._bound, self._params, self._engine, self._progress = bound, params, engine, progress
        self.params = bound.export(params)
        self._normalisers: dict[tuple[int, bool], Masses] = {}  # Of a model with no covariates.

    def __repr__(self) -> str:
        layout = self._bound.layout
        given = f", given={layout.given.keys}" if layout.given else ""
        return f"Density(params={list(self.params)}, row_shape={layout.shape}{given})"

    @long_work
    def score(self, x: Data, seed: int = 0) -> np.ndarray:
        """∇ₓ log p(x) for each row, which is the posterior mean of ∇ₓ log p̃(x, z).

        It is exact without continuous latents, and otherwise within about 1% of the scores' size.
        A missing cell gets NaN, and the others get the score of their own marginal. On a sphere or
        a simplex it is the part of the gradient along the surface. A discrete cell gets NaN.

        Args:
            x: A table, or one row.
            seed: Fixes the random draws.
        """
        if self._bound.columns.discrete.all():
            raise ModelError(
                "A score is a derivative in x, and every column is discrete. For the ratio of two "
                "rows' chances, subtract their `log_prob`."
            )
        self._bound.require_no_atoms("A score")
        table = self._bound.read(x, missing=True)
        scores = self._bound.columns.tangent(self._rows(table).x, self._scores(table, seed, 0.01))
        scores = self._bound.units.decode_score(table.rows(), scores)
        return self._per_row(x, scores.reshape(-1, *self._bound.layout.shape))

    @long_work
    def posterior(self, x: Data, seed: int = 0, draws: int = 500) -> Any:
        """Draws of the latents given each row, in ArviZ's own container.

        Variables have the axes (chain, draw, row, …), and a `/` in a name becomes a dot. A group's
        latents have the axis `group` in place of `row`, with the groups' labels.
        `sample_stats` holds divergences and acceptance, over all rows and for each.

        Args:
            x: A table, or one row.
            seed: Fixes the random draws.
            draws: The number in each chain.
        """
        require_count("draws", draws)
        if not self._bound.description.latents:
            raise ModelError(
                "The model has no latents, so it has no posterior. For NaN, see `impute`."
            )
        return self._posterior(self._read(x), int(draws), seed)

    @long_work
    def impute(self, data: Data, draws: int = 20, seed: int = 0) -> Imputation:
        """`data` with each NaN filled in: by its conditional `mean`, and in `draws` random ways.

        The tables keep the type, index, columns and present cells of `data`. This assumes that
        whether a cell is missing does not depend on its own value. The mean of a binary cell is
        the chance of a 1, and that of text is its likeliest category.

        Args:
            data: A table with NaN in its missing cells.
            draws: The number of completed tables.
            seed: Fixes the random draws.
        """
        require_count("draws", draws)
        table, layout = self._bound.read(data, missing=True), self._bound.layout
        cells = len(table) * max(layout.width, len(getattr(data, "columns", ())))
        what = f"{draws:,} draws of a table of {cells:,} cells"
        require_memory(16 * int(draws) * cells, what, "Ask for fewer rows or `draws`.")
        holes = np.isnan(table.rows())
        means, drawn = np.zeros(holes.shape), np.zeros((draws, *holes.shape))
        discrete = self._bound.columns.discrete
        # The other rows of its group tell of a hole too.
        if len(places := np.flatnonzero(table.among_members(table.by_unit(holes.any(1))))):
            found = self._complete(table.take(places), int(draws), seed, means=True)
            drawn[:, places], means[places], _ = found.told()
        mean = refill(data, layout, holes, means, np.zeros_like(discrete))
        tables = [refill(data, layout, holes, values, discrete) for values in drawn]
        return Imputation(mean, np.stack(tables) if isinstance(mean, np.ndarray) else tables)

    @long_work
    def predict(self, table: Data, draws: int = 200, seed: int = 0) -> Prediction:
        """x given each row's covariates: its `mean`, and `draws` of it.

        `mean` is an array of rows × modelled columns, and `draws` has one more axis in front. The
        mean does not rest on those draws alone, and for an angle it is the circular mean. Both
        take the parameters as known. Where there is no finite normaliser it warns and gives NaN.
        On a sphere the mean is a direction. Text comes as codes, and with over two categories its
        mean is the likeliest.

        A row of a fitted group is predicted given that group's fitted rows. A new label gives a
        new group, whose latents are drawn afresh. `impute` sees only the rows that it is given.

        Args:
            table: The covariates. Modelled columns may be absent, and are ignored: to condition
                on some of them too, use `impute`.
            draws: The number for each row.
            seed: Fixes the random draws.
        """
        require_count("draws", draws)
        rows = self._bound.read_covariates(table)
        both = rows.with_its_groups(self._known_rows()) if rows.groups else rows
        found = self._complete(both, int(draws), seed, means=True)
        return Prediction(found.told().means[: len(rows)], found.draws[:, : len(rows)])

    @long_work
    def sample(self, n: int, seed: int = 0) -> Any:
        """`n` nearly independent rows. Whatever is not a proper distribution is annealed.

        It warns if the weights degenerate. With no finite normaliser it warns and gives NaN.
        With covariates, each draw takes those of a random training row, and the result holds the
        modelled columns. To choose the covariates, use `predict`. It is an array or, if some
        columns are text, a DataFrame.

        Args:
            n: The number of rows.
            seed: Fixes the random draws.
        """
        require_count("n", n, 0)
        layout = self._bound.layout
        return with_labels(layout, self._draw(int(n), seed).told().draws.reshape(n, layout.width))

    @long_work
    def log_prob(
        self,
        x: Data,
        seed: int = 0,
        *,
        method: Literal["auto", "annealing"] = "auto",
        return_error: bool = False,
    ) -> Any:
        """log p(x) = log ∫ p̃(x, z) dz - log ∫∫ p̃(x, z) dx dz, for each row.

        Proper distributions integrate to one with no work. What is left takes a closed form, a sum,
        quadrature in one or two dimensions, or annealing. Missing cells are integrated out. With
        covariates this is log p(x | c), and each distinct c gets a normaliser of its own. With
        groups it is a Series with one value for each group in `x`, under its label.

        Args:
            x: A table, or one row.
            seed: Fixes the random draws.
            method: `"annealing"` uses that for every integral.
            return_error: Whether to return a pair: the values and their Monte Carlo errors.
        """
        if method not in ("auto", "annealing"):
            raise ModelError(f"`method` must be 'auto' or 'annealing', not {method!r}.")
        found = self._likelihood(table := self._read(x), seed, exact=method == "auto")
        values, errors = (
            table.by_group(one) if table.groups else self._per_row(x, one) for one in found[:2]
        )
        return (values, errors) if return_error else values

    def _draw(self, count: int, seed: int) -> Replicas:
        """`count` rows, at the covariates of random training rows."""
        require_count("seed", seed, -(2**63))
        sample = self._bound.sample
        require_memory(16 * count * sample.layout.width, f"{count:,} draws", "Draw them in parts.")
        if not sample.layout.given:
            return self._replicate(sample.take(np.zeros(1, int)), count, seed)
        chances = sample.dependence.shares(len(sample)) / len(sample)
        chosen = np.random.default_rng(random_key(seed, 4)).choice(len(sample), count, p=chances)
        if not (sample.groups and count):
            return self._replicate(sample.take(chosen), 1, seed)
        # Each comes from another copy of its whole group.
        owners = sample.groups.of_row[chosen]
        rows = np.sort(sample.groups.rows(np.unique(owners)))
        copy = pd.Series(owners).groupby(owners).cumcount().to_numpy()
        found = self._replicate(sample.take(rows), copy.max() + 1, seed)
        return found._replace(draws=found.draws[copy, np.searchsorted(rows, chosen)][None])

    def _known_rows(self) -> Table:
        """Those of the groups that `predict` knows."""
        return self._like

    def _read(self, x: Data) -> Table:
        """In a group, a row with a frequency is there so many times."""
        bound = self._bound
        counts = dependence_like(x, bound.sample).get("frequencies") if bound.grouped else None
        return bound.check(read_table(x, bound.layout, missing=True, frequencies=counts))

    def _pieces(self, table: Table) -> list[tuple["Density", Piece]]:
        """With the density of each, in which a whole group is one row."""
        found = pieces(self._bound, table)
        return [(Density._of(one.bound, self._params, self._engine), one) for one in found]

    def _cells(self, table: Table, find: Callable[["Density", Table], np.ndarray]) -> np.ndarray:
        """What `find` gives for the cells of each piece, with the last axes (rows, columns)."""
        found = [(piece, find(own, piece.table)) for own, piece in self._pieces(table)]
        whole = np.empty((*found[0][1].shape[:-2], len(table), table.layout.width))
        for piece, values in found:
            piece.scatter(whole, values, whole.ndim - 2)
        return whole

    def _posterior(self, table: Table, draws: int, seed: int) -> Any:
        found = []
        for number, (own, piece) in enumerate(self._pieces(table)):
            found.append((piece, draw_latents(own._given(piece.table, seed + number), draws)))
            _warn_of_rows(piece.table, found[-1][1].doubtful, _DISAGREE)
        return to_arviz(joined(self._bound, table, found), table, self._bound.description.shared)

    def _replicate(self, table: Table, copies: int, seed: int, *, means: bool = False) -> Replicas:
        """Copies of a table drawn from the model. Its means are accurate only if asked for."""
        return self._complete(table, copies, seed, means, empty=True)

    def _complete(
        self, table: Table, copies: int, seed: int, means: bool, empty: bool = False
    ) -> Replicas:
        """The same for its holes alone or, if its rows are to be `empty`, for all cells."""
        require_count("seed", seed, -(2**63))
        what = f"{copies:,} draws for each of {len(table):,} rows"
        require_memory(16 * copies * table.rows().size, what, "Ask for fewer rows or `draws`.")
        if table.groups:
            findings: list[Finding] = []

            def stacked(own: Density, wide: Table) -> np.ndarray:
                found = own._complete(wide, copies, seed + wide.layout.width, means, empty)
                findings.extend(found.findings)
                return np.concatenate([found.means[None], found.draws])

            both = self._cells(table, stacked)
            return Replicas(both[1:], both[0], findings)
        bound, rows = self._bound, self._rows(table)
        rows = bound.empty(rows.c) if empty else rows
        if not copies * len(table):
            return Replicas(np.zeros((copies, *rows.x.shape)), rows.x, [])
        own, groups = distinct(rows)
        found = completed(bound, self._params, own, copies * np.bincount(groups), seed, means)
        by_row = found.x.reshape(len(table), copies, bound.layout.width)
        by_row = bound.units.decode(by_row[np.argsort(np.argsort(groups, kind="stable"))])
        findings = _complaints(table, found.status[groups], bound.is_empty(rows))
        return Replicas(by_row.swapaxes(0, 1), found.means[groups], findings)

    def _rows(self, table: Table, *, inside: bool = True) -> Row:
        """The rows as the joint takes them. `inside` moves those on a boundary just off it."""
        (x, c), columns = self._bound.rows(table), self._bound.columns
        on_end = (x == as_float(columns.support.lower)) | (x == as_float(columns.support.upper))
        return Row(np.where(on_end & inside, as_float(columns.interior(x, xp=np)), x), c)

    def _given(self, table: Table, seed: int) -> Conditioned:
        require_count("seed", seed, -(2**63))
        return Conditioned(self._bound, self._params, self._engine, self._rows(table), seed)

    def _scores(self, table: Table, seed: int, tolerance: float) -> np.ndarray:
        """Flat scores in the model's units, with NaN in the holes."""
        if table.groups:
            return self._cells(table, lambda own, wide: own._scores(wide, seed, tolerance))
        rows = self._given(table, seed)
        (scores, stuck, noisy), holes = estimate_scores(rows, tolerance), np.isnan(rows.rows.x)
        holes |= self._bound.columns.discrete
        _warn_of_rows(table, stuck, _DISAGREE)
        complaint = (
            f"have scores with a Monte Carlo error above {20 * tolerance:.0%}. Average over seeds."
        )
        _warn_of_rows(table, noisy & (tolerance < 0.05), complaint)
        undefined = (~np.isfinite(scores) & ~holes).any(1)
        _warn_of_rows(table, undefined, "have no finite score: the log joint is not finite there.")
        return np.where(holes, np.nan, scores)

    def _likelihood(self, table: Table, seed: int, *, exact: bool = True) -> LogDensities:
        """A row of a group has an even part of the group's value and error."""
        require_count("seed", seed, -(2**63))
        if table.groups:
            both, shared = np.empty((2, len(table.groups.sizes))), 0.0
            for own, piece in self._pieces(table):
                *both[:, piece.units], error = own._likelihood(piece.table, seed, exact=exact)
                shared = math.hypot(shared, error * len(piece.units) / len(table))
            return LogDensities(table.among_members(both[0]), table.among_members(both[1]), shared)
        bound, cells = self._bound, table.rows()
        bound.require_density_at_zeros(table)
        rows = self._rows(table, inside=bool(table.incomplete or bound.joint().size))
        (log_z, z_errors, status), groups = self._normaliser(rows, seed, exact)
        findings = _complaints(table, status, np.ones(len(table), bool))
        seen = ~np.isnan(cells).all(1) & (status != Status.INFINITE)
        values, errors, own = np.where(status == Status.INFINITE, np.nan, 0), 0.0 * seen, 0 * status
        values[seen], errors[seen], own[seen] = masses(
            bound, self._params, take(rows, seen), seed, exact=exact
        )
        log_jacobian = np.log(np.where(np.isnan(cells), 1, bound.units.slope(cells))).sum(1)
        values += log_jacobian - np.where(seen, log_z, 0)
        for finding in [*findings, *_complaints(table, own, seen & False)]:
            warn(finding.message)
        undefined = seen & np.isnan(values) & (own == Status.SOUND)
        _warn_of_rows(table, undefined, "have a log joint that is NaN. Check the support.")
        shared = np.linalg.norm(np.bincount(groups, seen * z_errors)) / len(table)
        return LogDensities(values, np.hypot(errors, seen * z_errors), float(shared))

    def _normaliser(self, rows: Row, seed: int, exact: bool) -> tuple[Masses, np.ndarray]:
        """That of each row, and which of the distinct covariates it has."""
        bound, (empty, groups) = self._bound, distinct(self._bound.empty(rows.c))
        closed_form, count = bound.description.log_normaliser, len(empty.x)
        value = closed_form(self._params) if closed_form and exact else np.nan
        if np.isfinite(value) or (exact and bound.known.normalised):
            found = Masses(
                np.full(count, np.nan_to_num(value)), np.zeros(count), np.zeros(count, int)
            )
        elif not (found := self._normalisers.get((seed, exact))):  # type: ignore[assignment]
            tolerance = min(_NORMALISER_ERROR * count**0.5, ERROR)
            found = masses(bound, self._params, empty, seed, tolerance, exact)
            if not bound.layout.given:
                self._normalisers[seed, exact] = found
        return take(found, groups), groups

    def _per_row(self, x: Data, values: np.ndarray) -> np.ndarray:
        """Results without their first axis, if `x` was one row without it."""
        layout = self._bound.layout
        shape = (len(layout.header),) if layout.header else layout.shape
        bare = len(values) == 1 and math.prod(shape) > 1 and not hasattr(x, "columns")
        return values[0] if bare and np.shape(x) == shape else values


def distinct(rows: Row) -> tuple[Row, np.ndarray]:
    """The distinct rows, and each row's place among them."""
    keys = np.hstack([np.nan_to_num(rows.x, nan=np.inf), rows.c])
    _, first, groups = np.unique(keys, return_index=True, return_inverse=True, axis=0)
    return take(rows, first), groups


def _complaints(table: Table, status: np.ndarray, empty: np.ndarray) -> list[Finding]:
    """What is wrong with the integrals of a table's rows, which are `empty` or have cells."""
    found = []
    for kind, (name, complaint) in _OF_MODEL.items():
        if (marked := (status == kind) & empty).any():
            where = f"At the covariates of {_some_rows(table, marked)}, the"
            found.append(
                Finding(name, f"{where if table.layout.given else 'The'} density {complaint}")
            )
        if (marked := (status == kind) & ~empty).any():
            found.append(Finding(name, f"{_some_rows(table, marked)} {_OF_ROWS[kind]}"))
    return found


def _warn_of_rows(table: Table, marked: np.ndarray, complaint: str) -> None:
    if marked.any():
        warn(f"{_some_rows(table, marked)} {complaint}")


def _some_rows(table: Table, marked: np.ndarray) -> str:
    first, more = ", ".join(map(str, table.row_labels[marked][:5])), ", …" * int(marked.sum() > 5)
    return f"{marked.sum()} of {len(marked)} rows ({first}{more})"
