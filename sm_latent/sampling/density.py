"""`Density`: checked input and the user's units, around the algorithms of this package."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from sm_latent._numbers import as_float
from sm_latent.data import Row, Table, read_table
from sm_latent.data.units import transform_names
from sm_latent.errors import Finding, ModelError, require_count, warn
from sm_latent.frontends import BoundModel, bind
from sm_latent.model import Params
from sm_latent.posterior import Engine
from sm_latent.sampling.derivatives import estimate_scores
from sm_latent.sampling.imputation import MEAN_DRAWS, Imputation, draw_cells, mean_row, refill
from sm_latent.sampling.latents import draw_latents, require_memory, to_arviz
from sm_latent.sampling.model_sampler import Estimate, ModelSampler, SamplingReport
from sm_latent.sampling.row_chains import Conditioned
from sm_latent.sampling.row_marginals import log_marginals

_KEPT_SAMPLERS = 2
_DEGENERATE = 0.25  # A row's error in nats, at which its weights are worth about 15 draws.
_DISAGREE = (
    "have chains that disagree or diverge, so the result is unreliable there. The posterior may "
    "have several modes or a narrow neck: break the latents' symmetry, or rescale them."
)


class Likelihood(NamedTuple):
    """Each row's log-density and its own Monte Carlo error, and the error that all rows share."""

    values: np.ndarray
    errors: np.ndarray
    shared_error: float


