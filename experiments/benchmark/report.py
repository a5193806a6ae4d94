"""The benchmark's numbers, as Markdown for people and as JSON for programs."""

import json
import math
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from typing import Any

from . import levels, tables, targets
from .problems import PROBLEMS
from .results import Run, select

_PAGE = """\
# Benchmark

Written by `python -m experiments.benchmark` on {machine}.

![Error against wall time](benchmark.png)

Each line is the median error over the tables of data, and each dot is the end of one fit.

## How the methods are timed

Every method gets the same tables, in a process of its own with no compilation cache. A **cold** fit
is timed from the launch of that process, imports included. A **warm** fit follows it, on a new
table of the same shape. Times and errors are medians over the tables. Stock NumPyro and
`Likelihood()` are slow, so each has only one cold fit.

CD is contrastive divergence, and "compiled CD" is the persistent CD in JAX. The rivals are tuned
for each problem, as their modules in `experiments/benchmark/methods/` describe. This library runs
at its default settings.

A fit reaches an error at the first time after which it stays at or below it. Fits are timed to one
of these:

- The **common error** is {margin} times the largest final error of the methods being compared, on
  the same table. All of them reach it, so it does not matter which was luckier there. Without the
  margin, the method that ends highest would arrive only at its last step.
- **Near best** is {near_best} times the lowest final error of any method on the same table. It is
  given for the wide problems, and a method may end without reaching it.
- The **exact minimiser** of the score-matching objective J is known for case a. We reach it when
  the total variation to it is {near_minimiser}, the dotted line in the picture. Stock NumPyro has
  the same objective, and is timed to its end, however far away that is.

A method that is stuck far from the truth makes the common error an easy one, so read each time
beside the final errors. "Starts there" counts the tables on which a method's first answer was
already good enough. Such a time says little about its search. The first answer of CD is its
starting point, and that of any other method comes after its first step or steps.

## Targets

Here the common error is that of the two methods in the row, and its median is in brackets. A rival
that ends short of near best is counted as reaching it when it ends, which favours the rival.

{targets}

{memory}

## Every method

Here the common error is that of all the methods that fitted the table. Peak memory is the largest
over the tables, and that of a warm fit includes the fits before it.

{problems}
"""


def markdown(runs: list[Run]) -> str:
    """The targets, then a table for each problem."""
    sections = [
        tables.of_problem(problem, own)
        for name, problem in PROBLEMS.items()
        if (own := select(runs, problem=name))
    ]
    return _PAGE.format(
        machine=machine(),
        margin=levels.MARGIN,
        near_best=levels.NEAR_BEST,
        near_minimiser=targets.NEAR_MINIMISER,
        targets=tables.of_targets(runs),
        memory=_memory(runs),
        problems="\n\n".join(sections),
    )


def as_json(runs: list[Run]) -> str:
    """The targets and every trace, one a line. Infinite times and errors are null."""

    def lines(items: Iterable[dict[str, Any]]) -> str:
        return "[\n" + ",\n".join(json.dumps(_plain(item)) for item in items) + "\n]"

    races, endings = targets.speed_targets(runs), targets.endings(runs)
    parts = {
        "machine": json.dumps(machine()),
        "targets": lines(one._asdict() | {"ratio": one.ratio, "met": one.met} for one in races),
        "endings": lines(one._asdict() | {"met": one.met} for one in endings),
        "runs": lines(run._asdict() for run in runs),
    }
    return "{" + ",\n".join(f'"{name}": {text}' for name, text in parts.items()) + "}\n"


def machine() -> str:
    """The hardware and the versions that the times depend on."""
    versions = [f"Python {platform.python_version()}"]
    for package in ("jax", "numpyro", "torch", "ebmkit"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} {platform.machine()} CPU cores, with {', '.join(versions)}"


def _memory(runs: list[Run]) -> str:
    peak = targets.peak_bytes(runs)
    if peak is None:
        return "Memory on case a was not measured."
    verdict = "under" if peak < targets.MEMORY_BYTES else "**over**"
    used, limit = tables.gibibytes(peak), f"{targets.MEMORY_BYTES / 2**30:g} GiB"
    return f"Our cold fit of case a peaks at {used}, {verdict} the limit of {limit}."


def _plain(value: Any) -> Any:
    if isinstance(value, levels.Arrival):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
