"""Which sites of a model integrate to one, from the leaves up.

A *unit* is an independent part of a site, such as one cell of a row. It can be peeled if it is a
proper distribution of its own unknown, and nothing that is left depends on that unknown. What
depends on what is read from the traced model, so it holds for all parameters and covariates.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.constraints import Constraint

from sm_latent._analysis import dependence
from sm_latent._jax import Operation, stage
from sm_latent._numbers import as_float, resolution
from sm_latent._types import Shape
from sm_latent.frontends.numpyro_model import supports
from sm_latent.frontends.numpyro_model.proper import (
    elements,
    ingredients,
    is_censored,
    is_masked,
    is_proper,
    is_simple,
)
from sm_latent.frontends.numpyro_model.run import Run
from sm_latent.frontends.numpyro_model.survey import Survey
from sm_latent.geometry.support import is_circular, is_real
from sm_latent.model.description import Known, Latent, LatentValue, Params, Peeled
from sm_latent.model.interactions import MOVES, involved
from sm_latent.model.parameters import unflatten

Runner = Callable[[Params, Array, LatentValue, Array], Run]
_MOVE = 0.7  # Away from the start, at which chances may sum to one by coincidence.
_LOOKUPS = 512  # Points at which chances must sum to one. They reach tables of 64 lines.
_FIXED, _CELLS, _OTHER = range(3)  # What a value is made of.


@dataclass(frozen=True)
class _Sites:
    """The `proper` sites of a model. Each has its unknowns' places, with a line for each unit.

    Those are places among the columns of x and then the entries of the latents.
    """

    run: Runner
    latents: Mapping[str, Latent]
    proper: dict[str, np.ndarray]
    shared: Collection[str]

    def at(self, params: Params, x: Array, z: Params, c: Array) -> Run:
        """A run in which the latents that z lacks have any value."""
        return self.run(params, x, partial(self._value, z), c)

    def _value(self, z: Params, name: str, support: Constraint) -> Array:
        value = z[name] if name in z else supports.feasible(support, self.latents[name].shape, 0.0)
        return value.astype(int if support.is_discrete else float)

    def terms(
        self,
        gone: Collection[str],
        absent: Array,
        params: Params,
        x: Array,
        latent: LatentValue,
        c: Array,
    ) -> dict[str, Array]:
        """Those of the sites that are not `gone`, without the units whose cells are absent."""

        def value(name: str, support: Constraint) -> Array:
            return self._value({}, name, support) if name in gone else latent(name, support)

        run = self.run(params, x, value, c)
        terms = {name: term for name, term in run.terms().items() if name not in gone}
        for name in terms.keys() & self.proper.keys() - self.latents.keys():
            site = run.sites[name] | {"fn": elements(run.sites[name])}
            each = supports.log_density(site, run.supports[name])
            terms[name] = jnp.where(absent[self.proper[name][:, 0]], 0, each.ravel()).sum()
        return terms

    def draw(
        self,
        names: Collection[str],
        depth: int,
        key: Array,
        absent: Array,
        params: Params,
        x: Array,
        z: Params,
        c: Array,
        common: Array | None = None,
    ) -> tuple[Array, Params]:
        """x and z, with the named sites drawn from their distributions. A group's key is `common`.

        The model takes x whole, so it is run once for each generation of parents. The keys stay
        the same, so a site keeps its value once its parents have theirs.
        """

        def again(_: Array, state: tuple[Array, Params]) -> tuple[Array, Params]:
            (x, drawn), sites = state, self.at(params, state[0], z | state[1], c).sites
            for number, name in enumerate(names):
                source = common if name in self.shared and common is not None else key
                own = jax.random.split(source, len(names))[number]
                value, cells = elements(sites[name]).sample(own).ravel(), self.proper[name].ravel()
                value = value.repeat(len(cells) // len(value))  # Both ends of a censoring interval.
                if name in drawn:
                    drawn = drawn | {name: 1.0 * value.reshape(drawn[name].shape)}
                else:
                    x = x.at[cells].set(jnp.where(absent[cells], value, x[cells]))
            return x, drawn

        own = {name: one for name, one in self.latents.items() if name in names}
        drawn = {name: 1.0 * self._value({}, name, one.support) for name, one in own.items()}
        with numpyro.validation_enabled(False), patch.object(dist.discrete, "binomial", _binomial):
            return jax.lax.fori_loop(0, depth, again, (x, drawn))

    def moments(self, params: Params, x: Array, c: Array) -> Array:
        """See `Known`. A heavy tail has no variance, so a location and a scale come first."""
        found, sites = jnp.full((3, len(x)), jnp.nan), self.at(params, x, {}, c).sites
        for name, cells in self.proper.items():
            fn, value = elements(sites[name]), sites[name]["value"]
            base = fn.base_dist if isinstance(fn, dist.ExpandedDistribution) else fn
            if fn.event_shape or is_circular(fn.support):  # An angle's variance is another thing.
                continue
            with suppress(NotImplementedError):
                if is_real(fn.support) and is_simple(base) and hasattr(base, "scale"):
                    slope = jax.grad(lambda value, fn=fn: -fn.log_prob(value).sum())(value)
                    parts = base.loc, base.scale, slope * base.scale
                else:
                    parts = fn.mean, fn.variance**0.5, (value - fn.mean) / fn.variance**0.5
                shaped = [jnp.broadcast_to(part, fn.shape()).ravel() for part in parts]
                counted = jnp.broadcast_to(supports.mask_of(fn), fn.shape()).ravel()
                found = found.at[:, cells[:, 0]].set(jnp.where(counted, jnp.stack(shaped), jnp.nan))
        return found


@numpyro.validation_enabled(False)
def peel(
    survey: Survey,
    run: Runner,
    latents: Mapping[str, Latent],
    kept: np.ndarray,
    c: np.ndarray,
    shared: Collection[str],
) -> Known:
    """`kept` marks the columns that have their site's support. c has examples of covariates."""
    width = len(kept)
    size = width + sum(one.size for one in latents.values())
    shapes = {name: np.empty(one.shape) for name, one in latents.items()}
    proper = _proper_sites(survey, unflatten(np.arange(width, size), shapes), kept, c)
    sites, labels = _Sites(run, latents, proper, shared), np.full(size, -1)
    owners = np.repeat(np.array(list(proper), object), [len(one) for one in proper.values()])
    for name, places in proper.items():
        labels[places] = np.flatnonzero(owners == name)[:, None]

    def parents(v: Array, params: Params, c: Array, anything: Array) -> Array:
        """For each unit, a number that depends on its parents. Likewise for the other terms."""
        found = sites.at(params, v[:width], unflatten(v[width:], shapes), c)
        units, others, terms = [jnp.zeros(0)], [], found.terms()
        for name, site in found.sites.items():
            ends = sum(map(jnp.sum, jax.tree.leaves(found.supports[name])))
            if name in proper:
                fn, kind = elements(site), jnp.result_type(site["value"])
                if is_censored(fn):  # Whether a value is censored may follow from that value.
                    fn = jax.tree.map(
                        lambda a: jnp.zeros_like(a) if a.dtype == bool else a,
                        jax.tree.map(jnp.asarray, fn),
                    )
                units.append(fn.log_prob(jnp.full(fn.shape(), anything, kind)).ravel() + ends)
            else:
                others.append(terms[name] + ends)
        return jnp.concatenate([*units, jnp.array(others), v])

    if not proper:
        return Known()
    spans = involved(parents, np.zeros(size), labels, survey.params, survey.c, 0.0)[:, :-size]
    rounds = _rounds(spans, owners, latents)
    gone = [name for name in proper if rounds[owners == name].all()]

    def peeled(units: np.ndarray, gone: list[str]) -> Peeled | None:
        names, depth = list(dict.fromkeys(owners[units])), int(rounds[units].max(initial=0))
        columns = np.isin(labels[:width], np.flatnonzero(units))
        left = {name: one for name, one in latents.items() if name not in gone}
        draw = partial(sites.draw, names, depth)
        found = Peeled(columns, left, partial(sites.terms, gone), lambda *given: draw(*given)[0])
        return found if units.any() else None

    def suggest(key: Array, params: Params, x: Array, c: Array) -> Params:
        return sites.draw(own, len(own), key, x < x, params, x, {}, c)[1]

    own = [name for name in proper if name in latents]
    cells = np.bincount(labels[:width] + 1, minlength=len(owners) + 1)[1:]
    normalised = len(gone) == len(proper) and spans.shape[1] == len(owners) and (labels >= 0).all()
    return Known(
        leaves=peeled((rounds == 1) & (cells == 1), []),
        whole=peeled(rounds > 0, gone),
        normalised=bool(normalised),
        suggest=suggest if own else None,
        moments=sites.moments if normalised and not latents else None,
    )


