"""The true support of a distribution, where NumPyro reports a wider or a misshapen one."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import reduce
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from sm_latent._types import Shape
from sm_latent.geometry.base import Ends
from sm_latent.geometry.support import bounds, elementwise, is_circular, is_infinite, is_real, read

_WRAPPERS = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution


class Unknown(constraints.ParameterFreeConstraint):
    """A support that cannot be told."""


def exact_support(fn: Distribution) -> Constraint:
    """Where `fn` has density, or `Unknown` if that cannot be told.

    It may be an interval with infinite ends, as the side on which it is open may not yet be known.
    """
    if isinstance(fn, _WRAPPERS):
        return exact_support(fn.base_dist)
    if isinstance(fn, dist.MixtureSameFamily) and not fn.event_shape:
        parts = exact_support(fn.component_distribution)
        if bounds(parts) and jax.tree.leaves(parts):
            lower, upper = (jnp.atleast_1d(end) for end in ends(parts))
            return constraints.interval(lower.min(-1), upper.max(-1))
    if isinstance(fn, dist.MixtureGeneral):
        return _union([exact_support(one) for one in fn.component_distributions]) or fn.support
    if type(fn).support is not dist.TransformedDistribution.support:
        return Unknown() if constraints.is_dependent(fn.support) else fn.support
    support = exact_support(fn.base_dist)
    for transform in fn.transforms:
        support = _image(support, transform)
    return support


def _union(parts: list[Constraint]) -> Constraint | None:
    """The least interval that holds them all, if they are intervals of one kind that differ."""
    discrete, spans = parts[0].is_discrete, [read(one)[1] for one in parts]
    if not any(map(jax.tree.leaves, parts)) and len(set(map(type, parts))) == 1:
        return None
    if None in spans or any(one.is_discrete != discrete or one.event_dim for one in parts):
        return None
    lowers, uppers = zip(*(spans if discrete else map(ends, parts)), strict=True)
    lower, upper = reduce(jnp.minimum, lowers), reduce(jnp.maximum, uppers)
    if not discrete:
        return constraints.interval(lower, upper)
    endless = any(map(is_infinite, uppers))
    return (
        constraints.integer_greater_than(lower)
        if endless
        else constraints.integer_interval(lower, upper)
    )


def _image(support: Constraint, transform: Transform) -> Constraint:
    if isinstance(transform, transforms.ComposeTransform):
        for part in transform.parts:
            support = _image(support, part)
        return support
    if isinstance(transform, transforms.IndependentTransform):
        return _image(support, transform.base_transform)
    if is_real(support):
        return transform.codomain
    domain = elementwise(transform.domain)
    is_affine = isinstance(transform, transforms.AffineTransform)
    if not is_affine and type(elementwise(support)) is type(domain) and not jax.tree.leaves(domain):
        return transform.codomain
    if bounds(support) and transform.domain.event_dim == transform.codomain.event_dim == 0:
        first, second = (_mapped(transform, end) for end in ends(support))
        return constraints.interval(jnp.minimum(first, second), jnp.maximum(first, second))
    if isinstance(transform, transforms.PermuteTransform | transforms.ReshapeTransform):
        return Unknown() if jax.tree.leaves(support) else elementwise(support)
    return Unknown() if is_real(domain) else transform.codomain


def _mapped(transform: Transform, end: ArrayLike) -> Array:
    """An end's image, with no derivative where either is infinite."""
    end = jnp.asarray(end, float)
    image = jax.lax.stop_gradient(transform(end))
    finite = jnp.isfinite(end) & jnp.isfinite(image)
    return jnp.where(finite, transform(jnp.where(finite, end, 0.5)), image)


def ends(support: Constraint) -> Ends:
    """The ends of an elementwise support, infinite where it has none."""
    lower, upper = bounds(support) or (None, None)
    return -np.inf if lower is None else lower, np.inf if upper is None else upper


def finite_sides(support: Constraint) -> tuple[bool, ...]:
    """Whether all entries of a concrete support are bounded below, and whether above."""
    return tuple(bool(np.isfinite(end).all()) for end in ends(support))


def with_sides(support: Constraint, sides: tuple[bool, ...]) -> Constraint:
    """`support` with only the ends that `sides` marks."""
    found = bounds(support)
    if found is None or is_circular(support) or tuple(end is not None for end in found) == sides:
        return support
    if not any(sides):
        return constraints.real
    return constraints.greater_than(found[0]) if sides[0] else constraints.less_than(found[1])


def closed(support: Constraint) -> Constraint:
    """A concrete support, without its infinite ends."""
    return with_sides(support, finite_sides(support))


def spread(support: Constraint, shape: Shape) -> Constraint:
    """An elementwise support with a bound for each entry, so that it can be stacked or sliced."""
    if not hasattr(base := elementwise(support), "lower_bound") and not bounds(base):
        return support
    return jax.tree.map(lambda end: jnp.broadcast_to(end, shape), base)


