"""`prior=`, joined to any priors that a model has of its own.

The search and the sampler then move the parameters as users see them, within the priors' supports.
So a family's own coordinates need no Jacobian.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from sm_latent._analysis import dependence
from sm_latent._jax import evaluate
from sm_latent._numbers import upper_triangle
from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model import supports
from sm_latent.geometry.support import bounds, elementwise, is_circular, is_real
from sm_latent.model import Description, Params
from sm_latent.model.description import Prior
from sm_latent.model.parameters import in_double

Laws = Mapping[str, Distribution]


def with_priors(description: Description, given: Laws | None) -> Description:
    """With its `prior`, if it has any, and with a start that lies in all their supports."""
    sites, mirrored = description.prior_sites, description.mirrored
    if given is None and not sites:
        return description
    given, start = {} if given is None else given, description.export(description.params)
    if not (isinstance(given, Mapping) and set(given) <= set(start)):
        found = list(given) if isinstance(given, Mapping) else given
        raise ModelError(f"`prior` must be a dict with keys among {list(start)}, not {found!r}.")
    if sites:
        _check_sites(sites, start, given)

    limits = {**description.constraints, **description.shown}
    for name, law in given.items():
        _check_law(name, law, start[name], name in mirrored)
        limits[name] = _within(name, limits.get(name, constraints.real), law)
    # `CircularReparam` leaves a real site, of which the model uses only the angle.
    angles = [
        name for name, one in limits.items() if is_circular(one) or name.endswith("_unwrapped")
    ]
    limits |= dict.fromkeys(angles, constraints.real)

    def stated(shown: Params) -> Params:
        return shown | {
            name: shown[name][np.triu_indices_from(shown[name], 1)] for name in mirrored
        }

    def shown(stated: Params) -> Params:
        uppers = {name: upper_triangle(stated[name], len(start[name])) for name in mirrored}
        turned = {name: (stated[name] + np.pi) % (2 * np.pi) - np.pi for name in angles}
        return stated | turned | {name: upper + upper.T for name, upper in uppers.items()}

    def log_density(stated: Params) -> Array:
        params = shown(stated)
        total = sum(sites(params).values() if sites else (), jnp.zeros(()))
        for name, law in given.items():
            support = supports.exact_support(law)
            if name in mirrored:  # Each pair counts once.
                law = law.mask(np.triu(np.ones_like(start[name], bool), 1))
            for leaf in jax.tree.leaves(params[name]):
                total += supports.log_density({"fn": law, "value": leaf}, support).sum()
        return total

    first, moved = stated(start), list[str]()
    for name in given:
        inside = jax.tree.map(partial(_inside, limits[name]), first[name])
        if not jax.tree.all(jax.tree.map(np.array_equal, inside, first[name])):
            first[name] = inside
            moved.append(name)
    # A prior that tells entries apart may favour a mirror image of the mode nearest to the start.
    centres = {
        name: _centre(law, first[name], limits[name])
        for name, law in given.items()
        if name not in mirrored
    }
    centres = {name: one for name, one in centres.items() if one is not None}
    centre = in_double(description.restore(shown(first | centres))) if centres else None
    return replace(
        description,
        params=in_double(description.restore(in_double(shown(first)))),
        constraints=limits,
        angles=angles,
        prior=Prior(given, log_density, moved, centre),
        coordinates=(
            lambda own: stated(description.export(own)),
            lambda stated: description.restore(shown(stated)),
        ),
        floors={},  # They hold up score matching's J, and would cut the posterior.
        restart=None,
    )


def _check_sites(sites: Callable[[Params], Params], start: Params, given: Laws) -> None:
    """Refuse a second prior, and one whose own parameters would be fitted with none."""
    sampled = evaluate(sites, start).keys() & start.keys()
    for name in sampled & given.keys():
        raise ModelError(f"Parameter {name!r} has a prior in the model, and another in `prior`.")
    bare = {name: start[name] for name in start.keys() - sampled - given.keys()}
    levels = dependence(lambda bare: sites(start | bare), bare, on=(0,))
    for name in filter(levels.get, sorted(sampled)):
        raise ModelError(
            f"Site {name!r} lies outside the plates of rows and groups, so all rows share it, and "
            "its distribution has a `param` with no prior. Give that one too. Or, for a random "
            "effect, give the site a plate and an index as in `u[subject]`, whose column is "
            "`groups=`. Only one column can be, so crossed or nested effects need priors."
        )


def _check_law(name: str, law: object, start: Params, mirrored: bool) -> None:
    if not isinstance(law, Distribution) or law.support.is_discrete:
        raise ModelError(
            f"The prior of {name!r} must be a continuous NumPyro distribution, not {law!r}. For a "
            "discrete parameter, fit each of its values and compare them."
        )
    for shape in map(np.shape, jax.tree.leaves(start)):
        sizes = zip(law.batch_shape[::-1], shape[::-1][law.event_dim :], strict=False)
        fits = law.event_shape[::-1] == shape[::-1][: law.event_dim] and len(law.shape()) <= len(
            shape
        )
        if not (fits and all(own in (1, size) for own, size in sizes)) or (
            mirrored and law.event_dim
        ):
            raise ModelError(
                f"The prior of {name!r} has the batch shape {law.batch_shape} and the event shape "
                f"{law.event_shape}, which do not fit the parameter's shape {shape}."
            )


def _within(name: str, own: Constraint, law: Distribution) -> Constraint:
    """The part of a parameter's own constraint that its prior's support leaves."""
    support = supports.exact_support(law)
    if is_real(own) or (is_real(support) and own.event_dim < 2):
        return supports.closed(support) if is_real(own) else own
    if bounds(own) and bounds(support) and not (is_circular(own) and is_circular(support)):
        lowers, uppers = zip(supports.ends(own), supports.ends(support), strict=True)
        return supports.closed(constraints.interval(np.maximum(*lowers), np.minimum(*uppers)))
    if (bounds(support) and own.event_dim == 1) or elementwise(own) == elementwise(support):
        return own
    raise ModelError(
        f"Parameter {name!r} has the constraint {own}, and its prior the support {support}. Use a "
        "prior with the same support, such as LKJ for a correlation matrix."
    )


def _centre(law: Distribution, start: np.ndarray, limit: Constraint) -> np.ndarray | None:
    """A prior's mean, if it has one that differs between the entries of an array."""
    with suppress(NotImplementedError):
        if isinstance(start, np.ndarray) and np.ptp(mean := np.asarray(law.mean, float)) > 0:
            return _inside(limit, mean + 0 * start) if bounds(limit) else None
    return None


def _inside(limit: Constraint, value: np.ndarray) -> np.ndarray:
    """`value`, with some point of the constraint in place of whatever is not strictly inside."""
    lower, upper = supports.ends(limit)
    inside = (lower < value) & (value < upper) if bounds(limit) else np.all(limit(value))
    return np.where(inside, value, supports.feasible(limit, value.shape, 0.0))
