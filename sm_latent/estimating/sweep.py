"""A problem on a table: measurements that stream its rows in batches of one fixed size."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial
from scipy.sparse.linalg import LinearOperator

from sm_latent._numbers import as_float, float_type, random_key
from sm_latent._progress import counted
from sm_latent.data import Row, Table
from sm_latent.errors import ModelError
from sm_latent.estimating import store
from sm_latent.estimating.batch import (
    GROUPS,
    Batch,
    compile_ahead,
    draw,
    evaluate,
    hessian_products,
    mean_loss,
    quieter_still,
    slopes,
)
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.moments import Halves, Moments, Update
from sm_latent.estimating.problem import Drawn, Problem
from sm_latent.estimating.stats import Info, Products, Request, Stats
from sm_latent.frontends import BoundModel
from sm_latent.model import Description
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.posterior.agreement import Agreement
from sm_latent.posterior.chains import Chains
from sm_latent.posterior.refinement import probe_count
from sm_latent.posterior.rough import choose_rough_losses

_T = TypeVar("_T")
_BATCH_NUMBERS = 1 << 23  # A batch computes about this many numbers at a time,
_ROW_NUMBERS = 1 << 27  # and a problem is refused if one row would need more than these.
_BATCH_ROWS = 512, 4096  # The most rows in a batch, if it is random and if it is exact.
_MANY_BATCHES = 128  # Rather than have more, random batches grow too, which spares the host.
_EXACT_WIDTH = 8  # Up to here an exact Gauss-Newton matrix is cheap. Collinear columns need it.
_ROUGH_ARRAYS = 16  # The rough loss computes about this many for each column and each latent.
_TUNING_VISITS = 3
_TRIAL = 8, 4  # A long measurement spends one visit in 8 on choosing its estimate, if that gives 4.
_PRODUCTS, _BLOCK = 8, 256  # Vectors that the Hessian multiplies in one call, and in one pass.

# The Gauss-Newton matrix takes a response for each of a row's directions, or up to 16 random ones.
# A sweep holds it as a matrix while that costs no more than 2,000 parameters do with one of them.
_DENSE_COST, _MOST_RESPONSES = 2000**2, 16
# Random responses for each parameter. Two show every direction, and ten give the Gauss-Newton
# matrix to within a factor of two along each.
_COVER = 2, 10
WARM_UP = 16  # For chains that serve once. A bias that is left does not fall with their number.


@dataclass(frozen=True)
class Sweep:
    """Rows are addressed by their place in `order`. `count` is their number over all processes.

    A row gives `responses` responses, and a `dense` sweep measures whole matrices.
    """

    problem: Problem
    bound: BoundModel
    table: Table
    order: np.ndarray
    count: int
    size: int
    devices: Devices
    responses: int
    dense: bool

    @classmethod
    def of(
        cls,
        bound: BoundModel,
        table: Table,
        objective: Objective,
        engine: Engine,
        seed: int,
        devices: Devices | None = None,
        least_rows: int = 1,
        dense: bool = False,
    ) -> "Sweep":
        """Its batches suit the table, or one of `least_rows` rows if that is longer.

        It is `dense` if that is asked for, or is cheap enough for every step of a search.
        """
        problem, devices = Problem.of(bound, table, objective, engine), devices or Devices()
        joint, count = problem.joint, int(devices.total(len(table)))
        entries, width = len(bound.space.owners), problem.directions
        cheap = entries**2 * min(width, _MOST_RESPONSES) <= _DENSE_COST
        responses = min(-(-_COVER[cheap] * entries // count), width) if cheap or dense else 1
        responses = width if cheap and problem.exact and width <= _EXACT_WIDTH else responses
        numbers = entries * (1 + responses) // 4 + joint.cost
        if joint.size:
            points = engine.chains * engine.draws + probe_count(joint)
            numbers += (points - 1) * joint.cost
            if engine.chains * engine.draws * joint.cost > _ROW_NUMBERS:
                raise ModelError(
                    f"{engine} would compute over {_ROW_NUMBERS:,} numbers at once for one row of "
                    "this model. Use fewer `draws` or `chains`: `fit` averages noise away by "
                    "itself."
                )
        if objective._needs_curvature and not (objective._random or joint.split):
            # A pass for each column.
            numbers += (
                joint.cost * bound.layout.width * (not joint.size or not joint.uniform_curvature)
            )
        size = _batch_size(numbers, problem.exact, max(count, least_rows), devices)
        order = np.random.default_rng(random_key(seed)).permutation(len(table))
        return cls(problem, bound, table, order, count, size, devices, responses, cheap or dense)

    def on(self, table: Table) -> "Sweep":
        """The same problem and compiled code, on other rows in this process alone."""
        order = np.random.default_rng(0).permutation(len(table))
        return replace(self, table=table, order=order, count=len(table), devices=Devices())

    def new_chains(self) -> Chains | None:
        return store.new_store(self.problem, len(self.table))

    def tuned_chains(self, theta: np.ndarray, key: np.ndarray, rows: int) -> Chains | None:
        """New chains for so many rows, with the tuning that a few visits to one batch arrive at."""
        trial, chains = (store.new_store(self.problem, count) for count in (self.size, rows))
        if trial is None or chains is None:
            return None
        batch, own = self.batch(self.places(self.count)[: self.size], trial)
        for index in range(_TUNING_VISITS):
            own = draw(self.problem, as_float(theta), batch, own, self._key(key, index, 2))[1]
        assert own
        return chains._replace(tuning=jax.device_get(own.tuning))

    def new_state(self) -> Any:
        """What a search carries from one measurement to the next."""
        return self.new_chains()

    def commit(self, state: Any, update: Any) -> Any:
        return commit(state, update)

    def afresh(self, state: Any) -> Any:
        """`state`, without any draws that a later measurement would use again."""
        return state

    @property
    def exact(self) -> bool:
        """Whether the same request always gets the same answer."""
        return self.problem.exact

    @cached_property
    def rough(self) -> "Sweep | None":
        """What serves a `Request` for no visits, if the model has a rough loss."""
        problem, joint = self.problem, self.problem.joint
        if self.table.incomplete or not (problem.plain and joint.size):
            return None
        if not (losses := choose_rough_losses(joint, self.bound.trials)):
            return None
        numbers = _ROUGH_ARRAYS * (self.bound.layout.width + joint.size)
        size = _batch_size(numbers, True, self.count, self.devices)
        return replace(self, problem=replace(problem, rough=losses), size=size)

    def reach(self, theta: np.ndarray) -> np.ndarray:
        """A large change of each entry: 1 where a constraint's map bends, or the size of θ or x."""
        columns = self.bound.columns
        magnitude = max((abs(columns.centre) + columns.spread).max(), 1)
        if self.bound.description.restore is not Description.restore:
            magnitude = 1  # A family's own coordinates are free of the table's units.
        return np.where(self.bound.space.bounded, 1, 2 * np.maximum(np.abs(theta), magnitude))

    def places(self, rows: int) -> np.ndarray:
        """This process's places among the first `rows` rows."""
        return np.arange(-(-len(self.table) * min(rows, self.count) // self.count))

    def measure(
        self, request: Request, chains: Chains | None, key: np.ndarray
    ) -> tuple[Stats, Update, Info]:
        """The requested means. `chains` is left as it is: `commit` applies the update."""
        if not request.visits:
            assert self.rough
            return self.rough.measure(request._replace(visits=1), None, key)
        return self.summarise(request, self.halves(request, chains, key))

    def summarise(self, request: Request, batches: Iterator[Halves]) -> tuple[Stats, Update, Info]:
        moments, update, health = Moments(request.by_row, self.dense), [], []
        with np.errstate(all="ignore"):
            for found in batches:
                moments.add(found)
                update += found.update
                health.append(found.health)
            stats = moments.stats(self.devices)._replace(visits=request.visits)
        if request.batch >= 0:
            stats = stats._replace(objective=Partial(mean_loss, self.problem, found.drawn))
        return stats, update, Info(stats.loss, *np.mean(health, axis=0))

    def halves(
        self, request: Request, chains: Chains | None, key: np.ndarray, warm_up: int = 0
    ) -> Iterator[Halves]:
        """Each batch in turn, after all of its visits."""
        visit = partial(self._visit, request, chains, key, warm_up)
        return self._each_batch("visit", visit, request)

    def once(self, request: Request, key: np.ndarray) -> Iterator[Halves]:
        """Each batch's terms of the objective, on chains that are not kept."""
        return self.halves(request, self.tuned_chains(request.theta, key, 0), key, WARM_UP)

    def hessians(self, theta: np.ndarray, basis: np.ndarray, key: np.ndarray) -> list[np.ndarray]:
        """The Hessian between the columns of `basis` or, if it is sampled, two draws of it.

        Products along a basis that whitens it keep their digits when parameters are collinear.
        """
        request, found = Request(theta, self.count), []
        blocks = np.split(basis, range(_BLOCK, basis.shape[1], _BLOCK), axis=1)
        for number in range(2 - self.exact):
            hessian = self.hessian(request, random_key(*key, number))
            parts = [basis.T @ (hessian @ one) for one in counted(blocks, "block") if one.size]
            found.append(np.hstack(parts or [np.zeros((0, 0))]))
        return found

    def hessian_cost(self, columns: int) -> float:
        """That of one of those, in visits to a row. Two products cost about as much as a visit."""
        return self.count * columns / 2

    def hessian(self, request: Request, key: np.ndarray) -> LinearOperator:
        """The mean Hessian in θ from one visit to each row, which every product repeats."""
        theta, size = as_float(request.theta), len(request.theta)
        chains = self.tuned_chains(theta, key, 0)

        def of_batch(vectors: np.ndarray, number: int, places: np.ndarray) -> tuple[Any, int]:
            batch, own = self.batch(places, chains)
            drawn = draw(self.problem, theta, batch, own, self._key(key, number), True, WARM_UP)[0]
            width = 1 if len(vectors) == 1 < size else _PRODUCTS
            blocks = as_float(np.resize(vectors, (-(-len(vectors) // width), width, size)))
            products = [hessian_products(self.problem, theta, drawn, block) for block in blocks]
            return len(places) * np.concatenate(products, dtype=float)[: len(vectors)], len(places)

        def times(vectors: np.ndarray) -> np.ndarray:
            return self._mean("hessian", partial(of_batch, vectors.reshape(size, -1).T), request).T

        return LinearOperator((size, size), times, matmat=times, dtype=float)

    def outer_products(self, request: Request, of_v: float, of_c: float) -> Products:
        """The sum of these multiples of V and C, which are the rough loss's if there is one.

        Each product repeats the same draws, which are kept while there is room.
        """
        sweep, theta, key = self.rough or self, as_float(request.theta), random_key(0)
        problem, kept = sweep.problem, dict[int, list[Drawn]]()
        chains = None if sweep.problem.rough else sweep.tuned_chains(theta, key, 0)

        def visits(number: int, places: np.ndarray) -> list[Drawn]:
            (batch, own), found = sweep.batch(places, chains), []
            for index in range(1 if problem.exact else request.visits):
                settings = sweep._key(key, number, index), index == 0, (index == 0) * WARM_UP
                drawn, own, _ = draw(problem, theta, batch, own, *settings)
                found.append(drawn)
            if number * sum(leaf.nbytes for leaf in jax.tree.leaves(found)) < store.BUDGET:
                kept[number] = found
            return found

        def of_batch(vector: np.ndarray, number: int, places: np.ndarray) -> tuple[Any, int]:
            drawn, rows = kept.get(number) or visits(number, places), len(places)

            def mean(vector: np.ndarray, backwards: bool) -> np.ndarray:
                found = [slopes(problem, theta, one, vector, of_v > 0, backwards) for one in drawn]
                return np.mean(found, 0, float)

            changes = mean(vector, False) * (np.arange(sweep.size) < rows)[:, None]
            shares = of_c * changes
            if of_v:
                shares[:rows, 0] = of_v * (changes[:rows, 0] - changes[:rows, 0].mean())
            return mean(as_float(shares), True), rows

        name = f"outer products {of_v > 0}"
        return lambda vector: sweep._mean(name, partial(of_batch, as_float(vector)), request)

    def batch(
        self, places: np.ndarray, chains: Chains | None, by_row: bool = False
    ) -> tuple[Batch, Chains | None]:
        """The rows at `places` and their chains, padded with repeats and put on the devices."""
        padded = np.resize(np.arange(len(places)), self.size)
        rows = self.rows_at(places[padded])
        signs = self.signs(places) if by_row else None
        batch = Batch(rows, as_float(np.arange(self.size) < len(places)), signs)
        if chains is not None:
            chains = store.take(chains, store.slots(self.problem, places[padded]))
            chains = chains._replace(rows=self.devices.place(chains.rows))
        return self.devices.place(batch), chains

    def rows_at(self, places: np.ndarray) -> Row:
        return self.bound.rows(self.table, self.order[places])

    def signs(self, places: np.ndarray) -> np.ndarray:
        """A batch's `signs`. A row keeps its own, so the Gauss-Newton matrix is smooth in θ."""
        width, count = self.problem.directions, self.responses
        signs = np.random.default_rng(places[0]).choice([-1, 1], (self.size, count, width))
        return as_float(signs * (np.eye(width) if count == width else 1 / np.sqrt(count)))

    def _mean(
        self, program: str, work: Callable[[int, np.ndarray], tuple[Any, int]], request: Request
    ) -> np.ndarray:
        """The mean over the requested rows, of `work` that gives a batch's sum and its rows."""
        total, rows = 0.0, 0
        for part, count in self._each_batch(program, work, request):
            total, rows = total + part, rows + count
        return np.divide(*self.devices.total((total, rows)))

    def _each_batch(
        self, program: str, work: Callable[[int, np.ndarray], _T], request: Request
    ) -> Iterator[_T]:
        """`work` on each batch's number and places. One is too small to share between cores.

        `program` names the code that the work compiles on its first batch.
        """
        places = self.places(request.rows)
        if request.batch >= 0:  # The batches' borders shift from pass to pass.
            count = -(-request.rows // (self.size * self.devices.processes))
            turn, number = divmod(request.batch, count)
            places = np.array_split(np.roll(places, turn * (self.size // 3)), count)[number]
        parts = [places[start : start + self.size] for start in range(0, len(places), self.size)]
        tasks = [partial(work, *one) for one in enumerate(parts)]
        return self.devices.side_by_side(tasks, (program, request.by_row, self.exact))

    def _key(self, key: np.ndarray, *numbers: int) -> np.ndarray:
        return random_key(*key, self.devices.index, *numbers)

    def _visit(
        self,
        request: Request,
        chains: Chains | None,
        key: np.ndarray,
        warm_up: int,
        number: int,
        places: np.ndarray,
    ) -> Halves:
        problem, by_row = self.problem, request.by_row
        batch, own = self.batch(places, chains, by_row)
        rows, points = len(places), len(places) * problem.probes_per_row
        thetas = as_float([request.theta, nudged(request.theta)])
        halves = np.arange(request.visits) * 2 // request.visits
        sums: list[list[Any]] = [[0.0] * 4] * (halves[-1] + 1)
        agreement, health = Agreement(), np.zeros(2)
        trial = [self._key(key, number, index, 1) for index in range(request.visits // _TRIAL[0])]
        still = False
        if own is not None and problem.motion and len(trial) >= _TRIAL[1]:
            still = quieter_still(problem, thetas[0], batch, own, trial)
        with ThreadPoolExecutor(1) as thread:
            if own is not None and own.tuning.untried and not number:
                self.devices.submit(thread, partial(compile_ahead, problem, thetas[0], batch, own))
            for index, half in enumerate(halves):
                settings = self._key(key, number, index), index == 0, (index == 0) * warm_up
                terms, own, report = evaluate(problem, thetas[half], batch, own, *settings, still)
                share = 1 / (halves == half).sum()
                sums[half] = [
                    a + share * np.asarray(b, float)
                    for a, b in zip(sums[half], terms, strict=False)
                ]
                if report is not None and terms.drawn.draws is not None:
                    health += [np.asarray(one)[:points].mean() / request.visits for one in report]
                    agreement = agreement.add(np.asarray(terms.drawn.draws.epsilon)[:points])

        losses, gradients, responses, scores = (np.stack(one) for one in zip(*sums, strict=True))
        gradients = gradients[:, :rows] if by_row else gradients
        means = losses[:, :rows], gradients, responses[:, :rows], scores[:, :rows], terms.drawn
        if own is None or chains is None:
            return Halves(*means, np.full(3, np.nan), [])
        slots = store.slots(problem, places)
        update = [(slots, jax.device_get(own))] if slots.min() < len(chains.rows.used) else []
        return Halves(*means, np.append(health, agreement.pooled_r_hat), update)


def _batch_size(numbers: int, exact: bool, rows: int, devices: Devices) -> int:
    """For a table of so many `rows`, of which each computes so many `numbers`."""
    limit = min(max(_BATCH_ROWS[exact], rows // _MANY_BATCHES), _BATCH_ROWS[True])
    most = max(min(_BATCH_NUMBERS // numbers, limit * devices.local), 1)
    share = -(-rows // devices.processes)
    count = -(-share // most)
    size = -(-share // (count + count % 2 * (count > 1)))  # Batches run in pairs.
    step = 2 ** max(size.bit_length() - 3, 0)  # Tables of like lengths share compiled code.
    return devices.round_up(-(-size // step) * step, GROUPS)


def commit(chains: Chains | None, update: Update) -> Chains | None:
    """`chains`, which is given up, with a measurement's update. The batches' tunings are pooled."""
    if chains is None or not update:
        return chains
    for slots, moved in update:
        chains = store.put(chains, slots, moved)
    tunings = [moved.tuning for _, moved in update]
    return chains._replace(tuning=jax.tree.map(lambda *one: sum(one) / len(one), *tunings))


def nudged(theta: np.ndarray) -> np.ndarray:
    """θ with its last bit changed. The second half is taken there, so rounding shows as noise."""
    signs = np.random.default_rng(0).choice([-1, 1], len(theta))
    return theta * (1 + signs * np.finfo(float_type()).eps)
