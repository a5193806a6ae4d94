"""A model bound to a table's shape, units and support."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import evaluate
from sm_latent._numbers import as_float, float_type
from sm_latent.data import Layout, Row, Table, Units, dependence_like, read_covariates, read_table
from sm_latent.data.frames import abridged
from sm_latent.data.units import transform_names
from sm_latent.errors import DataError, ModelError, warn
from sm_latent.frontends.indices import IndexCheck
from sm_latent.frontends.model import Model, as_model
from sm_latent.frontends.tracing import flatten_model
from sm_latent.geometry import Columns, Support
from sm_latent.model import Description, Joint, Params, Space, build_joint
from sm_latent.model.discrete import MAX_STATES, DiscreteSum, plan_sum
from sm_latent.model.gaps import GapSum, completions
from sm_latent.model.joint import fill
from sm_latent.model.latents import Flattened, is_half_line
from sm_latent.model.parameters import in_double, override

_NO_DENSITY = (
    "and the model has no finite density where that share is zero, as with log x or a Dirichlet. "
    "Use a model that is finite there, such as one of log(x + 0.001). Or fit with "
    "Implicit(margin=...), which uses the rows whose shares all exceed the margin, and leave the "
    "rows with zeros out of likelihoods."
)
_NO_LIKELIHOOD = (
    "on the boundary, where the model has no finite density, so the likelihood has no maximum. "
    "Use a model that is finite there, or score matching, which gives that cell no weight."
)


@dataclass(frozen=True)
class BoundModel:
    """Everything about a model that depends on the data. All of it follows from `sample`.

    Rows in the user's units are `encode`d into the model's, and parameters are `restore`d from
    the user's form. `columns`, `space` and the joints work in the model's.
    """

    model: Model
    sample: Table
    transform: list[str | None]
    units: Units
    columns: Columns
    space: Space
    flattened: Flattened
    _joints: dict[tuple[bool, int], Joint] = field(default_factory=dict)

    @property
    def description(self) -> Description:
        return self.flattened.description

    @property
    def layout(self) -> Layout:
        return self.sample.layout

    def joint(self, incomplete: bool = False, states: int | None = None) -> Joint:
        """An `incomplete` one sums over discrete holes too: by default, as many as the sample's."""
        if states is None:
            states = self.gaps(self.sample.rows()).states if incomplete else 1
        if (incomplete, states) not in self._joints:
            gaps = GapSum(self.columns, states)
            self._joints[incomplete, states] = build_joint(
                self.flattened, self.discrete, gaps, incomplete, self.trials
            )
        return self._joints[incomplete, states]

    def joint_at(self, x: np.ndarray) -> Joint:
        """The cheapest joint that serves the rows x."""
        return self.joint(bool(np.isnan(x[:, ~self.columns.discrete]).any()), self.gaps(x).states)

    def joint_for(self, table: Table) -> Joint:
        """The same for a table, and for the sample, which all processes share."""
        if not (table.incomplete and self.columns.discrete.any()):
            return self.joint(table.incomplete, 1)
        worst = []
        for part in (table, self.sample):
            for start, rows in part.chunks():
                counts = completions(self.columns, rows)
                if counts.max() > MAX_STATES:
                    raise _too_many(counts, part.row_labels[start:])
                continuous = np.isnan(rows[:, ~self.columns.discrete]).any(1)
                worst += [rows[counts.argmax()], rows[continuous.argmax()]]
        return self.joint_at(np.array(worst))

    def gaps(self, x: np.ndarray) -> GapSum:
        """The sum that covers the discrete holes of all the rows x."""
        counts = completions(self.columns, x)
        if counts.max(initial=1) > MAX_STATES:
            raise _too_many(counts, None)
        return GapSum(self.columns, int(counts.max(initial=1)))

    @cached_property
    def discrete(self) -> DiscreteSum:
        return plan_sum(self.flattened, self.trials)

    @cached_property
    def floor(self) -> np.ndarray:
        """The description's floors as entries of θ, and -∞ where there is none."""
        floors = self.description.floors
        theta = self.space.free(self.description.params | floors) if floors else 0.0
        return np.where(np.isin(self.space.owners, list(floors)), theta, -np.inf)

    def trials(self, count: int = 12) -> tuple[Params, np.ndarray, np.ndarray, np.ndarray]:
        """Stacked random values of (params, x, c, u), at which nothing vanishes by coincidence."""
        rng = np.random.default_rng(0)
        start = self.space.free(self.description.params)
        params = [
            self.space.params(start + 0.5 * rng.normal(size=start.shape)) for _ in range(count)
        ]
        positions = rng.integers(len(self.sample), size=count)
        x, c = self.typical_rows(positions), self.sample.covariates(positions)
        support = self.columns.support
        x[::2] += (support.real | support.circular) * rng.normal(size=x[::2].shape)
        u = rng.normal(size=(count, len(self.flattened.where(is_half_line))))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *params), x, c, u

    def typical_rows(self, positions: np.ndarray | slice) -> np.ndarray:
        """Encoded rows of the sample, with column means in their holes."""
        x = self.columns.snap(self.units.encode(self.sample.rows(positions)))
        return np.where(np.isnan(x), self.columns.centre, x)

    def read(self, data: Any, *, missing: bool = False) -> Table:
        """New data for this model, checked."""
        table = read_table(data, self.layout, missing=missing)
        self.check(table)
        return table

    def read_dependent(self, data: Any, clusters: Any = None, lags: Any = None) -> Table:
        """The same with holes allowed, and with its `dependence`: by default, like the sample's."""
        options = {"clusters": clusters, "lags": lags}
        if default := clusters is None and lags is None:
            options = dependence_like(data, self.sample)
        table = read_table(data, self.layout, missing=True, **options)
        self.check(table)
        if default and self.sample.dependence.clustered and table.dependence.independent:
            warn(
                "The fit's rows were in clusters, and these rows have no cluster labels, so they "
                "are taken as independent. Keep the labels in a column, named by `clusters=`."
            )
        return table

    def read_covariates(self, data: Any) -> Table:
        """The checked covariates of new data, which need have no other columns. x is all NaN."""
        table = read_covariates(data, self.layout)
        self._indices.check(table)
        return table

    @cached_property
    def _indices(self) -> IndexCheck:
        return IndexCheck(self.flattened, self.columns.centre)

    def check(self, table: Table) -> None:
        """Refuse rows that lie outside the support, or whose covariates the model cannot take."""
        self._indices.check(table)
        support = self.columns.support
        if (support.real & ~self.units.logged).all():
            return
        for start, rows in table.chunks():
            self.units.check(table, start, rows)
            outside = self.columns.outside(as_float(self.units.encode(rows)))
            if outside.any():
                row, column = np.argwhere(outside)[0].tolist()
                if complaint := self.columns.complaint(rows[row], column):
                    table.refuse(start, rows, outside, complaint)
                with np.errstate(invalid="ignore"):  # Angles have no ends.
                    low, high = self.units.decode(np.stack([support.lower, support.upper]))[
                        :, column
                    ]
                complaint = f"outside the support [{low:g}, {high:g}]. Correct one or the other."
                table.refuse(start, rows, outside, complaint)

    def require_density_at_zeros(self, table: Table, margin: np.ndarray | None = None) -> None:
        """Refuse shares of exactly 0 at which ℓ is not finite, unless a `margin` hides them."""
        shares = self.columns.together & self.columns.support.bounded
        hidden = np.zeros_like(shares) if margin is None else ~np.isnan(margin)
        self._require_density(table, shares & ~hidden, _NO_DENSITY)

    def require_density_on_edges(self, table: Table) -> None:
        """Refuse values on a boundary at which ℓ is not finite, as a likelihood must."""
        own = self.columns.support.bounded & ~self.columns.together & ~self.columns.discrete
        self._require_density(table, own, _NO_LIKELIHOOD)

    def _require_density(self, table: Table, columns: np.ndarray, complaint: str) -> None:
        support = self.columns.support
        for start, rows in table.chunks() if columns.any() else ():
            coded = self.encode(rows)
            edge = columns & (
                (coded <= as_float(support.lower)) | (coded >= as_float(support.upper))
            )
            chosen = np.unique(edge.argmax(0)[edge.any(0)])
            if not len(chosen):
                continue
            x, c = self.rows(table, start + chosen)
            x = np.where(np.isnan(x), self.columns.centre, x)
            params, _, _, u = self.trials()

            def at(params: Params, u: Array, x: Array, c: Array) -> Array:
                return self.joint().given(c)(params, x, u, jnp.ones_like(u))

            each = jax.vmap(jax.vmap(at, (None, None, 0, 0)), (0, 0, None, None))
            inside = as_float(self.columns.interior(x, xp=np))
            found = evaluate(each, params, u, np.vstack([x, inside]), np.vstack([c, c]))
            on_face, beside = np.split(np.isfinite(found), 2, axis=1)
            lost = np.zeros(len(rows), bool)
            lost[chosen] = (beside & ~on_face).any(0)
            table.refuse(start, rows, edge & lost[:, None], complaint)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Flat rows as the joint takes them."""
        return as_float(self.columns.snap(self.units.encode(rows)))

    def rows(self, table: Table, positions: np.ndarray | slice = slice(None)) -> Row:
        """The chosen rows of a checked table, as the joint takes them."""
        return Row(self.encode(table.rows(positions)), as_float(table.covariates(positions)))

    def slopes(self, theta: np.ndarray, positions: np.ndarray | slice) -> tuple[np.ndarray, ...]:
        """ℓ and its gradient in θ for these rows of the sample, at middling latents."""
        joint, rows = (
            self.joint(),
            Row(self.typical_rows(positions), self.sample.covariates(positions)),
        )

        def log_joint(theta: Array, row: Row) -> Array:
            u = jnp.ones(joint.size)
            return joint.given(row.c)(self.space.constrain(theta), row.x, 0 * u, u)

        found = evaluate(
            jax.vmap(jax.value_and_grad(log_joint), (None, 0)), *as_float((theta, rows))
        )
        return tuple(np.nan_to_num(one, posinf=0, neginf=0).astype(float) for one in found)

    def restore(self, given: Mapping[str, Any] | None, argument: str = "params") -> Params:
        """The model's own parameters, from some or all of them in the user's form."""
        start = self.description.params
        if given is None:
            return start
        return in_double(self.description.restore(override(self.export(start), given, argument)))

    def export(self, params: Params) -> Params:
        exported = in_double(self.description.export(in_double(params)))
        return {name: exported[name] for name in self.description.params}

    def draw(
        self,
        key: Array,
        params: Params,
        x: Array,
        u: Array,
        bend: Array,
        c: Any = None,
        gaps: GapSum | None = None,
    ) -> tuple[Array, dict[str, Array]]:
        """The completed row and the latents that one u stands for, with discrete ones drawn."""
        model = self.flattened.given(c)
        size = len(model.where(is_half_line))
        if len(u) > size:
            x, u, bend = fill(self.columns, x, u[size:])[0], u[:size], bend[:size]
        if gaps and gaps.states > 1:
            key, own = jax.random.split(key)
            x = gaps.draw(own, lambda x: self.joint().given(c)(params, x, u, bend), x)
        h = jnp.zeros(0)
        if self.flattened.discrete:
            h = self.discrete.draw(key, lambda h: model(params, x, u, bend, h))
        return x, self.description.export_latents(params, model.trace(params, x, u, bend, h)[1])


def _too_many(counts: np.ndarray, labels: Any) -> ModelError:
    which = "A row" if labels is None else f"Row {labels[counts.argmax()]}"
    return ModelError(
        f"{which} has missing discrete cells that can be filled in {counts.max():,.0f} ways, and "
        f"the limit of a sum is {MAX_STATES:,}. Leave out the rows that lack the most. `impute` "
        "and `log_prob` have no such limit."
    )


def _check_text(layout: Layout, support: Support) -> None:
    """Refuse text unless its column's support is exactly its codes."""
    for place, column in layout.levels.items():
        count, ends = len(column.levels), (support.lower[place], support.upper[place])
        if not support.geometry(place).discrete:
            raise DataError(
                f"{column.complaint} To model it as categories, give it the support "
                f"constraints.integer_interval(0, {count - 1})."
            )
        if ends != (0, count - 1):
            raise DataError(
                f"Column {column.key!r} has {count} categories, {abridged(column.levels)}, with "
                f"the codes 0 to {count - 1}, but its support is {ends[0]:g} to {ends[1]:g}. To "
                "add categories that no row has, use `pd.Categorical(values, categories)`."
            )


