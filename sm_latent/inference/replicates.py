"""The derivatives of the objective at one θ, from two sets of chains that check each other."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.linalg import LinearOperator

from sm_latent._numbers import float_type, next_key
from sm_latent._progress import counted
from sm_latent.estimating import Curvature, Request, Sweep, commit
from sm_latent.estimating.sweep import Halves, nudged

WARM_UP = 24
_RESPONSES = 2  # The fewest for each entry of θ, so that they can show any direction.
_AXIS_CELLS = 10_000_000  # Up to here a row keeps a response for each axis, not only their sum.
_VECTORS = 256  # The most that are multiplied by the Hessian in one sweep.


class Replicates:
    """Two independent evaluations of the same rows, each a mean over `visits` visits.

    The product of one with the other is free of Monte Carlo noise, and their difference measures
    it. Their θ differ in the last bits, so that rounding error counts as noise too.

    `gradients` has the axes (replicate, row, `free` entry of θ), with the rows in the table's
    order. `responses` say likewise how the rows' scores change with θ, along some directions in x.
    A table with few rows is repeated, and each copy of a row has a direction of its own.
    """

    shared_noise: np.ndarray | None = None  # Of one visit to one row, beyond what they show.

    def __init__(self, sweep: Sweep, theta: np.ndarray, free: np.ndarray, key: np.ndarray) -> None:
        self.rows, size, width = len(sweep.table), int(free.sum()), sweep.bound.layout.width
        self.exact, self.visits, self._free, self._key = sweep.problem.exact, 0, free, key
        axes = sweep.batch(np.arange(1), None, by_row=True)[0].signs.shape[1]
        self._axes = axes if self.rows * axes * size <= _AXIS_CELLS else 1
        copies = min(-(-_RESPONSES * size // self.rows), 2 * width) if self._axes < width else 1
        self._sweep = sweep.on(sweep.table.take(np.tile(np.arange(self.rows), copies)))
        self._copies, self._once = copies, sweep
        self._requests = [
            Request(at, self._sweep.count, 1, Curvature.GAUSS_NEWTON)
            for at in (theta, nudged(theta))
        ]
        self._chains = [self._sweep.new_chains() for _ in range(2)]
        self.gradients = np.zeros((2, self.rows, size), float_type())
        self.responses = np.zeros((2, self._sweep.count * self._axes, size), float_type())

    def add_visits(self, count: int) -> None:
        share = count / (self.visits + count)
        for index, request in enumerate(self._requests):
            gradients, responses = self.gradients[index], self.responses[index]
            gradients *= 1 - share
            responses *= 1 - share
            chains, update = self._chains[index], []
            settings = request._replace(visits=count), chains, self._next()
            for rows, found in by_row(self._sweep, *settings, 0 if self.visits else WARM_UP):
                own = found.gradients.mean(0)[:, self._free]
                np.add.at(gradients, rows % self.rows, share / self._copies * own)
                own = found.responses.mean(0)[..., self._free]
                own = own if self._axes > 1 else own.sum(1, keepdims=True)
                responses.reshape(-1, *own.shape[1:])[rows] += share * own
                update += found.update
            self._chains[index] = commit(chains, update)
        self.visits += count

    def hessians(self, basis: np.ndarray) -> Iterator[np.ndarray]:
        """A new draw of the Hessian from each replicate, between the columns of `basis`.

        Products along a basis that whitens it keep their digits when parameters are collinear.
        """
        sweep = self._once if self.exact else self._sweep
        for request, chains in zip(self._requests, self._chains, strict=True):
            operator = sweep.hessian(request._replace(rows=sweep.count), chains, self._next())
            hessian = basis.T @ products(operator, self._free, basis)
            yield ((hessian + hessian.T) / 2).astype(float_type())

    def _next(self) -> np.ndarray:
        self._key = next_key(self._key)
        return self._key


def by_row(sweep: Sweep, *settings: object) -> Iterator[tuple[np.ndarray, Halves]]:
    """Each batch of `Sweep.halves`, with the positions of its rows in the table."""
    batches = sweep.halves(*settings)  # type: ignore[arg-type]
    for start in counted(range(0, sweep.count, sweep.size), "batch"):
        with np.errstate(all="ignore"):
            found = next(batches)
        yield sweep.order[start : start + sweep.size], found


def row_gradients(
    sweep: Sweep, theta: np.ndarray, entries: np.ndarray, key: np.ndarray
) -> np.ndarray:
    """Rows × the marked `entries` of θ, from new chains if any are needed."""
    visits = 1 if sweep.problem.exact else 4
    request = Request(theta, sweep.count, visits, Curvature.GAUSS_NEWTON)
    gradients = np.empty((sweep.count, entries.sum()), float_type())
    for rows, found in by_row(sweep, request, sweep.new_chains(), key, WARM_UP):
        gradients[rows] = found.gradients.mean(0)[:, entries]
    return gradients


def products(operator: LinearOperator, free: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The operator's block of `free` entries, times each column of `vectors`."""
    result = np.empty(vectors.shape)
    for start in counted(range(0, vectors.shape[1], _VECTORS), "block"):
        columns = slice(start, start + _VECTORS)
        block = np.zeros((len(free), vectors[:, columns].shape[1]))
        block[free] = vectors[:, columns]
        with np.errstate(all="ignore"):
            result[:, columns] = (operator @ block)[free]
    return result


def cross_moment(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The sum of outer products, without the noise that two replicates do not share."""
    product = first.T @ second
    return (product + product.T) / 2


def cross_square(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The diagonal of `cross_moment`, and its Monte Carlo variance."""
    return np.array([(first * second).sum(0), ((first**2 - second**2) ** 2).sum(0) / 4])
