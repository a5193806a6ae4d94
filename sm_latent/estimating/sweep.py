"""An objective on a table: measurements that stream its rows in batches, part by part.

A `Sweep` sorts the rows into `Part`s, runs their batches, and adds the normaliser's share if the
objective is a likelihood. Its Hessians and other matrices are in `curvature.py`. Where rows are in
groups, a whole group is one wide row to the sweep and to all that use it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from sm_latent._linear import root_of
from sm_latent._numbers import as_float, random_key
from sm_latent.data import Row, Table
from sm_latent.data.groups import widths_for
from sm_latent.errors import ModelError
from sm_latent.estimating import curvature, store
from sm_latent.estimating.batch import pooled_loss
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.moments import Halves, Moments, Shares
from sm_latent.estimating.normaliser import (
    Blocked,
    ClosedForm,
    Gaussian,
    Measured,
    Normaliser,
    Pool,
    Summed,
)
from sm_latent.estimating.part import Method, Part, batch_size, sort_rows
from sm_latent.estimating.particles import Particles
from sm_latent.estimating.problem import CHAINS, Linear, Problem
from sm_latent.estimating.stats import Info, Request, Stats
from sm_latent.frontends import BoundModel
from sm_latent.frontends.pooling import Piece, PooledModel, pieces
from sm_latent.integrals import Shape
from sm_latent.integrals.integrand import take
from sm_latent.integrals.placing import Rule
from sm_latent.model import Description
from sm_latent.model.discrete import MAX_STATES
from sm_latent.objectives import Objective
from sm_latent.posterior import HMC, Engine, Orthant
from sm_latent.posterior.chains import WARM_UP, Chains
from sm_latent.posterior.modal import modal_losses
from sm_latent.posterior.orthant import orthant_losses

_EXACT_WIDTH = 8  # Up to here an exact Gauss-Newton matrix is cheap. Collinear columns need it.
_ROUGH_ARRAYS = 16  # The rough loss computes about this many for each column and each latent.
# The Gauss-Newton matrix takes a response for each of a row's directions, or up to 16 random ones.
# A sweep holds it as a matrix while that costs no more than so many parameters do with one of them.
DENSE_PARAMETERS, _MOST_RESPONSES = 2000, 16
# Random responses for each parameter. Two show every direction, and ten give the Gauss-Newton
# matrix to within a factor of two along each.
_COVER = 2, 10
_SECANT = 0.04  # A standard error of 600 rows. Longer ones bend, and shorter ones are noisy.


class Carried(NamedTuple):
    """What one measurement hands to the next: each part's chains, and each normaliser's particles.

    A likelihood that is not exact is the integral of its gradient along the search's path. The
    last three fields are the end of that path.
    """

    chains: list[Chains | None]
    pools: tuple[Pool, ...] = ()
    theta: np.ndarray = np.zeros(0)
    gradient: np.ndarray = np.zeros(0)
    loss: float = 0.0


class _Size(NamedTuple):
    """Of a table over all processes: its rows or groups, how many they stand for, the mean weight
    of one, and the widths of its groups."""

    units: int
    total: int
    mass: float
    widths: list[int]

    @classmethod
    def of(cls, table: Table, devices: Devices) -> "_Size":
        groups, own = table.groups, table.dependence
        mass = np.broadcast_to(own.weights * own.frequencies, len(table)).sum()
        counts = [len(groups.sizes)] * 2 if groups else [len(table), table.total]
        count, total, mass = devices.total(np.array([*counts, mass]))
        widths = widths_for(devices.join(groups.sizes)) if groups else []
        return cls(int(count), int(total), mass / count, widths)


@dataclass(frozen=True)
class Sweep:
    """A `dense` sweep measures whole matrices.

    `general` is the problem before it is put on a part's rows. `controlled` is as in `Particles`.
    """

    general: Problem
    bound: BoundModel
    table: Table
    extent: _Size
    method: Method
    devices: Devices
    dense: bool
    controlled: bool
    seed: int
    # Rows that stand in for the table, in their own order, with their model and their shares.
    drawn: tuple[BoundModel, Row, np.ndarray] | None = None
    normalised: bool = True  # False leaves the normaliser out of a likelihood.
    kinked: bool = False  # Whether rows lie at kinks in θ, which hide curvature.
    signs: np.ndarray | None = (
        None  # A direction for each row's responses, in place of random ones.
    )
    # For each width and shape, the first three fields of its part. They fix the compiled code, so
    # copies of a sweep on other rows share them.
    _code: dict[tuple[int, Shape], tuple[Problem, int, int]] = field(default_factory=dict)

    hessian = curvature.hessian
    hessians = curvature.hessians
    hessian_cost = curvature.hessian_cost
    rows_hessian = curvature.rows_hessian
    outer_products = curvature.outer_products

    @classmethod
    def of(
        cls,
        bound: BoundModel,
        table: Table,
        objective: Objective,
        engine: Engine,
        seed: int,
        devices: Devices | None = None,
        method: Method | None = None,
        dense: bool = False,
        controlled: bool = False,
    ) -> "Sweep":
        """It is `dense` if that is asked for, or is cheap enough for every step of a search."""
        method = method or Method(bound.space.free(bound.description.params))
        if method.drawn and isinstance(engine, Orthant):  # Particles need the chains' controls.
            engine = HMC(**vars(engine))
        general, devices = Problem.of(bound, table, objective, engine), devices or Devices()
        extent, entries = _Size.of(table, devices), len(method.anchor)
        sweep = cls(general, bound, table, extent, method, devices, dense, controlled, seed)
        if normaliser := sweep.normaliser:
            sweep = replace(sweep, general=replace(general, columns=normaliser.moments))
            if not isinstance(normaliser, ClosedForm) and entries > DENSE_PARAMETERS:
                raise ModelError(
                    f"Likelihood is limited to {DENSE_PARAMETERS:,} parameters unless the "
                    f"normaliser is known, and this model has {entries:,}. Write the model with "
                    "NumPyro's proper distributions, or with fewer parameters."
                )
        return replace(sweep, dense=dense or sweep._cheap or method.drawn)

    @classmethod
    def at(cls, theta: np.ndarray, *given: Any, dense: bool = False) -> "Sweep":
        """The same from the first five arguments, by the most exact method that serves at θ."""
        of: Callable = cls.of
        sweep = of(*given, method=Method(theta), dense=dense)
        try:
            sweep.log_normaliser(Request(theta, sweep.count), random_key(0))
        except Blocked:
            sweep = of(*given, method=Method(theta, drawn=True))
        return sweep.by(sweep.finer(theta))

    def by(self, method: Method) -> "Sweep":
        """With another rule or anchor."""
        same = method.rule == self.method.rule and np.array_equal(method.anchor, self.method.anchor)
        return self if same else replace(self, method=method, _code={})

    def traceable(self) -> Problem:
        """One problem for all the rows, whose draws need nothing of the host.

        No error is measured there, so its rule has at least four times the usual nodes.
        """
        shape = Shape(*np.max([part.problem.shape for part in self.parts], axis=0).tolist())
        if self.normaliser or shape.discrete:
            raise ModelError(
                "Stepper cannot use Likelihood() unless the model is made of proper distributions, "
                f"nor rows whose missing cells can be filled in over {MAX_STATES:,} ways. "
                "Use `fit`."
            )
        level, modes = self.method.rule
        rule = Rule(max(level, 2)) if modes == 1 else CHAINS
        return self.general.on(self._model(self.bound), shape, rule)

    def on(self, table: Table) -> "Sweep":
        """The same compiled code, on other rows in this process alone."""
        extent, widths = _Size.of(table, Devices()), self.extent.widths
        widths = widths + [one for one in extent.widths if one > widths[-1]]
        return replace(self, table=table, extent=extent._replace(widths=widths), devices=Devices())

    def on_rows(self, positions: np.ndarray) -> "Sweep":
        groups = self.table.groups
        return self.on(self.table.take(groups.rows(positions) if groups else positions))

    def over(self, bound: BoundModel, rows: Row, shares: np.ndarray) -> "Sweep":
        """The same on complete rows in the model's units, without the normaliser."""
        extent, drawn = self.extent._replace(units=len(shares)), (bound, rows, shares)
        return replace(self.unnormalised(), drawn=drawn, extent=extent, devices=Devices())

    def unnormalised(self) -> "Sweep":
        return replace(self, normalised=False)

    @property
    def count(self) -> int:
        return self.extent.units

    @cached_property
    def shares(self) -> Shares:
        """The objective is a mean over the table's rows, whether or not they are in groups."""
        if self.drawn:
            return Shares(*np.broadcast_arrays(self.drawn[2], 1, 1))
        own, groups = self.table.unit_dependence, self.table.groups
        sizes = groups.sizes if groups else np.broadcast_to(1, len(self.table))
        share = own.weights * own.frequencies / self.extent.mass
        return Shares(*np.broadcast_arrays(share, own.frequencies, sizes))

    @cached_property
    def _pieces(self) -> list[Piece]:
        return pieces(self.bound, self.table, self.extent.widths)

    @cached_property
    def parts(self) -> list[Part]:
        """The first is of the same kind in all processes."""
        if self.drawn:
            bound, rows, _ = self.drawn
            return [self._part(bound, None, partial(take, rows), np.arange(self.count))]
        return [part for piece in self._pieces for part in self._parts(piece)]

    def _parts(self, piece: Piece) -> list[Part]:
        """The first has the commonest holes of the sample or, among groups, none."""
        bound, table, units, _ = piece

        def rows_at(positions: np.ndarray) -> Row:
            return bound.rows(table, np.searchsorted(units, positions))

        order = np.random.default_rng(random_key(self.seed)).permutation(len(table))
        if not self.table.incomplete:
            return [self._part(bound, None, rows_at, units[order])]
        # Only the distinct patterns of holes are sorted, and a long table's are held as bits.
        sample = np.zeros((1, table.layout.width)) if self.bound.grouped else bound.sample.rows()
        chunks = (bound.rows(table, slice(start, start + len(x))).x for start, x in table.chunks())
        bits = [np.packbits(np.isnan(x), 1) for x in chain([sample], chunks)]
        patterns, which = np.unique(np.vstack(bits), axis=0, return_inverse=True)
        x = np.where(np.unpackbits(patterns, 1, sample.shape[1]), np.nan, 0)
        shapes, kinds = sort_rows(bound.leafless, x, self.general.has_nodes(self.method.rule))
        shared, own = np.split(kinds[which], [len(sample)])
        ranked = np.argsort(-np.bincount(shared, minlength=len(shapes)), kind="stable")
        orders = [units[order[own[order] == kind]] for kind in ranked]
        return [
            self._part(bound, shapes[kind], rows_at, one)
            for kind, one in zip(ranked, orders, strict=True)
        ]

    def _model(self, bound: BoundModel) -> BoundModel:
        """If there are holes, the model without the leaves that a row may lack at no cost."""
        return bound.leafless if self.bound.sample.incomplete or self.table.incomplete else bound

    @property
    def _cheap(self) -> bool:
        """Whether a whole Gauss-Newton matrix costs little enough for every step."""
        responses = min(self.general.directions, _MOST_RESPONSES)
        return len(self.method.anchor) ** 2 * responses <= DENSE_PARAMETERS**2

    def _part(
        self, bound: BoundModel, shape: Shape | None, rows_at: Callable, order: np.ndarray
    ) -> Part:
        """The rows at the positions `order`, which all have this shape, or else are complete."""
        bound, entries = self._model(bound), len(self.method.anchor)
        shape = shape or Shape(len(bound.flattened.blank[0]), 0, 1)
        if (key := (bound.layout.width, shape)) not in self._code:
            problem = self.general
            if isinstance(bound, PooledModel):
                problem = problem.pooled(bound, few=self.count < _COVER[True] * entries)
            problem = problem.on(bound, shape, self.method.rule)
            width = problem.directions
            covering = -(-_COVER[self._cheap] * entries // self.count)
            responses = min(covering, width) if self.dense else 1
            if self._cheap and problem.exact and width <= _EXACT_WIDTH:
                responses = width
            numbers = entries * (1 + responses) // 4 + problem.cost(self.method.rule)
            # All processes must agree on the batches of the first part.
            rows = len(order) * self.devices.processes if self._code else self.count
            size = batch_size(numbers, problem.exact, max(rows, 1), self.devices)
            self._code[key] = problem, responses, size
        settings = bound, self.method, self.devices, rows_at, order, self.shares, self.signs
        return Part(*self._code[key], *settings)  # type: ignore[arg-type]

    @cached_property
    def normalisers(self) -> list[Normaliser]:
        """A likelihood's, with one for each width of group, unless the model is normalised."""
        if not (self.general.likelihood and self.normalised) or self.bound.known.normalised:
            return []
        kind: Callable = ClosedForm if self.bound.description.log_normaliser else Summed
        if isinstance(self.general.engine, Orthant):  # They hold where the prior is singular.
            kind = partial(Gaussian, level=self.method.rule.level)
        if self.method.drawn:
            kind = partial(Particles, controlled=self.controlled)
        return [
            kind(bound, as_float(table.covariates()), self.shares.share[units], self.extent.total)
            for bound, table, units, _ in self._pieces
            if len(units)
        ]

    @property
    def normaliser(self) -> Normaliser | None:
        """The first. All are of one kind."""
        return next(iter(self.normalisers), None)

    @property
    def problem(self) -> Problem:
        """That of the first part."""
        return self.parts[0].problem

    @property
    def size(self) -> int:
        """The rows in a batch of the first part."""
        return self.parts[0].size

    @cached_property
    def sampled(self) -> bool:
        """Whether any row has chains."""
        return bool(self.devices.total(sum(part.problem.sampled for part in self.parts)))

    @property
    def exact(self) -> bool:
        """Whether the same request always gets the same answer."""
        noisy = self.general.random or isinstance(self.normaliser, Particles)
        return bool(self.problem.rough) or not (noisy or self.sampled)

    @property
    def secant(self) -> float:
        """The length of the secants that a likelihood's Hessian needs, or 0.

        With chains, ∂²θ log p̃ is a small difference of two noisy terms. At a kink it is not seen
        at all, and enough rows must cross that (Hall and Sheather 1988).
        """
        if self.general.likelihood and self.kinked:
            return max(2 * self.count ** (-1 / 3), _SECANT)
        return _SECANT * (self.general.likelihood and self.sampled)

    @cached_property
    def rough(self) -> "Sweep | None":
        """What serves a `Request` for no visits, if the model has a rough loss."""
        problem, joint = self.problem, self.problem.joint
        if self.table.incomplete or self.bound.grouped or not (problem.plain and problem.sampled):
            return None
        paired = joint.smooth and joint.paired is not None
        if not (paired or self.bound.gaussian):
            return None
        losses = modal_losses if paired else orthant_losses
        numbers = _ROUGH_ARRAYS * (self.bound.layout.width + joint.size)
        size = batch_size(numbers, True, self.count, self.devices)
        key = self.bound.layout.width, problem.shape
        return replace(self, _code={key: (replace(problem, rough=losses), 1, size)})

    def finer(self, theta: np.ndarray, batches: int | None = None) -> Method:
        """The method that the rows need at θ. It is this sweep's own if that is fine enough."""
        own = [part.needs(theta, self.extent.total, batches) for part in self.parts]
        needs = self.devices.join(np.array(own))
        level, modes, worn = needs.max(0).tolist()
        rule = Rule(level, modes) if needs[:, 1].all() else CHAINS  # That has no modes.
        return self.method._replace(anchor=theta if worn else self.method.anchor, rule=rule)

    def reach(self, theta: np.ndarray) -> np.ndarray:
        """A large change of each entry: 1 where a constraint's map bends, or the size of θ or x."""
        columns = self.bound.columns
        magnitude = max((abs(columns.centre) + columns.spread).max(), 1)
        if self.bound.description.restore is not Description.restore:
            magnitude = 1  # A family's own coordinates are free of the table's units.
        return np.where(self.bound.space.bounded, 1, 2 * np.maximum(np.abs(theta), magnitude))

    def new_state(self) -> Carried:
        """With chains that have never been visited."""
        chains = [store.new_store(part.problem, len(part.order)) for part in self.parts]
        return Carried(chains, (Pool.empty(),) * len(self.normalisers))

    def tuned_state(self, theta: np.ndarray, kept: bool = False) -> Carried:
        """With chains that are tuned at θ. Unless they are `kept`, each batch gets new ones."""
        return Carried([one.tuned_chains(theta, kept * len(one.order)) for one in self.parts])

    def measure(
        self, request: Request, state: Carried, key: np.ndarray, warm_up: int = 0
    ) -> tuple[Stats, Callable[[], Carried], Info]:
        """The requested means, a way to get the state after them, and what to report.

        `state` is left as it is until that is called, and must not be used afterwards.
        """
        if not request.visits:
            assert self.rough
            stats, _, info = self.rough.measure(request._replace(visits=1), Carried([None]), key)
            return stats, lambda: state, info
        try:
            linear, noise, pools = self.log_normaliser(request, key, state.pools)
        except Blocked:
            return Stats(gradient=np.nan * request.theta), lambda: state, Info()
        moments, health, drawn = Moments(request.by_row, self.dense), [], []
        updates: dict[int, list] = {id(part.problem): [] for part in self.parts}
        # Without its noise, a rule's error would pass for a response along a flat direction.
        ruled = request.by_row and self.general.has_nodes(self.method.rule)
        twice = request._replace(visits=max(request.visits, 1 + (ruled and self.exact)))
        with np.errstate(all="ignore"):
            for found in self.halves(twice, state.chains, key, linear, warm_up):
                moments.add(found)
                updates[id(found.problem)] += found.update
                if found.health:
                    health.append(found.health)
                if request.batch >= 0:  # A line search may want this mini-batch's loss again.
                    drawn.append((found.problem.stripped(), found.drawn))
            stats = moments.stats(self.devices)
        stats = stats._replace(
            visits=request.visits, objective=Partial(pooled_loss, drawn) if drawn else None
        )
        if request.batch < 0:  # Parts round their shares up. To ask again must give the same rows.
            stats = stats._replace(rows=min(request.rows, self.count))
        if np.any(noise) and stats.finite:
            stats = _with_noise(stats, noise)
        after = state._replace(pools=pools)
        if self.general.likelihood and not self.exact and request.batch < 0:
            # Draws give no value of log p̃, so its gradient is integrated by the trapezoid rule.
            step = request.theta - state.theta if state.theta.size else state.theta
            loss = state.loss + (state.gradient + stats.gradient[: len(step)]) @ step / 2
            stats = stats._replace(loss=loss, losses=np.zeros(0))
            after = Carried(state.chains, pools, request.theta, stats.gradient, loss)

        def commit() -> Carried:
            return after._replace(chains=[*map(store.commit, state.chains, updates.values())])

        return stats, commit, Info(stats.loss, *map(np.mean, zip(*health, strict=True)))

    def obstacle(self, request: Request, key: np.ndarray) -> str:
        """Why the objective cannot be measured at the requested θ, or nothing."""
        try:
            self.log_normaliser(request, key)
        except Blocked as reason:
            return str(reason)
        finite = self.measure(request, self.new_state(), key)[0].finite
        return "" if finite else "its gradient is not finite there"

    def log_normaliser(
        self, request: Request, key: np.ndarray, pools: tuple[Pool, ...] = ()
    ) -> tuple[Linear | None, Any, tuple[Pool, ...]]:
        """What `Measured` has, with the noise of the sum over all processes' rows.

        If any process is `Blocked`, all are, so that none is left waiting for it.
        """
        if not self.normalisers:
            return None, 0.0, ()
        found, why = list[Measured](), ""
        try:
            for number, one in enumerate(self.normalisers):
                pool, own = (
                    pools[number] if pools else Pool.empty(),
                    self._key(key, self.count + number),
                )
                with np.errstate(all="ignore"):
                    found.append(one.measure(self, request.theta, request.visits, pool, own))
        except Blocked as reason:
            why = str(reason)
        if why := max(map(str, self.devices.gather(np.array(why)))):
            raise Blocked(why)
        linear = jax.tree.map(lambda *each: np.concatenate(each), *(one.linear for one in found))
        if len(found) > 1:
            linear = take(linear, np.argsort(np.concatenate([one.units for one in self._pieces])))
        noise = self.devices.total(sum(one.noise for one in found))
        return linear, noise, tuple(one.pool for one in found)

    def halves(
        self,
        request: Request,
        chains: list[Chains | None],
        key: np.ndarray,
        normaliser: Linear | None = None,
        warm_up: int = 0,
    ) -> Iterator[Halves]:
        """Each batch in turn, after all of its visits."""

        def work(index: int, key: np.ndarray, places: np.ndarray) -> Halves:
            return self.parts[index].measure(
                request, chains[index], normaliser, warm_up, key, places
            )

        return self.each_batch("terms", work, request, key)

    def once(self, request: Request, key: np.ndarray) -> Iterator[Halves]:
        """Each batch's terms of the objective, on chains that are not kept."""
        linear = self.log_normaliser(request, key)[0]
        chains = self.tuned_state(request.theta).chains
        return self.halves(request, chains, key, linear, WARM_UP)

    def row_gradients(
        self, theta: np.ndarray, visits: int, key: np.ndarray, basis: np.ndarray
    ) -> np.ndarray:
        """Along the columns of `basis`, with the axes (half, row in the table's order, column)."""
        found = np.empty((min(visits, 2), self.count, basis.shape[1]))
        with np.errstate(all="ignore"):
            for batch in self.once(Request(theta, self.count, visits, by_row=True), key):
                found[:, batch.rows] = batch.gradients @ basis
        return found

    def each_batch(
        self, program: str, work: Callable, request: Request, key: np.ndarray
    ) -> Iterator:
        """The result of `work` on the index of each batch's part, its key and its places.

        `program` names the code that the work compiles on a part's first batch.
        """
        for index, part in enumerate(self.parts):
            batches = part.places(request, self.count, self.size * self.devices.processes)
            tasks: list[Callable] = [
                partial(work, index, self._key(key, index, number), places)
                for number, places in enumerate(batches)
            ]
            yield from self.devices.side_by_side(tasks, (program, request.by_row, id(part.problem)))

    def _key(self, key: np.ndarray, *numbers: int) -> np.ndarray:
        """One that no other process has."""
        return random_key(*key, self.devices.index, *numbers)


def _with_noise(stats: Stats, noise: np.ndarray) -> Stats:
    """With the Monte Carlo covariance of the sum of the rows' gradients, as if it were theirs."""
    root, roots = root_of(noise / stats.rows), stats.roots
    both = {name: np.vstack([getattr(roots, name), root]) for name in ("variance", "noise")}
    return stats._replace(variance=stats.variance + (root**2).sum(0), roots=roots._replace(**both))
