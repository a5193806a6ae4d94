"""Standard errors of the parameters as the user wrote them, and the reasons for having none."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import stage
from sm_latent._numbers import random_key
from sm_latent.errors import Finding, ModelError
from sm_latent.estimating import Sweep
from sm_latent.frontends import BoundModel
from sm_latent.inference.replicates import Replicates
from sm_latent.inference.sandwich import sandwich
from sm_latent.model import Space
from sm_latent.model.parameters import entry_names
from sm_latent.objectives import Denoising, Objective, ParzenExplicit
from sm_latent.posterior import Engine

PARAMETER_LIMIT = 500
_GRADIENT_CELLS = 10_000_000  # Rows × parameters. A larger table is thinned.
_ROUGH, _USELESS = 0.1, 0.3  # Relative Monte Carlo errors of a standard error.

FIXED = "fixed by its constraint"
_EXPLANATIONS = {
    "L1 penalty": "an L1 penalty shrinks and selects them. The other errors take the zeros as "
    "known. For intervals, fit the chosen model again without the penalty, on new rows.",
    "at its edge": "the optimum is at the edge of a constraint. The other errors take that edge "
    "as known. A simpler model may fit as well.",
    "too few rows": "there are no more rows than free parameters.",
    "not finite": "the objective's derivatives are not finite at the estimate.",
    "not identified": "they can change without changing the density, so the data do not identify "
    "them. Remove the redundancy, for example by fixing a scale or a rotation.",
    "no clear curvature": "the objective does not curve upwards there by more than noise and "
    "rounding. They are barely identified, or this is no minimum. Try more rows, "
    'transform="standardize", float64 or `restarts=`.',
    "too noisy": "Monte Carlo noise swamps them. Fit with more `draws`, `projections` or noise.",
}


class Solution(NamedTuple):
    """An estimate θ, and what its errors depend on. The arrays run over the entries of θ."""

    theta: np.ndarray
    objective: Objective
    engine: Engine
    rows: int
    averaged: int
    at_edge: np.ndarray
    sparse: np.ndarray
    curvature: np.ndarray  # The Hessian of the penalty's smooth part.
    seed: int


class Uncertainty(NamedTuple):
    """For each entry of the user's parameters. NaN has its reason in `notes` and `findings`."""

    covariance: np.ndarray
    monte_carlo: np.ndarray
    notes: list[str]
    findings: list[Finding]

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))


def require_few_parameters(count: int) -> None:
    if count > PARAMETER_LIMIT:
        raise ModelError(
            f"Standard errors need a full Hessian, so they are limited to {PARAMETER_LIMIT} free "
            f"parameters, and this model has {count:,}. Refit on resampled rows to see how the "
            "quantities that matter vary."
        )


def uncertainty(bound: BoundModel, solution: Solution) -> Uncertainty:
    """The sandwich in θ, carried to the user's parameters by the delta method."""
    jacobian, fixed = _jacobian(bound, solution.theta)
    free = ~solution.at_edge & ~(solution.sparse & (solution.theta == 0))
    reasons = {
        "L1 penalty": jacobian[:, solution.sparse].any(1),
        "at its edge": jacobian[:, solution.at_edge].any(1),
        "too few rows": ~fixed & (solution.rows <= free.sum()),
    }
    size = len(jacobian)
    covariance, monte_carlo, error = np.zeros((size, size)), np.zeros(size), np.zeros(size)
    if (wanted := ~np.any([fixed, *reasons.values()], axis=0)).any():
        replicates = _replicates(bound, solution)
        found = sandwich(replicates, jacobian * wanted[:, None], free, solution.curvature)
        if found is None:
            reasons["not finite"] = wanted
        else:
            covariance, error = found.covariance, np.hypot(found.meat_error, found.bread_error)
            if not replicates.exact:
                monte_carlo = np.sqrt(found.visit_variance / max(solution.averaged, 1))
            reasons["not identified"], reasons["no clear curvature"] = found[-2:]
            reasons["too noisy"] = error > _USELESS

    names = np.array(entry_names(bound.export(bound.description.params)), object)
    notes, findings = np.where(fixed, FIXED, "").astype(object), []
    for note, marked in reasons.items():
        if (marked := marked & (notes == "")).any():
            notes[marked] = note
            message = f"No standard errors for {_some(names[marked])}: {_EXPLANATIONS[note]}"
            findings.append(Finding(note, message))
    known = np.where(fixed | (notes == ""), 1, np.nan)
    if (rough := (notes == "") & (error > _ROUGH)).any():
        notes[rough] = [f"standard error uncertain by {one:.0%}" for one in error[rough]]
        message = (
            f"Monte Carlo noise leaves the standard errors of {_some(names[rough])} uncertain by "
            f"up to {error[rough].max():.0%}. Fit with more `draws`, `projections` or noise."
        )
        findings.append(Finding("rough errors", message))
    covariance = covariance / solution.rows * known * known[:, None]
    return Uncertainty(covariance, monte_carlo * known, notes.tolist(), findings)


def _replicates(bound: BoundModel, solution: Solution) -> Replicates:
    table, objective, engine = bound.sample, solution.objective, solution.engine
    if len(table) > (most := _GRADIENT_CELLS // len(solution.theta)):
        table = table.take(np.sort(np.random.default_rng(0).choice(len(table), most, False)))
    if isinstance(objective, ParzenExplicit):
        # Each of its terms involves every row. Denoising has its optimum, and one row a term.
        objective = Denoising(objective.sigma)
    least = 8 if getattr(objective, "regularization", 0) else 4  # For an unbiased Hessian.
    engine = replace(engine, chains=max(engine.chains, least))
    sweep = Sweep.of(bound, table, objective, engine, solution.seed)
    return Replicates(sweep, solution.theta, random_key(solution.seed, 4))


def _jacobian(bound: BoundModel, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slopes in θ of the user's entries, and which of them never move."""
    with jax.enable_x64(True):
        constrain = Space.of(bound.description.params, bound.space.constraints).constrain

        def entries(theta: Array) -> tuple[Array, Array]:
            leaves = jax.tree.leaves(bound.description.export(constrain(theta)))
            flat = jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])
            return flat, flat

        program = stage(jax.jacfwd(entries, has_aux=True), theta)
        jacobian, _ = program.run(theta)
        slopes, values = program.run(np.random.default_rng(0).normal(0, 0.5, len(theta)))
    moves = ~(np.abs(slopes) <= 1e-14 * np.abs(values)[:, None])
    return np.where(moves | (np.abs(jacobian) > 1e-14), jacobian, 0), ~moves.any(1)


def _some(names: np.ndarray) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
