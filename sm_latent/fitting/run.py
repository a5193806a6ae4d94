"""The loop around a search: its history, its progress bar, and the reasons to stop it early."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from sm_latent._numbers import float_type
from sm_latent.estimating import Evaluator
from sm_latent.fitting.searches import DENSE_LIMIT, Search, State, Status

HISTORY_COLUMNS = ["objective", "held_out", "acceptance", "divergences", "r_hat"]
HELD_OUT_ROWS = 4096  # The history's held-out objective is taken on this many at most.


def sharpness(evaluator: Evaluator, loss: float) -> float:
    """-J, as a multiple of its value for independent Gaussian columns."""
    columns, scale = evaluator.bound.columns, getattr(evaluator.objective, "scale", None)
    weights = evaluator.context.weights(scale)
    return float(-2 * loss / (weights / columns.spread**2).sum())


@dataclass
class Run:
    """A search in progress. `state` is always one that the search can go on from."""

    search: Search
    state: State
    max_steps: int
    held_out: Evaluator | None = None
    callback: Callable[[int, np.ndarray], None] | None = None
    history: list[np.ndarray] = field(default_factory=list)
    # The lowest held-out objective so far, then the θ that gave it.
    best: np.ndarray = field(default_factory=lambda: np.array([np.inf]))

    def finish(
        self, progress: bool, between_steps: Callable[["Run"], None] = lambda _: None
    ) -> State:
        """Go on until the search ends. After Ctrl-C, the result holds the progress so far."""
        latest = self.state
        # The matrices are small, and BLAS threads waiting for work would starve the compiled code.
        with (
            threadpool_limits(1, "blas"),
            tqdm(
                desc=self.search.name, initial=latest.steps, unit=" steps", disable=not progress
            ) as bar,
        ):

            def report(state: State) -> None:
                nonlocal latest
                latest = state
                self._record(state)
                bar.set_postfix_str(f"objective {state.loss:.5g}", refresh=False)
                bar.update()

            try:
                while self.state.status == Status.RUNNING and self.state.steps < self.max_steps:
                    state = self.search.advance(
                        self.state, self.max_steps - self.state.steps, report
                    )
                    self.state = state
                    report(state)
                    self.state = latest = self._screen(state)
                    between_steps(self)
            except KeyboardInterrupt:
                return replace(latest, status=Status.INTERRUPTED)
        return self.state

    def table(self, steps: int) -> pd.DataFrame:
        rows = np.reshape(self.history[:steps], (-1, len(HISTORY_COLUMNS)))
        return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="step"), HISTORY_COLUMNS)

    def _record(self, state: State) -> None:
        last = state.status != Status.RUNNING or state.steps >= self.max_steps
        held_out = np.nan
        # About six measurements for each doubling of the steps.
        if self.held_out and (last or state.steps % 2 ** max(state.steps.bit_length() - 3, 0) == 0):
            losses = self.held_out.losses(state.theta, self.held_out.first(HELD_OUT_ROWS))
            held_out = self.held_out.mean(losses)
            if held_out < self.best[0]:
                self.best = np.append(held_out, state.theta)
        row = np.array([state.loss, held_out, *self.search.evaluator.take_health()])
        self.history[state.steps - 1 :] = [row]
        if self.callback:
            self.callback(state.steps, state.theta)

    def _screen(self, state: State) -> State:
        """End a search whose objective runs to -∞, or whose large model has begun to overfit."""
        if sharpness(self.search.evaluator, state.loss) > np.finfo(float_type()).eps ** -1.2:
            return replace(state, status=Status.COLLAPSED)
        if self.held_out and len(state.theta) > DENSE_LIMIT and len(self.best) > 1:
            measured = np.array([row[1] for row in self.history if not np.isnan(row[1])])
            if (
                len(measured) > 3
                and measured[-3:].min() - self.best[0] > 0.1 * abs(self.best[0])
                and np.argmin(measured) > 8
            ):
                return replace(state, theta=self.best[1:], status=Status.OVERFITTED)
        return state