def bind(model: Any, sample: Table, transform: Any = None) -> BoundModel:
    """Bind a `Model` or a NumPyro function to the rows that `Table.sample` gives."""
    model, layout = as_model(model), sample.layout
    names = transform_names(transform, layout)
    units = Units.learn(names, sample)
    rows = units.encode(sample.rows())
    try:
        flattened = flatten_model(model, rows, sample)
    except DataError as error:  # A stray column of text is the likelier fault.
        if not layout.text:
            raise
        raise DataError(
            f"{layout.text[0].complaint} If it is meant as categories: {error}"
        ) from error
    description = flattened.description
    if not jax.tree.leaves(description.params):
        raise ModelError("The model has no parameters. Declare them with `numpyro.param`.")

    given = Support.parse(description.support, layout)
    support = replace(
        given, lower=given.lower - description.origin, upper=given.upper - description.origin
    )
    _check_text(layout, support)
    for column in np.flatnonzero(~support.linear & np.array(list(map(bool, names)))):
        noun = "circular" if support.circular[column] else support.geometry(column).noun
        raise ModelError(f"`transform` cannot apply to a {noun} column. Name the other columns.")
    from_zero = (rows > np.pi + 1e-5).any(axis=0)
    units = replace(
        units,
        shift=units.shift + description.origin * units.scale,
        seam=np.where(support.circular, np.where(from_zero, 0, -np.pi), np.nan),
    )
    columns = Columns.measure(units.encode(sample.rows()), support)
    if np.abs(columns.centre).max() + columns.spread.max() > np.finfo(float_type()).max ** 0.5:
        raise DataError(f'The data are too large for {float_type()}. Use transform="standardize".')
    space = Space.of(description.params, description.constraints)
    return BoundModel(model, sample, names, units, columns, space, flattened)
