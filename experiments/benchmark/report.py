"""The benchmark's numbers, as Markdown for people and as JSON for programs."""

import json
import math
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from statistics import median
from typing import Any

from . import targets
from .methods import METHODS
from .problems import OPTIMA, PHASES, PROBLEMS
from .results import Run, select

NEAR_BEST = 1.25

_PAGE = """\
# Benchmark

Written by `python -m experiments.benchmark` on {machine}.

![Error against wall time](benchmark.png)

Each method runs in its own process with no compilation cache. A **cold** fit is timed from the
launch of that process, imports included; a **warm** fit follows it, on new data of the same shape.
The time to an error is the first time after which the error stays at or below it. Figures are
medians over seeds, and "never" counts as an infinite time. Each rival's module in
`experiments/benchmark/methods/` states how it was tuned.

## Targets

The ratio is the rival's time over ours. A rival's final error is taken on the same data as our
time to it. Stock NumPyro takes minutes, so it runs once, cold, on case a.

{targets}

{memory}

## Every method

"Near best" is the time to {near_best} times the lowest final error of any method on the same data.
Peak memory is the largest over seeds, and a warm figure includes the cold fit before it.

{problems}
"""


def markdown(runs: list[Run]) -> str:
    """The targets, then a table for each problem."""
    sections = [
        f"### {problem.title}\n\nError: {problem.error_label}.\n\n{_problem_table(own)}"
        for name, problem in PROBLEMS.items()
        if (own := select(runs, problem=name))
    ]
    return _PAGE.format(
        machine=machine(),
        targets=_target_table(runs),
        memory=_memory(runs),
        near_best=NEAR_BEST,
        problems="\n\n".join(sections),
    )


def as_json(runs: list[Run]) -> str:
    """The targets and every trace, one a line. Infinite times and errors are null."""
    ratios = [t._asdict() | {"ratio": t.ratio, "met": t.met} for t in targets.speed_targets(runs)]

    def lines(items: Iterable[dict[str, Any]]) -> str:
        return "[\n" + ",\n".join(json.dumps(_finite(item)) for item in items) + "\n]"

    traces = lines(run._asdict() for run in runs)
    return (
        f'{{"machine": {json.dumps(machine())},\n"targets": {lines(ratios)},\n"runs": {traces}}}\n'
    )


def machine() -> str:
    """The hardware and the versions that the times depend on."""
    versions = [f"Python {platform.python_version()}"]
    for package in ("jax", "numpyro", "torch", "ebmkit"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} {platform.machine()} CPU cores, with {', '.join(versions)}"


def _target_table(runs: list[Run]) -> str:
    rows = [
        (
            target.name,
            target.phase,
            _seconds(target.ours),
            _seconds(target.rival),
            "only ours arrives" if math.isinf(target.ratio) else f"{target.ratio:.3g}×",
            f"{target.wanted:g}×",
            "yes" if target.met else "**no**",
        )
        for target in targets.speed_targets(runs)
    ]
    return _table(("Target", "Fit", "Ours", "Rival", "Ratio", "Wanted", "Met"), rows)


def _memory(runs: list[Run]) -> str:
    peak = targets.peak_bytes(runs)
    if peak is None:
        return "Memory on case a was not measured."
    verdict = "under" if peak < targets.MEMORY_BYTES else "**over**"
    limit = f"{targets.MEMORY_BYTES / 2**30:g} GiB"
    return f"Our cold fit of case a peaks at {_gibibytes(peak)}, {verdict} the limit of {limit}."


def _problem_table(runs: list[Run]) -> str:
    header = ["Method", "Fit", "Seeds", "Near best", "Ends", "Peak memory", "Final error"]
    header += [f"Final distance to the {OPTIMA[name]}" for name in runs[0].errors if name in OPTIMA]
    return _table(header, _problem_rows(runs))


def _problem_rows(runs: list[Run]) -> Iterator[tuple[str, ...]]:
    def near_best(run: Run) -> float:
        best = min(other.final() for other in select(runs, seed=run.seed, phase=run.phase))
        return run.time_to(NEAR_BEST * best)

    for phase in PHASES:
        for name, method in METHODS.items():
            if own := select(runs, method=name, phase=phase):
                stopped = sum(run.stopped for run in own)
                yield (
                    method.label,
                    phase,
                    str(len(own)),
                    _seconds([near_best(run) for run in own]),
                    _seconds([run.end for run in own]) + f" ({stopped} cut short)" * (stopped > 0),
                    _gibibytes(max(run.peak_bytes for run in own)),
                    *(f"{median(run.final(m) for run in own):.4f}" for m in own[0].errors),
                )


def _seconds(times: list[float]) -> str:
    """The median, and how many seeds arrive if some do and some do not."""
    middle, arrived = median(times), sum(map(math.isfinite, times))
    text = f"{middle:.3g} s" if math.isfinite(middle) else "never"
    return f"{text} ({arrived} of {len(times)} arrive)" if 0 < arrived < len(times) else text


def _gibibytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
