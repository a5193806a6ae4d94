"""Which argument of a NumPyro function gets x, and which get the covariates."""

import inspect
from collections.abc import Callable
from typing import Any

from jax import Array

from sm_latent.data import Covariates
from sm_latent.errors import ModelError


def with_covariates(model: Callable[..., Any], given: Covariates) -> Callable[[Array, Array], Any]:
    """`model` as a function of x and a flat c. x goes in the first argument that c leaves free."""
    names = [one.name for one in given.arguments if one.name is not None]
    try:
        signature = inspect.signature(model)
    except (TypeError, ValueError):  # Not every callable has one.
        signature = inspect.signature(lambda *args, **kwargs: None)
    free = [one for name, one in signature.parameters.items() if name not in names]
    by_name = (
        names and free and free[0].kind in (free[0].POSITIONAL_OR_KEYWORD, free[0].KEYWORD_ONLY)
    )

    def call(x: Array, c: Array) -> Any:
        more, named = given.unpack(c)
        args, named = ((), named | {free[0].name: x}) if by_name else ((x, *more), named)
        try:
            signature.bind(*args, **named)
        except TypeError as error:
            raise ModelError(
                f"The model takes {signature}, and was to get {_offer(given, names)}: {error}."
            ) from None
        return model(*args, **named)

    return call


def _offer(given: Covariates, names: list[str]) -> str:
    if names:
        return f"the covariates {names} by keyword, and x in its first other argument"
    if given:
        return "x and then one vector of covariates (to pass them by name, make `given` a dict)"
    return "only x (to pass covariates, name their columns in `given=`)"
