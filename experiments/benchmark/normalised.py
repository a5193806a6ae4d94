"""Time the library on four normalised models, beside maximum likelihood written by hand.

Each way to fit a table has a process of its own, with no cache of compiled code. After its imports
it times a first fit with standard errors, and then the same again, warm. Case a is timed without
errors: by `Likelihood()`, by the default fit of the same NumPyro model, and by that of the family.

The distance is the largest gap between the library's estimate and the baseline's, in the baseline's
standard errors. It is near zero only where the library maximises the likelihood too.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from experiments._output import write_json

from . import normalised_worker
from .normalised_models import MODELS
from .normalised_worker import CLOCKS, Outcome
from .runner import ROOT

PROBLEMS = [*MODELS, "a"]
PHASES = "first", "warm"
# For each problem, the pairs whose times are divided. `against` is the library in another checkout.
RATIOS = {name: [("library", "baseline"), ("against", "library")] for name in MODELS} | {
    "a": [("likelihood", "default"), ("likelihood", "family")]
}


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.benchmark.normalised",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    add("--against", type=Path, help="also time the library in this checkout, on epil")
    add("--limit", type=float, default=300, help="seconds for each process (300)")
    add("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine (wall)")
    add("--out", type=Path, default=ROOT / "figures", help="where to write normalised.json")
    arguments = parser.parse_args(argv)
    if arguments.against and not (arguments.against / "sm_latent").is_dir():
        parser.error(f"--against: {arguments.against} holds no sm_latent")
    if not arguments.limit > 0:
        parser.error("--limit must be positive")
    return arguments


def _methods(problem: str, arguments: argparse.Namespace) -> dict[str, tuple[str, Path]]:
    """For each label, the worker's method and the checkout of the library."""
    if problem == "a":
        return {method: (method, ROOT) for method in ("family", "default", "likelihood")}
    methods = {"baseline": ("baseline", ROOT), "library": ("default", ROOT)}
    if problem == "epil" and arguments.against:
        methods["against"] = "default", arguments.against
    return methods


def _launch(problem: str, method: str, checkout: Path, arguments: argparse.Namespace) -> Outcome:
    """What the process had measured when it ended, failed or was stopped."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.json")
        job = problem, method, checkout.resolve(), arguments.clock, out
        command = [sys.executable, "-m", normalised_worker.__name__, *job]
        try:
            subprocess.run(command, check=True, cwd=ROOT, env=environment, timeout=arguments.limit)
            end = "finished"
        except subprocess.TimeoutExpired:
            end = "out of time"
        except subprocess.CalledProcessError:
            end = "failed"
        measured = json.loads(out.read_text()) if out.exists() else {}
    return dict.fromkeys(PHASES, math.nan) | measured | {"end": end}


def _distance(ours: Outcome, baseline: Outcome) -> float:
    gaps = [
        np.abs(np.subtract(ours["params"][name], value)) / baseline["standard_errors"][name]
        for name, value in baseline["params"].items()
    ]
    return float(np.hstack(gaps).max())


def measure(problem: str, arguments: argparse.Namespace) -> Outcome:
    fits = {
        label: _launch(problem, *method, arguments)
        for label, method in _methods(problem, arguments).items()
    }
    baseline = fits.get("baseline", {})
    for one in fits.values():
        if one is not baseline and "params" in one and "params" in baseline:
            one["distance"] = _distance(one, baseline)
    ratios = {
        f"{over} / {under}": {phase: fits[over][phase] / fits[under][phase] for phase in PHASES}
        for over, under in RATIOS[problem]
        if over in fits
    }
    return {"fits": fits, "ratios": ratios}


def _notes(fit: Outcome) -> Iterator[str]:
    if fit["end"] != "finished":
        yield fit["end"]
    if not fit.get("converged", True):
        yield "not converged"
    if fit.get("warnings"):
        yield "warned"
    if "log_likelihood" in fit:
        yield f"log-likelihood {fit['log_likelihood']:.2f}"
    if "distance" in fit:
        yield f"distance {fit['distance']:.2g}"


def _lines(problem: str, found: Outcome) -> Iterator[str]:
    for label, fit in found["fits"].items():
        times = "".join(f"{fit[phase]:10.4f} s" for phase in PHASES)
        yield f"{problem:8}{label:22}{times}   {', '.join(_notes(fit))}".rstrip()
    for label, ratio in found["ratios"].items():
        yield f"{problem:8}{label:22}" + "".join(f"{ratio[phase]:10.2f} ×" for phase in PHASES)


def main(argv: Sequence[str] | None = None) -> None:
    arguments, problems = _arguments(argv), {}
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(" " * 30 + "".join(f"{phase:>12}" for phase in PHASES))
    for problem in arguments.problems:
        problems[problem] = measure(problem, arguments)
        print(*_lines(problem, problems[problem]), sep="\n", flush=True)
    settings = {"clock": arguments.clock, "limit": arguments.limit}
    write_json(arguments.out / "normalised.json", settings | {"problems": problems})
    failed = [
        f"{label} on {problem}"
        for problem, found in problems.items()
        for label, fit in found["fits"].items()
        if fit["end"] == "failed"
    ]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
