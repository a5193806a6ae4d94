"""The rows of a table that have the same sorts of holes, and so share one compiled problem.

A row then costs what its own holes call for. Complete rows make one part.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from sm_latent._numbers import as_float, float_type, random_key
from sm_latent.data import Row
from sm_latent.errors import ModelError
from sm_latent.estimating import store
from sm_latent.estimating.batch import GROUPS, Batch, compile_ahead, evaluate, quieter_still
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.moments import Halves
from sm_latent.estimating.problem import Linear, Problem
from sm_latent.estimating.stats import Request
from sm_latent.frontends import BoundModel
from sm_latent.integrals import Integrand, Integrands, Nodes, Shape, shapes
from sm_latent.integrals.integrand import take
from sm_latent.integrals.placing import PARTICLES, Rule, are_worn, particles
from sm_latent.integrals.rule import MOST_AXES
from sm_latent.model.discrete import MAX_STATES
from sm_latent.posterior import Engine, Quadrature
from sm_latent.posterior.agreement import Agreement
from sm_latent.posterior.chains import Chains, warmed
from sm_latent.posterior.refinement import probe_count

_BATCH_NUMBERS = 1 << 23  # A batch computes about this many numbers at a time,
_ROW_NUMBERS = 1 << 27  # and a problem is refused if one row would need more than these.
_BATCH_ROWS = 512, 4096  # The most rows in a batch, if it is random and if it is exact.
_MANY_BATCHES = 128  # Rather than have more, random batches grow too, which spares the host.
_TRIAL = 8, 4  # A long measurement spends one visit in 8 on choosing its estimate, if that gives 4.


class Method(NamedTuple):
    """How the integrals of a fit are taken, in one of its stages.

    `Quadrature` has the `rule`, or chains if that is `CHAINS`. Rows with too many holes to sum have
    particles, drawn at the θ that is the `anchor`. The normaliser is exact unless it is `drawn`.
    """

    anchor: np.ndarray
    rule: Rule = Rule()
    drawn: bool = False


CHAINS = Rule(modes=0)


def sort_rows(bound: BoundModel, x: np.ndarray, nodes: bool) -> tuple[list[Shape], np.ndarray]:
    """The shapes of these rows' unknowns, and each row's place among them.

    Those that can have `nodes` keep their own numbers of holes. For chains, all have as many.
    """
    holes, size = np.isnan(x), len(bound.flattened.blank[0])
    summed = bound.gaps().count(x) <= MAX_STATES
    chained = summed & (holes & bound.filled).any(1)
    chained &= (size + (holes & bound.filled).sum(1) > MOST_AXES) | (not nodes)
    return shapes(bound, np.where(chained[:, None] & bound.filled, np.nan, x), summed)


@dataclass(frozen=True)
class Part:
    """`order` has the positions of its rows, and `rows_at` reads them. A *place* is one in `order`.

    A row gives `responses` responses, and a batch has `size` rows.
    """

    problem: Problem
    bound: BoundModel
    shape: Shape
    method: Method
    devices: Devices
    responses: int
    size: int
    rows_at: Callable[[np.ndarray], Row]
    order: np.ndarray

    @classmethod
    def of(
        cls,
        problem: Problem,
        bound: BoundModel,
        shape: Shape,
        method: Method,
        devices: Devices,
        responses: int,
        count: int,
    ) -> "Part":
        """One that has no rows yet, whose batches suit `count` of them."""
        engine, size = problem.engine, bound.joint().size
        ruled = has_rule(engine, method) and 0 < shape.continuous <= MOST_AXES
        if shape.discrete or ruled:
            problem = problem.on(bound, bound.joint(), Integrand.of(bound, shape), method.rule)
            points = (
                method.rule.modes * method.rule.count(max(shape.continuous, 1)) ** shape.continuous
            )
            points = PARTICLES if shape.discrete else points * shape.states
        else:
            problem = problem.on(bound, bound.joint(shape.continuous > size, shape.states))
            points = engine.chains * engine.draws if problem.sampled else 1
        joint = problem.joint
        if problem.sampled and points * joint.cost > _ROW_NUMBERS:
            raise ModelError(
                f"{engine} would compute over {_ROW_NUMBERS:,} numbers at once for one row of "
                "this model. Use fewer `draws` or `chains`: `fit` averages noise away by itself."
            )
        points += problem.sampled and probe_count(joint)
        if problem.curved and not joint.split:  # A pass for each column.
            points += bound.layout.width * (not joint.size or not joint.uniform_curvature)
        numbers = len(bound.space.owners) * (1 + responses) // 4 + points * joint.cost
        size = batch_size(numbers, problem.exact, count, devices)
        return cls(
            problem, bound, shape, method, devices, responses, size, NotImplemented, np.zeros(0)
        )

    def places(self, request: Request, total: int, batch: int) -> list[np.ndarray]:
        """Those of each batch, for a request on a table of `total` rows and mini-batches of `batch`."""
        places = np.arange(-(-len(self.order) * min(request.rows, total) // total))
        if request.batch >= 0:  # The batches' borders shift from pass to pass.
            count = -(-request.rows // batch)
            turn, number = divmod(request.batch, count)
            places = np.array_split(np.roll(places, turn * (self.size // 3)), count)[number]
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
        batch = Batch(
            self.rows_at(self.order[padded]),
            as_float(np.arange(self.size) < len(places)),
            self.signs(places) if by_row else None,
            take(self._particles, padded),
            normaliser and as_float(take(normaliser, self.order[padded] % len(normaliser.values))),
        )
        if chains is not None:
            chains = store.take(chains, store.slots(self.problem, padded))
            chains = chains._replace(rows=self.devices.place(chains.rows))
        return self.devices.place(batch), chains

    def signs(self, places: np.ndarray) -> np.ndarray:
        """A batch's `signs`. A row keeps its own, so the Gauss-Newton matrix is smooth in θ."""
        width, count = self.problem.directions, self.responses
        signs = np.random.default_rng(places[0]).choice([-1, 1], (self.size, count, width))
        return as_float(signs * (np.eye(width) if count == width else 1 / np.sqrt(count)))

    def tuned_chains(self, theta: np.ndarray, key: np.ndarray, rows: int = 0) -> Chains | None:
        """New chains for so many rows, with the tuning at which one batch's warm-up arrives."""
        if not (len(self.order) and (chains := store.new_store(self.problem, rows))):
            return None
        return chains._replace(tuning=jax.device_get(self.warmed(theta, key)[1].tuning))

    def warmed(self, theta: np.ndarray, key: np.ndarray) -> tuple[Batch, Chains]:
        """The first batch, and new chains for it after their warm-up."""
        problem, batch = self.problem, self.batch(np.arange(len(self.order))[: self.size], None)[0]
        points = Row(*(np.repeat(part, problem.probes_per_row, 0) for part in batch.rows))
        params = problem.constrain.run_small(as_float(theta))
        return batch, warmed(problem.joint, problem.engine, params, points, key)

    def finer(self, theta: np.ndarray, total: int, batches: int | None = None) -> Method:
        """The method that its rows, or those of its first `batches`, need at θ."""
        method, integrand = self.method, self.problem.integrand
        for places in self._pieces()[:batches] if integrand else ():
            rows = self._integrands(theta, places)
            if self._particles:
                if are_worn(rows, take(self._particles, places)):
                    return method._replace(anchor=theta)
            elif rule := method.rule.needed(rows, total):
                method = method._replace(rule=rule)
            else:
                return method._replace(rule=CHAINS)
        return method

    def _pieces(self) -> list[np.ndarray]:
        return self.places(Request(None, len(self.order)), max(len(self.order), 1), 1)

    def _integrands(self, theta: np.ndarray, places: np.ndarray) -> Integrands:
        assert self.problem.integrand
        params, rows = as_float(self.bound.space.params(theta)), self.rows_at(self.order[places])
        return Integrands.of(self.bound, self.problem.integrand, params, rows)

    @cached_property
    def _particles(self) -> Nodes | None:
        """They stay the same for a whole stage, so that its loss is a plain function of θ."""
        if not (self.shape.discrete and len(self.order)):
            return None
        rng = np.random.default_rng(0)
        found = [
            particles(rng, self._integrands(self.method.anchor, one)) for one in self._pieces()
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *found)

    def visit(
        self,
        request: Request,
        chains: Chains | None,
        normaliser: Linear | None,
        warm_up: int,
        key: np.ndarray,
        places: np.ndarray,
    ) -> Halves:
        """One batch, after all of its visits."""
        problem, by_row = self.problem, request.by_row
        batch, own = self.batch(places, chains, by_row, normaliser)
        rows, points = len(places), len(places) * problem.probes_per_row
        # Two visits show the rounding of exact rows, and more would show nothing.
        visits = min(request.visits, 2) if problem.exact else request.visits
        thetas = as_float([request.theta, nudged(request.theta)])
        halves = np.arange(visits) * 2 // visits
        sums: list[list[Any]] = [[0.0] * 4] * (halves[-1] + 1)
        agreement, health, still = Agreement(), np.zeros(2), False
        trial = [random_key(*key, index, 1) for index in range(visits // _TRIAL[0])]
        if own is not None and problem.motion and len(trial) >= _TRIAL[1]:
            still = quieter_still(problem, thetas[0], batch, own, trial)
        with ThreadPoolExecutor(1) as thread:
            if own is not None and own.tuning.untried and not places[0]:
                self.devices.submit(thread, partial(compile_ahead, problem, thetas[0], batch, own))
            for index, half in enumerate(halves):
                settings = random_key(*key, index), index == 0, (index == 0) * warm_up
                terms, own, report = evaluate(problem, thetas[half], batch, own, *settings, still)
                if problem.integrand and not problem.noisy:  # The same nodes serve again.
                    batch = batch._replace(nodes=terms.drawn.draws)
                share = 1 / (halves == half).sum()
                sums[half] = [
                    a + share * np.asarray(b, float)
                    for a, b in zip(sums[half], terms, strict=False)
                ]
                if report is not None:
                    health += [np.asarray(one)[:points].mean() / visits for one in report]
                    agreement = agreement.add(np.asarray(terms.drawn.draws.epsilon)[:points])
        losses, gradients, responses, scores = (np.stack(one) for one in zip(*sums, strict=True))
        means = losses[:, :rows], gradients[:, :rows] if by_row else gradients, responses[:, :rows]
        found = Halves(*means, scores[:, :rows], self.order[places], problem, terms.drawn)
        if own is None or chains is None:
            return found
        slots = store.slots(problem, places)
        update = [(slots, jax.device_get(own))] if slots.min() < len(chains.rows.used) else []
        return found._replace(health=np.append(health, agreement.pooled_r_hat), update=update)


def has_rule(engine: Engine, method: Method) -> bool:
    return isinstance(engine, Quadrature) and method.rule != CHAINS


def batch_size(numbers: int, exact: bool, rows: int, devices: Devices) -> int:
    """For a table of so many `rows`, of which each computes so many `numbers`."""
    limit = min(max(_BATCH_ROWS[exact], rows // _MANY_BATCHES), _BATCH_ROWS[True])
    most = max(min(_BATCH_NUMBERS // numbers, limit * devices.local), 1)
    share = -(-rows // devices.processes)
    count = -(-share // most)
    size = -(-share // (count + count % 2 * (count > 1)))  # Batches run in pairs.
    step = 2 ** max(size.bit_length() - 3, 0)  # Tables of like lengths share compiled code.
    return devices.round_up(-(-size // step) * step, GROUPS)


def nudged(theta: np.ndarray) -> np.ndarray:
    """θ with its last bit changed. The second half is taken there, so rounding shows as noise."""
    signs = np.random.default_rng(0).choice([-1, 1], len(theta))
    return theta * (1 + signs * np.finfo(float_type()).eps)
