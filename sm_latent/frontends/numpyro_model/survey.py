"""What a model declares, found by running it at its start and at a few other points."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import biject_to

from sm_latent._jax import Program, stage
from sm_latent._numbers import Numbers, as_float
from sm_latent._types import Shape
from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model import supports
from sm_latent.frontends.numpyro_model.run import Function, RowLatent, Run
from sm_latent.geometry.support import Support, elementwise, read
from sm_latent.model import Latent, Params
from sm_latent.model.parameters import in_double

# What JAX, NumPyro or a model's own code raise when it gets arguments that it cannot take.
TRACING_ERRORS = TypeError, ValueError, IndexError, KeyError, AssertionError, AttributeError
# How far the free parameters and latents are moved, to see what moves with them. Each move is
# twice the last, and goes the other way.
_MOVES = 0.4 * (-2.0) ** np.arange(5)
_BY_MODEL = "a latent or a parameter"

# For each row, a number that says where in their supports its latents lie.
Levels = Sequence[Array | float] | Array


@functools.lru_cache(1)  # Several checks look at the same one, and then `Survey` runs it.
def first_run(model: Function, with_terms: bool = False) -> tuple[Run, Program]:
    """A traced run at the model's own start, of which only the names and shapes may be used.

    Its program takes x and c, and gives the parameters and the constraints that were declared.
    """
    runs = []

    def start(x: Array, c: Array) -> tuple:
        runs.append(run := Run(model, None, at_levels([0.0]), x[None], c[None]))
        if with_terms:
            run.terms()
        return run.params, run.constraints

    program = stage(start, np.zeros(math.prod(model.shape)), np.zeros(model.covariates))
    return runs[-1], program


@dataclass(frozen=True)
class Survey:
    """A model's starting parameters, and a `probe` row whose entries all differ, with its `c`."""

    model: Function
    params: Params
    constraints: dict[str, Constraint]
    probe: np.ndarray
    c: np.ndarray
    start: Run  # The `first_run`.

    @classmethod
    def of(cls, model: Function, c: np.ndarray) -> "Survey":
        probe = np.linspace(0.1, 0.9, math.prod(model.shape))
        probe, c = as_float((probe, c))
        run, start = first_run(model)
        values, declared = start.run_small(probe, c)
        params, own = {}, {}
        for name in run.params:  # In the model's order, where JAX has sorted the others.
            first, *others = declared.get(name, [constraints.real])
            if not all(_same(first, other) for other in others):
                raise ModelError(
                    f"Parameter {name!r} is declared with the constraints {[first, *others]}. "
                    "Declare it once, and use that value in both places."
                )
            params[name], own[name] = values[name], supports.closed(first)
        return cls(model, in_double(params), own, probe, c, run)

    def run(self, x: Array, c: Array, levels: Levels, move: Array | float, **options: Any) -> Run:
        """A run on some rows, each with a level for its latents, at parameters moved by `move`."""
        params = {
            name: jax.tree.map(functools.partial(_moved, self.constraints[name], move, i), value)
            for i, (name, value) in enumerate(as_float(self.params).items())
        }
        return Run(self.model, params, at_levels(levels), x, c, **options)


class _Trial(NamedTuple):
    """What a run on the row x shows, by the name of each site."""

    x: Any
    values: dict  # Of the observed sites.
    supports: dict  # Of the same.
    latents: dict  # Their supports.
    constraints: dict
    loops: dict  # For a latent in a loop, the support that was assumed and the true one.


def read_sites(
    survey: Survey, rows: np.ndarray, covariates: np.ndarray, needs_support: bool
) -> tuple[dict[str, Latent], Support]:
    """The latents, and the columns' support, once no bound is seen to move that must be fixed.

    The model is traced once, and run in trials that each change one thing from the start.
    If it `needs_support` no more, only the discrete sites that plainly observe columns are read.
    """
    shapes: dict[str, Shape] = {}

    def inspect(x: Array, c: Array, move: Array) -> _Trial:
        run = survey.run(x[None], c[None], [move], move)
        shapes.update({name: latent.shape for name, latent in run.latents.items()})
        return _Trial(
            x,
            {name: jnp.asarray(site["value"]) for name, site in run.observed.items()},
            {name: run.supports[name] for name in run.observed},
            {name: latent.support for name, latent in run.latents.items()},
            run.constraints,
            {name: (one, run.supports[name]) for name, one in run.assumed.items()},
        )

    probe = survey.probe
    program = stage(inspect, probe, survey.c, as_float(0.0))

    def at(x: np.ndarray = probe, c: np.ndarray = survey.c, move: float = 0.0) -> _Trial:
        return program.run_small(*as_float((x, c, move)))

    start, mirrored = at(), at(-probe)
    other_rows = [at(x) for x in (probe / 3, *np.where(np.isnan(rows), probe, rows))]
    changes = {
        _BY_MODEL: [at(move=move) for move in _MOVES],
        "another column": other_rows,
        "a covariate": [at(c=c) for c in covariates],
    }
    # Rows of whole numbers survive `.astype(int)`. The last is in no order.
    numbers = np.arange(1, len(probe) + 1)
    counted = [at(x) for x in (numbers, 2 * numbers, (numbers + 2) ** 2 % 101)]
    observing = [
        name
        for name, value in start.values.items()
        if not all(_same(value, one.values[name]) for one in (mirrored, *other_rows, *counted))
    ]
    trials = [start]
    for cause, group in changes.items():
        trials += group
        for trial in group:
            _check_fixed(start, trial, observing, cause)
    latents = {name: Latent(shape, _latent_support(name, trials)) for name, shape in shapes.items()}
    whole = Support.of(constraints.real, probe.shape, "")
    for name in observing:
        support = start.supports[name]
        if needs_support or (support.is_discrete and read(support)[1]):
            witnesses = counted if support.is_discrete else [*counted, mirrored, *trials]
            _narrow(whole, name, trials, witnesses, needs_support)
    return latents, whole


