"""Models written in NumPyro, for one row or for a plate of rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.distributions import Unit, constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from sm_latent._analysis import dependence
from sm_latent._jax import evaluate, stage
from sm_latent._numbers import as_float
from sm_latent.data import Layout
from sm_latent.errors import ModelError
from sm_latent.frontends.arguments import with_covariates
from sm_latent.geometry import Support
from sm_latent.geometry.support import bounds, is_real
from sm_latent.model import Description, Latent, Params
from sm_latent.model.description import LatentValue
from sm_latent.model.parameters import in_double

Site = dict[str, Any]


class _Run(Messenger):
    """Runs a model on given rows, parameters and latents, and records its sites."""

    def __init__(self, plate: str | None, params: Params | None, latent: LatentValue) -> None:
        super().__init__()
        self.plate, self.params, self.latent = plate, params, latent
        self.row_count, self.plate_size = 1, None
        self.latents: dict[str, Latent] = {}

    def sites(self, model: Callable[..., Any], rows: Array, c: Array) -> dict[str, Site]:
        self.row_count = len(rows)
        # The key serves only to draw starting values: each latent gets its value from this handler.
        with (
            numpyro.validation_enabled(False),
            handlers.trace() as sites,
            handlers.seed(rng_seed=0),
            self,
        ):
            model(*((rows, c) if self.plate else (rows[0], c[0])))
        if self.plate and self.plate_size is None:
            plates = [name for name, site in sites.items() if site["type"] == "plate"]
            raise ModelError(f"The model has no plate {self.plate!r}. Its plates are {plates}.")
        return sites

    def process_message(self, site: Site) -> None:
        if site["type"] == "param" and self.params is not None:
            site["value"] = self.params[site["name"]]
        elif site["type"] == "plate":
            self._resize(site)
        elif site["type"] == "sample" and site["value"] is None:
            site["value"] = self._latent_value(site)

    def postprocess_message(self, site: Site) -> None:
        if site["type"] == "param" and self.params is None:
            if site["value"] is None:
                raise ModelError(f"Parameter {site['name']!r} needs a starting value.")
            site["value"] = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), site["value"])

    def _resize(self, site: Site) -> None:
        size, subsample = site["args"]
        if subsample not in (None, size):
            raise ModelError(
                f"Plate {site['name']!r} is subsampled, which makes the log joint random. Remove "
                "`subsample_size`: `fit` makes its own batches."
            )
        if site["name"] == self.plate:
            self.plate_size, site["args"] = size, (size, None)
            site["value"] = jnp.arange(self.row_count)

    def _latent_value(self, site: Site) -> Array:
        name, fn = site["name"], site["fn"]
        whole = shape = fn.shape(site["kwargs"].get("sample_shape", ()))
        if self.plate:
            dims = [frame.dim for frame in site["cond_indep_stack"] if frame.name == self.plate]
            if not dims:
                raise ModelError(
                    f"Latent {name!r} lies outside the plate {self.plate!r}, so all rows share it. "
                    "Make it a `numpyro.param`, or move it into the plate."
                )
            axis = len(whole) - len(fn.event_shape) + dims[0]
            shape = whole[:axis] + whole[axis + 1 :]
        self.latents[name] = Latent(shape, fn.support)
        value = self.latent(name, self._for_one_row(fn.support, shape))
        if value.shape != shape:
            value = jnp.broadcast_to(value, shape)
        return jnp.broadcast_to(jnp.expand_dims(value, axis), whole) if self.plate else value

    def _for_one_row(self, support: Any, shape: tuple[int, ...]) -> Any:
        """A support whose bounds have lost the plate's axis."""

        def drop(end: Any) -> Any:
            return end[(0,) * (jnp.ndim(end) - len(shape))] if jnp.ndim(end) > len(shape) else end

        return jax.tree.map(drop, support)

    def terms(self, sites: dict[str, Site]) -> dict[str, Array]:
        terms = {}
        for name, site in sites.items():
            if site["type"] == "sample":
                scale = 1 if site["scale"] is None else site["scale"]
                if self.plate_size and any(f.name == self.plate for f in site["cond_indep_stack"]):
                    scale = scale * self.row_count / self.plate_size  # Undo NumPyro's correction.
                with numpyro.validation_enabled(False):  # Its masks would look like kinks.
                    log_prob = site["fn"].log_prob(site["value"])
                terms[name] = jnp.sum(log_prob if isinstance(scale, int) else scale * log_prob)
        return terms


def describe_numpyro(
    model: Callable[..., Any], plate: str | None, support: Any, layout: Layout
) -> Description:
    """The description of a NumPyro model, found by tracing it."""
    model = with_covariates(model, layout.given)
    ones = jnp.ones((2, len(layout.given))).at[1].set(0.4)
    run = _Run(plate, None, lambda name, support: _feasible(run.latents[name], support, 0.0))
    names: dict[str, list[str]] = {}

    def survey(x: Array) -> dict[str, dict[str, Any]]:
        sites = run.sites(model, x.reshape(1, *layout.shape), ones[:1])
        params = {name: site for name, site in sites.items() if site["type"] == "param"}
        names["params"] = list(params)
        return {
            "params": {name: site["value"] for name, site in params.items()},
            "constraints": _constraints(sites),
            "observed": _observed(sites),
            "latents": {name: latent.support for name, latent in run.latents.items()},
        }

    # Distinct values of both signs show which columns each site observes.
    probe = as_float(np.linspace(0.1, 0.9, layout.width))
    program = stage(survey, probe)
    found, mirrored = program.run_small(probe), program.run_small(-probe)
    params = in_double({name: found["params"][name] for name in names["params"]})
    latents = {name: Latent(one.shape, found["latents"][name]) for name, one in run.latents.items()}

    def run_at(params: Params, rows: Array, level: Array) -> tuple[_Run, dict[str, Site]]:
        run = _Run(plate, params, lambda name, support: _feasible(latents[name], support, level))
        rows = rows.reshape(-1, *layout.shape)
        return run, run.sites(model, rows, ones[: len(rows)])

    observed = _check_sites(lambda *args: run_at(*args)[1], as_float(params), probe)
    if plate:
        _check_rows_are_independent(run_at, as_float(params), probe, plate)
    if support is None:
        pairs = {name: (found["observed"][name], mirrored["observed"][name]) for name in observed}
        support = _read_support(pairs, probe)

    def terms(params: Params, x: Array, latent: LatentValue, c: Array) -> dict[str, Array]:
        run = _Run(plate, params, latent)
        return run.terms(run.sites(model, x.reshape(1, *layout.shape), c[None]))

    return Description(terms, params, latents, found["constraints"], support, layout.given)


