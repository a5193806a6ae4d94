"""A table in groups, as a few tables of wide rows. All else then treats a group as one row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from sm_latent.data import Covariates, Layout, Row, Table, Units
from sm_latent.data.covariates import Covariate
from sm_latent.data.groups import widths_for
from sm_latent.frontends.binding import BoundModel
from sm_latent.geometry import Columns
from sm_latent.model import Joint, Latent, Params
from sm_latent.model.description import Known, LatentValue, Peeled
from sm_latent.model.normalized import Normalized
from sm_latent.model.pooled import Pooled

_MEASURED = 256  # Rows that give a wide row's columns their sizes, which only guide integrals.


class Piece(NamedTuple):
    """The groups at the positions `units`, as the rows of `table`. Or all of an ungrouped table.

    `members` has the positions of each one's rows in the whole table, and -1 for padding.
    """

    bound: BoundModel
    table: Table
    units: np.ndarray
    members: np.ndarray

    def scatter(self, whole: np.ndarray, values: np.ndarray, axis: int = 0) -> None:
        """Write the `values` of its rows, whose first axis after `axis` holds the members'."""
        present = self.members >= 0
        split = values.reshape(*values.shape[:axis], *present.shape, *whole.shape[axis + 1 :])
        ahead = np.moveaxis(split, (axis, axis + 1), (0, 1))
        np.moveaxis(whole, axis, 0)[self.members[present]] = ahead[present]


def pieces(bound: BoundModel, table: Table, widths: Sequence[int] = ()) -> list[Piece]:
    """One for each width. Given `widths` must hold every group, and some may get none."""
    if (groups := table.groups) is None:
        places = np.arange(len(table))
        return [Piece(bound, table, places, places[:, None])]
    widths, found = widths or widths_for(groups.sizes), []
    for number, width in enumerate(widths):
        units = np.flatnonzero(np.searchsorted(widths, groups.sizes) == number)
        members = groups.members(units, width)
        wide = _widened(table, members, units)
        # A model is traced on its sample, which must have a row.
        sample = (
            wide if len(units) else _widened(table, np.zeros((1, width), int), np.zeros(1, int))
        )
        found.append(Piece(_pool(bound, sample), wide, units, members))
    return found


def _widened(table: Table, members: np.ndarray, units: np.ndarray) -> Table:
    """Padding has NaN for x, and the covariates of the group's first row."""
    (count, width), own, present = members.shape, table.layout, (members >= 0).reshape(-1, 1)
    positions = np.where(members < 0, members[:, :1], members).ravel()
    x, c = table.rows(positions), np.hstack([table.covariates(positions), present])
    text = [
        replace(column, key=member * own.width + place)
        for member in range(width)
        for place, column in own.levels.items()
    ]
    given = Covariates(tuple(map(Covariate, range(width * c.shape[1]))))
    layout = Layout((width * own.width,), given=given, text=tuple(text))
    values, c = (
        np.where(present, x, np.nan).reshape(count, layout.width),
        c.reshape(count, len(given)),
    )
    return Table(values, layout, table.group_labels[units], None, bool(np.isnan(x).any()), c)


@dataclass(frozen=True)
class PooledModel(BoundModel):
    """The `member`'s model, for wide rows. Their padding is never a hole."""

    flattened: Pooled
    member: BoundModel = field(kw_only=True)

    gaussian = False

    @cached_property
    def known(self) -> Known:
        return Known(normalised=self.member.known.normalised)

    @cached_property
    def leafless(self) -> BoundModel:
        return _pool(self.member.leafless, self.sample)

    @cached_property
    def remainder(self) -> BoundModel:
        return _pool(_without_lone_cell(self.member.remainder), self.sample)

    def joint(self, incomplete: bool = False, states: int = 1) -> Joint:
        """A sum over the group's discrete latents makes its members interact."""
        stride = self.member.layout.width * (not self.flattened.discrete)
        return replace(super().joint(incomplete, states), stride=stride)

    def present(self, c: np.ndarray) -> np.ndarray:
        flags = c.reshape(len(c), self.flattened.width, len(self.member.layout.given) + 1)[..., -1]
        return flags.repeat(self.member.layout.width, 1) > 0

    def rows(self, table: Table, positions: np.ndarray | slice = slice(None)) -> Row:
        x, c = super().rows(table, positions)
        return Row(np.where(self.present(c), x, self.columns.centre.astype(x.dtype)), c)

    def require_integrable(self, holes: np.ndarray) -> None:
        self.member.require_integrable(holes.reshape(-1, self.member.layout.width))


