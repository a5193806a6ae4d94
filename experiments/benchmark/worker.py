"""The timed process: one method on one problem, cold and then warm.

It imports only NumPy and the method, since imports count towards the cold time.
"""

import importlib
import pickle
import resource
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .methods import Params, Record, Task, Unconverged

Fit = Callable[[Task, np.ndarray, int, Record], Params]


class Job(NamedTuple):
    """`data` has the rows for each seed and phase. Any `script` runs in the method's place."""

    method: str
    task: Task
    data: dict[tuple[int, str], np.ndarray]
    limit: float
    script: str | None = None


class Trace(NamedTuple):
    """A fit's answers, each with its time in seconds. `stopped` means that time ran out."""

    times: list[float]
    points: list[Params]
    stopped: bool
    peak_bytes: int
    unconverged: bool = False


class _OutOfTime(BaseException):
    """Not an `Exception`, so that it passes through a method's own handlers."""


def _timed(fit: Fit, job: Job, seed: int, phase: str, began: float) -> Trace:
    times, points = [], []

    def keep(params: Params) -> None:
        # Copy first: it waits for results that are still being computed.
        points.append({name: np.array(value, float) for name, value in params.items()})
        times.append(time.monotonic() - began)

    def record(params: Params) -> None:
        keep(params)
        if times[-1] > job.limit:
            raise _OutOfTime

    try:
        keep(answer := fit(job.task, job.data[seed, phase], seed, record))
    except _OutOfTime:
        return Trace(times, points, True, peak_bytes())
    return Trace(times, points, False, peak_bytes(), isinstance(answer, Unconverged))


def _run_script(script: str, task: Task, data: np.ndarray, seed: int, record: Record) -> Params:
    """Run `script DATA.npy OUT.npz`, which gives its final point and no trace."""
    with tempfile.TemporaryDirectory() as folder:
        sys.argv = [script, f"{folder}/data.npy", f"{folder}/out.npz"]
        np.save(sys.argv[1], data)
        runpy.run_path(script, run_name="__main__")
        with np.load(f"{folder}/out.npz") as params:
            return dict(params)


def peak_bytes() -> int:
    """This process's largest resident set. On Linux, `getrusage` would include the parent's."""
    if sys.platform == "linux":
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(job_path: str, out_path: str, launched: str) -> None:
    """`launched` is the parent's reading of the system-wide monotonic clock."""
    job: Job = pickle.loads(Path(job_path).read_bytes())
    if job.script:
        fit = partial(_run_script, job.script)
    else:
        fit = importlib.import_module(f"{__package__}.methods.{job.method}").fit
    traces = {}
    for seed, phase in job.data:
        began = float(launched) if phase == "cold" else time.monotonic()
        traces[seed, phase] = _timed(fit, job, seed, phase, began)
    Path(out_path).write_bytes(pickle.dumps(traces))
