"""`prior=` as plain data: the name of each of NumPyro's classes, and the arguments that make it."""

import inspect
from contextlib import suppress
from typing import Any

from numpyro import distributions
from numpyro.distributions import constraints, transforms

from sm_latent.errors import ModelError
from sm_latent.fitting.storage.codec import is_plain
from sm_latent.frontends.priors import Laws

# Only these are ever built from a file.
_KINDS = distributions.Distribution, constraints.Constraint, transforms.Transform
_CLASSES = {
    one.__name__: one
    for module in (distributions, constraints, transforms)
    for one in vars(module).values()
    if isinstance(one, type) and issubclass(one, _KINDS)
}
_FIELDS = {"base_distribution": "base_dist", "mask": "_mask"}  # Arguments kept under other names.
# Those that are not saved. A matrix is saved as its `scale_tril`.
_REPEATS = {"validate_args", "covariance_matrix", "precision_matrix", "scale_matrix", "rate_matrix"}


def describe_priors(given: Laws) -> dict[str, Any]:
    """None stands for a distribution that holds code."""
    found = dict.fromkeys(given)
    for name, law in given.items():
        with suppress(TypeError, AttributeError):
            found[name] = _describe(law)
    return found


def restore_priors(saved: dict[str, Any] | None, given: Laws | None) -> Laws | None:
    """With those that are `given` to `load` in place of the ones that could not be saved."""
    unsaved, given = [name for name, one in (saved or {}).items() if one is None], given or {}
    if set(unsaved) != set(given):
        raise ModelError(
            f"`prior` must have just the priors that are code and were not saved: {unsaved}."
        )
    return saved and {name: _restore(one) for name, one in saved.items()} | dict(given)


def _describe(value: Any) -> Any:
    if is_plain(value):
        return value
    if isinstance(value, list):
        return list(map(_describe, value))
    if _CLASSES.get(name := type(value).__name__) is not type(value):
        raise TypeError(name)
    keys = inspect.signature(type(value)).parameters.keys() - _REPEATS
    return {name: {key: _describe(getattr(value, _FIELDS.get(key, key))) for key in keys}}


def _restore(saved: Any) -> Any:
    if isinstance(saved, list):
        return list(map(_restore, saved))
    if not isinstance(saved, dict):
        return saved
    ((name, arguments),) = saved.items()
    return _CLASSES[name](**{key: _restore(one) for key, one in arguments.items()})