def _feasible(latent: Latent, support: Any, level: Array | float) -> Array:
    """Some value in a latent's support, which depends on `level`."""
    if support.is_discrete:
        return jnp.full(latent.shape, level).astype(int)
    try:
        transform = biject_to(support)
    except NotImplementedError:
        return jnp.full(latent.shape, level)
    return transform(jnp.full(transform.inverse_shape(latent.shape), level))


def _constraints(sites: dict[str, Site]) -> dict[str, Any]:
    return {
        name: site["kwargs"].get("constraint", constraints.real)
        for name, site in sites.items()
        if site["type"] == "param"
    }


def _observed(sites: dict[str, Site]) -> dict[str, tuple[Array, Any]]:
    """The value and the support of each observed site that is not a factor."""
    return {
        name: (jnp.asarray(site["value"]), site["fn"].support)
        for name, site in sites.items()
        if site["type"] == "sample" and site["is_observed"] and np.size(site["value"])
        if not isinstance(site["fn"], Unit)
    }


def _check_sites(
    sites_at: Callable[..., dict[str, Site]], params: Params, x: np.ndarray
) -> list[str]:
    """Refuse sites that score matching cannot handle. Returns those that observe x."""

    def inspect(*args: Any) -> dict[str, dict[str, Any]]:
        sites = sites_at(*args)
        observed = _observed(sites)
        discrete.update(name for name, (_, support) in observed.items() if support.is_discrete)
        return {
            "value": {name: value for name, (value, _) in observed.items()},
            "support": {name: jax.tree.leaves(support) for name, (_, support) in observed.items()},
            "constraint": {name: jax.tree.leaves(one) for name, one in _constraints(sites).items()},
        }

    discrete: set[str] = set()
    args = params, x, as_float(0.0)
    on_x, on_others = (dependence(inspect, *args, on=on) for on in ((1,), (0, 2)))
    observed = [name for name, level in on_x["value"].items() if level]
    for name in observed:
        if name in discrete:
            raise ModelError(
                f"Observed site {name!r} is discrete. Score matching differentiates in x, so it "
                "needs a continuous distribution."
            )
        if any(on_others["support"][name]):
            raise ModelError(
                f"The support of the observed site {name!r} depends on a latent or a parameter. "
                "Score matching needs fixed bounds: use a distribution that has them."
            )
    for name, levels in on_others["constraint"].items():
        if any(levels):
            raise ModelError(
                f"The constraint of parameter {name!r} depends on another parameter or a latent. "
                "Give it a fixed one, for instance by making the difference a positive parameter."
            )
    return observed


def _read_support(observed: dict[str, Any], probe: np.ndarray) -> Support:
    """Each column's support, from the sites that observe it."""
    whole = Support.of(constraints.real, probe.shape, "")
    for name, ((value, constraint), (mirrored, _)) in observed.items():
        if is_real(constraint):
            continue
        part = Support.of(constraint, value.shape, f"The support of site {name!r}")
        columns = np.searchsorted(probe, value.ravel()).clip(max=len(probe) - 1)
        if (probe[columns] != value.ravel()).any() or (mirrored != -value).any():
            raise ModelError(
                f"Site {name!r} observes a function of x with the support {bounds(constraint)}, so "
                "the support of x itself is unknown. Use Model.from_numpyro(model, support=...)."
            )
        whole.lower[columns] = np.maximum(whole.lower[columns], part.lower)
        whole.upper[columns] = np.minimum(whole.upper[columns], part.upper)
        whole.circular[columns] |= part.circular
    return whole


def _check_rows_are_independent(
    run_at: Callable[..., tuple[_Run, dict[str, Site]]], params: Params, x: np.ndarray, plate: str
) -> None:
    """Refuse a model in which a row's terms change when another row joins it."""

    def gradients(rows: Array) -> dict[str, Array]:
        def terms(first: Array) -> dict[str, Array]:
            run, sites = run_at(params, rows.at[0].set(first), 0.3)
            return run.terms(sites)

        return jax.jacrev(terms)(rows[0])

    alone, paired = evaluate(
        lambda rows: (gradients(rows[:1]), gradients(rows)), np.stack([x, x / 3])
    )
    for name, gradient in alone.items():
        size = np.abs(np.nan_to_num(gradient)).max()
        if not np.allclose(gradient, paired[name], rtol=1e-3, atol=1e-4 * size, equal_nan=True):
            raise ModelError(
                f"Site {name!r} links the rows of plate {plate!r}, perhaps through a mean over "
                "rows or a summed factor inside the plate. Each row's terms must be its own."
            )
