"""Kinks and jumps of the log joint, which automatic differentiation does not see.

The traced code names suspects. Bisection along random lines then finds places at which an
operation changes from one smooth piece to another, and the numbers on the two sides decide.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import Dependence, along_line, dependence
from sm_latent._jax import Graph, stage
from sm_latent._numbers import precision
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.frontends.tracing import any_point, site_terms
from sm_latent.inference._shared import ROUNDING
from sm_latent.inference.findings.sites import any_states
from sm_latent.model import Params
from sm_latent.objectives import Implicit, Objective

_LINES = 3 * 64
# A third of them each run between two rows, from a row to far beyond the data, and in u.
_BETWEEN, _BEYOND, _IN_U = np.arange(_LINES)[:, None] * 3 // _LINES == np.arange(3)[:, None, None]
_BISECTIONS = 44  # They find a place to well within `_NEAR`.
_JITTER = 0.05  # A cut is up to this far from the middle, so that it is never on a round number.
_INSIDE = 0.999  # A line goes at most this share of the way to a boundary.
# Distances from a place, as shares of its line. A gap is real if it is as wide at the first
# as at the second, where that of a smooth function is a thousand times wider.
_NEAR, _FAR = 1e-10, 1e-7
_LEAST_GAP = 1e-4  # In log density, or in its derivative along a line.
_NEGLIGIBLE = 10.0  # A place this far below the log density at its line's ends is never visited.


class _Lines(NamedTuple):
    """Stacked points of the model, and steps in x and u that lead to the lines' other ends."""

    params: Params
    c: np.ndarray
    h: np.ndarray
    x: np.ndarray
    u: np.ndarray
    dx: np.ndarray
    du: np.ndarray


def kinks(bound: BoundModel) -> Iterator[Finding]:
    """The kinks and jumps that make Hyvärinen's objective wrong."""
    return discontinuities(bound, Implicit())


def discontinuities(bound: BoundModel, objective: Objective) -> Iterator[Finding]:
    """The kinks and jumps that make `objective` wrong."""
    kinked, jumping_in_x, jumping_in_z = _broken_sites(bound, objective)
    if kinked and objective._needs_curvature:
        yield Finding(
            "kinks",
            f"The model has a kink in x (abs, relu, max or the like) in {kinked}. Its "
            "curvature is invisible to automatic differentiation, so this objective is wrong. Use "
            "Denoising, or a smooth function such as softplus.",
        )
    if jumping_in_x:
        yield Finding(
            "jumps",
            f"The log joint jumps in x (where, sign, floor or the like) in {jumping_in_x}. A score "
            "does not see a jump, so the estimates are wrong. Replace the step by a sigmoid, or "
            "declare a fixed boundary with `support=`.",
        )
    elif jumping_in_z:
        yield Finding(
            "jumps",
            f"The log joint jumps in a latent, in {jumping_in_z}, at a place that "
            "depends on a parameter or on x. No gradient sees that place move, so the estimates "
            "are wrong. Replace the step by a sigmoid or by a discrete latent, or shift the latent "
            "so that the step stays at zero.",
        )


def _broken_sites(bound: BoundModel, objective: Objective) -> list[list[str]]:
    """The names of those with a kink in x, with a jump in x, and with a moving jump in a latent."""
    terms = site_terms(bound.flattened)
    levels = dependence(terms, *any_point(bound.flattened, bound.columns.centre), on=(0, 1))
    names = [name for name, level in levels.items() if level >= Dependence.KINKED]
    if not names or (bound.columns.discrete.all() and not bound.flattened.continuous):
        return [[], [], []]
    bound.joint()  # It refuses a model that has no forward derivatives.

    def suspects(t: Array, line: _Lines) -> Array:
        x, u = line.x + t * line.dx, line.u + t * line.du
        found = terms(x, u, line.h, line.c, line.params)
        return jnp.stack([found[name] for name in names]).astype(t.dtype)

    lines, others = _draw_lines(bound)
    with precision(), np.errstate(all="ignore"):
        graph, _ = Graph.trace(suspects, np.zeros(()), jax.tree.map(lambda one: one[0], lines))
        probe = jax.vmap(lambda line, t: along_line(graph, t, line))
        program = stage(probe, lines, np.zeros(_LINES))
        masks = _classify(program.run_small, lines, others, objective)
    return [[names[i] for i in np.flatnonzero(mask.any(0))] for mask in masks]


