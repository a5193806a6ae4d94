"""Which argument of a NumPyro function gets x, and which get the covariates."""

import inspect
from collections.abc import Callable
from typing import Any

from jax import Array

from sm_latent.data import Covariates
from sm_latent.errors import ModelError


def with_covariates(model: Callable, given: Covariates) -> Callable[[Array, Array], Any]:
    """`model` as a function of x and a flat c. x goes in the first argument that c leaves free."""
    signature, x_name = _signature(model), x_keyword(model, given)

    def call(x: Array, c: Array) -> Any:
        more, named = given.unpack(c)
        args, named = ((), named | {x_name: x}) if x_name else ((x, *more), named)
        try:
            signature.bind(*args, **named)
        except TypeError as error:
            raise ModelError(
                f"The model takes {signature}, and was to get {_offer(given)}: {error}."
            ) from None
        return model(*args, **named)

    return call


def x_keyword(model: Callable, given: Covariates) -> str | None:
    """The name of the argument for x, if the covariates come by keyword and x can too."""
    names = _keywords(given)
    free = [one for name, one in _signature(model).parameters.items() if name not in names]
    if names and free and free[0].kind in (free[0].POSITIONAL_OR_KEYWORD, free[0].KEYWORD_ONLY):
        return free[0].name
    return None


def _keywords(given: Covariates) -> list[str]:
    return [one.name for one in given.arguments if one.name is not None]


def _signature(model: Callable) -> inspect.Signature:
    try:
        return inspect.signature(model)
    except (TypeError, ValueError):  # Not every callable has one.
        return inspect.signature(lambda *args, **kwargs: None)


def _offer(given: Covariates) -> str:
    if names := _keywords(given):
        return f"the covariates {names} by keyword, and x in its first other argument"
    if given:
        return "x and then one vector of covariates (to pass them by name, make `given` a dict)"
    return "only x (to pass covariates, name their columns in `given=`)"
