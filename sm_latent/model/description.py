"""A model for one table, in the form that all front ends and families share."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from numpyro.distributions import constraints as _constraints
from numpyro.distributions.constraints import Constraint

from sm_latent.data import Covariates
from sm_latent.errors import ModelError

Params = dict[str, Any]
# Gives a latent's value, from its name and its support. The support may depend on x or θ.
LatentValue = Callable[[str, Constraint], Array]
# From the parameters, x, the latents and c: an array for each of some named sites.
Sites = Callable[[Params, Array, LatentValue, Array], dict[str, Array]]


@dataclass(frozen=True)
class Latent:
    """The shape and the support of one latent variable of one row.

    Args:
        shape: Its shape for one row. `()` is a scalar.
        support: A NumPyro constraint. `boolean` and `integer_interval` make it discrete.

    >>> from numpyro.distributions import constraints
    >>> Latent((2,), constraints.positive).size
    2
    """

    shape: tuple[int, ...]
    support: Constraint = field(default_factory=lambda: _constraints.real)

    def __post_init__(self) -> None:
        shape = tuple(map(operator.index, np.atleast_1d(self.shape).tolist()))
        if min(shape, default=1) < 1 or not isinstance(self.support, Constraint):
            raise ModelError(f"A latent needs positive sizes and a NumPyro constraint, not {self}.")
        object.__setattr__(self, "shape", shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Peeled(NamedTuple):
    """A model from which some unknowns are integrated out in closed form.

    They are the `columns`, wherever a row lacks them, and the latents that are not in `latents`.
    Both functions take a mask of the absent cells, and an x that has any value in those.
    """

    columns: np.ndarray
    latents: Mapping[str, Latent]
    terms: Callable[[Array, Params, Array, LatentValue, Array], dict[str, Array]]
    # From a key, the mask, the parameters, x, the latents that are left, and c: the completed x.
    # In a group there is one more key, which all its rows share.
    draw: Callable[..., Array]


class Known(NamedTuple):
    """What has been shown of a model's parts. Whatever has not is left to the integrator."""

    leaves: Peeled | None = None  # What any row may lack at no cost,
    whole: Peeled | None = None  # and what vanishes from an empty row.
    normalised: bool = False  # Whether nothing is then left, so that Z = 1.
    # From a key, the parameters, x and c: a draw of each latent that has a distribution of its own.
    suggest: Callable[[Array, Params, Array, Array], Params] | None = None
    # From the parameters, x and c: each cell's centre and width given its parents, and the slope
    # of its log density as that centre moves by one width. NaN where they are not known.
    moments: Callable[[Params, Array, Array], Array] | None = None


class Prior(NamedTuple):
    """All of a model's priors, of which some were `given` to `fit`."""

    given: Mapping[str, Distribution]
    log_density: Callable[[Params], Array]  # Of the parameters in the description's `coordinates`.
    moved: list[str]  # The parameters whose own start lay outside their prior's support.
    centre: Params | None  # A second start, if the priors suggest one.


def _unchanged(params: Params) -> Params:
    return params


@dataclass(frozen=True)
class Description:
    """`terms(params, x, latent, c)` gives named scalars whose sum is log p̃(x, z | c).

    x and c are a row's modelled columns and its `covariates`, both flat.

    A family may work in coordinates of its own, so that its fit does not depend on the table's
    units. It then sees x - `origin`, and `export` and `restore` convert its parameters to those
    that users see and back. Both must keep the names, and accept NumPy and JAX arrays alike.
    """

    terms: Sites
    params: Params
    latents: Mapping[str, Latent] = field(default_factory=dict)
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    support: Any = None
    covariates: Covariates = field(default_factory=Covariates)
    origin: np.ndarray | float = 0.0
    export: Callable[[Params], Params] = _unchanged
    restore: Callable[[Params], Params] = _unchanged
    # Latents as they go with the exported parameters, if `export` changes their scale.
    export_latents: Callable[[Params, dict[str, Array]], dict[str, Array]] = lambda _, z: z
    # Another starting point, for restarts. By default the first is perturbed.
    restart: Callable[[np.random.Generator], Params] | None = None
    # The least values that a search gives to scales on whose way to zero J may have no minimum.
    floors: Params = field(default_factory=dict)
    # Like `terms`, but it gives the value of each observed site, in a model that has sites.
    observed: Sites | None = None
    # log ∫ p̃(x, z) where a closed form is known. It takes NumPy and JAX arrays alike.
    log_normaliser: Callable[[Params], Any] | None = None
    known: Callable[[], Known] = Known  # Showing it takes time, so it waits until it is needed.
    proper: bool = False  # Whether each site is of a kind that may be shown to integrate to one.
    # The sites that give some rows a chance, and no density. The `censored` ones are among them.
    atomic: tuple[str, ...] = ()
    censored: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()  # The sites, latents among them, that count once for a group.
    check_meaning: Callable[[], None] = lambda: None  # It refuses what must not be fitted.
    # The constraints that differ for the exported parameters, and the matrices among those that
    # are symmetric with a zero diagonal.
    shown: Mapping[str, Constraint] = field(default_factory=dict)
    mirrored: tuple[str, ...] = ()
    prior_sites: Callable[[Params], dict[str, Array]] | None = None  # Their log densities.
    prior: Prior | None = None
    angles: Sequence[str] = ()  # Parameters with a prior that go round and round, unconstrained.
    # From `params` to the values that the `constraints` apply to, and back.
    coordinates: tuple[Callable[[Params], Params], ...] = _unchanged, _unchanged
