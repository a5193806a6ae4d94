"""Models written as plain JAX functions."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array
from numpyro.distributions.constraints import Constraint

from sm_latent._types import Shape, Supports
from sm_latent.data import Covariates
from sm_latent.errors import ModelError
from sm_latent.model import Description, Latent, Params
from sm_latent.model.description import LatentValue
from sm_latent.model.parameters import in_double


def describe_log_joint(
    fn: Callable[..., Array],
    params: Params,
    shape: Shape,
    *,
    latents: Mapping[str, Latent] | None = None,
    constraints: Mapping[str, Constraint] | None = None,
    support: Supports = None,
    given: Covariates | None = None,
) -> Description:
    """The description of `fn(params, x, z)`, for rows of `shape`, with any covariates after z."""
    covariates = given or Covariates()
    declared, constraints = dict(latents or {}), dict(constraints or {})
    if not isinstance(params, Mapping):
        raise ModelError(
            f"`params` must be a dict of starting values, not {type(params).__name__}."
        )
    if unknown := [name for name in constraints if name not in params]:
        raise ModelError(f"`constraints` has {unknown}, but the parameters are {list(params)}.")
    if wrong := [name for name, one in declared.items() if not isinstance(one, Latent)]:
        raise ModelError(f"The latents {wrong} must each be a Latent(shape, support).")

    def terms(params: Params, x: Array, latent: LatentValue, c: Array) -> dict[str, Array]:
        z = {name: latent(name, one.support) for name, one in declared.items()}
        more, named = covariates.unpack(c)
        value = jnp.asarray(fn(params, x.reshape(shape), z, *more, **named))
        if value.size != 1:
            raise ModelError(f"The log joint must be one number a row, not of shape {value.shape}.")
        return {"log joint": value.reshape(())}

    return Description(terms, in_double(dict(params)), declared, constraints, support, covariates)