def _check_fixed(start: _Trial, trial: _Trial, observing: list[str], cause: str) -> None:
    for name in observing:
        support = start.supports[name]
        if support.is_discrete and cause != _BY_MODEL:
            continue  # As a binomial's number of trials may.
        if not _same(support, trial.supports[name]):
            raise ModelError(
                f"The support of the observed site {name!r} depends on {cause}. A column's "
                "bounds must be fixed: use a distribution that has them, or put the distance to "
                "the bound in the table in place of the column."
            )
    for name, declared in start.constraints.items():
        if not _same(declared, trial.constraints[name]):
            raise ModelError(
                f"The constraint of parameter {name!r} depends on {cause}. Give it, or its prior, "
                "fixed bounds, for instance by making the difference a positive parameter."
            )
    for name, support in start.latents.items():
        if support.is_discrete and not _same(support, trial.latents[name]):
            raise ModelError(
                f"The values that the discrete latent {name!r} may take depend on {cause}. Use a "
                "`Categorical` over all of them, with no weight on those that are ruled out."
            )
    for name, pair in trial.loops.items():
        if not _same(*pair):
            raise ModelError(
                f"The support of latent {name!r} depends on a latent of the same `scan` or `cond`. "
                "Sample a step with fixed bounds, and compute the state from it."
            )


def _latent_support(name: str, trials: list[_Trial]) -> Constraint:
    """That of the first trial, without its infinite ends."""
    support = trials[0].latents[name]
    sides = supports.finite_sides(support)

    def is_closed_elsewhere(trial: _Trial) -> bool:
        """Whether an entry is bounded on a side that is open. An end that overflows is not."""
        new_low, new_high = supports.ends(trial.latents[name])
        flipped = np.isfinite(new_low) & (not sides[0]) | np.isfinite(new_high) & (not sides[1])
        return bool(np.any(flipped & (new_low != new_high)))

    if any(map(is_closed_elsewhere, trials)):
        raise ModelError(
            f"Latent {name!r} is not always bounded on the same sides. Give each kind of entry a "
            "site of its own, and constrain any factor that scales it to be positive."
        )
    return supports.with_sides(support, sides)


def _narrow(
    whole: Support, name: str, trials: list[_Trial], witnesses: list[_Trial], required: bool
) -> None:
    """Narrow the columns that a site observes to its support.

    In the first two `witnesses`, x is (1, 2, …) and twice that. An entry that grows by k between
    them observes the kth column, if all the others agree. A discrete one may be shifted, as x - 1.
    """
    constraint = trials[0].supports[name]
    shape, part = _site_support(name, trials)
    if part.real.all():
        return
    seen = np.array([np.broadcast_to(one.values[name], shape).ravel() for one in witnesses], float)
    columns = np.nan_to_num(seen[1] - seen[0] - 1).clip(0, len(whole.kind) - 1).astype(int)
    shift = np.round(seen[0] - columns - 1) if constraint.is_discrete else 0
    if np.array_equal(seen - shift, [one.x[columns] for one in witnesses]):
        part = replace(part, lower=part.lower - shift, upper=part.upper - shift)
        whole.narrow(columns, part, f"Site {name!r}")
    elif required:
        raise ModelError(
            f"Site {name!r} observes a function of x with the support {constraint}, so the support "
            "of x itself is unknown. Use Model.from_numpyro(model, support=...). For an amount "
            "that may be zero, use HurdleDistribution."
        )


def _site_support(name: str, trials: list[_Trial]) -> tuple[Shape, Support]:
    """A site's shape and support. A greatest count that differs among the trials is no end."""
    constraint, *others = (trial.supports[name] for trial in trials)
    if isinstance(constraint, supports.Unknown):
        raise ModelError(
            f"The support of site {name!r} cannot be told from its transforms. Use "
            "Model.from_numpyro(model, support=...)."
        )
    ends = read(constraint)[1] or ()
    shape = np.broadcast_shapes(trials[0].values[name].shape, *map(np.shape, ends))
    if ends and not all(_same(constraint, other) for other in others):
        if not all(_same(ends[0], elementwise(other).lower_bound) for other in others):
            raise ModelError(
                f"The least value of the observed site {name!r} differs between rows. Put the "
                "distance from it in the table in place of the column."
            )
        constraint = constraints.integer_greater_than(ends[0])
    return shape, Support.of(constraint, shape, f"The support of site {name!r}")


def at_levels(levels: Levels) -> RowLatent:
    return lambda _, latent, row: supports.feasible(latent.support, latent.shape, levels[row])


def _moved(constraint: Constraint, move: Array | float, phase: int, value: Numbers) -> Array:
    """A parameter whose free entries have each moved by another fraction of `move`."""
    try:
        transform = biject_to(constraint)
    except NotImplementedError:
        return jnp.asarray(value)
    free = transform.inv(jnp.asarray(value))
    fractions = np.random.default_rng(phase).uniform(0.5, 1, free.shape)
    return jnp.where(move == 0, value, transform(free + move * as_float(fractions)))


def _same(first: object, second: object) -> bool:
    """Whether two trees are equal wherever neither is NaN."""
    flat: list = [jax.tree.flatten(tree) for tree in (first, second)]
    (ours, structure), (theirs, other) = flat
    return structure == other and all(
        np.all((a == b) | np.isnan(a) | np.isnan(b)) for a, b in zip(ours, theirs, strict=True)
    )
