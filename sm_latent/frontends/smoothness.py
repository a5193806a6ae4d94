"""Where a bound model is not smooth: in x, in its latents or in its parameters.

`model/breaks.py` measures that along the random lines which are drawn here. Before a fit they are
long, and only a true break counts. At an estimate they are short, and anything counts that is too
steep for the rows to resolve. Nothing is measured that the model's operations rule out.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import Dependence, dependence
from sm_latent._jax import Program, stage
from sm_latent._numbers import precision
from sm_latent.data import Table
from sm_latent.frontends.refusals import differentiating
from sm_latent.frontends.tracing import any_point, site_terms
from sm_latent.model import Space
from sm_latent.model.breaks import PANELS, Break, Probe, find_breaks

if TYPE_CHECKING:
    from sm_latent.frontends.binding import BoundModel

Along = Literal["x", "u", "theta"]
Breaks = dict[str, Break]  # By the name of each site that has one.
_LINES = 512  # The fewest. Before a fit, each row that has covariates gets one.
_NUMBERS = 1 << 22  # About the most that one compiled call computes.
_ROUNDS = 12  # They find a break to 10⁻¹¹ of a line.
_RESOLVED = 10  # At an estimate, a panel is as narrow as the stretch that holds so many rows.
_BIAS = 0.25  # A smaller break, over √rows, moves no estimate by that many standard errors.
_NATS = 4  # Short lines are cut down until nine in ten start with a slope below this.
_NO_BEND = 1e12  # With this bend, a half-line's coordinate is the logarithm.
_DIRECTIONS = 64  # In θ. The lines share them.


class _Lines(NamedTuple):
    """Points of the model, with x in its natural coordinates, and a step to each line's end."""

    x: np.ndarray
    u: np.ndarray
    theta: np.ndarray
    h: np.ndarray
    c: np.ndarray
    step: np.ndarray