def _proper_sites(
    survey: Survey, latents: Params, kept: np.ndarray, covariates: np.ndarray
) -> dict[str, np.ndarray]:
    """The `proper` of `_Sites`, given the places of the `latents`."""
    sizes: dict[str, tuple[int, int]] = {}
    kinds: set[str] = set()

    def inspect(x: Array, c: Array, level: Array) -> tuple[Params, Params]:
        """The observed values, and by how much each site's chances fail to sum to one."""
        run, values, excess = survey.run(x[None], c[None], [level], _MOVE), {}, {}
        for name, site in run.sites.items():
            fn, parts = elements(site), [*ingredients(site["fn"])]
            if run.is_scaled(site) or not is_proper(fn) or (is_masked(fn) and name not in fixed):
                continue
            kinds.update(type(one).__name__ for one in parts)
            sizes[name] = int(np.prod(fn.batch_shape)), int(np.prod(fn.event_shape))
            chances = [one.probs for one in parts if type(one) is dist.CategoricalProbs]
            excess[name] = sum((jnp.abs(one.sum(-1) - 1).max() for one in chances), 0.0)
            if name not in run.latents:
                value = jnp.broadcast_to(site["value"], fn.shape()).ravel()
                # A continuous site that observes whole numbers has a function of x as its value.
                if fn.support.is_discrete or jnp.issubdtype(value.dtype, jnp.floating):
                    values[name] = value
        return values, excess

    def masks(x: Array, c: Array, level: Array) -> Params:
        sites = survey.run(x[None], c[None], [level], level).sites
        return {name: jnp.asarray(supports.mask_of(sites[name]["fn"])) for name in masked}

    inputs = as_float((np.arange(len(kept)), survey.c, _MOVE))
    # A cell that covariates alone mask out is simply not modelled in that row.
    masked = [name for name, site in survey.start.observed.items() if is_masked(site["fn"])]
    moving = dependence(masks, *inputs, on=(0, 2)) if masked else {}
    fixed = [name for name in masked if not moving[name]]
    program = stage(inspect, *inputs)
    values, excess = program.run_small(*inputs)
    # Chances may be looked up in a table, by a column, a covariate or a latent.
    rng = np.random.default_rng(0)
    for trial in range(_LOOKUPS * ("CategoricalProbs" in kinds)):
        c = covariates[trial % len(covariates)] if len(covariates) else survey.c
        x = rng.integers(2 << trial % 6, size=len(kept))
        excess = jax.tree.map(np.fmax, excess, program.run_small(*as_float((x, c, trial % 64)))[1])
    given = [_FIXED] * len(program.constants) + [_CELLS, _OTHER, _OTHER]
    origins = dict(zip(values, program.graph.propagate(given, _origin, _fixed), strict=False))
    proper, free = {}, kept.copy()
    for name, shape in sizes.items():
        places = latents.get(name)
        if origins.get(name) == _CELLS:
            places = values[name].astype(int)
            if len(np.unique(places)) < len(places) or not free[places].all():
                continue
            free[places] = False
        # NumPyro's own tolerance, as the chances may have been written in single precision.
        if places is not None and excess[name] < max(1e-6, resolution()):
            proper[name] = places.reshape(shape)
    return proper