class Density:
    """A model at given parameters.

    Args:
        model: A `Model` or a NumPyro function.
        params: A value for each of its parameters.
        like: Data, of one row or more, that gives the shape and labels of the columns, and the
            units and order of results. Its values matter only as a hint of their size, to
            `transform="standardize"`, and for whether angles start at 0 or at -π.
        transform: As in `fit`.

    >>> from sm_latent import Model
    >>> model = Model.from_log_joint(lambda p, x, z: -((x - p["m"]) ** 2).sum() / 2, {"m": 0.0})
    >>> normal = Density(model, {"m": 1.0}, like=np.zeros((1, 2)))
    >>> normal.score([[0.0, 3.0]])
    array([[ 1., -2.]])
    >>> normal.log_prob([[1.0, 1.0]]).round(3)
    array([-1.838])
    """

    def __init__(self, model: Any, params: Params, *, like: Any, transform: Any = None) -> None:
        sample = read_table(like, missing=True).sample()
        logged = np.array(
            ["log" in str(name) for name in transform_names(transform, sample.layout)]
        )
        values = np.where(logged & (sample.values <= 0), np.nan, sample.values)
        bound = bind(model, replace(sample, values=values), transform)
        own = bound.restore({} if params is None else params)
        if absent := [name for name in own if name not in (params or {})]:
            raise ModelError(f"`params` lacks {absent}. A density needs all of {list(own)}.")
        bound.space.free(own)
        self._set(bound, own)

    @classmethod
    def _of(cls, bound: BoundModel, params: Params, engine: Engine | None = None) -> "Density":
        """The density of a model that is already bound, at `params` in the model's own form."""
        density = object.__new__(Density)
        density._set(bound, params, engine)
        return density

    def _set(self, bound: BoundModel, params: Params, engine: Engine | None = None) -> None:
        self._bound, self._params, self._engine = bound, params, engine
        self.params = bound.export(params)
        self._samplers: dict[int, ModelSampler] = {}
        self._normalisers: dict[tuple[int, bool], tuple[Estimate, Finding | None]] = {}

    def __repr__(self) -> str:
        return f"Density(params={list(self.params)}, row_shape={self._bound.layout.shape})"

    def score(self, x: Any, seed: int = 0) -> np.ndarray:
        """∇ₓ log p(x) for each row, which is the posterior mean of ∇ₓ log p̃(x, z).

        It is exact without continuous latents, and otherwise within about 1% of the scores' size.
        A missing cell gets NaN, and the others get the score of their own marginal.

        Args:
            x: A table, or one row.
            seed: Fixes the random draws.
        """
        table = self._bound.read(x, missing=True)
        rows = table.rows()
        scores = self._bound.units.decode_score(rows, self._scores(table, seed, 0.01))
        return self._per_row(x, scores.reshape(-1, *self._bound.layout.shape))

    def posterior(self, x: Any, seed: int = 0, draws: int = 500) -> Any:
        """Draws of the latents given each row, in ArviZ's own container.

        Variables have the axes (chain, draw, row, …), and a `/` in a name becomes a dot.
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
        table = self._bound.read(x, missing=True)
        found = draw_latents(self._given(table, seed), int(draws))
        _warn_of_rows(table, found.doubtful, _DISAGREE)
        return to_arviz(found, table.row_labels)

    def impute(self, data: Any, draws: int = 20, seed: int = 0) -> Imputation:
        """`data` with each NaN filled in: by its conditional `mean`, and in `draws` random ways.

        The tables keep the type, index, columns and present cells of `data`. This assumes that
        whether a cell is missing does not depend on its own value.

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
        if (partial := holes.any(1) & ~holes.all(1)).any():
            some = table.take(np.flatnonzero(partial))
            (means[partial], drawn[:, partial]), doubtful = draw_cells(
                self._given(some, seed), draws
            )
            _warn_of_rows(some, doubtful, _DISAGREE)
        if (empty := holes.all(1)).any():
            count = draws * empty.sum()
            pool = self.sample(max(count, 4 * MEAN_DRAWS), seed).reshape(-1, layout.width)
            means[empty] = mean_row(self._bound, pool)
            drawn[:, empty] = pool[:count].reshape(draws, -1, layout.width)
        mean, *tables = (refill(data, layout, holes, values) for values in (means, *drawn))
        return Imputation(mean, np.stack(tables) if isinstance(mean, np.ndarray) else tables)

    def sample(self, n: int, seed: int = 0) -> np.ndarray:
        """`n` nearly independent rows, by sequential Monte Carlo on the joint of x and z.

        It warns if independent runs disagree. With no finite normaliser it warns and gives NaN.

        Args:
            n: The number of rows.
            seed: Fixes the random draws.
        """
        require_count("n", n, 0)
        bound = self._bound
        require_memory(16 * int(n) * bound.layout.width, f"{n:,} draws", "Draw them in parts.")
        sampler = self._sampler(seed)
        if sampler.report.problem:
            warn(sampler.report.problem.message)
        return bound.units.decode(sampler.draw(int(n))).reshape(n, *bound.layout.shape)

    def log_prob(
        self,
        x: Any,
        seed: int = 0,
        *,
        method: Literal["auto", "annealing"] = "auto",
        return_error: bool = False,
    ) -> Any:
        """log p(x) = log ∫ p̃(x, z) dz - log ∫∫ p̃(x, z) dx dz, for each row.

        Each integral comes from a closed form, from quadrature in one or two dimensions, or from
        annealing. Missing cells are integrated out.

        Args:
            x: A table, or one row.
            seed: Fixes the random draws.
            method: `"annealing"` uses that for every integral.
            return_error: Whether to return a pair: the values and their Monte Carlo errors.
        """
        if method not in ("auto", "annealing"):
            raise ModelError(f"`method` must be 'auto' or 'annealing', not {method!r}.")
        found = self._likelihood(self._bound.read(x, missing=True), seed, exact=method == "auto")
        values, errors = found.values, np.hypot(found.errors, found.shared_error)
        return (
            (self._per_row(x, values), self._per_row(x, errors))
            if return_error
            else self._per_row(x, values)
        )

    def _sampling_report(self, seed: int = 0) -> SamplingReport:
        """How `sample` fares with this seed. It issues no warning."""
        return self._sampler(seed).report

    def _sampler(self, seed: int) -> ModelSampler:
        require_count("seed", seed, -(2**63))
        sampler = self._samplers.pop(seed, None) or ModelSampler(self._bound, self._params, seed)
        self._samplers = dict([*self._samplers.items(), (seed, sampler)][-_KEPT_SAMPLERS:])
        return sampler

    def _given(self, table: Table, seed: int, *, inside: bool = True) -> Conditioned:
        """The rows as the joint takes them. `inside` moves those on a boundary just off it."""
        require_count("seed", seed, -(2**63))
        (x, c), columns = self._bound.rows(table), self._bound.columns
        if inside:
            on_end = (x == as_float(columns.support.lower)) | (x == as_float(columns.support.upper))
            x = np.where(on_end, as_float(columns.interior(x, xp=np)), x)
        return Conditioned(self._bound, self._params, self._engine, Row(x, c), seed)

    def _scores(self, table: Table, seed: int, tolerance: float) -> np.ndarray:
        """Flat scores in the model's units, with NaN in the holes."""
        rows = self._given(table, seed)
        (scores, stuck, noisy), holes = estimate_scores(rows, tolerance), np.isnan(rows.x)
        _warn_of_rows(table, stuck, _DISAGREE)
        complaint = (
            f"have scores with a Monte Carlo error above {20 * tolerance:.0%}. Average over seeds."
        )
        _warn_of_rows(table, noisy & (tolerance < 0.05), complaint)
        undefined = (~np.isfinite(scores) & ~holes).any(1)
        _warn_of_rows(table, undefined, "have no finite score: the log joint is not finite there.")
        return np.where(holes, np.nan, scores)

    def _likelihood(self, table: Table, seed: int, *, exact: bool = True) -> Likelihood:
        normaliser, rows = self._normaliser(seed, exact), table.rows()
        values, errors = np.zeros(len(rows)), np.zeros(len(rows))
        if not np.isfinite(normaliser.value):
            return Likelihood(values + np.nan, errors + np.nan, np.nan)
        if (seen := ~np.isnan(rows).all(1)).any():
            some = table.take(np.flatnonzero(seen))
            given = self._given(
                some, seed, inside=bool(some.incomplete or self._bound.joint().size)
            )
            values[seen], errors[seen] = log_marginals(given, quadrature=exact)
        slopes = np.where(np.isnan(rows), 1, self._bound.units.slope(rows))
        values += np.log(slopes).sum(1) - seen * normaliser.value
        complaint = (
            "have importance weights that degenerate, so `log_prob` is probably too low there."
        )
        _warn_of_rows(table, errors > _DEGENERATE, complaint)
        _warn_of_rows(table, np.isnan(values), "have a log joint that is NaN. Check the support.")
        return Likelihood(values, errors, normaliser.error)

    def _normaliser(self, seed: int, exact: bool) -> Estimate:
        closed_form = self._bound.description.log_normaliser
        if exact and closed_form and np.isfinite(value := closed_form(self._params)):
            return Estimate(float(value), 0.0)
        if (seed, exact) not in self._normalisers:
            sampler = self._sampler(seed)
            self._normalisers[seed, exact] = (
                sampler.log_normaliser(quadrature=exact),
                sampler.report.problem,
            )
        estimate, problem = self._normalisers[seed, exact]
        if problem:
            warn(problem.message)
        return estimate

    def _per_row(self, x: Any, values: np.ndarray) -> np.ndarray:
        """Results without their first axis, if `x` was one row without it."""
        layout = self._bound.layout
        bare = len(values) == 1 and layout.width > 1 and not hasattr(x, "columns")
        return values[0] if bare and np.shape(x) == layout.shape else values


def _warn_of_rows(table: Table, marked: np.ndarray, complaint: str) -> None:
    if marked.any():
        first = ", ".join(map(str, table.row_labels[marked][:5]))
        more = ", …" if marked.sum() > 5 else ""
        warn(f"{marked.sum()} of {len(marked)} rows ({first}{more}) {complaint}")
