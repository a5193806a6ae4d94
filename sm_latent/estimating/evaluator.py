"""Sums over the rows of a table, taken in batches of one fixed size."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np

from sm_latent._numbers import as_float, random_key
from sm_latent.data import Table
from sm_latent.estimating import problem as kernels
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.problem import Batch, Problem, context_of, merge
from sm_latent.estimating.sampler import NOISY_EXTRA, Sampler, r_hat
from sm_latent.frontends import BoundModel
from sm_latent.model import Joint
from sm_latent.objectives import Objective, Probe
from sm_latent.posterior import Engine
from sm_latent.posterior.chains import Draws, Health
from sm_latent.posterior.frame import sigma_points

GROUPS = 4
_BATCH_NUMBERS = 1 << 23  # A batch computes about this many numbers at a time.
_WATCHED_ROWS = 2048


class Moments(NamedTuple):
    """Means over rows. The first rows' own values are kept, to compare between visits."""

    rows: int
    loss: float
    gradient: np.ndarray
    covariance: np.ndarray  # Of the rows' gradients.
    metric: np.ndarray
    losses: np.ndarray
    gradients: np.ndarray


def batch_size(
    joint: Joint, engine: Engine, rows: int, numbers_per_row: int = 0, limit: int = 512
) -> int:
    """Rows in a batch: as many as fit a memory budget, in equal batches of a round size."""
    probed = len(sigma_points(joint.size, joint.full_frame))
    points = engine.chains * engine.draws + probed if joint.size else 1
    most = max(min(_BATCH_NUMBERS // (points * joint.cost + numbers_per_row), limit), 1)
    size = -(-rows // -(-rows // most))
    step = max(GROUPS, 2 ** (size.bit_length() - 3))
    return -(-size // step) * step


class Evaluator:
    """A problem on a table. Rows are addressed by their place in a fixed random order."""

    def __init__(
        self,
        bound: BoundModel,
        table: Table,
        objective: Objective,
        engine: Engine,
        seed: int,
        *,
        size: int | None = None,
        devices: Devices | None = None,
    ) -> None:
        self.bound, self.table, self.objective, self.seed = bound, table, objective, seed
        self.engine, self.context = engine, context_of(bound, table)
        self.problem = problem = Problem.of(bound, self.context, objective, engine)
        self.devices = devices or Devices()
        self.order = np.random.default_rng(random_key(seed)).permutation(len(table))
        self.count = int(self.devices.total(len(table)))  # Over all processes.
        self.visits = 0
        self.health: list[np.ndarray] = []

        joint, probes = problem.joint, problem.probes_per_row
        passes = bound.layout.width if objective._needs_curvature and not objective._random else 1
        per_row = len(bound.space.owners) // 16 + joint.cost * passes * (
            not joint.uniform_curvature or not joint.size
        )
        limit = (512 if joint.size or objective._random else 4096) * self.devices.local
        share = -(-self.count // self.devices.processes)
        self.size = size or self.devices.round_up(
            batch_size(joint, engine, share, per_row, limit), GROUPS
        )
        self.sampler = None
        if joint.size:
            least = NOISY_EXTRA * objective._noisy
            self.sampler = Sampler(joint, problem.constrain, engine, len(table) * probes, least)

    @property
    def exact(self) -> bool:
        """Whether the same θ always gives the same sums."""
        return self.sampler is None and not self.objective._random

    def mean(self, values: np.ndarray) -> float:
        """The mean of values of which each process holds some."""
        total, count = self.devices.total((values.sum(), len(values)))
        return float(total / count)

    def first(self, count: int) -> np.ndarray:
        """This process's places among the first `count` rows."""
        return np.arange(-(-len(self.table) * min(count, self.count) // self.count))

    def batches(
        self, theta: np.ndarray, places: np.ndarray, warm_up: int = 0
    ) -> Iterator[tuple[Batch, int]]:
        """Batches with up-to-date draws, and how many of each one's rows are not padding.

        One batch is too small to share between cores, so two run side by side once tuned.
        """
        while len(places):
            together = 1 if self.sampler and self.sampler.tuning.untried else 2
            *parts, places = np.split(places, self.size * np.arange(1, together + 1))
            running = [self._launch(as_float(theta), part, warm_up) for part in parts if len(part)]
            for part, wait in zip(parts, running, strict=False):
                self.last_places, self.last_batch = part, wait()
                yield self.last_batch, len(part)

    def _launch(self, theta: np.ndarray, places: np.ndarray, warm_up: int) -> Callable[[], Batch]:
        self.visits += 1
        keys = [random_key(self.seed, self.visits, self.devices.index, use) for use in (0, 1)]
        rows = np.resize(
            self.bound.encode(self.table.rows(self.order[places])),
            (self.size, self.bound.layout.width),
        )
        counts = self.devices.place(as_float(np.arange(self.size) < len(places)))
        probes = self._probes(keys[0], rows)
        if (sampler := self.sampler) is None:
            return lambda: Batch(probes, None, theta[:0], counts)

        each = self.problem.probes_per_row
        slots = np.full(self.size * each, -1)
        slots[: len(places) * each] = (places[:, None] * each + np.arange(each)).ravel()
        points = merge(np.asarray(probes.point))
        collect = sampler.launch(theta, slots, points, keys[1], warm_up, self.devices.place)

        def wait() -> Batch:
            draws, health = collect()
            self.last_health = jax.tree.map(lambda a: a[slots >= 0], health)
            self.health.append(_summarise(self.last_health))
            draws = jax.tree.map(lambda a: np.asarray(a).reshape(-1, each, *a.shape[1:]), draws)
            return Batch(probes, self.devices.place(draws), sampler.tuning.bend, counts)

        return wait

    def _map(
        self, kernel: Callable[[Batch], Any], theta: np.ndarray, places: np.ndarray, warm_up: int
    ) -> Iterator[tuple[Any, int]]:
        """`kernel` on each batch. On a first visit it compiles while the chains' code does."""
        if self.sampler and not self.visits:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(kernel, self._blank_batch(self.sampler))
                first = list(self.batches(theta, places[: self.size], warm_up))
            batches = chain(first, self.batches(theta, places[self.size :], warm_up))
        else:
            batches = chain(self.batches(theta, places, warm_up))
        started = []  # The next kernel is started before this one's result is read.
        for batch, count in batches:
            started.append((kernel(batch), count))
            if len(started) > 1:
                yield started.pop(0)
        yield from started

    def _blank_batch(self, sampler: Sampler) -> Batch:
        """A batch of the usual shape, filled with zeros."""
        rows, engine = (self.size, self.problem.probes_per_row), self.engine
        probes = self._probes(
            random_key(0), as_float(np.zeros((self.size, self.bound.layout.width)))
        )
        frame = jax.tree.map(lambda a: np.zeros(rows + a.shape[1:], a.dtype), sampler.stored.frame)
        epsilon = as_float(np.zeros((*rows, engine.chains, engine.draws, sampler.joint.size)))
        draws, counts = self.devices.place(
            (Draws(frame, epsilon, np.zeros(rows, bool)), as_float(np.zeros(self.size)))
        )  # type: ignore[arg-type]
        return Batch(probes, draws, sampler.tuning.bend, counts)

    def _probes(self, key: np.ndarray, rows: np.ndarray) -> Probe:
        return kernels.make_probes(self.problem.probes, key, self.devices.place(rows))

    def losses(self, theta: np.ndarray, places: np.ndarray, warm_up: int = 0) -> np.ndarray:
        """The loss of each row at `places`."""
        return np.concatenate([
            np.asarray(kernels.row_losses(self.problem, as_float(theta), batch), float)[:count]
            for batch, count in self.batches(theta, places, warm_up)
        ])  # fmt: skip

    def gradient(
        self, theta: np.ndarray, places: np.ndarray, warm_up: int = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' losses, their mean gradient, and an estimate of a row gradient's variance."""
        losses, sums, counts = [], np.zeros((GROUPS, len(theta))), np.zeros((GROUPS, 1))
        kernel = partial(kernels.group_gradients, self.problem, as_float(theta), groups=GROUPS)
        for (values, gradients), count in self._map(kernel, theta, places, warm_up):
            losses.append(np.asarray(values, float)[:count])
            sums += np.asarray(gradients)
            counts += np.bincount(np.arange(count) % GROUPS, minlength=GROUPS)[:, None]
        sums, counts = self.devices.total((sums, counts))
        mean = sums.sum(0) / counts.sum()
        variance = ((sums - counts * mean) ** 2 / np.maximum(counts, 1)).sum(0) / (GROUPS - 1)
        return np.concatenate([[], *losses]), mean, variance

    def row_gradients(
        self, theta: np.ndarray, places: np.ndarray, warm_up: int = 0
    ) -> Iterator[list[np.ndarray]]:
        """For each batch, what `problem.row_gradients` gives for its rows."""

        def kernel(batch: Batch) -> Any:
            rng = np.random.default_rng(random_key(self.seed, self.visits, self.devices.index, 2))
            signs = as_float(2 * rng.integers(2, size=(self.size, self.bound.layout.width)) - 1)
            return kernels.row_gradients(
                self.problem, as_float(theta), batch, self.devices.place(signs)
            )

        for results, count in self._map(kernel, theta, places, warm_up):
            yield [np.asarray(result, float)[:count] for result in results]

    def moments(self, theta: np.ndarray, count: int) -> Moments:
        """All that a Gauss-Newton step needs, from the first `count` rows."""
        size = len(theta)
        sums: Any = 0, 0.0, np.zeros(size), np.zeros((size, size)), np.zeros((size, size))
        watched: list[list[np.ndarray]] = []
        for losses, gradients, responses in self.row_gradients(theta, self.first(count)):
            terms = (
                len(losses),
                losses.sum(),
                gradients.sum(0),
                gradients.T @ gradients,
                responses.T @ responses,
            )
            if sums[0] < _WATCHED_ROWS:
                watched.append([losses, gradients])
            sums = jax.tree.map(np.add, sums, terms)
        total, *sums = self.devices.total(sums)
        loss, gradient, second, metric = (one / total for one in sums)
        kept = [
            self.devices.interleave(np.concatenate(parts)) for parts in zip(*watched, strict=True)
        ]
        return Moments(
            int(total), loss, gradient, second - np.outer(gradient, gradient), metric, *kept
        )

    def hessian(self, theta: np.ndarray, places: np.ndarray, warm_up: int = 0) -> np.ndarray:
        """An unbiased estimate of the mean Hessian in θ, a few columns at a time."""
        size, width = len(theta), min(len(theta), 8)
        blocks = as_float(np.eye(-(-size // width) * width, size).reshape(-1, width, size))
        total = np.zeros((size, size))
        for batch, _ in self.batches(theta, places, warm_up):
            products = [
                kernels.hessian_products(self.problem, as_float(theta), batch, b) for b in blocks
            ]
            total += np.concatenate(products)[:size]
        total, count = self.devices.total((total, len(places)))
        return (total + total.T) / (2 * count)

    def take_health(self) -> np.ndarray:
        """Mean acceptance, share of divergences and pooled R-hat since the last call."""
        health, self.health = self.health, []
        return np.mean(health, axis=0) if health else np.full(3, np.nan)


def _summarise(health: Health) -> np.ndarray:
    between, within = (
        np.minimum(np.asarray(part), 1e4).mean(0) for part in (health.between, health.within)
    )
    pooled = r_hat(between, within).max() if within.any() else np.nan
    return np.array([health.acceptance.mean(), health.diverging.mean(), pooled], float)
