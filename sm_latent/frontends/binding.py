"""A model bound to a table's shape, units and support."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import dependence
from sm_latent._numbers import as_float, float_type
from sm_latent.data import Layout, Row, Table, Units, read_table
from sm_latent.data.units import transform_names
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends.model import Model, as_model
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

    def trials(self, count: int = 12) -> tuple[Params, np.ndarray, np.ndarray]:
        """Stacked random values of (params, x, u), at which nothing vanishes by coincidence."""
        rng = np.random.default_rng(0)
        start = self.space.free(self.description.params)
        params = [
            self.space.params(start + 0.5 * rng.normal(size=start.shape)) for _ in range(count)
        ]
        x = self.typical_rows(rng.integers(len(self.sample), size=count))
        x[::2] += ~self.columns.support.bounded * rng.normal(size=x[::2].shape)
        u = rng.normal(size=(count, len(self.flattened.where(is_half_line))))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *params), x, u

    def typical_rows(self, positions: np.ndarray) -> np.ndarray:
        """Encoded rows of the sample, with column means in their holes."""
        x = self.units.encode(self.sample.rows(positions))
        return np.where(np.isnan(x), self.columns.centre, x)

    def read(self, data: Any, *, missing: bool = False) -> Table:
        """New data for this model, checked."""
        table = read_table(data, self.layout, missing=missing)
        self.check(table)
        return table

    def check(self, table: Table) -> None:
        """Refuse rows that lie outside the support."""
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
        x = self.encode(table.rows(positions))
        return Row(x, x[:, :0])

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
        self, key: Array, params: Params, x: Array, u: Array, bend: Array
    ) -> tuple[Array, dict[str, Array]]:
        """The completed row and the latents that one u stands for, with discrete ones drawn."""
        size = len(self.flattened.where(is_half_line))
        if len(u) > size:
            x, u, bend = fill(self.columns, x, u[size:])[0], u[:size], bend[:size]
        h = jnp.zeros(0, x.dtype)
        if self.flattened.discrete:
            h = self.discrete.draw(key, lambda h: self.flattened(params, x, u, bend, h))
        return x, self.description.export_latents(
            params, self.flattened.trace(params, x, u, bend, h)[1]
        )


def bind(model: Any, sample: Table, transform: Any = None) -> BoundModel:
    """Bind a `Model` or a NumPyro function to the rows that `Table.sample` gives."""
    model, layout = as_model(model), sample.layout
    names = transform_names(transform, layout)
    units = Units.learn(names, sample)
    rows = units.encode(sample.rows())
    flattened = _flatten(model, rows, layout)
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


def _flatten(model: Model, rows: np.ndarray, layout: Layout) -> Flattened:
    """Trace the model. One column may reach it as a scalar or a vector, whichever it expects."""
    shapes = [layout.shape]
    if layout.width == 1:
        shapes.append((1,) if layout.shape == () else ())
    errors: list[Exception] = []
    for shape in shapes:
        try:
            description = model._describe(rows, replace(layout, shape=shape))
            binary_types = (float, int) if Flattened(description).discrete else (float,)
            for binary_type in binary_types:
                flattened = Flattened(description, binary_type)
                try:
                    _trace(flattened, layout.width)
                    return flattened
                except (TypeError, IndexError) as error:  # Such as a float used as an index.
                    errors.append(error)
        except (TypeError, ValueError, IndexError, KeyError, AssertionError) as error:
            errors.append(error)
    raise _explain(errors[0], layout) from errors[0].__cause__ or errors[0]


def _trace(model: Flattened, width: int) -> None:
    u = np.ones(len(model.where(is_half_line)))
    h = np.zeros(sum(latent.size for latent in model.discrete.values()))
    args = as_float((model.description.params, np.zeros(width), u, u, h))
    levels = dependence(lambda *args: model.trace(*args)[0], *args, on=(1,))
    if not any(levels.values()):
        raise ModelError(
            f"The model never uses x: its sites are {list(levels)}. Pass `obs=x` to a sample site, "
            "or use x in a `numpyro.factor`."
        )


def _explain(error: Exception, layout: Layout) -> Exception:
    if isinstance(error, ModelError | DataError):
        return type(error)(*error.args)
    if any(word in str(error) for word in ("shapes", "reshape", "dimension", "to unpack")):
        return DataError(
            f"The model does not fit rows of shape {layout.shape}. Check that the data have the "
            f"width that it expects ({layout.width} columns were given). JAX said: {error}"
        )
    return ModelError(
        f"The model cannot be traced by JAX on one row. {type(error).__name__}: {error}"
    )
