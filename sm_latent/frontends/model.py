"""`Model`: an unnormalised joint, however it was written."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions.constraints import Constraint

from sm_latent._types import Supports
from sm_latent.data import Layout
from sm_latent.errors import ModelError
from sm_latent.frontends.functions import describe_log_joint
from sm_latent.frontends.numpyro_model import describe_numpyro
from sm_latent.model import Description, Latent, Params


class Model:
    """An unnormalised joint p̃(x, z) of one row x and its latents z.

    Make one with `from_numpyro`, `from_statistics` or `from_log_joint`. In each, `support` says
    where the columns live: one NumPyro constraint, a list with one for each column, or a dict
    from columns to constraints. A sphere or a simplex takes the whole row, or a tuple of columns
    as its key. Discrete columns reach the model as whole floats, and text as its codes.

    With `fit(..., given=...)` the joint is p̃(x, z | c). A list of covariates reaches the function
    as one more positional argument, a vector. A dict of them reaches it by keyword.
    """

    # What `fit` uses when it is given none. Families override these.
    _objective: Any = None
    _restarts: int = 1
    _provisional = False  # Whether the likelihood may take over from that objective.

    def __init__(self, describe: Callable[[np.ndarray, Layout], Description]) -> None:
        # Takes a sample of flat rows in double precision, with NaN where values are missing.
        self._describe = describe

    @staticmethod
    def from_numpyro(
        fn: Callable, *, plate: str | None = None, support: Supports = None
    ) -> "Model":
        """A NumPyro function of one row: `param` sites are θ, unobserved `sample` sites are z.

        Args:
            fn: Takes x and any covariates. If these come by keyword, x goes in its first other
                argument, so `fn(age, X, y=None)` works as it is.
            plate: The name of the plate of the rows, if `fn` is a function of the whole table.
                Each argument then has the rows' axis in front. Without it, such a function is
                recognised by a plate that is as long as the table.
            support: Where the columns live. By default it is read from the observed sites.
        """
        return Model(partial(describe_numpyro, fn, plate, support))

    @staticmethod
    def from_statistics(
        statistics: Callable[..., Array],
        theta: ArrayLike | Params,
        *,
        latents: Mapping[str, Latent] | None = None,
        natural: Callable[[Params], Array] | None = None,
        support: Supports = None,
    ) -> "Model":
        """The exponential family log p̃ = θ · `statistics(x, z)`.

        Args:
            statistics: A JAX function of a row x, a dict z of latents and any covariates, which
                returns a vector.
            theta: The starting vector, reported as `params["theta"]`. With `natural`, a dict of
                starting values.
            latents: A `Latent` for each key of z.
            natural: Gives θ from the dict of parameters, for a curved family.
            support: Where the columns live. By default, on all reals.

        >>> import jax.numpy as jnp
        >>> gaussian = Model.from_statistics(lambda x, z: jnp.stack([x, x**2]), [0.0, -1.0])
        """
        if isinstance(theta, Mapping) != (natural is not None):
            raise ModelError("`theta` must be a vector or, together with `natural`, a dict.")

        def log_joint(params: Params, /, *row: Array, **named: Array) -> Array:
            weights = jnp.asarray(natural(params) if natural else params["theta"]).ravel()
            values = jnp.asarray(statistics(*row, **named)).ravel()
            if weights.size != values.size:
                raise ModelError(
                    f"`theta` has {weights.size} entries, and `statistics` gives {values.size}."
                )
            return (weights * values).sum()

        params = theta if isinstance(theta, Mapping) else {"theta": theta}
        return Model.from_log_joint(log_joint, dict(params), latents=latents, support=support)

    @staticmethod
    def from_log_joint(
        fn: Callable[..., Array],
        params: Params,
        *,
        latents: Mapping[str, Latent] | None = None,
        constraints: Mapping[str, Constraint] | None = None,
        support: Supports = None,
    ) -> "Model":
        """Any JAX function that gives log p̃(x, z) for one row.

        Args:
            fn: Called as `fn(params, x, z)`, with any covariates after z.
            params: A dict of starting values, which may be nested.
            latents: A `Latent` for each key of the dict z.
            constraints: A NumPyro constraint for each parameter that needs one.
            support: Where the columns live. By default, on all reals.

        >>> laplace = Model.from_log_joint(lambda p, x, z: -abs(x - p["m"]).sum(), {"m": 0.0})
        """
        describe = partial(
            describe_log_joint, latents=latents, constraints=constraints, support=support
        )
        return Model(lambda _, layout: describe(fn, params, layout.shape, given=layout.given))


# What users pass as a model: a `Model`, which each family is, or a NumPyro function.
ModelLike = Model | Callable[..., object]


def as_model(model: ModelLike) -> Model:
    """A `Model`, from a `Model` or a bare NumPyro function."""
    if isinstance(model, Model):
        return model
    if isinstance(model, type) or not callable(model):
        raise ModelError(
            f"The model must be a NumPyro function or a Model instance, not {model!r}."
        )
    return Model.from_numpyro(model)
