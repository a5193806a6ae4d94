"""What a model declares, found by running it at its start and at a few other points."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from sm_latent._jax import evaluate, stage
from sm_latent._numbers import as_float
from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model import supports
from sm_latent.frontends.numpyro_model.run import Function, Run
from sm_latent.geometry.support import Support, is_real, read
from sm_latent.model import Latent, Params
from sm_latent.model.parameters import in_double

# How far the free parameters and latents are moved, to see what moves with them.
_MOVES = 0.4, -0.7, 1.5, -3.0, 6.0
_BY_MODEL = "a latent or a parameter"


@dataclass(frozen=True)
class Survey:
    """A model's starting parameters, and a `probe` row whose entries all differ, with its `c`."""

    model: Function
    params: Params
    constraints: dict[str, Any]
    probe: np.ndarray
    c: np.ndarray
    draws_keys: bool

    @classmethod
    def of(cls, model: Function, c: np.ndarray) -> "Survey":
        probe = as_float(np.linspace(0.1, 0.9, math.prod(model.shape)))
        runs: list[Run] = []

        def start(x: Array, c: Array) -> tuple[Params, dict[str, list[Any]]]:
            run = Run(model, None, _at_levels([0.0]), x[None], c[None])
            runs.append(run)
            return run.params, run.constraints

        params, declared = evaluate(start, probe, c)
        for name, (first, *others) in declared.items():
            if not all(_same(first, other) for other in others):
                raise ModelError(
                    f"Parameter {name!r} is declared with the constraints {[first, *others]}. "
                    "Declare it once, and use that value in both places."
                )
        names, draws_keys = list(runs[-1].params), runs[-1].drew_key
        own = {name: declared.get(name, [constraints.real])[0] for name in names}
        return cls(
            model,
            in_double({name: params[name] for name in names}),
            own,
            probe,
            as_float(c),
            draws_keys,
        )

    def run(self, x: Array, c: Array, levels: Any, move: Any, **options: Any) -> Run:
        """A run on some rows, each with a level for its latents, at parameters moved by `move`."""
        params = {
            name: jax.tree.map(
                lambda leaf, i=i, name=name: _moved(leaf, self.constraints[name], move, i), value
            )
            for i, (name, value) in enumerate(as_float(self.params).items())
        }
        return Run(self.model, params, _at_levels(levels), x, c, **options)


def read_sites(
    survey: Survey, rows: np.ndarray, covariates: np.ndarray, needs_support: bool
) -> tuple[dict[str, Latent], Support]:
    """The latents, and the columns' support, once no bound is seen to move that must be fixed.

    If it `needs_support` no more, only the discrete sites that plainly observe columns are read.
    """
    shapes: dict[str, tuple[int, ...]] = {}

    def inspect(x: Array, c: Array, move: Array) -> dict[str, dict[str, Any]]:
        run = survey.run(x[None], c[None], [move], move)
        shapes.update({name: latent.shape for name, latent in run.latents.items()})
        return {
            "value": {name: jnp.asarray(site["value"]) for name, site in run.observed.items()},
            "support": {name: run.supports[name] for name in run.observed},
            "latent": {name: latent.support for name, latent in run.latents.items()},
            "constraint": run.constraints,
            "loop": {name: (one, run.supports[name]) for name, one in run.assumed.items()},
        }

    probe, c = survey.probe, survey.c
    program = stage(inspect, probe, c, as_float(0.0))

    def at(x: Any = probe, c: Any = c, move: float = 0.0) -> dict[str, dict[str, Any]]:
        return program.run_small(*as_float((x, c, move))) | {"x": {"row": as_float(x)}}

    start, mirrored = at(), at(-probe)
    trials = {
        _BY_MODEL: [at(move=move) for move in _MOVES],
        "another column": [at(x) for x in (probe / 3, *np.where(np.isnan(rows), probe, rows))],
        "a covariate": [at(c=c) for c in covariates],
    }
    everywhere = [trial for group in trials.values() for trial in group]
    numbers = np.arange(1, len(probe) + 1)
    discrete = any(start["support"][name].is_discrete for name in start["value"])
    counted = [at(x) for x in (numbers, 2 * numbers, (numbers + 2) ** 2 % 101) if discrete]
    observing = [
        name
        for name, value in start["value"].items()
        if not all(
            _same(value, trial["value"][name])
            for trial in (mirrored, *trials["another column"], *counted)
        )
    ]
    for cause, group in trials.items():
        for trial in group:
            _check_fixed(start, trial, observing, cause)
    latents = {name: _latent(name, shape, start, everywhere) for name, shape in shapes.items()}
    whole = Support.of(constraints.real, probe.shape, "")
    for name in observing:
        if start["support"][name].is_discrete:
            _read_discrete(whole, name, counted, [start, *everywhere], needs_support)
        elif needs_support:
            _read_continuous(whole, name, start, [mirrored, *everywhere])
    return latents, whole


def _check_fixed(start: Any, trial: Any, observing: list[str], cause: str) -> None:
    for name in observing:
        support = start["support"][name]
        if support.is_discrete and cause != _BY_MODEL:
            continue  # As a binomial's number of trials may.
        if not _same(support, trial["support"][name]):
            raise ModelError(
                f"The support of the observed site {name!r} depends on {cause}. Score matching "
                "needs fixed bounds: use a distribution that has them, or put the distance to the "
                "bound in the table in place of the column."
            )
    for name, declared in start["constraint"].items():
        if not _same(declared, trial["constraint"][name]):
            raise ModelError(
                f"The constraint of parameter {name!r} depends on {cause}. Give it a fixed one, "
                "for instance by making the difference a positive parameter."
            )
    for name, support in start["latent"].items():
        if support.is_discrete and not _same(support, trial["latent"][name]):
            raise ModelError(
                f"The values that the discrete latent {name!r} may take depend on {cause}. Use a "
                "`Categorical` over all of them, with no weight on those that are ruled out."
            )
    for name, pair in trial["loop"].items():
        if not _same(*pair):
            raise ModelError(
                f"The support of latent {name!r} depends on a latent of the same `scan` or `cond`. "
                "Sample a step with fixed bounds, and compute the state from it."
            )


