"""A row's joint as a plain function on ℝᵏ, whose integral is the row's marginal.

Every kind of unknown becomes a coordinate on the whole line, so that quadrature and annealing need
know nothing of supports.

- A value on a half-line is bend · softplus(v / bend).
- An angle is v itself, under a window whose copies a turn apart add up to 1.
- A category is the one of K equally likely slices of a normal law in which v falls.
- A count is the whole part of exp(v).
- A spare coordinate has a standard normal law. It lets rows that lack different numbers of cells
  share compiled code.

Discrete cells get coordinates only if they are too many to sum.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from sm_latent._jax import compiled
from sm_latent._numbers import Numbers, static
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.geometry import Columns, softplus
from sm_latent.model import Joint, Marginal, Params
from sm_latent.model.gaps import GapSum
from sm_latent.posterior.frame import times
from sm_latent.posterior.marginals import ExactMarginal, MixedMarginal

_T = TypeVar("_T")
REAL, BENT, ANGLE, CATEGORY, COUNT, SPARE = range(6)
NUMBERS = 1 << 22  # About the most that one compiled call computes, or one array holds.
TILE = 32  # Points of one row in a compiled call. More points take more such tiles.
_MOST_TILES = 512
_EDGE = 0.6  # The width of a window's edge, in radians. A turn away, it leaves 1e-7.
_UNDERFLOW = 6  # Soon after this, the square of `erfc` is lost in float32.
_SUMS = 16  # Rows share a sum if their numbers of states are within this factor.


class Shape(NamedTuple):
    """The numbers of an integrand's coordinates of each sort, and of the states that it sums."""

    continuous: int
    discrete: int
    states: int


