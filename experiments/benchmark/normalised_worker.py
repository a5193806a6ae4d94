"""The timed process of `normalised`: one way to fit one table, first cold and then warm."""

import importlib
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from . import normalised_baseline
from .normalised_models import MODELS

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
WARM_CALLS, WARM_SECONDS = 9, 3  # The warm time is the median of as many calls as both allow.

Outcome = dict[str, Any]


def _baseline(name: str) -> Callable[[], Outcome]:
    jax.config.update("jax_enable_x64", True)
    one = MODELS[name]
    table = one.table()
    return lambda: normalised_baseline.maximise(one.given_latent, one.start, table)._asdict()


def _with_errors(sml: ModuleType, name: str) -> Callable[[], Outcome]:
    one = MODELS[name]
    table = (one.long or one.table)()

    def call() -> Outcome:
        fit = sml.fit(one.model, table, progress=False, **one.options)
        errors = fit.standard_errors
        return {"params": fit.params, "standard_errors": errors, "converged": fit.converged}

    return call


def _case_a(sml: ModuleType, method: str) -> Callable[[], Outcome]:
    """The fit alone, of the table and by the models that the main benchmark has."""
    from .methods.likelihood import model
    from .problems import PROBLEMS

    table = PROBLEMS["a"].data(0, "warm")
    options = {"objective": sml.Likelihood()} if method == "likelihood" else {}
    if method == "family":
        model = sml.families.RectifiedGaussian(2, mean=False, noise="shared")
    return lambda: {"converged": sml.fit(model, table, progress=False, **options).converged}


def _prepare(name: str, method: str, checkout: str) -> Callable[[], Outcome]:
    """The call to time, once everything is imported and the table is read."""
    if method == "baseline":
        return _baseline(name)
    sys.path.insert(0, checkout)
    sml = importlib.import_module("sm_latent")
    if Path(sml.__file__).parents[1] != Path(checkout):
        raise ImportError(f"sm_latent came from {sml.__file__}, and not from {checkout}.")
    return _case_a(sml, method) if name == "a" else _with_errors(sml, name)


def main(name: str, method: str, checkout: str, clock: str, out: str) -> None:
    """Write the results to `out` as they come, so that a time limit costs only the later ones."""
    call, now, seconds = _prepare(name, method, checkout), CLOCKS[clock], []
    while len(seconds) <= WARM_CALLS and sum(seconds[1:]) < WARM_SECONDS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            start = now()
            outcome = jax.block_until_ready(call())
            seconds.append(now() - start)
        outcome |= {"first": seconds[0], "warnings": [str(one.message) for one in caught]}
        if seconds[1:]:
            outcome["warm"] = statistics.median(seconds[1:])
        Path(out).write_text(json.dumps(outcome, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
