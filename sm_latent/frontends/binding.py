"""A model bound to a table's shape, units and support."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Program, evaluate, stage
from sm_latent._numbers import Numbers, as_float, float_type, random_key
from sm_latent._types import Data, Transform
from sm_latent.data import Layout, Row, Table, Units, read_covariates, read_table
from sm_latent.data.frames import abridged
from sm_latent.data.units import transform_names
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends import refusals, smoothness
from sm_latent.frontends.model import Model, ModelLike, as_model
from sm_latent.frontends.priors import Laws, with_priors
from sm_latent.frontends.tracing import any_point, flatten_model, site_terms
from sm_latent.geometry import Columns, Support
from sm_latent.model import Description, Joint, Params, Space, build_joint
from sm_latent.model.breaks import Break
from sm_latent.model.description import Known, LatentValue, Peeled, Prior
from sm_latent.model.discrete import DiscreteSum, plan_sum
from sm_latent.model.gaps import GapSum
from sm_latent.model.joint import fill
from sm_latent.model.latents import Flattened
from sm_latent.model.parameters import in_double, override
from sm_latent.model.sparsity import is_quadratic

_TRIALS = 12  # Random points at which a model is tried.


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
    peeled: Peeled | None = None  # What `flattened` has integrated out of the model,
    whole: "BoundModel | None" = None  # and the model before that.
    _joints: dict[tuple[bool, int], Joint] = field(default_factory=dict)
    _lines: dict[smoothness.Along, smoothness.Smoothness] = field(default_factory=dict)

    @property
    def description(self) -> Description:
        return self.flattened.description

    @property
    def prior(self) -> Prior | None:
        return self.description.prior

    def log_prior(self, theta: Array) -> Array:
        """That of the parameters as users see them, with no Jacobian."""
        assert self.prior
        return self.prior.log_density(self.space.stated(theta))

    @property
    def layout(self) -> Layout:
        return self.sample.layout

    @property
    def ends(self) -> np.ndarray:
        """Each column's lower and upper limit in the user's units. Angles have none."""
        support = self.columns.support
        return self.units.unscale(np.stack([support.lower, support.upper]))

    @cached_property
    def known(self) -> Known:
        return self.description.known()

    @cached_property
    def gaussian(self) -> bool:
        """Whether ℓ is quadratic in real columns and in latents that are real or positive."""
        if self.whole:
            return self.whole.gaussian
        if self.grouped or not (self.flattened.continuous and self.columns.support.real.all()):
            return False
        joint = self.joint()
        plain = joint.smooth and joint.full_frame and not self.description.atomic
        plain = plain and not self.along("x").anywhere
        return plain and is_quadratic(joint, self.trials, self.sample.covariates())

    def is_gaussian_at(self, c: np.ndarray) -> bool:
        """The same at covariates that the sample need not have."""
        own = self.whole or self
        return own.gaussian and (not c.size or is_quadratic(own.joint(), own.trials, c))

    @cached_property
    def leafless(self) -> "BoundModel":
        """The model of rows that may lack its leaves."""
        return self.without(self.known.leaves)

    @cached_property
    def remainder(self) -> "BoundModel":
        """What is left of an empty row. Its integral is the normaliser."""
        return self.without(self.known.whole)

    @cached_property
    def suggest(self) -> Program | None:
        """From a key, the parameters, x and c: `Flattened.natural` of a draw of the latents."""
        if not (draw := self.known.suggest):
            return None
        point = self.description.params, self.columns.centre, self.sample.covariates(slice(1))[0]
        return stage(lambda *given: self.flattened.natural(draw(*given)), random_key(0), *point)

    def without(self, peeled: Peeled | None) -> "BoundModel":
        if peeled is None:
            return self

        def terms(params: Params, x: Array, latent: LatentValue, c: Array) -> dict[str, Array]:
            return peeled.terms(jnp.isnan(x), params, self.padded(x), latent, c)

        description = replace(
            self.description, terms=terms, latents=peeled.latents, known=lambda: self.known
        )
        flattened = replace(self.flattened, description=description)
        # Peeling adds no kink.
        parts: dict = {"flattened": flattened, "peeled": peeled, "whole": self}
        return replace(self, **parts, _joints={}, _lines=self.lines)

    @property
    def lines(self) -> dict[smoothness.Along, smoothness.Smoothness]:
        return {one: self.along(one) for one in get_args(smoothness.Along)}

    @property
    def grouped(self) -> bool:
        return self.layout.given.groups is not None

    def present(self, c: np.ndarray) -> np.ndarray:
        """Which cells of rows with these covariates are real, and not the padding of a group."""
        return np.ones((len(c), self.layout.width), bool)

    def empty(self, c: np.ndarray) -> Row:
        """Rows that lack every cell, whose integrals are the normalisers at c."""
        return Row(as_float(np.where(self.present(c), np.nan, self.columns.centre)), c)

    def is_empty(self, rows: Row) -> np.ndarray:
        return (np.isnan(rows.x) == self.present(rows.c)).all(1)

    def padded(self, x: Numbers) -> Any:
        """Encoded rows with column means in their holes."""
        xp = x.__array_namespace__()
        return xp.where(xp.isnan(x), self.columns.centre, x)

    @property
    def unpeeled(self) -> np.ndarray:
        """The columns whose holes must be summed or integrated."""
        return ~self.peeled.columns if self.peeled else np.ones(self.layout.width, bool)

    @property
    def filled(self) -> np.ndarray:
        """Those among them that are continuous."""
        return self.unpeeled & ~self.columns.discrete

    def gaps(self, states: int = 1, stretch: int = 1) -> GapSum:
        """The sum over the others. A count's list is `stretch` times its usual length."""
        support, summed = self.columns.support, self.unpeeled & self.columns.discrete
        lengths = np.minimum(stretch * self.columns.reach, support.upper - support.lower + 1)
        return GapSum(np.where(summed, support.lower, 0), np.where(summed, lengths, 1), states)

    def joint(self, incomplete: bool = False, states: int = 1) -> Joint:
        """An `incomplete` one has latents for continuous holes. Discrete ones have `states`."""
        if (incomplete, states) not in self._joints:
            holes = self.gaps(states), self.filled & incomplete
            self._joints[incomplete, states] = build_joint(
                self.flattened, self.discrete, self.columns, *holes, self.trials, self._regularity
            )
        return self._joints[incomplete, states]

    def along(self, variable: smoothness.Along) -> smoothness.Smoothness:
        """What measures the smoothness in it."""
        return self._lines.setdefault(variable, smoothness.Smoothness(self, variable))

    def _regularity(self, incomplete: bool) -> tuple[bool, bool]:
        """A joint's `smooth` and `steady`. A kink that moves with θ is a jump in ∂θℓ."""
        found = [*self.along("u").anywhere.values()] if self.flattened.continuous else []
        found += self.along("x").anywhere.values() if incomplete else []
        return not found, not found or not (Break.JUMP in found or self.along("theta").anywhere)

    @cached_property
    def discrete(self) -> DiscreteSum:
        return plan_sum(self.flattened, self.trials)

    @cached_property
    def floor(self) -> np.ndarray:
        """The description's floors as entries of θ, and -∞ where there is none."""
        floors = self.description.floors
        theta = self.space.free(self.description.params | floors) if floors else 0.0
        return np.where(np.isin(self.space.owners, list(floors)), theta, -np.inf)

    def trials(self) -> tuple[Params, np.ndarray, np.ndarray, np.ndarray]:
        """Stacked random values of (params, x, c, u), at which nothing vanishes by coincidence."""
        rng = np.random.default_rng(0)
        start = self.space.free(self.description.params)
        params = [
            self.space.params(start + 0.5 * rng.normal(size=start.shape)) for _ in range(_TRIALS)
        ]
        positions = rng.integers(len(self.sample), size=_TRIALS)
        x, c = self.typical_rows(positions), self.sample.covariates(positions)
        support = self.columns.support
        x[::2] += (support.real | support.circular) * rng.normal(size=x[::2].shape)
        u = rng.normal(size=(_TRIALS, len(self.flattened.blank[0])))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *params), x, c, u

    def typical_rows(self, positions: np.ndarray | slice) -> np.ndarray:
        """Encoded rows of the sample, with column means in their holes."""
        return self.padded(self.columns.snap(self.units.encode(self.sample.rows(positions))))

    def read(self, data: Data | Table, *, missing: bool = False) -> Table:
        """New data for this model, checked."""
        return self.check(read_table(data, self.layout, missing=missing))

    def read_covariates(self, data: Data) -> Table:
        """The checked covariates of new data, which need have no other columns. x is all NaN."""
        return self.check(read_covariates(data, self.layout))

    check = refusals.check
    check_meaning = refusals.check_meaning
    require_no_atoms = refusals.require_no_atoms
    require_integrable = refusals.require_integrable
    index_faults = cached_property(refusals.index_faults)
    require_density_at_zeros = refusals.require_density_at_zeros
    require_density_on_edges = refusals.require_density_on_edges

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Flat rows as the joint takes them."""
        return as_float(self.columns.snap(self.units.encode(rows)))

    def rows(self, table: Table, positions: np.ndarray | slice = slice(None)) -> Row:
        """The chosen rows of a checked table, as the joint takes them."""
        return Row(self.encode(table.rows(positions)), as_float(table.covariates(positions)))

    def slopes(self, theta: np.ndarray, table: Table) -> tuple[np.ndarray, ...]:
        """ℓ and its gradient in θ for the rows of a table, at middling latents."""
        (x, c), point = self.rows(table), any_point(self.flattened, self.columns.centre)
        terms, discrete = stage(site_terms(self.flattened), *point), self.discrete

        def log_joint(theta: Array, x: Array, c: Array) -> Array:
            params, u = self.space.constrain(theta), 0 * point[1]
            return discrete.log_sum(
                lambda h: jnp.sum(jnp.array([*terms(x, u, h, c, params).values()]))
            )

        each = jax.vmap(jax.value_and_grad(log_joint), (None, 0, 0))
        with refusals.differentiating():
            found = evaluate(each, *as_float((theta, self.padded(x), c)))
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
        self, key: Array, params: Params, row: Row, u: Array, bend: Array, states: int = 1
    ) -> tuple[Array, dict[str, Array]]:
        """The completed row and the latents that one u stands for, with all else drawn exactly."""
        (x, c), keys, size = row, jax.random.split(key, 4), self.joint().size
        if len(u) > size:
            x, u, bend = fill(self.columns, self.filled, x, u[size:])[0], u[:size], bend[:size]
        x = self.gaps(states).draw(keys[0], lambda x: self.joint().given(c)(params, x, u, bend), x)

        # The user's code is traced alone, as it may have to be traced in single precision.
        def rest(keys: Array, params: Params, x: Array, c: Array, u: Array, bend: Array) -> tuple:
            model, h = self.flattened.given(c), jnp.zeros(0)
            if model.discrete:
                h = self.discrete.draw(keys[1], lambda h: model(params, x, u, bend, h))
            z = model.trace(params, x, u, bend, h, keys[3])[1]
            if self.peeled:
                x = self.peeled.draw(keys[2], jnp.isnan(x), params, self.padded(x), z, c)
            return x, self.description.export_latents(params, z)

        given = keys, params, x, c, u, bend
        return stage(rest, *jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), given))(*given)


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
                "add categories that no row has, use `pd.Categorical(values, categories)`. If "
                "its labels are the numbers to model, use `.astype(float)`."
            )


def bind(
    model: ModelLike, sample: Table, transform: Transform = None, prior: Laws | None = None
) -> BoundModel:
    """Bind a `Model` or a NumPyro function to the rows that `Table.sample` gives."""
    model, layout = as_model(model), sample.layout
    names = transform_names(transform, layout)
    units = Units.learn(names, typical := sample.typical)
    rows = units.encode(typical.rows())
    try:
        flattened = flatten_model(model, rows, sample)
    except DataError as error:  # A stray column of text is the likelier fault.
        if not layout.text:
            raise
        raise DataError(
            f"{layout.text[0].complaint} If it is meant as categories: {error}"
        ) from error
    if not jax.tree.leaves(flattened.description.params):
        raise ModelError(
            "The model has no parameters. Declare them with `numpyro.param` or, in a model of the "
            "whole table, as `sample` sites outside the plate of the rows."
        )
    description = with_priors(flattened.description, prior)
    flattened = replace(flattened, description=description)

    if layout.given.groups is not None:
        refusals.require_shared_latents(description)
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
    columns = Columns.measure(units.encode(typical.rows()), support)
    if np.abs(columns.centre).max() + columns.spread.max() > np.finfo(float_type()).max ** 0.5:
        raise DataError(f'The data are too large for {float_type()}. Use transform="standardize".')
    space = Space.of(description.params, description.constraints, description.coordinates)
    return BoundModel(model, sample, names, units, columns, space, flattened)