def _latent(name: str, shape: tuple[int, ...], start: Any, trials: list[Any]) -> Latent:
    support = start["latent"][name]
    sides = supports.finite_sides(support)
    others = [trial["latent"][name] for trial in trials]
    if sides is None or any(_is_open_elsewhere(support, other) for other in others):
        raise ModelError(
            f"Latent {name!r} is not always bounded on the same sides. Give each kind of entry a "
            "site of its own, and constrain any factor that scales it to be positive."
        )
    return Latent(shape, supports.with_sides(support, sides))


def _is_open_elsewhere(support: Any, other: Any) -> bool:
    """Whether a half-line has turned round. An end that only overflows does not count."""
    (low, high), (new_low, new_high) = supports.ends(support), supports.ends(other)
    flipped = np.isinf(low) & np.isfinite(new_low) | np.isinf(high) & np.isfinite(new_high)
    return bool(np.any(flipped & (new_low != new_high)))


def _read_continuous(whole: Support, name: str, start: Any, trials: list[Any]) -> None:
    """Narrow the columns that a site observes to its support."""
    probe, value, constraint = start["x"]["row"], start["value"][name], start["support"][name]
    if is_real(constraint):
        return
    if isinstance(constraint, supports.Unknown):
        raise ModelError(
            f"The support of site {name!r} cannot be told from its transforms. Use "
            "Model.from_numpyro(model, support=...)."
        )
    shape, part = _site_support(name, start)
    if part.real.all():
        return
    columns = np.searchsorted(probe, value).clip(max=len(probe) - 1)
    if any((one["x"]["row"][columns] != one["value"][name]).any() for one in (start, *trials)):
        raise _unreadable(name, constraint)
    whole.narrow(np.broadcast_to(columns, shape).ravel(), part, f"Site {name!r}")


def _read_discrete(
    whole: Support, name: str, counted: list[Any], trials: list[Any], required: bool
) -> None:
    """The same from rows of whole numbers, which survive `.astype(int)`. It may observe x - 1."""
    if not (required or read(trials[0]["support"][name])[1]):
        return
    shape, part = _site_support(name, trials[0], moving=trials)
    once, twice, _ = (np.broadcast_to(one["value"][name], shape).ravel() * 1.0 for one in counted)
    columns = np.nan_to_num(twice - once - 1).clip(0, len(whole.kind) - 1).astype(int)
    shift = once - columns - 1
    seen = (np.broadcast_to(one["value"][name], shape).ravel() for one in counted)
    rows = (one["x"]["row"][columns] + shift for one in counted)
    if all(map(np.array_equal, seen, rows)) and not (shift % 1).any():
        part = replace(part, lower=part.lower - shift, upper=part.upper - shift)
        whole.narrow(columns, part, f"Site {name!r}")
    elif required:
        raise _unreadable(name, trials[0]["support"][name])


def _site_support(name: str, start: Any, moving: Any = ()) -> tuple[tuple[int, ...], Support]:
    """A site's shape and support. A greatest count that differs among the `moving` is no end."""
    constraint = start["support"][name]
    ends = read(constraint)[1] or ()
    shape = np.broadcast_shapes(start["value"][name].shape, *map(np.shape, ends))
    if ends and not all(_same(constraint, one["support"][name]) for one in moving):
        others = [read(one["support"][name])[1] or ends for one in moving]
        if not all(_same(ends[0], lower) for lower, _ in others):
            raise ModelError(
                f"The least value of the observed site {name!r} differs between rows. Put the "
                "distance from it in the table in place of the column."
            )
        constraint = constraints.integer_greater_than(ends[0])
    return shape, Support.of(constraint, shape, f"The support of site {name!r}")


def _unreadable(name: str, constraint: Any) -> ModelError:
    return ModelError(
        f"Site {name!r} observes a function of x with the support {constraint}, so the support of "
        "x itself is unknown. Use Model.from_numpyro(model, support=...)."
    )


def _at_levels(levels: Any) -> Any:
    return lambda _, latent, row: supports.feasible(latent.support, latent.shape, levels[row])


def _moved(value: Any, constraint: Any, move: Any, phase: int) -> Array:
    """A parameter whose free entries have each moved by another fraction of `move`."""
    try:
        transform = biject_to(constraint)
    except NotImplementedError:
        return jnp.asarray(value)
    free = transform.inv(jnp.asarray(value))
    fractions = np.random.default_rng(phase).uniform(0.3, 1, free.shape)
    return jnp.where(move == 0, value, transform(free + move * as_float(fractions)))


def _same(first: Any, second: Any) -> bool:
    """Whether two trees are equal wherever neither is NaN."""
    flat: list[Any] = [jax.tree.flatten(tree) for tree in (first, second)]
    (ours, structure), (theirs, other) = flat
    return structure == other and all(
        np.all((a == b) | np.isnan(a) | np.isnan(b)) for a, b in zip(ours, theirs, strict=True)
    )