def feasible(support: Constraint, shape: Shape, level: Array | float) -> Array:
    """Some value in a support, which moves with `level`."""
    free = jnp.full(shape, level, float)
    if isinstance(support, Unknown) or is_real(support):
        return free
    if support.is_discrete:
        lowest = getattr(elementwise(support), "lower_bound", 0)
        highest = getattr(elementwise(support), "upper_bound", lowest + 1)
        return jnp.clip(lowest + jnp.ceil(free), lowest, highest).astype(int)
    if bounds(support):
        lower, upper = ends(support)
        lower = jnp.where(jnp.isfinite(lower), lower, jnp.minimum(upper, 1) - 2)
        upper = jnp.where(jnp.isfinite(upper), upper, lower + 2)
        return lower + (upper - lower) * jax.nn.sigmoid(free)
    try:
        transform = transforms.biject_to(support)
    except NotImplementedError:
        return free
    return transform(jnp.full(transform.inverse_shape(shape), level, float))


def as_observed(support: Constraint, value: ArrayLike) -> ArrayLike:
    """An observed value, as integers if it is one of finitely many and so may be an index."""
    finite = type(constraints.boolean) | constraints.integer_interval
    return jnp.asarray(value).astype(int) if isinstance(elementwise(support), finite) else value


def inside(support: Constraint, fn: Distribution, value: ArrayLike) -> Array | bool:
    """Which events of `fn` lie in its `support` or on its boundary. An angle may be on any turn."""
    base = elementwise(support)
    if isinstance(base, Unknown) or is_real(base) or is_circular(base):
        return True
    if bounds(base):
        lower, upper = ends(base)
        marked = (jnp.asarray(value) >= lower) & (jnp.asarray(value) <= upper)
    else:
        marked = jnp.asarray(base(value))
    return marked.all(tuple(range(base.event_dim - fn.event_dim, 0)))


def _log_probs_of_parts(fn: dist.MixtureGeneral, value: ArrayLike) -> Array:
    """No part sees a value outside its own support, where its gradient would be NaN."""

    def of_part(part: Distribution) -> Array:
        support = exact_support(part)
        if part.event_shape or (marked := inside(support, part, value)) is True:
            return part.log_prob(value)
        harmless = jax.lax.stop_gradient(feasible(support, part.batch_shape, 0.0))
        return jnp.where(marked, part.log_prob(jnp.where(marked, value, harmless)), -jnp.inf)

    parts = jnp.broadcast_arrays(*map(of_part, fn.component_distributions))
    return jax.nn.log_softmax(fn.mixing_distribution.logits) + jnp.stack(parts, -1)


@contextmanager
def masking() -> Iterator[None]:
    """Let every `log_prob` give -∞ outside the exact support, as those in a factor or a mixture.

    NumPyro does that as a part of validation. Its own test leaves out the boundary, takes a
    mixture's support from the first part, and hides that a function on all reals is smooth.
    """
    with (
        patch.object(Distribution, "_validate_sample", lambda f, x: inside(exact_support(f), f, x)),
        patch.object(Distribution, "validate_args", lambda *_, **__: None),
        patch.object(dist.MixtureGeneral, "component_log_probs", _log_probs_of_parts),
        numpyro.validation_enabled(True),
    ):
        yield


def log_density(site: dict[str, Any], support: Constraint | None) -> Array:
    """A site's, with -∞ outside the `support`. A latent's is None, as it cannot leave its own."""
    fn = base = site["fn"]
    while isinstance(base, _WRAPPERS):
        base = base.base_dist
    # Only these may hold parts that have narrower supports.
    mixed = hasattr(base, "mixing_distribution") or not type(base).__module__.startswith("numpyro.")
    with masking() if mixed else numpyro.validation_enabled(False):
        log_prob = fn.log_prob(site["value"])
    if support is None or (marked := inside(support, fn, site["value"])) is True:
        return log_prob
    return jnp.where(marked | ~jnp.asarray(mask_of(fn)), log_prob, -jnp.inf)


def without_infinite_cuts(fn: Distribution) -> Distribution:
    """`fn` without a truncation at infinity, which would make its gradient NaN."""
    if isinstance(fn, dist.TwoSidedTruncatedDistribution):
        low, high = (None if is_infinite(end) else end for end in ends(fn.support))
        if low is None or high is None:
            return dist.TruncatedDistribution(fn.base_dist, low, high).expand(fn.batch_shape)
    elif isinstance(fn, (*_WRAPPERS, dist.TransformedDistribution)):
        base = without_infinite_cuts(fn.base_dist)
        if base is not fn.base_dist:
            fn = copy(fn)
            fn.base_dist = base
    return fn


def mask_of(fn: Distribution) -> Any:
    """Which of the batch of `fn` counts, under the masks that handlers have put on it."""
    if isinstance(fn, dist.MaskedDistribution):
        return fn._mask & mask_of(fn.base_dist)
    return mask_of(fn.base_dist) if isinstance(fn, dist.ExpandedDistribution) else True
