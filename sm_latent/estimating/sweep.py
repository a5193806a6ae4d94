"""An objective on a table: measurements that stream its rows in batches, part by part."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial
from scipy.sparse.linalg import LinearOperator

from sm_latent._linear import root_of
from sm_latent._numbers import as_float, random_key
from sm_latent._progress import counted
from sm_latent.data import Row, Table
from sm_latent.errors import ModelError
from sm_latent.estimating import store
from sm_latent.estimating.batch import draw, hessian_products, pooled_loss, slopes
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.moments import Halves, Moments
from sm_latent.estimating.normaliser import Blocked, ClosedForm, Normaliser, Pool, Summed
from sm_latent.estimating.part import CHAINS, Method, Part, batch_size, has_rule, sort_rows
from sm_latent.estimating.particles import LEAST, Particles
from sm_latent.estimating.problem import Drawn, Linear, Problem
from sm_latent.estimating.stats import Info, Products, Request, Stats
from sm_latent.frontends import BoundModel
from sm_latent.integrals import Shape
from sm_latent.integrals.integrand import take
from sm_latent.integrals.placing import Rule
from sm_latent.model import Description
from sm_latent.model.discrete import MAX_STATES
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.posterior.chains import WARM_UP, Chains
from sm_latent.posterior.rough import choose_rough_losses

_T = TypeVar("_T")
_EXACT_WIDTH = 8  # Up to here an exact Gauss-Newton matrix is cheap. Collinear columns need it.
_ROUGH_ARRAYS = 16  # The rough loss computes about this many for each column and each latent.
_PRODUCTS, _BLOCK = 8, 256  # Vectors that the Hessian multiplies in one call, and in one pass.
# The Gauss-Newton matrix takes a response for each of a row's directions, or up to 16 random ones.
# A sweep holds it as a matrix while that costs no more than so many parameters do with one of them.
DENSE_PARAMETERS, _MOST_RESPONSES = 2000, 16
# Random responses for each parameter. Two show every direction, and ten give the Gauss-Newton
# matrix to within a factor of two along each.
_COVER = 2, 10
_SECANT = 0.04  # A standard error of 600 rows. Longer ones bend, and shorter ones are noisy.


class Carried(NamedTuple):
    """What one measurement hands to the next: each part's chains, and the normaliser's particles.

    A likelihood that is not exact is the integral of its gradient along the path, whose end is here.
    """

    chains: list[Chains | None]
    pool: Pool = Pool.empty()
    theta: np.ndarray = np.zeros(0)
    gradient: np.ndarray = np.zeros(0)
    loss: float = 0.0


@dataclass(frozen=True)
class Sweep:
    """`count` is the number of rows over all processes. A `dense` sweep measures whole matrices.

    `general` is the problem before it is given a part's joint.
    """

    general: Problem
    bound: BoundModel
    table: Table
    count: int
    method: Method
    devices: Devices
    dense: bool
    controlled: bool
    seed: int
    drawn_rows: Row | None = None  # They stand in for the table, in their own order.
    normalised: bool = True  # False leaves the normaliser out of a likelihood.
    _blanks: dict[Shape, Part] = field(default_factory=dict)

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
        """It is `dense` if that is asked for, or is cheap enough for every step of a search.

        `controlled` is as in `Particles`.
        """
        method = method or Method(bound.space.free(bound.description.params))
        general, devices = Problem.of(bound, table, objective, engine), devices or Devices()
        count, entries = int(devices.total(len(table))), len(bound.space.owners)
        sweep = cls(general, bound, table, count, method, devices, dense, controlled, seed)
        if sweep.normaliser:
            general = replace(general, columns=sweep.normaliser.moments)
            if not isinstance(sweep.normaliser, ClosedForm) and entries > DENSE_PARAMETERS:
                raise ModelError(
                    f"Likelihood is limited to {DENSE_PARAMETERS:,} parameters unless the normaliser "
                    f"is known, and this model has {entries:,}. Use score matching, or write the "
                    "model with proper distributions."
                )
        cheap = entries**2 * min(general.directions, _MOST_RESPONSES) <= DENSE_PARAMETERS**2
        return replace(sweep, general=general, dense=dense or cheap or method.drawn)

    @classmethod
    def at(cls, theta: np.ndarray, *given: Any, dense: bool = False) -> "Sweep":
        """The same, by the most exact method that serves at θ."""
        sweep = cls.of(*given, method=Method(theta), dense=dense)  # type: ignore[misc]
        try:
            sweep._normaliser(Request(theta, sweep.count), Pool.empty(), random_key(0))
        except Blocked:
            sweep = cls.of(*given, method=Method(theta, drawn=True))  # type: ignore[misc]
        return sweep.by(sweep.finer(theta))

    def by(self, method: Method) -> "Sweep":
        """With another rule or anchor."""
        same = method.rule == self.method.rule and np.array_equal(method.anchor, self.method.anchor)
        return self if same else replace(self, method=method, _blanks={})

    def traceable(self) -> Problem:
        """One problem for all the rows, whose draws need nothing of the host.

        No error is measured there, so its rule has at least four times the usual nodes.
        """
        shape = Shape(*np.max([part.shape for part in self.parts], axis=0).tolist())
        if self.normaliser or shape.discrete:
            raise ModelError(
                "Stepper cannot use Likelihood() unless the model is made of proper distributions, "
                f"nor rows whose missing cells can be filled in over {MAX_STATES:,} ways. Use `fit`."
            )
        level, modes = self.method.rule
        method = self.method._replace(rule=Rule(max(level, 2)) if modes == 1 else CHAINS)
        return Part.of(self.general, self._model, shape, method, self.devices, 1, 1).problem

    def on(self, table: Table) -> "Sweep":
        """The same compiled code, on other rows in this process alone."""
        return replace(self, table=table, count=len(table), devices=Devices())

    def over(self, rows: Row) -> "Sweep":
        """The same on complete rows in the model's units, without the normaliser."""
        return replace(self.unnormalised(), drawn_rows=rows, count=len(rows.x), devices=Devices())

    def unnormalised(self) -> "Sweep":
        return replace(self, normalised=False)

    @cached_property
    def parts(self) -> list[Part]:
        """The first has the commonest holes of the sample, which all processes share."""
        complete = Shape(len(self.bound.flattened.blank[0]), 0, 1)
        if self.drawn_rows:
            return [self._part(complete, np.arange(self.count))]
        order = np.random.default_rng(random_key(self.seed)).permutation(len(self.table))
        if not self.table.incomplete:
            return [self._part(complete, order)]
        sample = self.bound.sample.rows()
        packed = [
            np.packbits(np.isnan(x), axis=1) for x in (sample, *(x for _, x in self.table.chunks()))
        ]
        patterns, which = np.unique(np.vstack(packed), axis=0, return_inverse=True)
        holes = np.unpackbits(patterns, axis=1, count=sample.shape[1])
        found, kinds = sort_rows(self._model, np.where(holes, np.nan, 0), self._ruled)
        shared, own = np.split(kinds[which], [len(sample)])
        ranked = np.argsort(-np.bincount(shared, minlength=len(found)), kind="stable")
        return [self._part(found[kind], order[own[order] == kind]) for kind in ranked]

    @property
    def _ruled(self) -> bool:
        return has_rule(self.general.engine, self.method)

    @property
    def _model(self) -> BoundModel:
        holed = self.bound.sample.incomplete or self.table.incomplete
        return self.bound.leafless if holed else self.bound

    def _part(self, shape: Shape, order: np.ndarray) -> Part:
        if shape not in self._blanks:
            entries, width = len(self.bound.space.owners), self.general.directions
            cheap = entries**2 * min(width, _MOST_RESPONSES) <= DENSE_PARAMETERS**2
            responses = min(-(-_COVER[cheap] * entries // self.count), width) if self.dense else 1
            noiseless = self._ruled or not shape.continuous
            if cheap and noiseless and not self.general.random and width <= _EXACT_WIDTH:
                responses = width
            count = self.count if not self._blanks else len(order) * self.devices.processes
            settings = self.method, self.devices, responses, max(count, 1)
            self._blanks[shape] = Part.of(self.general, self._model, shape, *settings)
        rows_at = (
            partial(take, self.drawn_rows)
            if self.drawn_rows
            else partial(self.bound.rows, self.table)
        )
        return replace(self._blanks[shape], devices=self.devices, rows_at=rows_at, order=order)

    @cached_property
    def normaliser(self) -> Normaliser | None:
        """That of a likelihood, unless the model is normalised."""
        bound = self.bound
        if not (self.general.likelihood and self.normalised) or bound.known.normalised:
            return None
        settings = bound, as_float(self.table.covariates()), self.count
        if self.method.drawn:
            return Particles(*settings, self.controlled)
        return ClosedForm(*settings) if bound.description.log_normaliser else Summed(*settings)

    @property
    def problem(self) -> Problem:
        return self.parts[0].problem

    @property
    def size(self) -> int:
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
        if self.general.likelihood and self.bound.known.kinked:
            return max(self.count ** (-1 / 3), _SECANT)
        return _SECANT * (self.general.likelihood and self.sampled)

    @cached_property
    def rough(self) -> "Sweep | None":
        """What serves a `Request` for no visits, if the model has a rough loss."""
        problem, joint = self.problem, self.problem.joint
        if self.table.incomplete or not (problem.plain and problem.sampled):
            return None
        if not (losses := choose_rough_losses(joint, self.bound.trials)):
            return None
        numbers = _ROUGH_ARRAYS * (self.bound.layout.width + joint.size)
        size = batch_size(numbers, True, self.count, self.devices)
        part = replace(self.parts[0], problem=replace(problem, rough=losses), size=size)
        return replace(self, _blanks={part.shape: part})

    def finer(self, theta: np.ndarray, batches: int | None = None) -> Method:
        """The method that the rows need at θ. It is this sweep's own if that is fine enough."""
        found = [part.finer(theta, self.count, batches) for part in self.parts]
        wishes = [(*one.rule, one.rule == CHAINS, one.anchor is theta) for one in found]
        level, modes, chains, worn = (
            np.vstack(self.devices.gather(np.array(wishes))).max(0).tolist()
        )
        rule = CHAINS if chains else Rule(level, modes)
        return self.method._replace(anchor=theta if worn else self.method.anchor, rule=rule)

    def reach(self, theta: np.ndarray) -> np.ndarray:
        """A large change of each entry: 1 where a constraint's map bends, or the size of θ or x."""
        columns = self.bound.columns
        magnitude = max((abs(columns.centre) + columns.spread).max(), 1)
        if self.bound.description.restore is not Description.restore:
            magnitude = 1  # A family's own coordinates are free of the table's units.
        return np.where(self.bound.space.bounded, 1, 2 * np.maximum(np.abs(theta), magnitude))

    def new_state(self) -> Carried:
        return Carried([store.new_store(part.problem, len(part.order)) for part in self.parts])

    def tuned_state(self, theta: np.ndarray, key: np.ndarray, kept: bool = False) -> Carried:
        """With chains that are tuned at θ. Unless they are `kept`, each batch gets new ones."""
        own = self._key(key)
        return Carried([one.tuned_chains(theta, own, kept * len(one.order)) for one in self.parts])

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
            linear, noise, pool = self._normaliser(request, state.pool, key)
        except Blocked:
            return Stats(gradient=np.nan * request.theta), lambda: state, Info()
        moments, health, drawn = Moments(request.by_row, self.dense), [], []
        updates: dict[int, list] = {id(part.problem): [] for part in self.parts}
        with np.errstate(all="ignore"):
            for found in self.halves(request, state.chains, key, linear, warm_up):
                moments.add(found)
                updates[id(found.problem)] += found.update
                health += [found.health] * (found.health is not None)
                drawn += [(found.problem.stripped(), found.drawn)] * (request.batch >= 0)
            stats = moments.stats(self.devices)._replace(visits=request.visits)
        stats = stats._replace(objective=Partial(pooled_loss, drawn) if drawn else None)
        if np.any(noise) and stats.finite:
            stats = _with_noise(stats, noise)
        after = state._replace(pool=pool)
        if self.general.likelihood and not self.exact and request.batch < 0:
            step = request.theta - state.theta if state.theta.size else state.theta
            loss = state.loss + (state.gradient + stats.gradient[: len(step)]) @ step / 2
            stats = stats._replace(loss=loss, losses=np.zeros(0))
            after = after._replace(theta=request.theta, gradient=stats.gradient, loss=loss)

        def commit() -> Carried:
            return after._replace(chains=[*map(store.commit, state.chains, updates.values())])

        return stats, commit, Info(stats.loss, *np.mean(health or [[np.nan] * 3], axis=0))

    def obstacle(self, request: Request, key: np.ndarray) -> str:
        """Why the objective cannot be measured at the requested θ, or nothing."""
        try:
            self._normaliser(request, Pool.empty(), key)
        except Blocked as reason:
            return str(reason)
        finite = self.measure(request, self.new_state(), key)[0].finite
        return "" if finite else "its gradient is not finite there"

    def _normaliser(
        self, request: Request, pool: Pool, key: np.ndarray
    ) -> tuple[Linear | None, Any, Pool]:
        """What `Measured` has, with the noise of the sum over all processes' rows."""
        if not self.normaliser:
            return None, 0.0, pool
        found, why, key = None, "", self._key(key, self.count)
        try:
            with np.errstate(all="ignore"):
                found = self.normaliser.measure(self, request.theta, request.visits, pool, key)
        except Blocked as reason:
            why = str(reason)
        if why := max(map(str, self.devices.gather(np.array(why)))):  # No process is left waiting.
            raise Blocked(why)
        assert found
        return found.linear, self.devices.total(found.noise * len(self.table) ** 2), found.pool

    def halves(
        self,
        request: Request,
        chains: list[Chains | None],
        key: np.ndarray,
        normaliser: Linear | None = None,
        warm_up: int = 0,
    ) -> Iterator[Halves]:
        """Each batch in turn, after all of its visits."""

        def visit(index: int, key: np.ndarray, places: np.ndarray) -> Halves:
            return self.parts[index].visit(request, chains[index], normaliser, warm_up, key, places)

        return self._each_batch("visit", visit, request, key)

    def once(self, request: Request, key: np.ndarray) -> Iterator[Halves]:
        """Each batch's terms of the objective, on chains that are not kept."""
        normaliser = self._normaliser(request, Pool.empty(), key)[0]
        return self.halves(
            request, self.tuned_state(request.theta, key).chains, key, normaliser, WARM_UP
        )

    def row_gradients(
        self, theta: np.ndarray, visits: int, key: np.ndarray, basis: np.ndarray
    ) -> np.ndarray:
        """Along the columns of `basis`, with the axes (half, row in the table's order, column)."""
        found = np.empty((min(visits, 2), self.count, basis.shape[1]))
        with np.errstate(all="ignore"):
            for batch in self.once(Request(theta, self.count, visits, by_row=True), key):
                found[:, batch.rows] = batch.gradients @ basis
        return found

    def hessians(self, theta: np.ndarray, basis: np.ndarray, key: np.ndarray) -> list[np.ndarray]:
        """The Hessian between the columns of `basis` or, if it is sampled, two draws of it.

        Products along a basis that whitens it keep their digits when parameters are collinear.
        """
        found = []
        for own in (random_key(*key, number) for number in range(2 - self.exact)):
            if isinstance(self.normaliser, Particles):
                part = self.normaliser.hessian(self, theta, basis, own)
                found.append(
                    part + self.unnormalised().rows_hessian(theta, basis, own, self.secant)
                )
            else:
                found.append(self.rows_hessian(theta, basis, own, self.secant))
        return found

    def hessian_cost(self, columns: int) -> float:
        """That of one of those, in visits to a row. Two products cost about as much as a visit."""
        rows = self.count + isinstance(self.normaliser, Particles) * LEAST
        return rows * columns * (2 if self.general.likelihood else 0.5)

    def rows_hessian(
        self,
        theta: np.ndarray,
        basis: np.ndarray,
        key: np.ndarray,
        secant: float,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        """One of those, with no particles. Secants may have `weights` for the rows.

        They have the same random numbers at both ends. The rows' Hessian and the normaliser's may
        nearly cancel, so both are taken in the same way.
        """
        request = Request(theta, self.count, 1, by_row=True)
        if not secant:
            hessian = self.hessian(request, key)
            blocks = np.split(basis, range(_BLOCK, basis.shape[1], _BLOCK), axis=1)
            parts = [basis.T @ (hessian @ one) for one in counted(blocks, "block") if one.size]
            return np.hstack(parts or [np.zeros((0, 0))])
        state = self.tuned_state(theta, key, kept=True)
        chains = self.measure(request, state, random_key(*key), WARM_UP)[1]().chains
        weights = np.ones(self.count) if weights is None else weights

        def gradient(theta: np.ndarray) -> np.ndarray:
            moved = request._replace(theta=theta)
            batches = self.halves(moved, chains, key, self._normaliser(moved, state.pool, key)[0])
            return sum(weights[one.rows] @ np.nan_to_num(one.gradients[0]) for one in batches)

        steps = counted(secant * basis.T, "direction")
        changes = [gradient(theta + step) - gradient(theta - step) for step in steps]
        return np.reshape(changes, basis.T.shape) @ basis / (2 * secant * self.count)

    def hessian(self, request: Request, key: np.ndarray) -> LinearOperator:
        """The mean Hessian in θ from one visit to each row, which every product repeats."""
        if self.secant:
            raise ModelError(
                "This likelihood has too many parameters for standard errors, as its latents are "
                "sampled or its density has a kink."
            )
        theta, size = as_float(request.theta), len(request.theta)
        chains = self.tuned_state(theta, key).chains

        def of_batch(vectors: np.ndarray, index: int, key: np.ndarray, places: np.ndarray) -> Any:
            problem, (batch, own) = (
                self.parts[index].problem,
                self.parts[index].batch(places, chains[index]),
            )
            drawn = draw(problem, theta, batch, own, key, True, WARM_UP)[0]
            width = 1 if len(vectors) == 1 < size else _PRODUCTS
            blocks = as_float(np.resize(vectors, (-(-len(vectors) // width), width, size)))
            products = [hessian_products(problem, theta, drawn, block) for block in blocks]
            return len(places) * np.concatenate(products, dtype=float)[: len(vectors)], len(places)

        def times(vectors: np.ndarray) -> np.ndarray:
            vectors = vectors.reshape(size, -1).T
            found = self._mean("hessian", partial(of_batch, vectors), request, key)
            return (found + (self.normaliser.products(theta, vectors) if self.normaliser else 0)).T

        return LinearOperator((size, size), times, matmat=times, dtype=float)

    def outer_products(self, request: Request, of_v: float, of_c: float) -> Products:
        """The sum of these multiples of V and C, which are the rough loss's if there is one.

        Each product repeats the same draws, which are kept while there is room.
        """
        sweep, theta, key = self.rough or self, as_float(request.theta), random_key(0)
        chains, kept = sweep.tuned_state(theta, key).chains, dict[tuple[int, int], list[Drawn]]()
        normaliser = self._normaliser(request, Pool.empty(), key)[0]

        def visits(index: int, key: np.ndarray, places: np.ndarray) -> list[Drawn]:
            part, found = sweep.parts[index], []
            batch, own = part.batch(places, chains[index], normaliser=normaliser)
            for number in range(1 if part.problem.exact else request.visits):
                settings = random_key(*key, number), number == 0, (number == 0) * WARM_UP
                drawn, own, _ = draw(part.problem, theta, batch, own, *settings)
                found.append(drawn)
            if len(kept) * sum(leaf.nbytes for leaf in jax.tree.leaves(found)) < store.BUDGET:
                kept[index, places[0]] = found
            return found

        def of_batch(vector: np.ndarray, index: int, key: np.ndarray, places: np.ndarray) -> Any:
            drawn = kept.get((index, places[0])) or visits(index, key, places)
            problem, rows = sweep.parts[index].problem, len(places)

            def mean(vector: np.ndarray, backwards: bool) -> np.ndarray:
                found = [slopes(problem, theta, one, vector, of_v > 0, backwards) for one in drawn]
                return np.mean(found, 0, float)

            changes = mean(vector, False)
            changes[rows:] = 0
            shares = of_c * changes
            if of_v:
                shares[:rows, 0] = of_v * (changes[:rows, 0] - changes[:rows, 0].mean())
            return mean(as_float(shares), True), rows

        name = f"outer products {of_v > 0}"
        return lambda vector: sweep._mean(name, partial(of_batch, as_float(vector)), request, key)

    def _mean(
        self, program: str, work: Callable[..., tuple[Any, int]], request: Request, key: np.ndarray
    ) -> np.ndarray:
        """The mean over the requested rows, of `work` that gives a batch's sum and its rows."""
        total, rows = 0.0, 0
        for part, count in self._each_batch(program, work, request, key):
            total, rows = total + part, rows + count
        return np.divide(*self.devices.total((total, rows)))

    def _each_batch(
        self,
        program: str,
        work: Callable[[int, np.ndarray, np.ndarray], _T],
        request: Request,
        key: np.ndarray,
    ) -> Iterator[_T]:
        """`work` on each batch's part, key and places. One is too small to share between cores.

        `program` names the code that the work compiles on a part's first batch.
        """
        for index, part in enumerate(self.parts):
            batches = part.places(request, self.count, self.size * self.devices.processes)
            tasks = [
                partial(work, index, self._key(key, index, number), places)
                for number, places in enumerate(batches)
            ]
            kind = program, request.by_row, id(part.problem)
            yield from self.devices.side_by_side(tasks, kind)

    def _key(self, key: np.ndarray, *numbers: int) -> np.ndarray:
        return random_key(*key, self.devices.index, *numbers)


def _with_noise(stats: Stats, noise: np.ndarray) -> Stats:
    """With the Monte Carlo covariance of the sum of the rows' gradients, as if it were theirs."""
    root, roots = root_of(noise / stats.rows), stats.roots
    both = {name: np.vstack([getattr(roots, name), root]) for name in ("variance", "noise")}
    return stats._replace(variance=stats.variance + (root**2).sum(0), roots=roots._replace(**both))
