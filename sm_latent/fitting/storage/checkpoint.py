"""A run's progress in a file, from which it resumes as if it had never stopped."""

import os
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import jax
import numpy as np

from sm_latent.errors import DataError, ModelError, warn
from sm_latent.estimating import Evaluator
from sm_latent.fitting.record import Record
from sm_latent.fitting.run import Run
from sm_latent.fitting.searches import State, Status
from sm_latent.fitting.storage import container
from sm_latent.fitting.storage.fits import Saved, write_fit
from sm_latent.fitting.storage.identity import difference, identify, sampler_fields
from sm_latent.fitting.storage.signature import mismatch, sign

Snapshot = dict[str, Any]
_LEAST_INTERVAL = 1.0  # Seconds between writes.
_COPY_SHARE, _WRITE_SHARE = 0.01, 0.03  # Of the run's time.


class Checkpoint:
    """A saved fit, with the state of its run beside it. With a `path` of None it does nothing.

    Ctrl-C can strike in the middle of a step, so the state is copied between steps, as often as
    is cheap, and it is a copy that is written. `judge` gives the record of a state.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        run: Run,
        restarts: int,
        judge: Callable[[State], Record],
    ) -> None:
        self.run, self._judge, self._path = run, judge, path
        self._bound, self._devices = run.search.evaluator.bound, run.search.evaluator.devices
        self._latest: Snapshot | None = None
        self._written: list[Snapshot] = []
        self._next_copy = self._next_write = 0.0
        if path is None:
            return
        if not isinstance(path, str | os.PathLike):
            raise ModelError(f"`checkpoint` must be the path of a file, not {path!r}.")
        if self._devices.processes > 1:
            given = Path(path)
            self._path = given.with_name(f"{given.stem}.{self._devices.index}{given.suffix}")
        self._identity = identify(run, restarts)
        # Away from the start, at which terms of the model may vanish.
        noise = np.random.default_rng(0).normal(0, 0.3, len(run.state.theta))
        self._probe = self._bound.space.params(run.state.theta + noise)
        self._signature = sign(self._bound, self._probe)

    def resume(self) -> np.ndarray | None:
        """Put the run where the file left it, and return the outcome of its restarts.

        It gives None if there is nothing to resume. A file of another run is refused.
        """
        if self._path is None:
            return None
        snapshots: list[Snapshot] = []
        outcome, refusal = None, None
        try:
            if container.writable(self._path).exists():
                snapshots, outcome = self._read(self._path)
        except (DataError, ModelError, OSError) as error:
            refusal = error
        # Each process learns of a refusal in any, so that none is left waiting.
        steps = [snapshot["state"]["steps"] for snapshot in snapshots]
        held = self._devices.gather(np.array([int(refusal is not None), *steps]))
        if refusal:
            raise refusal
        if any(one[0] for one in held):
            raise ModelError(f"Another process refused its part of the checkpoint {self._path}.")
        common = set(steps).intersection(*(one[1:].tolist() for one in held))
        if not common:
            if any(len(one) > 2 for one in held):
                raise _refusal(self._path, "has no step in common with the other processes' files")
            return None
        self._latest = snapshots[steps.index(max(common))]
        self._written = [self._latest]
        _restore(self.run, self._latest)
        return outcome

    def between_steps(self, run: Run) -> None:
        if self._path is None:
            return
        now = perf_counter()
        due = np.array([now >= self._next_copy, now >= self._next_write], int)
        copy, write = self._devices.gather(due)[0]  # The first process decides for all.
        ended = run.state.status != Status.RUNNING or run.state.steps >= run.max_steps
        if copy or write or ended:
            self._latest = _snapshot(run)
            self._next_copy = now + (perf_counter() - now) / _COPY_SHARE
        if (write or ended) and np.isfinite(run.state.loss):
            self.write(self._judge(replace(run.state, status=Status.INTERRUPTED)))
            self._next_write = now + max((perf_counter() - now) / _WRITE_SHARE, _LEAST_INTERVAL)

    def write(self, record: Record) -> None:
        """Save `record` with the last copy of the state. A failure costs a warning, not the fit."""
        if self._path is None:
            return
        snapshots = self._written
        if self._latest and not any(one is self._latest for one in snapshots):
            # A kill between two processes' writes leaves the earlier state common to both.
            earlier = snapshots[-1:] if self._devices.processes > 1 else []
            snapshots = [*earlier, self._latest]
        progress = {
            "identity": self._identity,
            "model": self._signature,
            "snapshots": [one | {"history": np.array(one["history"])} for one in snapshots],
        }
        params = self._bound.export(self._bound.space.params(record.theta))
        try:
            write_fit(self._path, Saved(self._bound, record, params), checkpoint=progress)
            self._written = snapshots
        except OSError as error:
            warn(f"The checkpoint {self._path} could not be written: {error}")

    def _read(self, path: str | os.PathLike[str]) -> tuple[list[Snapshot], np.ndarray]:
        content = container.read(path)
        if "checkpoint" not in content:
            raise _refusal(path, "is a saved fit, not a checkpoint")
        progress = content["checkpoint"]
        changed = difference(self._identity, progress["identity"])
        if changed in ("data", "held-out data"):
            raise DataError(*_refusal(path, f"is a checkpoint made with other {changed}").args)
        if changed not in ("precision", "`transform`", "`seed`", "start (`init`)") and (
            why := mismatch(self._bound, self._probe, progress["model"])
        ):
            raise _refusal(path, f"is a checkpoint of another model or start ({why})")
        if changed:
            other = "model or start (`init`)" if changed == "start (`init`)" else changed
            raise _refusal(path, f"is a checkpoint made with a different {other}")
        steps = max((one["state"]["steps"] for one in progress["snapshots"]), default=0)
        if steps > self.run.max_steps:
            raise _refusal(path, f"is a checkpoint at step {steps}, which is past `max_steps`")
        return progress["snapshots"], content["record"]["restarts"]


def _refusal(path: str | os.PathLike[str], what: str) -> ModelError:
    return ModelError(
        f"{path} {what}, so it cannot be resumed, and was left as it is. Repeat the original "
        "call, delete the file, or choose another path."
    )


def _evaluators(run: Run) -> list[Evaluator]:
    return [run.search.evaluator, *([run.held_out] if run.held_out else [])]


def _snapshot(run: Run) -> Snapshot:
    """A state is never changed in place, but the chains are, so they are copied."""

    def copied(evaluator: Evaluator) -> dict[str, Any]:
        leaves = {
            name: jax.tree.leaves(getattr(evaluator.sampler, name))
            for name in sampler_fields(evaluator)
        }
        sampler = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, leaves)
        return {"visits": evaluator.visits, "sampler": sampler}

    return {
        "state": {one.name: getattr(run.state, one.name) for one in fields(run.state)},
        "history": list(run.history),
        "best": run.best,
        "evaluators": list(map(copied, _evaluators(run))),
    }


def _restore(run: Run, snapshot: Snapshot) -> None:
    run.state = replace(run.state, **snapshot["state"])
    run.history, run.best = list(snapshot["history"]), snapshot["best"]
    for evaluator, saved in zip(_evaluators(run), snapshot["evaluators"], strict=True):
        evaluator.visits = saved["visits"]
        for name, leaves in saved["sampler"].items():
            structure = jax.tree.structure(getattr(evaluator.sampler, name))
            own = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
            setattr(evaluator.sampler, name, jax.tree.unflatten(structure, own))
