"""The accuracy and time of `sample`, `log_prob`, `predict` and `impute`, against exact answers.

Each call is made on a new `Density` for each seed. The tables are the same for every seed.

    rms, worst   Over all seeds. For `log_prob` they are in nats. For draws and means they are
                 errors of moments, in standard errors of as many independent draws, so perfect
                 draws have an rms near 1. A case's moments move together, and with four seeds
                 anything from 0.5 to 1.5 is chance.
    /stated      The rms of the errors of `log_prob` over those that it states. Near 1 is honest.
    first, later CPU seconds to make the density and call it: with the first seed, which compiles
                 whatever no earlier call has, and the median of the others.
    warned       The seeds that gave a `FitWarning`. The JSON has the messages.
"""

import argparse
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import sm_latent as sml

from ._integral_cases import CASES
from ._integral_checks import Check, Errors
from ._output import FIGURES, write_json

LINE = "{:8} {:9} {:6} {:>8} {:>8} {:>8} {:>7} {:>7} {:>7}"
HEADER = LINE.format("case", "call", "of", "rms", "worst", "/stated", "first", "later", "warned")


def measure(density: Callable[[], sml.Density], check: Check, seeds: int) -> dict[str, Any]:
    seconds, errors, messages = [], [], {}
    for seed in range(seeds):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", sml.FitWarning)
            start = time.process_time()
            result = check.call(density(), seed)
            seconds.append(time.process_time() - start)
        errors.append(check.errors(result))
        if told := [str(one.message) for one in caught if one.category is sml.FitWarning]:
            messages[seed] = told
    return {
        "errors": {part: summarise([one[part] for one in errors]) for part in errors[0]},
        "first_seconds": seconds[0],
        "later_seconds": np.median(seconds[1:]) if seeds > 1 else np.nan,
        "warnings": messages,
    }


def summarise(seeds: list[Errors]) -> dict[str, Any]:
    """A NaN in any result makes the summary NaN."""
    actual = np.array([one.actual for one in seeds])
    summary = {"rms": rms(actual), "worst": np.abs(actual).max(), "rms_by_seed": rms(actual, 1)}
    if seeds[0].stated is None:
        return summary
    stated = np.array([one.stated for one in seeds])
    return summary | {"stated": rms(stated), "over_stated": rms(actual / stated)}


def rms(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt((values**2).mean(axis))


def lines(case: str, call: str, found: dict[str, Any]) -> list[str]:
    """A line for each part of the result. The first of them has the call's times."""
    seconds = (f"{found[name]:.2f}" for name in ("first_seconds", "later_seconds"))
    cost, table = [*seconds, len(found["warnings"]) or ""], []
    for part, one in found["errors"].items():
        sizes = (f"{one[n]:#.2g}" if n in one else "" for n in ("rms", "worst", "over_stated"))
        table.append(LINE.format(case, call, part, *sizes, *cost).rstrip())
        cost = [""] * len(cost)
    return table


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.integrals",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--seeds", type=int, default=4, help="how many (4)")
    add("--only", default=",".join(CASES), help=f"names with commas, of {', '.join(CASES)}")
    add("--out", type=Path, default=FIGURES / "integrals.json", help="figures/integrals.json")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    if unknown := [name for name in arguments.only.split(",") if name not in CASES]:
        parser.error(f"--only: there is no case {unknown[0]!r}. Choose among {', '.join(CASES)}")
    if not arguments.out.parent.is_dir():
        parser.error(f"--out: there is no directory {arguments.out.parent}")
    return arguments


def main() -> None:
    arguments, cases, failed = parse_arguments(), {}, []
    print(HEADER)
    for name in arguments.only.split(","):
        case, calls = CASES[name](np.random.default_rng(0)), cases.setdefault(name, {})
        for check in case.checks:
            try:
                calls[check.name] = measure(case.density, check, arguments.seeds)
            except Exception as error:  # One broken call should not cost the other measurements.
                traceback.print_exc()
                calls[check.name] = {"failed": repr(error)}
                failed.append(f"{check.name} on {name}")
            else:
                print(*lines(name, check.name, calls[check.name]), sep="\n", flush=True)
        write_json(arguments.out, {"seeds": arguments.seeds, "cases": cases})
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
