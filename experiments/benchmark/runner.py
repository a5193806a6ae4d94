"""Launch each run in a new process, measure its errors afterwards, and keep the results."""

import functools
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from . import worker
from .measures import Measure
from .methods import METHODS, Params
from .problems import PHASES, Problem
from .results import Run

ROOT = Path(__file__).parents[2]
MOST_POINTS = 60

Table = tuple[int, str]  # A seed and a phase, which decide the data.


def processes(method: str, seeds: int) -> list[list[Table]]:
    """The tables that each process fits, in order."""
    if METHODS[method].one_process:
        return [[(0, "cold"), *((seed, "warm") for seed in range(seeds))]]
    phases = PHASES if METHODS[method].warm else PHASES[:1]
    return [[(seed, phase) for phase in phases] for seed in range(seeds)]


def run(
    problem: Problem, method: str, tables: list[Table], limit: float, script: str | None
) -> list[Run]:
    """One process's fits. Raises `CalledProcessError` if the process fails."""
    data = {table: problem.data(*table) for table in tables}
    runs = []
    for table, trace in _launch(worker.Job(method, problem.task, data, limit, script)).items():
        kept = _thin(len(trace.times))
        errors = {
            name: [_error(measure, trace.points[i]) for i in kept]
            for name, measure in _measures(problem, table).items()
        }
        times = [round(trace.times[i], 4) for i in kept]
        outcome = trace.stopped, trace.peak_bytes, trace.unconverged
        runs.append(Run(problem.task.name, method, *table, times, errors, *outcome))
    return runs


@functools.cache
def _measures(problem: Problem, table: Table) -> dict[str, Measure]:
    """Kept for the next method, since a table's exact optima take a search."""
    return problem.measures(problem.data(*table))


def _launch(job: worker.Job) -> dict[Table, worker.Trace]:
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    program = f"import sys, {worker.__name__} as worker; worker.main(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as folder:
        job_path, out_path = Path(folder, "job"), Path(folder, "out")
        job_path.write_bytes(pickle.dumps(job))
        command = [sys.executable, "-c", program, job_path, out_path, repr(time.monotonic())]
        subprocess.run(command, check=True, cwd=ROOT, env=environment)
        return pickle.loads(out_path.read_bytes())


def _thin(count: int) -> list[int]:
    """Which points to measure: of a long trace, some evenly spaced and some crowded early."""
    if count <= MOST_POINTS:
        return list(range(count))
    spaced = [spacing(1, count, MOST_POINTS // 2) for spacing in (np.linspace, np.geomspace)]
    return sorted({round(position) - 1 for position in np.concatenate(spaced)})


def _error(measure: Measure, params: Params) -> float:
    """The error, which is infinite for parameters that define no density."""
    try:
        with np.errstate(all="ignore"):
            error = measure(params)
    except np.linalg.LinAlgError:
        return np.inf
    return float(f"{error:.5g}") if np.isfinite(error) else np.inf


def save(cache: Path, runs: list[Run]) -> None:
    """Keep the fits, in place of any earlier ones of the same problem, method and seed."""
    cache.mkdir(parents=True, exist_ok=True)
    for one in runs:
        path = cache / f"{one.problem}.{one.method}.{one.seed}.{one.phase}.json"
        path.write_text(json.dumps(one._asdict()))


def forget(cache: Path, problem: str, method: str) -> None:
    """Drop a method's fits of a problem, so that old and new code are never mixed in a median."""
    for path in cache.glob(f"{problem}.{method}.*.json"):
        path.unlink()


def load(cache: Path) -> list[Run]:
    """Every fit in the cache."""
    return [Run(**json.loads(path.read_text())) for path in sorted(cache.glob("*.*.*.*.json"))]