def _binomial(key: Array, p: Array, n: Array, shape: Shape) -> Array:
    """NumPyro's own fails if the number of trials is a float, as a covariate is."""
    return jax.random.binomial(key, n, p, shape).astype(int)


def _fixed(_: object) -> int:
    return _FIXED


def _origin(operation: Operation, inputs: list[int]) -> list[int]:
    """Cells of x stay cells only if they are picked, rearranged or cast."""
    if operation.name == "jit":
        return operation.bodies[0].propagate(inputs, _origin, _fixed)
    origin = max(inputs, default=_FIXED)
    picked = operation.name in ("dynamic_slice", "gather") and max(inputs[1:]) == _FIXED
    moved = operation.name in (*MOVES, "convert_element_type", "copy") and min(inputs) == _CELLS
    return [origin if picked or moved or origin == _FIXED else _OTHER] * len(operation.outputs)


def _rounds(spans: np.ndarray, owners: np.ndarray, latents: Collection[str]) -> np.ndarray:
    """The round in which each unit is peeled, or 0 if it never is.

    `spans` has the range of the units that each unit depends on, and then each other term. A
    latent goes whole or not at all.
    """
    count, barred = len(owners), np.zeros(len(owners), bool)
    while True:
        rounds = np.zeros(spans.shape[1], int)
        for number in range(1, count + 1):
            ends = spans[:, (rounds == 0) & (spans[1] > 0)]
            opened, closed = (np.bincount(one, minlength=count + 1) for one in ends)
            leaves = ((opened - closed).cumsum()[:count] == 0) & (rounds[:count] == 0) & ~barred
            if not leaves.any():
                break
            rounds[:count][leaves] = number
        rounds = rounds[:count]
        halved = [name for name in latents if len(set(rounds[owners == name] > 0)) > 1]
        if not halved:
            return rounds
        barred |= np.isin(owners, halved)
