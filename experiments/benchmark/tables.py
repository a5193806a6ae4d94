"""The report's tables, in Markdown."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from . import targets
from .levels import Arrival, arrival, common, near_best, same_table
from .methods import METHODS
from .problems import OPTIMA, PHASES, PROBLEMS, Problem
from .results import Run, select


def of_targets(runs: list[Run]) -> str:
    header = "Problem", "Fit", "Against", "Timed to", "Ours", "Rival", "We are", "At worst", "Met"
    rows = [
        *map(_target_row, targets.speed_targets(runs)),
        *map(_ending_row, targets.endings(runs)),
    ]
    titles = [problem.title for problem in PROBLEMS.values()]
    return _table(header, sorted(rows, key=lambda row: titles.index(row[0])))


def of_problem(problem: Problem, runs: list[Run]) -> str:
    """A heading, the common error and who sets it, and a row for each method, cold and warm."""
    header = ["Method", "Fit", "Tables", "To the common error", *["To near best"] * problem.wide]
    header += ["Ends", "Peak memory", "First error", "Final error"]
    header += [f"Final distance to the {OPTIMA[name]}" for name in runs[0].errors if name in OPTIMA]
    table = _table(header, _method_rows(problem, runs))
    return f"### {problem.title}\n\nError: {problem.error_label}. {_setter(runs)}\n\n{table}"


def gibibytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"


def _target_row(target: targets.Target) -> tuple[str, ...]:
    levels = [one.level for one in target.ours if one.level is not None]
    return (
        PROBLEMS[target.problem].title,
        target.phase,
        target.against,
        f"{target.goal} ({median(levels):.2g})" if levels else target.goal,
        _seconds(target.ours),
        _seconds(target.rival),
        _ratio(target.ratio),
        _ratio(target.wanted),
        _verdict(target.met),
    )


def _ending_row(ending: targets.Ending) -> tuple[str, ...]:
    ours = f"{median(ending.ends):.3g} s ({ending.converged} of {len(ending.ends)} converge)"
    title, met = PROBLEMS[ending.problem].title, _verdict(ending.met)
    return title, ending.phase, "", "end of the fit", ours, "", "", "ends by itself", met


def _setter(runs: list[Run]) -> str:
    """Which method most often ends highest, and how far above the lowest."""
    tables = {(run.seed, run.phase): same_table(run, runs) for run in runs}.values()
    levels = [common([run.final() for run in table]) for table in tables]
    highest = Counter(max(table, key=Run.final).method for table in tables)
    method, count = highest.most_common(1)[0]
    excess = median(
        run.final() / min(map(Run.final, same_table(run, runs)))
        for run in select(runs, method=method)
    )
    return (
        f"The common error lies between {min(levels):.3g} and {max(levels):.3g}. "
        f"On {count} of {len(tables)} tables it is set by “{METHODS[method].label}”, "
        f"whose final error is typically {excess:.2f} times the lowest."
    )


def _method_rows(problem: Problem, runs: list[Run]) -> Iterator[tuple[str, ...]]:
    rules = (common, near_best) if problem.wide else (common,)
    for phase in PHASES:
        for name, method in METHODS.items():
            if own := select(runs, method=name, phase=phase):
                yield (
                    method.label,
                    phase,
                    str(len(own)),
                    *(_seconds([arrival(run, runs, rule) for run in own]) for rule in rules),
                    _ends(own),
                    gibibytes(max(run.peak_bytes for run in own)),
                    f"{median(run.errors['error'][0] for run in own):.4f}",
                    *(f"{median(run.final(m) for run in own):.4f}" for m in own[0].errors),
                )


def _seconds(arrivals: list[Arrival]) -> str:
    """The median, with how many fits arrive if only some do, and how many start at the level."""
    times, count = [one.time for one in arrivals], len(arrivals)
    arrived, started = sum(map(math.isfinite, times)), sum(one.starts_there for one in arrivals)
    return _noted(
        f"{median(times):.3g} s" if math.isfinite(median(times)) else "not reached",
        {
            f"gets there on {arrived} of {count}": 0 < arrived < count,
            f"starts there on {started} of {count}": started > 0,
        },
    )


def _ends(runs: list[Run]) -> str:
    stopped, unconverged = sum(r.stopped for r in runs), sum(r.unconverged for r in runs)
    notes = {f"{stopped} cut short": stopped > 0, f"{unconverged} unconverged": unconverged > 0}
    return _noted(f"{median(run.end for run in runs):.3g} s", notes)


def _noted(text: str, notes: dict[str, bool]) -> str:
    shown = ", ".join(note for note, applies in notes.items() if applies)
    return f"{text} ({shown})" if shown else text


def _ratio(ratio: float) -> str:
    """The rival's time over ours, in words."""
    if ratio in (0, math.inf):
        return "only ours arrives" if ratio else "ours does not arrive"
    if ratio == 1:
        return "as soon"
    return f"{ratio:.3g}× sooner" if ratio > 1 else f"{1 / ratio:.3g}× later"


def _verdict(met: bool) -> str:
    return "yes" if met else "**no**"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
