"""Time this library and its rivals, and write benchmark.png, benchmark.json and benchmark.md.

The rivals from ebmkit need the `benchmark` extra. To run one part again and redraw the whole:

    python -m experiments.benchmark --cache runs
    python -m experiments.benchmark --cache runs --methods ours --problems a b

A run of all problems and methods ends with `experiments.benchmark.normalised`, whose tables need
the `experiments` extra.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from . import figure, normalised, report, runner
from .methods import METHODS
from .problems import PROBLEMS, Problem


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.benchmark",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    add("--methods", nargs="*", choices=METHODS, default=list(METHODS), help="none: only redraw")
    add("--seeds", type=int, default=2, help="how many (2); stock NumPyro and 64x32 run on one")
    add("--limit", type=float, default=240, help="seconds for a fit (240); stock has none")
    add("--stock", type=Path, help="time `STOCK DATA.npy OUT.npz` as the stock NumPyro baseline")
    add("--cache", type=Path, help="keep runs here; those that are not run again are drawn too")
    add("--out", type=Path, default=runner.ROOT / "figures", help="where to write (figures/)")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    if arguments.stock and not arguments.stock.is_file():
        parser.error(f"--stock: {arguments.stock} is not a file")
    return arguments


def _installed(method: str) -> bool:
    missing = [package for package in METHODS[method].needs if find_spec(package) is None]
    if missing:
        print(f"Skipping {method}: it needs {' and '.join(missing)}, from the `benchmark` extra.")
    return not missing


def _measure(problem: Problem, method: str, arguments: argparse.Namespace, cache: Path) -> None:
    seeds, limit, script = min(arguments.seeds, problem.seeds or math.inf), arguments.limit, None
    if method == "stock":
        seeds, limit, script = 1, math.inf, arguments.stock and str(arguments.stock.resolve())
    runner.forget(cache, problem.task.name, method)
    runs = []
    for tables in runner.processes(method, seeds):
        fits = runner.run(problem, method, tables, limit, script)
        for fit in fits:
            name = f"{fit.problem}, {method}, seed {fit.seed}, {fit.phase}"
            print(f"{name}: {fit.end:.2f} s to {fit.final():.4f}", flush=True)
        runs += fits
    runner.save(cache, runs)


def main() -> None:
    arguments = _arguments()
    methods = [method for method in arguments.methods if _installed(method)]
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache or Path(scratch)
        for name in arguments.problems:
            for method in (m for m in methods if m in PROBLEMS[name].methods):
                try:
                    _measure(PROBLEMS[name], method, arguments, cache)
                except subprocess.CalledProcessError:
                    failed.append(f"{method} on {name}")
        runs = runner.load(cache)

    if runs:
        arguments.out.mkdir(parents=True, exist_ok=True)
        figure.draw(runs).savefig(arguments.out / "benchmark.png", dpi=130)
        (arguments.out / "benchmark.json").write_text(report.as_json(runs), encoding="utf-8")
        (arguments.out / "benchmark.md").write_text(report.markdown(runs), encoding="utf-8")
        print(f"Wrote benchmark.png, benchmark.json and benchmark.md in {arguments.out}.")
    if (arguments.problems, arguments.methods) == (list(PROBLEMS), list(METHODS)):
        normalised.main(["--out", str(arguments.out)])
    if failed:
        sys.exit(f"Failed, and left out of the results: {', '.join(failed)}.")
    if not runs:
        sys.exit("There is nothing to draw: no fit was run, and none is in the cache.")


if __name__ == "__main__":
    main()
