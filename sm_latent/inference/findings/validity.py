"""What makes an objective wrong for a model, and what makes every objective wrong."""

from collections.abc import Iterator

import numpy as np

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.frontends.smoothness import Breaks
from sm_latent.model.breaks import Break
from sm_latent.objectives import Objective


def has_scores(bound: BoundModel, theta: np.ndarray | None = None) -> bool:
    """Whether Hyvärinen's objective is right for this model's continuous columns, also at θ."""
    in_x = bound.along("x")
    return not (
        bound.description.atomic or in_x.anywhere or (theta is not None and in_x.near(theta))
    )


def breaks_in_x(found: Breaks, objective: Objective) -> Iterator[Finding]:
    """Those that make `objective` wrong. Given the data's own score, none do."""
    kinked, jumping = ([n for n in found if found[n] == one] for one in (Break.KINK, Break.JUMP))
    if jumping and (objective._needs_curvature or objective._noisy):
        yield Finding(
            "jumps",
            f"The log joint jumps in x, in {jumping}: at a step, at the end of its density, or at "
            "the seam of a circle. A score does not see that, so the estimates are wrong. Use "
            "Likelihood().",
        )
    elif kinked and objective._needs_curvature:
        yield Finding(
            "kinks",
            f"The model has a kink in x, or a bend too sharp for the rows to show, in {kinked}. "
            "This objective misses its curvature, so the estimates are wrong. Use Likelihood().",
        )


def atoms(bound: BoundModel) -> Iterator[Finding]:
    if names := list(bound.description.atomic):
        yield Finding(
            "jumps",
            f"The sites {names} give some rows a chance and not a density. A score does not see "
            "that, so the estimates are wrong. Use Likelihood().",
        )


def jumps_in_parameters(found: Breaks) -> Iterator[Finding]:
    if names := [name for name in found if found[name] == Break.JUMP]:
        yield Finding(
            "jumps",
            f"The log joint jumps as a parameter changes, in {names}, as at a change point or at a "
            "bound that moves. No gradient sees that, so no objective can be minimised. Replace "
            "the step by a sigmoid that is wide enough to hold dozens of rows. Or fix its place, "
            "fit at several places, and `compare` the fits.",
        )
