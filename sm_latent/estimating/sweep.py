"""A problem on a table: measurements that stream its rows in batches of one fixed size."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial
from scipy.sparse.linalg import LinearOperator

from sm_latent._numbers import as_float, float_type, random_key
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
)
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.problem import Drawn, Problem
from sm_latent.estimating.stats import Curvature, Info, Request, Stats
from sm_latent.frontends import BoundModel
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
_PAIRED_ROWS = 2048
_TRIAL = 8, 4  # A long measurement spends one visit in 8 on choosing its estimate, if that gives 4.
_PRODUCTS = 8  # Vectors that one call multiplies by the Hessian.

Update = list[tuple[np.ndarray, Chains]]  # Slots, and the chains that are to go in them.


class Halves(NamedTuple):
    """Means over the first and the second half of the visits to a batch, without its padding.

    Each has the axes (half, row or group, …). One visit gives one half.
    """

    losses: np.ndarray
    gradients: np.ndarray
    responses: np.ndarray
    scores: np.ndarray
    drawn: Drawn
    health: np.ndarray
    update: Update


@dataclass(frozen=True)
class Sweep:
    """Rows are addressed by their place in `order`. `count` is their number over all processes."""

    problem: Problem
    bound: BoundModel
    table: Table
    order: np.ndarray
    count: int
    size: int
    devices: Devices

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
    ) -> "Sweep":
        """Its batches suit the table, or one of `least_rows` rows if that is longer."""
        problem, devices = Problem.of(bound, table, objective, engine), devices or Devices()
        joint, count = problem.joint, int(devices.total(len(table)))
        numbers = len(bound.space.owners) // 16 + joint.cost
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
        return cls(problem, bound, table, order, count, size, devices)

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
        if self.table.incomplete or not problem.plain:
            return None
        if not (losses := choose_rough_losses(joint, self.bound.trials)):
            return None
        numbers = _ROUGH_ARRAYS * (self.bound.layout.width + joint.size)
        size = _batch_size(numbers, True, self.count, self.devices)
        return replace(self, problem=replace(problem, rough=losses), size=size)

    def places(self, rows: int) -> np.ndarray:
        """This process's places among the first `rows` rows."""
        return np.arange(-(-len(self.table) * min(rows, self.count) // self.count))

    def batches_in(self, rows: int) -> int:
        return -(-rows // (self.size * self.devices.processes))

    def measure(
        self, request: Request, chains: Chains | None, key: np.ndarray, warm_up: int = 0
    ) -> tuple[Stats, Update, Info]:
        """The requested means. `chains` is left as it is: `commit` applies the update."""
        if not request.visits:
            assert self.rough
            return self.rough.measure(request._replace(visits=1), None, key)
        stats, update, info = self.summarise(request, self.halves(request, chains, key, warm_up))
        if request.curvature == Curvature.HESSIAN:
            stats = stats._replace(curvature=self.hessian(request, chains, key))
        return stats, update, info

    def summarise(self, request: Request, batches: Iterator[Halves]) -> tuple[Stats, Update, Info]:
        sums: Any = None
        paired: list[tuple[np.ndarray, np.ndarray]] = []
        update, health = [], []
        with np.errstate(all="ignore"):
            for found in batches:
                own = _sums(found, dense=request.curvature == Curvature.GAUSS_NEWTON)
                sums = own if sums is None else jax.tree.map(np.add, sums, own)
                if len(paired) * self.size < _PAIRED_ROWS:
                    paired.append((found.losses.mean(0), found.gradients.mean(0)))
                update += found.update
                health.append(found.health)
            stats = _means(self.devices.total(sums))._replace(visits=request.visits)
        if request.curvature == Curvature.GAUSS_NEWTON:
            kept = (
                self.devices.interleave(np.concatenate(one)) for one in zip(*paired, strict=True)
            )
            stats = stats._replace(losses=next(kept), gradients=next(kept))
        if request.batch >= 0:
            stats = stats._replace(objective=Partial(mean_loss, self.problem, found.drawn))
        return stats, update, Info(stats.loss, *np.mean(health, axis=0))

    def halves(
        self, request: Request, chains: Chains | None, key: np.ndarray, warm_up: int = 0
    ) -> Iterator[Halves]:
        """Each batch in turn, after all of its visits."""
        visit = partial(self._visit, request, chains, key, warm_up)
        return self._each_batch("visit", visit, request)

    def hessian(self, request: Request, chains: Chains | None, key: np.ndarray) -> LinearOperator:
        """The mean Hessian in θ from one visit to each row, which every product repeats."""
        theta, size = as_float(request.theta), len(request.theta)

        def of_batch(vectors: np.ndarray, number: int, places: np.ndarray) -> tuple[Any, int]:
            batch, own = self.batch(places, chains)
            drawn = draw(self.problem, theta, batch, own, self._key(key, number))[0]
            width = 1 if len(vectors) == 1 < size else _PRODUCTS
            blocks = as_float(np.resize(vectors, (-(-len(vectors) // width), width, size)))
            products = [hessian_products(self.problem, theta, drawn, block) for block in blocks]
            return len(places) * np.concatenate(products, dtype=float)[: len(vectors)], len(places)

        def times(vectors: np.ndarray) -> np.ndarray:
            total, rows = 0.0, 0
            vectors = vectors.reshape(size, -1).T
            for products, count in self._each_batch("hessian", partial(of_batch, vectors), request):
                total, rows = total + products, rows + count
            return np.divide(*self.devices.total((total, rows))).T

        return LinearOperator((size, size), times, matmat=times, dtype=float)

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
        width = self.problem.directions
        signs = as_float(np.random.default_rng(places[0]).choice([-1, 1], (self.size, 1, width)))
        if self.problem.exact and width <= _EXACT_WIDTH:
            return signs * np.eye(width, dtype=signs.dtype)
        return signs

    def _each_batch(
        self, program: str, work: Callable[[int, np.ndarray], _T], request: Request
    ) -> Iterator[_T]:
        """`work` on each batch's number and places. One is too small to share between cores.

        `program` names the code that the work compiles on its first batch.
        """
        places = self.places(request.rows)
        if request.batch >= 0:  # The batches' borders shift from pass to pass.
            turn, number = divmod(request.batch, count := self.batches_in(request.rows))
            places = np.array_split(np.roll(places, turn * (self.size // 3)), count)[number]
        parts = [places[start : start + self.size] for start in range(0, len(places), self.size)]
        tasks = [partial(work, *one) for one in enumerate(parts)]
        return self.devices.side_by_side(tasks, (program, request.curvature, self.exact))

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
        problem, by_row = self.problem, request.curvature == Curvature.GAUSS_NEWTON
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


def _sums(found: Halves, dense: bool) -> dict[str, Any]:
    """What a batch adds to each mean."""
    losses, rows = found.losses.mean(0), found.losses.shape[1]
    sums = {"rows": rows, "loss": losses.sum(), "square": losses @ losses}
    gradients, error = found.gradients.mean(0), (found.gradients[0] - found.gradients[-1]) / 2
    sums |= {"gradient": gradients.sum(0), "mismatch": error.sum(0)}
    if dense:
        halves = found.responses.reshape(len(found.responses), -1, gradients.shape[1])
        responses, blur = halves.mean(0), (halves[0] - halves[-1]) / 2
        squared = {"second": gradients, "noise": error, "curvature": responses, "blur": blur}
        sums["score"] = (found.scores.mean(0) ** 2).sum()
        return sums | {name: part.T @ part for name, part in squared.items()}
    sizes = np.bincount(np.arange(rows) % GROUPS, minlength=GROUPS)[:, None]
    for name, part in (("scatter", gradients), ("noise", error)):
        deviations = (part - sizes * part.sum(0) / rows) ** 2 / np.maximum(sizes, 1)
        sums[name] = rows * deviations.sum(0) / (GROUPS - 1)
    return sums


def _means(sums: dict[str, Any]) -> Stats:
    mean = {name: total / sums["rows"] for name, total in sums.items()}
    stats = Stats(
        loss=float(mean["loss"]),
        gradient=mean["gradient"],
        noise=mean["noise"],
        mismatch=mean["mismatch"],
        loss_variance=max(mean["square"] - mean["loss"] ** 2, 0.0),
        rows=int(sums["rows"]),
    )
    if "scatter" in mean:
        return stats._replace(variance=mean["scatter"])
    variance = mean["second"] - np.outer(stats.gradient, stats.gradient)
    return stats._replace(
        variance=variance,
        curvature=mean["curvature"],
        curvature_noise=mean["blur"],
        score_square=mean["score"],
    )
