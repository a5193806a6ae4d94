"""The rows of a table that have the same sorts of holes, and so share one compiled problem.

A row then costs what its own holes call for. Complete rows make one part.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from sm_latent._numbers import as_float, float_type, next_key, random_key
from sm_latent.data import Row
from sm_latent.estimating import store
from sm_latent.estimating.batch import FOLDS, Batch, Terms, Visit, differentiate, draw
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.moments import Halves, Shares
from sm_latent.estimating.problem import CHAINS, Linear, Problem
from sm_latent.estimating.stats import Request
from sm_latent.frontends import BoundModel
from sm_latent.integrals import Integrands, Nodes, Shape, shapes
from sm_latent.integrals.integrand import take
from sm_latent.integrals.placing import Rule, particles, wear
from sm_latent.integrals.rule import MOST_AXES
from sm_latent.model.discrete import MAX_STATES
from sm_latent.posterior.agreement import Agreement
from sm_latent.posterior.chains import WARM_UP, Chains, Tuning, warmed

_BATCH_NUMBERS = 1 << 23  # A batch computes about this many numbers at a time.
_BATCH_ROWS = 512, 4096  # The most rows in a batch, if it is random and if it is exact.
_MANY_BATCHES = 128  # Rather than have more, random batches grow too, which spares the host.
_MIXING_DRAWS = 128  # Of each chain. Chains that mix then have an R-hat far below the limit.


class Method(NamedTuple):
    """How the integrals of a fit are taken, in one of its stages.

    `Quadrature` has the `rule`, or chains if that is `CHAINS`. Rows with too many holes to sum have
    particles, drawn at the θ that is the `anchor`. The normaliser is exact unless it is `drawn`.
    """

    anchor: np.ndarray
    rule: Rule = Rule()
    drawn: bool = False


def sort_rows(bound: BoundModel, x: np.ndarray, nodes: bool) -> tuple[list[Shape], np.ndarray]:
    """The shapes of these rows' unknowns, and each row's place among them.

    Those that can have `nodes` keep their own numbers of holes. For chains, all have as many.
    """
    holes = (np.isnan(x) & bound.filled).sum(1)
    summed = bound.gaps().count(x) <= MAX_STATES
    ruled = nodes & (len(bound.flattened.blank[0]) + holes <= MOST_AXES)
    chained = summed & (holes > 0) & ~ruled
    return shapes(bound, np.where(chained[:, None] & bound.filled, np.nan, x), summed)


@dataclass(frozen=True)
class Part:
    """`order` has the positions of its rows, and `rows_at` reads them. A *place* is one in `order`.

    A row gives `responses` responses, and a batch has `size` rows.
    """

    problem: Problem
    responses: int
    size: int
    bound: BoundModel
    method: Method
    devices: Devices
    rows_at: Callable[[np.ndarray], Row]
    order: np.ndarray
    shares: Shares  # By position.
    signs: np.ndarray | None  # As in `Sweep`.
    _tuning: dict[bytes, Tuning] = field(default_factory=dict)  # At the last θ that asked.

    def places(self, request: Request, total: int, batch: int) -> list[np.ndarray]:
        """Those of each batch that serves a request, to which each part gives its share of rows.

        The table has `total` rows, and a mini-batch has `batch` of them.
        """
        places = np.arange(-(-len(self.order) * min(request.rows, total) // total))
        if request.batch >= 0:  # The mini-batches' borders shift from pass to pass.
            count = -(-request.rows // batch)
            turn, number = divmod(request.batch, count)
            places = np.array_split(np.roll(places, turn * (self.size // 3)), count)[number]
        return self._batches(places)

    def _batches(self, places: np.ndarray) -> list[np.ndarray]:
        return [places[start : start + self.size] for start in range(0, len(places), self.size)]

    def batch(
        self,
        places: np.ndarray,
        chains: Chains | None,
        by_row: bool = False,
        normaliser: Linear | None = None,
    ) -> tuple[Batch, Chains | None]:
        """The rows at `places` and their chains, padded with repeats and put on the devices."""
        padded = np.resize(places, self.size)
        positions = self.order[padded]
        batch = Batch(
            self.rows_at(positions),
            as_float(self.shares.share[positions] * (np.arange(self.size) < len(places))),
            self._signs(places) if by_row else None,
            take(self._particles, padded),
            # A normaliser has an entry for each row of the table, or one for all.
            normaliser and as_float(take(normaliser, positions % len(normaliser.values))),
        )
        if chains is not None:
            chains = store.take(chains, store.slots(self.problem, padded))
            chains = chains._replace(rows=self.devices.place(chains.rows))
        return self.devices.place(batch), chains

    def _signs(self, places: np.ndarray) -> np.ndarray:
        """A row keeps its own, so the Gauss-Newton matrix is smooth in θ."""
        width, count = self.problem.directions, self.responses
        if self.signs is not None:
            return as_float(
                self.signs[self.order[np.resize(places, self.size)], None].repeat(count, 1)
            )
        signs = np.random.default_rng(places[0]).choice([-1, 1], (self.size, count, width))
        return as_float(signs * (np.eye(width) if count == width else 1 / np.sqrt(count)))

    def tuned_chains(self, theta: np.ndarray, rows: int) -> Chains | None:
        """New chains for so many rows, with the tuning at which one batch's warm-up arrives."""
        if not (len(self.order) and (chains := store.new_store(self.problem, rows))):
            return None
        if (key := theta.tobytes()) not in self._tuning:
            self._tuning.clear()
            self._tuning[key] = jax.device_get(self.warmed(theta, random_key(0))[1].tuning)
        return chains._replace(tuning=self._tuning[key])

    def mixing(self, theta: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, ...]:
        """The positions of a batch's rows, and their new chains' R-hat and divergences."""
        places, engine = np.arange(len(self.order))[: self.size], self.problem.engine
        batch, chains = self.warmed(theta, next_key(key))
        stream, agreement = self.visits(as_float(theta), batch, chains, key, WARM_UP), Agreement()
        diverging = []
        for drawn, _, health in itertools.islice(stream, -(-_MIXING_DRAWS // engine.draws)):
            agreement = agreement.add(drawn.draws.epsilon)
            diverging.append(np.asarray(health.diverging).mean((1, 2)))  # type: ignore[union-attr]
        each = agreement.r_hat, np.mean(diverging, 0)
        return self.order[places], *(one.reshape(self.size, -1).max(1)[places] for one in each)

    def warmed(self, theta: np.ndarray, key: np.ndarray) -> tuple[Batch, Chains]:
        """The first batch, and new chains for it after their warm-up."""
        problem, batch = self.problem, self.batch(np.arange(len(self.order))[: self.size], None)[0]
        points = Row(*(np.repeat(part, problem.probes_per_row, 0) for part in batch.rows))
        params = problem.constrain.run_small(as_float(theta))
        return batch, warmed(problem.joint, problem.engine, params, points, key)

    def needs(self, theta: np.ndarray, total: int, batches: int | None) -> tuple[int, int, bool]:
        """What its first `batches` need at θ: a rule's level and modes, and whether new particles.

        The rule is `CHAINS` if none is fine enough for a table of `total` rows.
        """
        rule, worn = self.method.rule, 0.0
        if self.problem.points and not any(self.problem.joint.bent):  # They are exact.
            return *rule, False
        needed = Rule.for_orthant if self.problem.points else Rule.needed
        for places, rows in itertools.islice(self._integrands(theta), batches):
            if self._particles:
                worn += wear(rows, take(self._particles, places), total)
            elif (rule := needed(rule, rows, total) or CHAINS) == CHAINS:
                break
        return *rule, worn > 1

    def _integrands(self, theta: np.ndarray) -> Iterator[tuple[np.ndarray, Integrands]]:
        """The places and the integrands of each batch, if its rows have nodes."""
        if integrand := self.problem.integrand:
            params = as_float(self.bound.space.params(theta))
            for places in self._batches(np.arange(len(self.order))):
                rows = self.rows_at(self.order[places])
                yield places, Integrands.of(self.bound, integrand, params, rows)

    @cached_property
    def _particles(self) -> Nodes | None:
        """They stay the same for a whole stage, so that its loss is a plain function of θ."""
        if not (self.problem.shape.discrete and len(self.order)):
            return None
        rng = np.random.default_rng(0)
        found = [particles(rng, rows) for _, rows in self._integrands(self.method.anchor)]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *found)

    def visits(
        self, theta: np.ndarray, batch: Batch, chains: Chains | None, key: np.ndarray, warm_up: int
    ) -> Iterator[Visit]:
        """One visit to a batch after another, without end. The first has the `warm_up`."""
        for index in itertools.count():
            settings = random_key(*key, index), index == 0, (index == 0) * warm_up
            drawn, chains, health = draw(self.problem, theta, batch, chains, *settings)
            yield drawn, chains, health

    def measure(
        self,
        request: Request,
        chains: Chains | None,
        normaliser: Linear | None,
        warm_up: int,
        key: np.ndarray,
        places: np.ndarray,
    ) -> Halves:
        """The terms of one batch, as means over each half of its visits."""
        problem, slots = self.problem, store.slots(self.problem, places)
        batch, own = self.batch(places, chains, request.by_row, normaliser)
        # Two visits show the rounding of exact rows and the error of a rule. More show nothing.
        count = min(request.visits, 2) if problem.exact else request.visits
        thetas = as_float([request.theta, _nudged(request.theta)])
        stream = self.visits(thetas[0], batch, own, key, warm_up)
        halves = np.arange(count) * 2 // count  # The half that each visit is in.
        means: dict = defaultdict(lambda: [0.0] * len(Terms._fields))
        agreement, rates = Agreement(), []
        for half in halves:
            drawn, own, health = next(stream)
            for place, term in enumerate(differentiate(problem, thetas[half], drawn, batch.signs)):
                means[half][place] += np.asarray(term, float) / (halves == half).sum()
            if health:
                rates.append([np.asarray(one)[: len(slots)].mean() for one in health])
                agreement = agreement.add(np.asarray(drawn.draws.epsilon)[: len(slots)])
        losses, gradients, responses, scores = map(np.stack, zip(*means.values(), strict=True))
        real = np.s_[:, : len(places)]  # Padding adds nothing to a fold's gradient.
        gradients = gradients[real] if request.by_row else gradients
        terms = losses[real], gradients, responses[real], scores[real]
        positions = self.order[places]
        found = Halves(*terms, positions, take(self.shares, positions), problem, drawn)
        if chains is None:
            return found
        update = [(slots, jax.device_get(own))] if slots.min() < len(chains.rows.used) else []
        return found._replace(health=(*np.mean(rates, 0), agreement.pooled_r_hat), update=update)


def batch_size(numbers: int, exact: bool, rows: int, devices: Devices) -> int:
    """For a table of so many `rows`, of which each computes so many `numbers`."""
    limit = min(max(_BATCH_ROWS[exact], rows // _MANY_BATCHES), _BATCH_ROWS[True])
    most = max(min(_BATCH_NUMBERS // numbers, limit * devices.local), 1)
    share = -(-rows // devices.processes)
    count = -(-share // most)
    size = -(-share // (count + count % 2 * (count > 1)))  # Batches run in pairs.
    # With only a few sizes, tables of like lengths share compiled code. Each device then gets
    # whole folds.
    for step in (2 ** max(size.bit_length() - 3, 0), FOLDS * devices.local):
        size += -size % step
    return size


def _nudged(theta: np.ndarray) -> np.ndarray:
    """θ with its last bit changed. The second half is taken there, so rounding shows as noise."""
    signs = np.random.default_rng(0).choice([-1, 1], len(theta))
    return theta * (1 + signs * np.finfo(float_type()).eps)