def _pool(member: BoundModel, sample: Table) -> PooledModel:
    own, size = member.description, member.layout.width
    width, support = sample.layout.width // size, member.columns.support
    latents = {
        name: one if name in own.shared else Latent((width, *one.shape), one.support)
        for name, one in own.latents.items()
    }
    description = replace(own, latents=latents, covariates=sample.layout.given)
    model = Pooled(description, member=member.flattened, member_sum=member.discrete, width=width)

    def tiled(values: np.ndarray) -> np.ndarray:
        return np.tile(values, width)

    def draw(key: Array, absent: Array, params: Params, x: Array, z: Params, c: Array) -> Array:
        """The members draw the group's latents with one key, and all else with their own."""
        assert member.peeled
        (x, c, _), keys = model.members(x, c), jax.random.split(key, width + 1)
        each = jax.vmap(member.peeled.draw, (0, 0, None, 0, model.axes(z), 0, None))
        return each(keys[1:], absent.reshape(x.shape), params, x, z, c, keys[0]).ravel()

    blocks = np.where(support.block < 0, -1, support.block + size * np.arange(width)[:, None])
    support = replace(jax.tree.map(tiled, support), block=blocks.ravel())
    usual = member.typical_rows(np.linspace(0, len(member.sample) - 1, _MEASURED, dtype=int))
    peeled = member.peeled
    return PooledModel(
        member.model,
        sample,
        member.transform * width,
        Units(*map(tiled, vars(member.units).values())),
        Columns.measure(tiled(usual), support),
        member.space,
        model,
        peeled and peeled._replace(columns=tiled(peeled.columns), draw=draw),
        _lines=member.lines,
        member=member,
    )


def _without_lone_cell(bound: BoundModel) -> BoundModel:
    """A row's only column, integrated out given the latents as `Normalized` does it.

    The integral over a group's cells is then a product of those, and not one in many dimensions.
    """
    support, in_x, description = bound.columns.support, bound.along("x"), bound.description
    if bound.layout.width > 1 or not bound.unpeeled.any() or description.atomic or in_x.anywhere:
        return bound
    kind = constraints.integer_interval if bound.columns.discrete[0] else constraints.interval
    values = constraints.circular if support.circular[0] else kind(*support.lower, *support.upper)
    names = [name for name, level in in_x.levels.items() if level]

    def law(params: Params, z: Params, c: Array) -> Normalized:
        def log_density(x: Array) -> Array:
            found = description.terms(params, 1.0 * x[None], lambda name, _: z[name], c)
            return jnp.stack([found[name] for name in names]).sum()

        return Normalized(jnp.vectorize(log_density), values)

    def terms(absent: Array, params: Params, x: Array, latent: LatentValue, c: Array) -> Params:
        z: Params = {}

        def kept(name: str, support: Constraint) -> Array:
            return z.setdefault(name, latent(name, support))

        found = description.terms(params, x, kept, c)
        found |= {name: jnp.where(absent[0], 0, found[name]) for name in names}
        return found | {"cell": jnp.where(absent[0], law(params, z, c).log_normaliser, 0)}

    def draw(
        key: Array, absent: Array, params: Params, x: Array, z: Params, c: Array, _: Array
    ) -> Array:
        return jnp.where(absent, law(params, z, c).sample(key), x)

    return bound.without(Peeled(np.ones(1, bool), description.latents, terms, draw))