def shapes(
    bound: BoundModel, x: np.ndarray, summed: Numbers | bool, stretch: int = 1
) -> tuple[list[Shape], np.ndarray]:
    """The few shapes that serve the rows x, and the place of each row's among them.

    Rows that are `summed` get no spare coordinates, which would multiply the nodes of a rule.
    """
    holes, gaps = np.isnan(x), bound.gaps(stretch=stretch)
    bound.require_integrable(holes)
    sizes = []
    for columns in (bound.filled, gaps.lengths > 1):
        own = (holes & columns).sum(1)
        sizes.append((own, np.minimum(2 ** np.ceil(np.log2(own.clip(0.5))) // 1, columns.sum())))
    states = np.where(summed, gaps.count(x), 1)
    keys = [
        len(bound.flattened.blank[0]) + np.where(summed, *sizes[0]),
        np.where(summed, 0, sizes[1][1]),
        np.ceil(np.log(states) / np.log(_SUMS)),
    ]
    found, places = np.unique(np.column_stack(keys).astype(int), axis=0, return_inverse=True)
    most = (int(states[places == place].max()) for place in range(len(found)))
    return list(map(Shape, *found[:, :2].T.tolist(), most)), places


class Chart(NamedTuple):
    """A row, and what each coordinate means for it. The latents come first, and discrete ones last.

    `places` index the latents, then the columns, then one spare entry. `origin` is the middle of
    an angle's window. The real coordinates gain `shear` times the values on half-lines.
    """

    x: Any
    c: Any
    places: Any
    bend: Any
    origin: Any
    shear: Any = None


class Nodes(NamedTuple):
    """Points that stand for a row's integral, with the log of the volume of each."""

    chart: Chart
    points: Any
    log_volumes: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integrand:
    """What all rows of one shape share. The arrays have an entry for each of a chart's places."""

    joint: Joint
    columns: Columns
    gaps: GapSum
    kinds: np.ndarray
    centres: np.ndarray  # A typical coordinate,
    units: np.ndarray  # and a typical change of it.
    cuts: np.ndarray  # Between a category's slices, padded with ∞.
    shape: Shape = static()
    present: frozenset[int] = static()  # The kinds that a coordinate may have.

    @classmethod
    def of(cls, bound: BoundModel, shape: Shape, stretch: int = 1) -> "Integrand":
        joint, columns = bound.joint(), bound.columns
        tests = [np.array(joint.bent, bool), np.array(joint.periodic, bool)]
        latents = np.select(tests, [BENT, ANGLE])
        tests = [columns.coordinates == "bent", columns.coordinates == "periodic"]
        cells = np.select([*tests, columns.categories, columns.discrete], range(BENT, SPARE))
        with np.errstate(all="ignore"):
            middle = np.log(columns.centre - columns.support.lower + 0.5)
            centres = np.where(cells == COUNT, middle, columns.natural(columns.centre))
        centres = np.where((cells == BENT) | (cells == CATEGORY), 0, np.nan_to_num(centres))
        units = np.select(
            [cells == BENT, columns.coordinates == "real"], [columns.reach, columns.spread], 1
        )
        sizes = np.pad(np.where(cells == CATEGORY, columns.reach, 1), (joint.size, 1), "edge")
        cuts = ndtri((np.arange(1, sizes.max()) / sizes[:, None]).clip(max=1))
        used = np.where(columns.discrete, shape.discrete, shape.continuous - joint.size) > 0
        return cls(
            joint,
            columns,
            bound.gaps(shape.states, stretch),
            np.concatenate([latents, cells, [SPARE]]),
            np.pad(centres, (joint.size, 1)),
            np.pad(units, (joint.size, 1), constant_values=1),
            cuts,
            shape,
            frozenset(np.append(latents, cells[used & bound.unpeeled]).tolist()),
        )

    @property
    def size(self) -> int:
        return self.shape.continuous + self.shape.discrete

    @property
    def cost(self) -> int:
        return self.joint.cost * self.shape.states + self.size**2

    def __call__(self, params: Params, chart: Chart, v: Array) -> Array:
        terms = self.terms(params, chart, v)[0]
        return terms[0] if len(terms) == 1 else jax.nn.logsumexp(terms)

    def terms(self, params: Params, chart: Chart, v: Array) -> tuple[Array, Array, Array]:
        """For each state of the sum, the log integrand and the completed row. Then the latents."""
        size, joint = self.joint.size, self.joint.given(chart.c)
        kinds = jnp.take(self.kinds, chart.places)
        x, log_weights = self.gaps.completions(chart.x)
        if chart.shear is not None:
            v += times((kinds == BENT) * chart.bend * softplus(v / chart.bend), chart.shear)
        if ANGLE in self.present:
            log_weights += jnp.where(kinds == ANGLE, log_window(v - chart.origin), 0).sum()
        if self.size > size:
            x, log_volume = self._filled(x, chart.places[size:], chart.bend[size:], v[size:])
            log_weights += log_volume
        each = jax.vmap(lambda x: joint(params, x, v[:size], chart.bend[:size]))
        return each(x) + log_weights, x, v[:size]

    def log_mass(self, params: Params, nodes: Nodes) -> Array:
        """The log of the integral, as a function whose derivatives are those of the marginal."""
        values = jax.vmap(lambda v: self(params, nodes.chart, v))(nodes.points)
        return jax.nn.logsumexp(values + nodes.log_volumes)

    def marginal(self, params: Params, x: Array, nodes: Nodes, fields: bool = True) -> Marginal:
        """That of the row x. Its derivatives follow the support's `fields`, or else the axes."""

        def joint(function: Callable[[Chart], Array]) -> Joint:
            def program(_: Params, x: Array, *__: Array) -> Array:
                return function(nodes.chart._replace(x=x))

            plain = replace(self.joint, program=program, bent=(), periodic=(), on_fields=fields)  # type: ignore[arg-type]
            return plain.given(nodes.chart.c)

        def at(v: Array) -> Marginal:
            return ExactMarginal(joint(lambda chart: self(params, chart, v)), params, x)

        whole = joint(lambda chart: self.log_mass(params, nodes._replace(chart=chart)))
        if not whole.stride:
            return ExactMarginal(whole, params, x)
        return MixedMarginal(whole, params, x, at, nodes.points, nodes.log_volumes)

    def _filled(self, x: Array, places: Array, bend: Array, v: Array) -> tuple[Array, Array]:
        """x with the cells that these coordinates stand for, and the log of their volume."""
        kinds, cuts = jnp.take(self.kinds, places), jnp.take(self.cuts, places, 0)
        support = self.columns.support
        normal = (kinds == CATEGORY) | (kinds == SPARE)
        log_volumes = jnp.where(normal, -(v**2 + np.log(2 * np.pi)) / 2, 0)
        if CATEGORY in self.present:
            log_volumes += (kinds == CATEGORY) * jnp.log1p(jnp.isfinite(cuts).sum(1))
            v = jnp.where(kinds == CATEGORY, (v[:, None] > cuts).sum(1), v)
        if COUNT in self.present:
            log_volumes += jnp.where(kinds == COUNT, v, 0)
            v = jnp.where(kinds == COUNT, jnp.floor(jnp.exp(v * (kinds == COUNT))), v)
        # A product with these is quicker than a lookup, and so is its derivative.
        slots = places[:, None] == self.joint.size + np.arange(len(support.kind))
        filled, lower = slots.any(0), jnp.where(self.columns.discrete, support.lower, 0)
        # Other cells get 1, as 0 may be where a map has no derivative.
        free, bend = (jnp.where(filled, times(one, 1.0 * slots), 1) for one in (v, bend))
        values, log_jacobians = self.columns.constrain(free + lower, bend)
        beyond = self.columns.discrete & (values > support.upper)
        log_jacobians = jnp.where(filled, jnp.where(beyond, -jnp.inf, log_jacobians), 0)
        return jnp.where(filled, values, x), log_volumes.sum() + log_jacobians.sum()


@dataclass(frozen=True)
class Integrands:
    """Those of some rows. `chart` has an axis for the rows, as do all points: (rows, points, k)."""

    bound: BoundModel
    integrand: Integrand
    params: Params
    chart: Chart

    @classmethod
    def of(cls, bound: BoundModel, integrand: Integrand, params: Params, rows: Row) -> "Integrands":
        """The rows may be traced."""
        xp, size, shape = rows.x.__array_namespace__(), integrand.joint.size, integrand.shape
        parts = [xp.broadcast_to(xp.arange(size), (len(rows.x), size))]
        for columns, count in (
            (bound.filled, shape.continuous - size),
            (bound.unpeeled & bound.columns.discrete, shape.discrete),
        ):
            spare = len(columns)
            holes = xp.where(xp.isnan(rows.x) & columns, xp.arange(spare), spare)
            parts.append(size + xp.sort(holes, axis=1)[:, :count])
        places = xp.concatenate(parts, axis=1)
        bend, origin = (xp.asarray(one)[places] for one in (integrand.units, integrand.centres))
        return cls(bound, integrand, params, Chart(*rows, places, bend, origin))

    def __len__(self) -> int:
        return len(self.chart.x)

    def __getitem__(self, rows: np.ndarray) -> "Integrands":
        return replace(self, chart=take(self.chart, rows))

    def rechart(self, **changes: Numbers) -> "Integrands":
        return replace(self, chart=self.chart._replace(**changes))

    @property
    def kinds(self) -> np.ndarray:
        """With the axes (rows, 1, k), to go with points."""
        return self.integrand.kinds[self.chart.places][:, None]

    def values(self, points: Numbers) -> Any:
        """The log integrand. It is -∞ wherever that is not finite, if there is an integral."""
        found = self.tiled(_values, TILE, points)
        xp = found.__array_namespace__()
        return xp.where(xp.isfinite(found), found, -np.inf) if self.integrand.size else found

    def cells(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The results of `Integrand.terms`."""
        return self.tiled(_terms, TILE, points)

    def tiled(self, kernel: Callable[..., Any], width: int, points: Any, *others: Any) -> Any:
        """`kernel(integrand, params, chart, points, *others)` on tiles of `width` points a row.

        `points` is a pytree with an axis for the points. `others` have one entry for each row.
        """
        rows, count = jax.tree.leaves(points)[0].shape[:2]
        width = width if self.integrand.size else 1
        each = -(-count // width)
        padded = np.arange(each * width) % count if count % width else slice(None)
        tiles = jax.tree.map(
            lambda a: a[:, padded].reshape(rows * each, width, *a.shape[2:]), points
        )
        chart, *more = take((self.chart, *others), np.arange(rows).repeat(each))
        size = batch_size(self.integrand.cost * width, _MOST_TILES * TILE // width)
        found = in_batches(
            lambda *batch: kernel(self.integrand, self.params, *batch), size, chart, tiles, *more
        )
        return jax.tree.map(lambda a: a.reshape(rows, each * width, *a.shape[2:])[:, :count], found)

    def natural(self, points: np.ndarray) -> np.ndarray:
        """Coordinates that need no bend: the logarithm, on each half-line."""
        bend = self.chart.bend[:, None]
        return np.where(self.kinds == BENT, np.log(bend * np.logaddexp(points / bend, 0)), points)

    def position(self, natural: np.ndarray) -> np.ndarray:
        """The inverse of that. There, a discrete cell is its distance from its least value."""
        chart, kinds, gaps = self.chart, self.kinds, np.exp(natural)
        sizes = 1 + np.isfinite(self.integrand.cuts).sum(1)[chart.places][:, None]
        bend, origin = chart.bend[:, None], chart.origin[:, None]
        v = np.select(
            [kinds == kind for kind in (BENT, ANGLE, CATEGORY, COUNT)],
            [
                unbent(gaps, bend),
                origin + np.angle(np.exp(1j * (natural - origin))),
                ndtri((natural + 0.5) / sizes),
                np.log(natural + 0.5),
            ],
            natural,
        )
        if chart.shear is None:
            return v
        return v - np.nan_to_num(np.where(kinds == BENT, gaps, 0)) @ chart.shear


def log_window(offset: Array) -> Array:
    """Far out it goes on as a parabola, and so keeps a finite slope."""
    beyond = (jnp.abs(offset) - np.pi) / (_EDGE * 2**0.5)
    near = jnp.minimum(beyond, _UNDERFLOW)
    return jnp.log(jax.lax.erfc(near) / 2) - (beyond - near) * (beyond + near)


def unbent(z: Numbers, bend: Numbers) -> Any:
    """The coordinate of a value on a half-line."""
    xp = z.__array_namespace__()
    return z + bend * xp.log(-xp.expm1(-z / bend))


def take(tree: _T, rows: Any) -> _T:
    """These rows of each array in a pytree. `Integrands` count as arrays."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def batch_size(numbers: int, most: int) -> int:
    """A power of two, so that like problems share compiled code."""
    return min(2 ** int(math.log2(max(NUMBERS / max(numbers, 1), 1))), most)


def in_batches(function: Callable[..., Any], size: int, *trees: Any) -> Any:
    """`function` on batches of `size` rows, padded with repeats. Within a trace, on all at once."""
    leaves = jax.tree.leaves(trees)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return function(*trees)
    count, parts = len(leaves[0]), []
    for start in counted(range(0, count, size), "batch"):
        parts.append(function(*take(trees, start + np.arange(size) % min(size, count - start))))
    return jax.tree.map(lambda *each: np.concatenate(each)[:count], *parts)


@compiled
def _values(integrand: Integrand, params: Params, chart: Chart, points: Array) -> Array:
    return jax.vmap(jax.vmap(integrand, (None, None, 0)), (None, 0, 0))(params, chart, points)


@compiled
def _terms(integrand: Integrand, params: Params, chart: Chart, points: Array) -> Any:
    return jax.vmap(jax.vmap(integrand.terms, (None, None, 0)), (None, 0, 0))(params, chart, points)
