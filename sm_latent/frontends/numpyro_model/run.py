"""One run of a NumPyro model, at given rows, parameters and latents."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import Distribution, Unit
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger
from numpyro.util import identity

from sm_latent._types import Shape
from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model import supports
from sm_latent.frontends.numpyro_model.control_flow import Site, run_control_flow
from sm_latent.frontends.numpyro_model.proper import Entry
from sm_latent.geometry.support import is_real
from sm_latent.model import Latent, Params

# Gives a latent's value, from its name, its shape and support, and the row that it belongs to.
# For a group's latent, that is -1.
RowLatent = Callable[[str, Latent, int], Array]


class GroupPlate(NamedTuple):
    """The groups' codes are at this `place` in c.

    Unless the model is `coded`, they only pick latents, and so every group can be number 0 of 1.
    """

    name: str
    place: int
    coded: bool


@dataclass(frozen=True)
class Function:
    """`call(x, c, code)` runs the model on one row of `shape` or, with a `plate`, on a table."""

    call: Callable[..., Any]
    shape: Shape
    covariates: int  # The length of c.
    plate: str | None = None
    groups: GroupPlate | None = None
    priors: tuple[str, ...] = ()  # The sites that count once for the table, and not for each row.


class Run(Messenger):
    """The outermost handler, which fills in whatever the model's own handlers leave open.

    Without `params`, parameters take their starting values. The first row has the index `first`
    in its plate, and `key` is what `numpyro.prng_key` draws from.

    All rows are of one group, to which the groups' plate is cut down. `code` replaces its code.
    `others` keeps the plate whole: it has the place of that group, and a level for the rest.
    """

    def __init__(
        self,
        model: Function,
        params: Params | None,
        latent: RowLatent,
        x: Array,
        c: Array,
        first: ArrayLike = 0,
        key: Array | tuple = (0, 0),
        code: Array | None = None,
        others: tuple[ArrayLike, float] | None = None,
    ) -> None:
        super().__init__()
        self.plate, self._latent, self._first, self.row_count = model.plate, latent, first, len(x)
        self.key = jax.random.wrap_key_data(jnp.asarray(key, jnp.uint32), impl="threefry2x32")
        self.params: Params = dict(params or {})
        # All the constraints that each parameter was declared with.
        self.constraints: dict[str, list[Constraint]] = {}
        self.latents: dict[str, Latent] = {}
        self.sampled: list[str] = []  # The parameters that are `sample` sites.
        self.supports: dict[str, Constraint] = {}  # Of every sample site.
        self.assumed: dict[str, Constraint] = {}  # Those read before their loop had its latents.
        self.plate_size: int | None = None
        self.drew_key = False
        self._unset: set[str] = set()

        self._groups, self._others, self.group_count = model.groups, others, 1
        self._code: Any = code
        if code is None and model.groups:
            self._code = c[0, model.groups.place].astype(int) if model.groups.coded else 0
        self._own: Params = {}  # The group's part of each latent that the model gets whole.
        rows = x.reshape(-1, *model.shape)
        seed = handlers.seed(rng_seed=self.key, hide_types=["control_flow"])
        with supports.masking(), handlers.trace() as trace, seed, self:
            try:
                model.call(*((rows, c) if self.plate else (rows[0], c[0])), self._code)
            finally:  # A parameter without a value is the likely cause of any error.
                self._require_starts()
        self.sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
        for name, value in self._own.items():
            self.sites[name]["value"] = value
        self.priors = {name: self.sites.pop(name) for name in model.priors}
        if self.plate and self.plate_size is None:
            plates = [name for name, site in trace.items() if site["type"] == "plate"]
            raise ModelError(f"The model has no plate {self.plate!r}. Its plates are {plates}.")

    def process_message(self, site: Site) -> None:
        match site["type"]:
            case "param" if site["value"] is None:  # Otherwise a handler has pinned it.
                site["value"] = self._param(site)
            case "plate":
                self.resize(site, site["name"])
            case "subsample":
                site["kwargs"]["event_dim"] = None  # The rows are already the batch.
            case "sample" if not site.get("_control_flow_done"):
                self._sample(site)
            case "control_flow":
                site["value"] = run_control_flow(self, site)
            case "prng_key":
                self.drew_key = True
            case "mutable" if site["value"] is None:
                raise ModelError(
                    f"Site {site['name']!r} keeps a state between calls, as batch normalisation "
                    "does. A row's log joint may depend on that row only: leave such layers out."
                )

    def _param(self, site: Site) -> Any:
        """The first declaration gives the start. One without a value only asks for it."""
        name, known = site["name"], site["name"] in self.params
        start = None if known and not site["args"] else site["fn"](*site["args"], **site["kwargs"])
        if start is None and not known:
            self._unset.add(name)
            return None
        if not known:
            self.params[name] = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), start)
        elif start is not None and _shapes(start) != _shapes(self.params[name]):
            raise ModelError(
                f"Parameter {name!r} is declared with the shapes {_shapes(self.params[name])} and "
                f"{_shapes(start)}. Give it one shape, which does not depend on the number of "
                "rows. A quantity that each row has for itself is a latent, in the rows' plate."
            )
        if "constraint" in site["kwargs"] and not site.get("_in_loop"):
            self.constraints.setdefault(name, []).append(site["kwargs"]["constraint"])
        return jax.tree.map(lambda leaf: leaf, self.params[name])  # Flax edits its containers.

    def _require_starts(self) -> None:
        for name in sorted(self._unset - set(self.params)):
            if not name.endswith("$params"):  # A module that failed to start has its own error.
                raise ModelError(f"Parameter {name!r} needs a starting value.")

    def resize(self, site: Site, name: str) -> None:
        """Fit the plate of the rows to the rows of this run."""
        size, subsample = site["args"]
        if subsample not in (None, size):
            raise ModelError(
                f"Plate {name!r} is subsampled, which makes the log joint random. Remove "
                "`subsample_size`: `fit` makes its own batches."
            )
        if name == self.plate:
            self.plate_size, site["args"] = size, (size, None)
            site["value"] = self._first + jnp.arange(self.row_count)
        elif self._groups and name == self._groups.name and not self._others:
            self.group_count, site["value"] = size, jnp.full(1, self._code)

    def _sample(self, site: Site) -> None:
        name, fn = site["name"], supports.without_infinite_cuts(site["fn"])
        for frame in site["cond_indep_stack"] if self._groups and self.group_count > 1 else ():
            if frame.name == self._groups.name:  # type: ignore[union-attr]
                site["scale"] /= self.group_count  # Undo NumPyro's correction.
                fn = Entry(fn, self._code, frame.dim) if fn.batch_shape[frame.dim] > 1 else fn
        site["fn"], self.supports[name] = fn, supports.exact_support(fn)
        if site["value"] is not None:
            site["value"] = supports.as_observed(self.supports[name], site["value"])
            return
        shape = fn.shape(site["kwargs"].get("sample_shape", ()))
        if self._stands_in(name) and _is_never(supports.mask_of(fn)):
            site["value"] = supports.feasible(self.supports[name], shape, 0.0)
        else:
            frames = [(frame.name, frame.dim - fn.event_dim) for frame in site["cond_indep_stack"]]
            site["value"] = self.latent(name, shape, self.supports[name], frames, fn)

    def latent(
        self,
        name: str,
        shape: Shape,
        support: Constraint,
        plates: Iterable[tuple[str, int]],
        fn: Distribution | None = None,
    ) -> Array:
        """The value of a whole site. `plates` has the name and the axis of each that it is in."""
        if isinstance(support, supports.Unknown):
            raise ModelError(
                f"The support of latent {name!r} cannot be told from its transforms. Sample from "
                "the base distribution, and transform the value in the model."
            )
        axes = dict(plates)
        if self._groups and self._groups.name in axes:
            return self._of_group(name, shape, support, axes[self._groups.name])
        if not self.plate:
            return self._of_one_row(name, Latent(shape, support), 0)
        if (axis := axes.get(self.plate)) is None:
            return self._with_prior(name, shape, support, fn)
        self.require_one_for_each_row(name, shape[axis])
        rows = range(self.row_count)
        parts = (self._of_one_row(name, _part(shape, support, axis, row), row) for row in rows)
        return jnp.stack([*parts], axis)

    def _with_prior(
        self, name: str, shape: Shape, support: Constraint, fn: Distribution | None
    ) -> Array:
        """A parameter. If it may have any value, it starts at its prior's mean."""
        if support.is_discrete:
            raise ModelError(
                f"Site {name!r} lies outside the plate {self.plate!r}, so it is a parameter, and "
                "those cannot be discrete. Move it into the plate, or fit each of its values."
            )
        start = supports.feasible(support, shape, 0.0)
        with suppress(NotImplementedError):
            start += jnp.nan_to_num(fn.mean, posinf=0, neginf=0) if fn and is_real(support) else 0
        self.sampled.append(name)
        settings = {"constraint": support}
        return self._param({"name": name, "fn": identity, "args": (start,), "kwargs": settings})

    def _of_group(self, name: str, shape: Shape, support: Constraint, axis: int) -> Array:
        place, level = self._others or (0, None)
        own = jnp.expand_dims(self._of_one_row(name, _part(shape, support, axis, place), -1), axis)
        if level is not None:
            others = supports.feasible(support, shape, level).astype(own.dtype)
            return jax.lax.dynamic_update_index_in_dim(others, own, place, axis)
        self._own[name] = own
        return own.repeat(self.group_count if self._groups and self._groups.coded else 1, axis)

    def _of_one_row(self, name: str, latent: Latent, row: int) -> Array:
        self.latents[name] = latent
        return jnp.broadcast_to(self._latent(name, latent, row), latent.shape)

    def require_one_for_each_row(self, name: str, length: int) -> None:
        if length != self.row_count:
            raise ModelError(
                f"Site {name!r} has {length} entries along the plate {self.plate!r} whatever the "
                "number of rows, so it uses an array from outside with an entry for each row. Put "
                "that array in the table, and name its columns in `given=`."
            )

    @property
    def observed(self) -> dict[str, Site]:
        """The sites that were given a value, except factors."""
        return {
            name: site
            for name, site in self.sites.items()
            if name not in self.latents and not self._stands_in(name)
            if np.size(site["value"]) and not isinstance(site["fn"], Unit)
        }

    def terms(self, sites: dict[str, Site] | None = None) -> dict[str, Array]:
        """The log density of each of these sites, or of all but the priors."""
        terms = {}
        for name, site in (sites or self.sites).items():
            log_prob = supports.log_density(
                site, None if name in self.latents else self.supports[name]
            )
            scale = site["scale"]
            for frame in site["cond_indep_stack"]:
                if frame.name == self.plate and self.plate_size:
                    self.require_one_for_each_row(name, site["fn"].batch_shape[frame.dim])
                    if self.plate_size != self.row_count:  # Undo NumPyro's correction.
                        scale = scale * self.row_count / self.plate_size
            terms[name] = jnp.sum(log_prob if scale is None else scale * log_prob)
            if name in self.latents and self._stands_in(name):
                terms[name] += _idle_density(site, self.supports[name])
        return terms

    def is_scaled(self, site: Site) -> bool:
        """Whether a site's log density is multiplied, other than for the plate of the rows."""
        plated = any(frame.name == self.plate for frame in site["cond_indep_stack"])
        usual = self.plate_size / self.row_count if plated and self.plate_size else 1
        scale = 1 if site["scale"] is None else site["scale"]
        return isinstance(scale, jax.core.Tracer) or bool(np.any(scale != usual))

    def _stands_in(self, name: str) -> bool:
        """Whether `obs_mask` made this site, to stand in for the entries that are not observed."""
        stem = name.removesuffix("_unobserved")
        return stem != name and f"{stem}_observed" in self.supports


def _part(shape: Shape, support: Constraint, axis: int, place: ArrayLike) -> Latent:
    """A site's entries at one place along an axis."""
    ends = jax.tree.map(
        partial(jnp.take, indices=place, axis=axis), supports.spread(support, shape)
    )
    return Latent(tuple(np.delete(shape, axis).tolist()), ends)


def _idle_density(site: Site, support: Constraint) -> Array | float:
    """A normalised density for the masked entries of a latent, which would otherwise be flat."""
    if support.is_discrete:
        return 0.0
    value, batch = site["value"], site["fn"].batch_shape
    transform = biject_to(support)
    free = transform.inv(value)
    log_normal = jax.scipy.stats.norm.logpdf(free).reshape(*batch, -1).sum(-1)
    log_jacobian = transform.log_abs_det_jacobian(free, value).reshape(*batch, -1).sum(-1)
    return jnp.where(supports.mask_of(site["fn"]), 0.0, log_normal - log_jacobian).sum()


def _is_never(mask: ArrayLike) -> bool:
    return not isinstance(mask, jax.core.Tracer) and not np.any(mask)


def _shapes(tree: object) -> Any:
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(tree)]
    return shapes[0] if len(shapes) == 1 else shapes