def _draw_lines(bound: BoundModel) -> tuple[_Lines, _Lines]:
    """Random lines, and the same lines with other values of all that is fixed along them."""
    rng = np.random.default_rng(0)
    few, _, _, normal = bound.trials()
    chosen = np.arange(_LINES) % len(normal)
    first, second = rng.integers(len(bound.sample), size=(2, _LINES))
    x, end = bound.typical_rows(first), bound.typical_rows(second)
    c = bound.sample.covariates(first)

    # The starting values may know nothing of the data, and then their kinks lie far from the rows.
    columns, support = bound.columns, bound.columns.support
    size = 3 * np.maximum(np.abs(columns.centre) + columns.spread, 1)
    # A third of the lines reach that far, and the others are spread evenly in the logarithm.
    reach = columns.spread * (size / columns.spread) ** rng.uniform(0, 1.5, (_LINES, 1)).clip(max=1)
    far = x + reach * rng.normal(size=x.shape)
    far = far.clip(x + _INSIDE * (support.lower - x), x + _INSIDE * (support.upper - x))
    end_or_far = np.where(_BEYOND & support.linear, far, end)
    dx = (end_or_far - x) * (~_IN_U & ~columns.discrete)
    u, du = rng.normal(size=(2, _LINES, normal.shape[1]))
    du *= _IN_U * size.max() ** rng.uniform(size=(_LINES, 1)) * 2

    h = any_states(bound, rng, _LINES)
    lines = _Lines(jax.tree.map(lambda leaf: leaf[chosen], few), c, h, x, u, dx, du)
    return lines, lines._replace(
        params=jax.tree.map(lambda leaf: leaf[chosen - 1], few),
        h=np.where(_IN_U, h, np.roll(h, 1, axis=0)),
        x=np.where(_IN_U, end, x),
        u=np.where(_IN_U, u, np.roll(u, 1, axis=0)),
    )


def _classify(
    probe: Callable[..., Any], lines: _Lines, others: _Lines, objective: Objective
) -> list[np.ndarray]:
    """For each of the three kinds of break, a mask of lines × sites."""
    place, crossed = _bisect(lambda t: probe(lines, t)[2])

    def around(lines: _Lines) -> Iterator[np.ndarray]:
        sides = [probe(lines, place + step) for step in (-_NEAR, _NEAR, -_FAR, _FAR)]
        return map(np.stack, zip(*sides, strict=True))

    values, derivatives, _ = around(lines)
    other_values, _, other_labels = around(others)
    top = values.max(0)
    # Densities, not their logarithms, as one side may have none.
    jumps = _is_gap(np.exp(values - top), _LEAST_GAP + ROUNDING * np.abs(top))
    kinked = _is_gap(derivatives, _LEAST_GAP + ROUNDING * np.abs(derivatives).max(0))
    kinked &= ~jumps & np.isfinite(values).all(0)
    moves = (other_labels[0] == other_labels[1])[:, None]
    resized = np.abs(values[1] - values[0] - other_values[1] + other_values[0]) > _LEAST_GAP

    ends = np.fmax(*(probe(lines, np.full_like(place, t))[0] for t in (0, 1)))
    # A place away from the rows matters only if the fit can bring it to them.
    matters = crossed[:, None] & (_BETWEEN | (moves & (top > ends - _NEGLIGIBLE)))
    if not (objective._needs_curvature or objective._noisy):
        # Given the data's own score, the pieces on each side of a known jump are fitted rightly.
        jumps &= _IN_U | moves | resized
    return [matters & kinked & ~_IN_U, matters & jumps & ~_IN_U, matters & jumps & _IN_U]


def _bisect(label: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A random place in (0, 1) at which each line's label changes, and whether there is one."""
    rng = np.random.default_rng(0)
    low, high = np.zeros(_LINES), np.ones(_LINES)
    below, above = label(low), label(high)
    for _ in range(_BISECTIONS):
        middle = low + (high - low) * rng.uniform(0.5 - _JITTER, 0.5 + _JITTER, _LINES)
        found = label(middle)
        left, right = found != below, found != above
        down = np.where(left == right, rng.random(_LINES) < 0.5, left)
        low, below = np.where(down, low, middle), np.where(down, below, found)
        high, above = np.where(down, middle, high), np.where(down, found, above)
    return low, below != above


def _is_gap(sides: np.ndarray, least: np.ndarray) -> np.ndarray:
    """From values at ∓`_NEAR` and ∓`_FAR`, whether the two sides fail to meet."""
    near, far = np.abs(sides[1] - sides[0]), np.abs(sides[3] - sides[2])
    return (near > least) & (near > far / 2)
