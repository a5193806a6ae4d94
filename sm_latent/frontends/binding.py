"""A model bound to a table's shape, units and support."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import as_float, float_type
from sm_latent.data import Layout, Row, Table, Units, dependence_like, read_covariates, read_table
from sm_latent.data.units import transform_names
from sm_latent.errors import DataError, ModelError, warn
from sm_latent.frontends.indices import IndexCheck
from sm_latent.frontends.model import Model, as_model
from sm_latent.frontends.tracing import flatten_model
from sm_latent.geometry import Columns, Support
from sm_latent.model import Description, Joint, Params, Space, build_joint
from sm_latent.model.discrete import DiscreteSum, plan_sum
from sm_latent.model.joint import fill
from sm_latent.model.latents import Flattened, is_half_line
from sm_latent.model.parameters import in_double, override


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
    _joints: dict[bool, Joint] = field(default_factory=dict)

    @property
    def description(self) -> Description:
        return self.flattened.description

    @property
    def layout(self) -> Layout:
        return self.sample.layout

    def joint(self, incomplete: bool = False) -> Joint:
        if incomplete not in self._joints:
            self._joints[incomplete] = build_joint(
                self.flattened, self.discrete, self.columns, incomplete, self.trials
            )
        return self._joints[incomplete]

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
        x[::2] += ~self.columns.support.bounded * rng.normal(size=x[::2].shape)
        u = rng.normal(size=(count, len(self.flattened.where(is_half_line))))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *params), x, c, u

    def typical_rows(self, positions: np.ndarray) -> np.ndarray:
        """Encoded rows of the sample, with column means in their holes."""
        x = self.units.encode(self.sample.rows(positions))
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
        if not (support.bounded | support.circular | self.units.logged).any():
            return
        for start, rows in table.chunks():
            self.units.check(table, start, rows)
            outside = self.columns.outside(self.encode(rows))
            if outside.any():
                column = np.argwhere(outside)[0, 1]
                with np.errstate(invalid="ignore"):  # Angles have no ends.
                    low, high = self.units.decode(np.stack([support.lower, support.upper]))[
                        :, column
                    ]
                complaint = f"outside the support [{low:g}, {high:g}]. Correct one or the other."
                table.refuse(start, rows, outside, complaint)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Flat rows as the joint takes them."""
        return as_float(self.units.encode(rows))

    def rows(self, table: Table, positions: np.ndarray | slice = slice(None)) -> Row:
        """The chosen rows of a checked table, as the joint takes them."""
        return Row(self.encode(table.rows(positions)), as_float(table.covariates(positions)))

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
        self, key: Array, params: Params, x: Array, u: Array, bend: Array, c: Any = None
    ) -> tuple[Array, dict[str, Array]]:
        """The completed row and the latents that one u stands for, with discrete ones drawn."""
        model = self.flattened.given(c)
        size = len(model.where(is_half_line))
        if len(u) > size:
            x, u, bend = fill(self.columns, x, u[size:])[0], u[:size], bend[:size]
        h = jnp.zeros(0, x.dtype)
        if self.flattened.discrete:
            h = self.discrete.draw(key, lambda h: model(params, x, u, bend, h))
        return x, self.description.export_latents(params, model.trace(params, x, u, bend, h)[1])


def bind(model: Any, sample: Table, transform: Any = None) -> BoundModel:
    """Bind a `Model` or a NumPyro function to the rows that `Table.sample` gives."""
    model, layout = as_model(model), sample.layout
    names = transform_names(transform, layout)
    units = Units.learn(names, sample)
    rows = units.encode(sample.rows())
    flattened = flatten_model(model, rows, sample)
    description = flattened.description
    if not jax.tree.leaves(description.params):
        raise ModelError("The model has no parameters. Declare them with `numpyro.param`.")

    given = Support.parse(description.support, layout)
    support = replace(
        given, lower=given.lower - description.origin, upper=given.upper - description.origin
    )
    if any(name for name, angular in zip(names, support.circular, strict=True) if angular):
        raise ModelError("`transform` cannot apply to a circular column. Name the other columns.")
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