class Smoothness:
    """That of one model `along` one variable. It is always measured in float64."""

    def __init__(self, bound: "BoundModel", along: Along) -> None:
        self._given, self._along = bound, along
        self._near: dict[bytes, Breaks] = {}

    @cached_property
    def anywhere(self) -> Breaks:
        """For the rows of the sample."""
        return self.on(self._given.sample)

    def on(self, table: Table) -> Breaks:
        """For the covariates of every row of a table."""
        every = bool(table.layout.given) and self._along != "u"
        return self._measure(table, max(len(table) * every, _LINES), _ROUNDS, None)

    def near(self, theta: np.ndarray) -> Breaks:
        """Those that the rows of the sample feel at an estimate."""
        sample, key = self._given.sample, theta.tobytes()
        if key not in self._near:
            rounds = int(np.ceil(np.log(len(sample) / _RESOLVED) / np.log(PANELS)))
            self._near[key] = self._measure(
                sample, max(len(sample) // _RESOLVED, _LINES), max(rounds, 2), theta
            )
        return self._near[key]

    @cached_property
    def levels(self) -> dict[str, Dependence]:
        """What the operations of each site show."""
        model, place = self._given.flattened, {"x": 0, "u": 1, "theta": 4}[self._along]
        point = any_point(model, self._given.columns.centre)
        return dependence(site_terms(model), *point, on=[place])

    @property
    def proven(self) -> bool:
        """A pole in x may lie among the rows, and a circle has a seam whatever the operations."""
        columns, level = self._given.columns, max(self.levels.values())
        if self._along != "x":
            return level <= Dependence.POLES
        seam = columns.support.circular.any()
        return bool(columns.discrete.all() or (level <= Dependence.SMOOTH and not seam))

    @property
    def gentle(self) -> bool:
        """Whether the operations also rule out a wall in x that is steep, though smooth."""
        if self._along != "x" or self._given.columns.discrete.all():
            return self.proven
        return self.proven and max(self.levels.values()) <= Dependence.POLYNOMIAL

    @precision()
    def _measure(self, table: Table, count: int, rounds: int, at: np.ndarray | None) -> Breaks:
        if self.proven if at is None else self.gentle:
            return {}
        least = _BIAS / np.sqrt(len(table))
        with jax.core.eval_context():  # It may first be asked for within a trace.
            found = [find_breaks(*one, rounds, least) for one in self._probes(table, count, at)]
        worst = zip(self.levels, np.max(found, axis=0), strict=False)
        return {name: Break(kind) for name, kind in worst if kind}

    @cached_property
    def _bound(self) -> "BoundModel":
        """The same in float64."""
        bound, own = self._given, self._given.description
        if bound.space.constrain.graph.inputs[-1].dtype == np.float64:
            return bound
        return replace(bound, space=Space.of(own.params, own.constraints, own.coordinates))

    def _probes(
        self, table: Table, count: int, at: np.ndarray | None
    ) -> Iterator[tuple[Probe, np.ndarray]]:
        """Batches of lines, which are short if they are `at` an estimate, and which are remote."""
        bound, rng, short = self._bound, np.random.default_rng(0), at is not None
        columns, size = bound.columns, self._program.shapes.shape[1]
        rows = np.resize(rng.permutation(len(table)), count)
        usual = _natural(bound, bound.typical_rows(slice(None)))
        spread = np.subtract(*np.quantile(usual, [0.84, 0.16], axis=0))
        spread = np.where(spread > 0, spread, usual.std(0))
        # The start may know nothing of the data, and then its breaks lie far from the rows.
        reach = 3 * max(np.abs(usual).max(), np.abs(bound.sample.covariates()).max(initial=1))

        def steps(near: np.ndarray, linear: np.ndarray | bool, count: int) -> np.ndarray:
            """A third of the long ones reach that far, and the rest are even in the logarithm."""
            far = np.maximum(near, np.where(linear, reach, np.log(reach)))
            shares = rng.uniform(0, 1.5, (count, 1)).clip(max=1) * (not short)
            return near ** (1 - shares) * far**shares * rng.normal(size=(count, len(near)))

        theta = bound.space.free(bound.description.params) if at is None else at
        moves, live = _moves(bound, theta, table.take(rows[:_LINES]))
        starts = theta + rng.normal(0, 0.3 * (not short), (_DIRECTIONS, len(theta))) * moves
        share = len(table) ** (-1 / 3) if short else 1  # As in the secants that a kink calls for.
        directions = steps(moves, ~bound.space.bounded, _DIRECTIONS)
        directions = np.where(live, rng.normal(size=directions.shape) * moves * share, directions)

        for first in range(0, count, size):
            x, c = bound.rows(table, np.resize(rows[first:], size))
            x, shared = _natural(bound, bound.padded(x)), (first + np.arange(size)) % _DIRECTIONS
            u = rng.normal(size=(size, len(bound.flattened.blank[0])))
            remote, step = np.full(size, self._along == "theta"), directions[shared]
            if self._along == "u":
                step = steps(np.full(u.shape[1], 2.0), True, size)
            elif self._along == "x":  # Every other long line runs to another row.
                remote, inwards = short | (shared % 2 == 0), rng.choice(usual, size) - x
                step = np.where(remote[:, None], steps(spread, columns.support.real, size), inwards)
                step *= ~columns.discrete
            lines = _Lines(x, u, starts[shared], bound.discrete.any_states(rng, size), c, step)
            if short:
                slopes = self._run(lines, np.arange(size), np.zeros((size, PANELS + 1)))[1, :, 0]
                steep = np.quantile(np.nan_to_num(np.abs(slopes.sum(1)), posinf=0), 0.9)
                lines = lines._replace(step=step * _NATS / max(steep, _NATS))
            yield partial(self._run, lines), remote

    @cached_property
    def _program(self) -> Program:
        """What a `Probe` runs on a batch of lines. The last term is the volume of x."""
        bound, along = self._bound, self._along
        columns, point = bound.columns, any_point(bound.flattened, bound.columns.centre)
        terms = stage(site_terms(bound.flattened), *point)
        bend = np.where(columns.coordinates == "bent", _NO_BEND * columns.reach, 1)

        def at(line: _Lines, t: Array) -> Array:
            line = line._replace(**{along: getattr(line, along) + t * line.step})
            x, volumes = columns.constrain(bend * (line.x - np.log(bend)), bend)
            found = terms(x, line.u, line.h, line.c, bound.space.constrain(line.theta))
            return jnp.stack([*map(found.get, self.levels), volumes.sum()]).astype(float)

        def with_slope(function: Callable, t: Array) -> tuple:
            return jax.jvp(function, (t,), (jnp.ones_like(t),))

        def derivatives(line: _Lines, t: Array) -> Array:
            (value, slope), (_, curvature) = with_slope(partial(with_slope, partial(at, line)), t)
            return jnp.stack([value, slope, curvature])

        x, u, h, c, _ = point
        line = _Lines(x, u, bound.floor, h, c, {"x": x, "u": u, "theta": bound.floor}[along])
        with differentiating():
            one = stage(derivatives, line, np.zeros(()))
        size = int(np.clip(2 ** int(np.log2(_NUMBERS / PANELS / one.cost)), PANELS, _LINES))
        lines = _Lines(*(np.zeros((size, len(part))) for part in line))
        each = jax.vmap(jax.vmap(one, (None, 0), 1), out_axes=1)
        return stage(each, lines, np.zeros((size, PANELS + 1)))

    def _run(self, lines: _Lines, chosen: np.ndarray, t: np.ndarray) -> np.ndarray:
        """A NaN in x or u ends the density. In θ it is only a value that no search would take."""
        padded = np.arange(len(lines.x)) % len(chosen)
        own = _Lines(*(part[chosen[padded]] for part in lines))
        found = np.array(self._program.run_small(own, t[padded])[:, : len(chosen)])
        found[0][np.isnan(found[0]) & (self._along != "theta")] = -np.inf
        return found


def _natural(bound: "BoundModel", x: np.ndarray) -> np.ndarray:
    return bound.columns.natural(bound.columns.interior(x, xp=np))


def _moves(bound: "BoundModel", theta: np.ndarray, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Changes of θ that together move a row's log density by about 1, and which entries do so.

    An entry that only a row or two feel, as the place of a step, moves by its own size instead.
    """
    slopes = np.abs(bound.slopes(theta, table)[1])
    effects = np.sort(slopes, axis=0)[-3] * np.sqrt((slopes > 0).sum(1).mean())
    own = np.where(bound.space.bounded, 1, np.maximum(np.abs(theta), 1) / 2)
    return own / np.maximum(own * effects, 1), effects > 0
