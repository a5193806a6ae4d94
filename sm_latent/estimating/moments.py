"""From the terms of each batch to their means over a table, in memory that no row adds to."""

from typing import Any, NamedTuple

import numpy as np

from sm_latent._linear import triangle
from sm_latent.estimating.devices import Devices
from sm_latent.estimating.problem import Problem
from sm_latent.estimating.stats import Roots, Stats
from sm_latent.estimating.store import Update
from sm_latent.estimating.terms import Drawn

_PAIRED_ROWS, _PAIRED_CELLS = 2048, 1 << 22  # The most that are kept of the first rows' terms.
_SKETCH = 16  # Random sums of rows that stand for a root. They give a deviation to a fifth.


class Shares(NamedTuple):
    """How some rows count, where a whole group is one. The objective is the mean of loss · `share`.

    Each stands for so many independent `copies`, and its loss is a sum over `size` rows.
    """

    share: np.ndarray
    copies: np.ndarray
    size: np.ndarray

    @property
    def spread(self) -> np.ndarray:
        """The factor on its gradient in V."""
        return self.share / np.sqrt(self.copies)


class Halves(NamedTuple):
    """Means over the first and the second half of the visits to a batch, without its padding.

    Each has the axes (half, row or fold, …). One visit gives one half. Only a fold's gradient has
    the `shares` in it.
    """

    losses: np.ndarray
    gradients: np.ndarray
    responses: np.ndarray
    scores: np.ndarray
    rows: np.ndarray  # Their positions in the table.
    shares: Shares
    problem: Problem
    drawn: Drawn  # At the last visit.
    health: tuple = ()  # Of the chains, if there are any, in the order of `Info`.
    update: Update = ()


class Moments:
    """The running sums of one measurement. Unless it is `dense`, the roots are sketched."""

    def __init__(self, by_row: bool, dense: bool) -> None:
        self._by_row, self._dense, self._rng = by_row, dense, np.random.default_rng(0)
        self._sums: dict[str, Any] = {}
        self._roots: dict[str, np.ndarray] = {}
        self._paired: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, found: Halves) -> None:
        (share, copies, sizes), spread = found.shares, found.shares.spread
        losses, gradients = share * found.losses.mean(0), found.gradients.mean(0)
        rows, size, seen = len(losses), gradients.shape[1], self._sums.get("rows", 0)
        # V is the scatter of each row's or fold's `terms` about `ones` times the mean gradient.
        if self._by_row:
            terms, ones = spread[:, None] * gradients, spread * sizes
            gradients = share[:, None] * gradients
        else:
            ones = np.sqrt(np.bincount(np.arange(rows) % len(gradients), minlength=len(gradients)))
            terms = gradients / ones.clip(1)[:, None]
        sums = {"rows": rows, "loss": losses.sum(), "square": losses @ losses, "count": len(terms)}
        sums |= {"gradient": gradients.sum(0), "second": (terms**2).sum(0)}
        sums |= {"cross": ones @ terms, "ones": ones @ ones}
        if self._by_row:
            halves = (np.sqrt(share)[:, None, None] * found.responses).reshape(
                len(found.responses), -1, size
            )
            responses, noise = halves.mean(0), share[:, None] * _noise(found.gradients)
            sums["curvature"] = (responses**2).sum(0)
            sums["score"] = share @ (found.scores.mean(0) ** 2).sum(1)
            self._merge("variance", np.column_stack([ones, terms]))
            if len(found.gradients) > 1 and (copies > 1).any():  # Copies share their draws.
                self._merge("variance", np.insert(noise.T * np.sqrt(1 - 1 / copies), 0, 0, 0).T)
            self._merge("curvature", responses)
            for name, one in (("noise", noise), ("blur", _noise(halves))):
                self._merge(name, one[: len(one) * (len(halves) > 1)])
            if (room := min(_PAIRED_ROWS, _PAIRED_CELLS // size) - seen) > 0:
                self._paired.append((losses[:room], gradients[:room].copy()))
        self._sums = {name: self._sums.get(name, 0) + one for name, one in sums.items()}

    def stats(self, devices: Devices) -> Stats:
        """The means over all processes."""
        sums = devices.total(self._sums)
        rows = int(sums["rows"])
        loss, gradient = sums["loss"] / rows, sums["gradient"] / rows
        scatter = sums["second"] - gradient * (2 * sums["cross"] - sums["ones"] * gradient)
        # With only a few folds, the mean takes a degree of freedom that matters.
        variance = scatter.clip(0) / (sums["count"] - (not self._by_row))
        stats = Stats(
            float(loss), gradient, variance, max(sums["square"] / rows - loss**2, 0), rows
        )
        if not self._by_row:
            return stats
        roots = {name: devices.join(root) / np.sqrt(rows) for name, root in self._roots.items()}
        ones, gradients = np.split(roots.pop("variance"), [1], axis=1)
        kept = [devices.interleave(np.concatenate(one)) for one in zip(*self._paired, strict=True)]
        return stats._replace(
            curvature=sums["curvature"] / rows,
            roots=Roots(gradients - ones * gradient, **roots, penalty=gradients[:0]),
            score_square=sums["score"] / rows,
            losses=kept[0],
            gradients=kept[1],
        )

    def _merge(self, name: str, rows: np.ndarray) -> None:
        """Add the outer products of these rows to a root. It is empty if there are none."""
        size = rows.shape[1]
        root = self._roots.get(name, np.zeros((size if self._dense else _SKETCH, size)))
        if not len(rows):
            self._roots[name] = rows
        elif self._dense:
            self._roots[name] = triangle(root, rows)
        else:
            signs = self._rng.choice([-1, 1], (_SKETCH, len(rows))) / np.sqrt(_SKETCH)
            self._roots[name] = root + signs @ rows


def _noise(halves: np.ndarray) -> np.ndarray:
    """A draw of that in their mean."""
    return (halves[0] - halves[-1]) / 2
