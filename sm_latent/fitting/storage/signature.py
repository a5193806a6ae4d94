"""Numbers by which a model is recognised, in any precision and under any version of JAX."""

from dataclasses import is_dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions.constraints import Constraint

from sm_latent._jax import evaluate
from sm_latent.frontends import BoundModel
from sm_latent.geometry.support import elementwise
from sm_latent.model import Params
from sm_latent.model.latents import is_binary, is_half_line

_POINTS = 12
Signature = dict[str, Any]


def sign(bound: BoundModel, params: Params) -> Signature:
    """The log joint and the supports, at some training rows and random values of the latents."""
    rng, model = np.random.default_rng(0), bound.flattened
    positions = np.linspace(0, len(bound.sample) - 1, _POINTS).astype(int)
    x, c = bound.typical_rows(positions), bound.sample.covariates(positions)
    u = rng.normal(size=(_POINTS, len(model.where(is_half_line))))
    h = bound.discrete.any_states(rng, _POINTS)

    def latents(params: Params, x: Array, c: Array, u: Array, h: Array) -> dict[str, Array]:
        return model.given(c).trace(params, x, u, jnp.ones_like(u), h)[1]

    values = evaluate(jax.vmap(latents, (None, 0, 0, 0, 0)), params, x, c, u, h)
    points = {"rows": bound.units.decode(x), "covariates": c, "latents": values}
    return {
        "family": _family(bound),
        "log_prior": _log_prior(bound, params),
        **points,
        **_measure(bound, params, points),
    }


def mismatch(bound: BoundModel, params: Params, signature: Signature) -> str | None:
    """How this model differs from the one that was signed, if it does."""
    if not _close(_log_prior(bound, params), signature["log_prior"]):
        return "its priors differ"
    if signature["family"] and signature["family"] == _family(bound):
        return None  # Its latents are its own business, and a release may rescale them.
    theirs = {name: value.shape[1:] for name, value in signature["latents"].items()}
    ours = {name: latent.shape for name, latent in bound.description.latents.items()}
    if ours != theirs:
        return f"its latents have the shapes {ours}, and the saved ones {theirs}"
    found = _measure(bound, params, signature)
    if not all(_close(found[key], signature[key]) for key in ("kinds", "support")):
        return "the support of its columns differs"
    for name, ends in signature["latent_support"].items():
        if not _close(found["latent_support"].get(name, np.nan), ends):
            return f"the support of its latent {name!r} differs"
    now, then = found["log_joint"], signature["log_joint"]
    # Before version 3, a file has values where a random latent leaves some site's support.
    if ours and (within := ~np.isneginf(now)).any():
        now, then = now[within], then[within]
    # A constant added to the log joint changes nothing, so both are taken from one point.
    origin = np.nan_to_num(np.abs(then), nan=np.inf).argmin()
    with np.errstate(invalid="ignore"):
        same = np.allclose(
            now - now[origin] + then[origin], then, 1e-4, 1e-4 * (1 + abs(then[origin])), True
        )
    return (
        None
        if same or not np.isfinite(then).any()
        else "its log joint differs at the saved parameters"
    )


def _log_prior(bound: BoundModel, params: Params) -> ArrayLike:
    prior = bound.prior
    return evaluate(prior.log_density, bound.space.to_stated(params)) if prior else np.nan


def _family(bound: BoundModel) -> str | None:
    model = bound.model
    ours = is_dataclass(model) and type(model).__module__.startswith("sm_latent.")
    return repr(model) if ours else None


def _measure(bound: BoundModel, params: Params, points: Signature) -> Signature:
    def at(
        params: Params, x: Array, c: Array, values: dict[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        ends = {}

        def latent(name: str, support: Constraint) -> Array:
            base = elementwise(support)
            sides = getattr(base, "lower_bound", -np.inf), getattr(base, "upper_bound", np.inf)
            kind = float(support.is_discrete)
            ends[name] = jnp.stack([jnp.asarray(one, float).mean() for one in (*sides, kind)])
            discrete_type = bound.flattened.binary_type if is_binary(support) else int
            return values[name].astype(discrete_type if support.is_discrete else float)

        terms = bound.description.terms(params, x, latent, c)
        return sum(terms.values(), jnp.zeros(())), ends

    x, c = bound.units.encode(points["rows"]), points["covariates"]
    values, ends = evaluate(jax.vmap(at, (None, 0, 0, 0)), params, x, c, points["latents"])
    support, origin = bound.columns.support, bound.description.origin
    columns = np.stack([support.lower + origin, support.upper + origin, support.circular])
    return {
        "log_joint": values,
        "support": columns,
        "kinds": np.stack([support.kind, support.block]),
        "latent_support": ends,
    }


def _close(first: ArrayLike, second: ArrayLike) -> bool:
    return np.allclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True)
