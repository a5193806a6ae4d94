"""A run's progress in a file, from which it resumes as if it had never stopped."""

import os
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from time import perf_counter
from typing import Any

import jax
import numpy as np

from sm_latent._numbers import float_type, precision
from sm_latent.errors import DataError, ModelError, warn
from sm_latent.fitting.loop import Progress
from sm_latent.fitting.plan import Plan
from sm_latent.fitting.record import Record
from sm_latent.fitting.storage import container
from sm_latent.fitting.storage.fits import Saved, write_fit
from sm_latent.fitting.storage.identity import difference, identify
from sm_latent.fitting.storage.signature import mismatch, sign
from sm_latent.frontends import BoundModel

_LEAST_INTERVAL = 1.0  # Seconds between writes,
_WRITE_SHARE = 0.03  # and the most that they take of the run's time.


class Checkpoint:
    """A saved fit, with the leaves of its `Progress`. With a `path` of None it does nothing."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        plan: Plan,
        bound: BoundModel,  # In float64, whatever the plan's precision.
        first: Progress,
    ) -> None:
        self._path, self._plan, self._first = path, plan, first
        self._bound, self._devices = bound, plan.setup.devices
        self._written: list[dict[str, Any]] = []
        self._next_write, self._precision = 0.0, float_type()
        if path is None:
            return
        if not isinstance(path, str | os.PathLike):
            raise ModelError(f"`checkpoint` must be the path of a file, not {path!r}.")
        if self._devices.processes > 1:
            given = Path(path)
            self._path = given.with_name(f"{given.stem}.{self._devices.index}{given.suffix}")
        self._identity = identify(plan, first)
        # Away from the start, at which terms of the model may vanish.
        noise = np.random.default_rng(0).normal(0, 0.3, len(first.state.theta))
        with precision():
            self._probe = bound.space.params(first.state.theta + noise)
            self._signature = sign(bound, self._probe)

    @precision()
    def resume(self) -> tuple[Progress, np.ndarray] | None:
        """The run where the file left it, and the outcome of its restarts.

        It gives None if there is nothing to resume. A file of another run is refused.
        """
        if self._path is None:
            return None
        snapshots: list[dict[str, Any]] = []
        outcome, refusal = np.zeros((0, 2)), None
        try:
            if container.writable(self._path).exists():
                snapshots, outcome = self._read(self._path)
        except (DataError, ModelError, OSError) as error:
            refusal = error
        # Each process learns of a refusal in any, so that none is left waiting.
        steps = [snapshot["steps"] for snapshot in snapshots]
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
        self._written = [snapshots[steps.index(max(common))]]
        return self._rebuilt(deepcopy(self._written[0]["leaves"])), outcome

    def _rebuilt(self, leaves: list[Any]) -> Progress:
        """The first leaves are the stage, which decides the structure of the others."""
        structure, state = jax.tree.structure(self._first.stage), self._first.state
        stage = structure.unflatten(leaves[: structure.num_leaves])
        with precision(self._precision):
            blank = self._plan.run(stage).start(state.theta, state.key, stage)
        return jax.tree.structure(blank).unflatten(leaves)

    def now_and_then(self, progress: Progress, judge: Callable[[], Record]) -> None:
        if self._path is None:
            return
        now = perf_counter()
        due = self._devices.gather(np.array(now >= self._next_write))[
            0
        ]  # The first decides for all.
        if due and np.isfinite(progress.history[-1, 0]):
            self.write(progress, judge())
            self._next_write = now + max((perf_counter() - now) / _WRITE_SHARE, _LEAST_INTERVAL)

    @precision()
    def write(self, progress: Progress | None, record: Record) -> None:
        """Save `record`, with the `progress` to resume from. A failure only costs a warning."""
        if self._path is None:
            return
        snapshots = []
        if progress is not None:
            snapshots = [{"steps": progress.steps, "leaves": jax.tree.leaves(progress)}]
            if self._devices.processes > 1:
                # A kill between two processes' writes leaves the earlier state common to both.
                earlier = [one for one in self._written if one["steps"] < progress.steps]
                snapshots = [*earlier[-1:], *deepcopy(snapshots)]
        section = {"identity": self._identity, "model": self._signature, "snapshots": snapshots}
        params = self._bound.export(self._bound.space.params(record.theta))
        try:
            write_fit(self._path, Saved(self._bound, record, params), checkpoint=section)
            self._written = snapshots
        except OSError as error:
            warn(f"The checkpoint {self._path} could not be written: {error}")

    def _read(self, path: str | os.PathLike[str]) -> tuple[list[dict[str, Any]], np.ndarray]:
        content = container.read(path)
        if "checkpoint" not in content:
            raise _refusal(path, "is a saved fit, not a checkpoint")
        progress = content["checkpoint"]
        changed = difference(self._identity, progress["identity"])
        if changed == "release of sm_latent":
            raise _refusal(path, "is a checkpoint of another release (pass `init=load(…).params`)")
        if changed in ("data", "held-out data"):
            raise DataError(*_refusal(path, f"is a checkpoint made with other {changed}").args)
        if changed not in ("precision", "`transform`", "`seed`", "start (`init`)") and (
            why := mismatch(self._bound, self._probe, progress["model"])
        ):
            raise _refusal(path, f"is a checkpoint of another model or start ({why})")
        if changed:
            other = "model or start (`init`)" if changed == "start (`init`)" else changed
            raise _refusal(path, f"is a checkpoint made with a different {other}")
        steps = max((one["steps"] for one in progress["snapshots"]), default=0)
        if steps > (self._plan.given.max_steps or np.inf):
            raise _refusal(path, f"is a checkpoint at step {steps}, which is past `max_steps`")
        return progress["snapshots"], content["record"]["restarts"]


def _refusal(path: str | os.PathLike[str], what: str) -> ModelError:
    return ModelError(
        f"{path} {what}, so it cannot be resumed, and was left as it is. Repeat the original "
        "call, delete the file, or choose another path."
    )
