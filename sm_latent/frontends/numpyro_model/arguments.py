"""Which argument of a NumPyro function gets x, and which get the covariates."""

import inspect
from collections.abc import Callable

from jax import Array

from sm_latent.data import Covariates
from sm_latent.errors import ModelError


def with_covariates(model: Callable, given: Covariates) -> tuple[Callable, str | None]:
    """`model` as a function of x, a flat c and a group's code, and any keyword that x goes by.

    If the covariates come by keyword, x goes in the first argument that they leave free.
    """
    try:
        signature = inspect.signature(model)
    except (TypeError, ValueError):  # Not every callable has one.
        signature = inspect.signature(lambda *args, **kwargs: None)
    x_name, offer = None, "only x (to pass covariates, name their columns in `given=`)"
    if names := [one.name for one in given.arguments if one.name is not None]:
        offer = f"the covariates {names} by keyword, and x in its first other argument"
        free = next((one for one in signature.parameters.values() if one.name not in names), None)
        if free and free.kind in (free.POSITIONAL_OR_KEYWORD, free.KEYWORD_ONLY):
            x_name = free.name
    elif given:
        offer = "x and then one vector of covariates (to pass them by name, make `given` a dict)"

    def call(x: Array, c: Array, code: Array | int | None = None) -> object:
        more, named = given.unpack(c, code)
        args, named = ((), named | {x_name: x}) if x_name else ((x, *more), named)
        try:
            signature.bind(*args, **named)
        except TypeError as error:
            raise ModelError(
                f"The model takes {signature}, and was to get {offer}: {error}."
            ) from None
        return model(*args, **named)

    return call, x_name
