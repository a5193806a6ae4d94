"""A fit's progress in a file, from which it resumes as if it had never stopped."""

import os
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from time import perf_counter

import jax
import numpy as np

from sm_latent._numbers import precision
from sm_latent.errors import DataError, ModelError, warn
from sm_latent.fitting.loop import Progress
from sm_latent.fitting.plan import Plan
from sm_latent.fitting.record import Record
from sm_latent.fitting.sharing import together
from sm_latent.fitting.storage import container
from sm_latent.fitting.storage.container import FilePath
from sm_latent.fitting.storage.fits import Saved, write_fit
from sm_latent.fitting.storage.identity import difference, identify
from sm_latent.frontends import BoundModel
from sm_latent.solvers import Status

_LEAST_INTERVAL = 1.0  # Seconds between writes,
_WRITE_SHARE = 0.03  # and the most that they take of the fit's time.

Snapshots = dict[int, list]  # The leaves of a `Progress`, under its number of steps.


class Checkpoint:
    """A saved fit, with snapshots of its `Progress`.

    `bound` is in float64, whatever the plan's precision. `judge` gives the record of a fit's end.
    """

    def __init__(
        self, path: FilePath, plan: Plan, bound: BoundModel, judge: Callable[[Progress], Record]
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ModelError(f"`checkpoint` must be the path of a file, not {path!r}.")
        self._path, self._plan, self._bound, self._judge = Path(path), plan, bound, judge
        self._devices, self._identity = plan.devices, identify(plan, bound)
        if self._devices.processes > 1:
            self._path = self._path.with_suffix(f".{self._devices.index}{self._path.suffix}")
        self._written: Snapshots = {}
        self._next_write = 0.0

    def resume(self) -> Progress:
        """The fit where the file left it, or else its start. A file of another fit is refused."""
        first = self._plan.first
        with together(self._devices):
            snapshots = self._read() if container.writable(self._path).exists() else {}
        held = self._devices.gather(np.array(list(snapshots), int))
        common = set(snapshots).intersection(*held)
        if not common:
            # Only a kill during the very first write leaves one step in some files and not others.
            if max(map(len, held)) > 1:
                raise self._refusal("has no step in common with the other processes' files")
            return first
        steps = int(max(common))
        self._written, leaves = {steps: snapshots[steps]}, deepcopy(snapshots[steps])
        # The first leaves are the stage, which decides the structure of the others.
        stage = jax.tree.unflatten(
            jax.tree.structure(first.stage), leaves[: len(jax.tree.leaves(first.stage))]
        )
        blank = self._plan.run(stage).start(first.theta, first.key)
        return jax.tree.unflatten(jax.tree.structure(blank), leaves)

    def now_and_then(self, now: Progress) -> None:
        """Write, if the first process finds that it is time to."""
        begun = perf_counter()
        if self._devices.gather(np.array(begun >= self._next_write))[0] and np.isfinite(now.loss):
            self.write(now, self._judge(now.ending(Status.INTERRUPTED)))
            self._next_write = begun + max((perf_counter() - begun) / _WRITE_SHARE, _LEAST_INTERVAL)

    @precision()
    def write(self, now: Progress, record: Record) -> None:
        """Save `record`, with the progress to resume from. A failure only costs a warning."""
        snapshots = {now.steps: jax.tree.leaves(now)}
        if self._devices.processes > 1:
            # A kill between two processes' writes leaves the earlier state common to both.
            earlier = [one for one in self._written.items() if one[0] < now.steps]
            snapshots = dict(earlier[-1:]) | deepcopy(snapshots)
        section = {"identity": self._identity, "snapshots": snapshots}
        params = self._bound.export(self._bound.space.params(record.theta))
        try:
            write_fit(self._path, Saved(self._bound, record, params), checkpoint=section)
            self._written = snapshots
        except OSError as error:
            warn(f"The checkpoint {self._path} could not be written: {error}")

    def _read(self) -> Snapshots:
        if not (section := container.read(self._path).get("checkpoint")):
            raise self._refusal("is a saved fit, not a checkpoint")
        if changed := difference(self._identity, section["identity"]):
            kind = DataError if changed.endswith("data") else ModelError
            raise self._refusal(f"is a checkpoint made with {changed}", kind)
        if (steps := max(section["snapshots"])) > (self._plan.max_steps or np.inf):
            raise self._refusal(f"is a checkpoint at step {steps}, which is past `max_steps`")
        return section["snapshots"]

    def _refusal(self, what: str, kind: type[ValueError] = ModelError) -> ValueError:
        return kind(
            f"{self._path} {what}, so it cannot be resumed, and was left as it is. Repeat the "
            "original call, delete the file, or choose another path."
        )
