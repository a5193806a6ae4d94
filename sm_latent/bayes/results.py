"""Draws of θ as ArviZ's users expect them, with each row's likelihood and its replicates."""

from collections.abc import Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import evaluate, stage
from sm_latent._progress import counted
from sm_latent.bayes.chains import Draws
from sm_latent.bayes.particles import Pool
from sm_latent.bayes.posterior import Posterior
from sm_latent.data import Row
from sm_latent.density.latents import MEMORY_LIMIT, container, row_coordinates
from sm_latent.estimating.devices import Devices
from sm_latent.frontends import BoundModel
from sm_latent.integrals.integrand import take
from sm_latent.model import Params
from sm_latent.model.parameters import axis_labels, named_leaves

# Replicates come from particles at so many θ, with so many for each row, within these limits.
_ANCHORS, _PER_ROW, _POOL = 4, 32, (4096, 1 << 17)
_BATCHES = 20  # Of draws, which run two at a time.


def posterior_data(posterior: Posterior, found: Draws, labels: Mapping[str, Any] | None) -> Any:
    """For a table so large that all would not fit in memory, its rows get only every kth draw."""
    import xarray

    bound, table, (chains, draws, size) = posterior.bound, posterior.table, found.theta.shape
    axes, coords = ("chain", "draw"), {"chain": np.arange(chains), "draw": np.arange(draws)}
    shown = jax.vmap(jax.vmap(lambda one: bound.description.export(bound.space.constrain(one))))
    params, variables = evaluate(shown, found.theta), {}
    for key in bound.description.params:
        for name, values in named_leaves({key: params[key]}).items():
            given, label = (labels or {}).get(name), name.replace("/", ".") + "_" * (name in axes)
            places = axis_labels(name, values.shape[2:], given)
            own = {
                f"{label}_dim_{i}": one if given is not None else range(len(one))
                for i, one in enumerate(places)
            }
            variables[label] = xarray.DataArray(values, coords | own, [*axes, *own])

    def of_cells(x: np.ndarray, *first: str) -> xarray.Dataset:
        own = {axis: some[axis] for axis in first} | {
            "row": row_coordinates(table.row_labels),
            "column": table.layout.names,
        }
        cells = xarray.Dataset({"x": (list(own), x)}, own)
        return cells.squeeze("column", drop=True) if table.layout.width == 1 else cells

    stride = 1 + 16 * chains * draws * len(table) * (1 + table.layout.width) // MEMORY_LIMIT
    some, kept = coords | {"draw": coords["draw"][::stride]}, found.theta[:, ::stride]
    thetas, shape = kept.reshape(-1, size), kept.shape[:2]
    (likelihood, replicates), unit, names = _of_rows(posterior, thetas), "row", table.row_labels
    if table.groups:
        order = np.argsort(table.groups.codes)
        likelihood, unit, names = likelihood[:, order], "group", table.group_labels[order]
    return container({
        "posterior": xarray.Dataset(variables),
        "sample_stats": xarray.Dataset({key: (axes, one) for key, one in found.statistics.items()}, coords),
        "log_likelihood": xarray.Dataset(
            {"x": ((*axes, unit), likelihood.reshape(*shape, -1))}, some | {unit: row_coordinates(names)}
        ),
        "observed_data": of_cells(table.rows()),
        "posterior_predictive": of_cells(replicates.reshape(*shape, len(table), -1), *axes),
    })  # fmt: skip


def _of_rows(posterior: Posterior, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each θ, in the user's units: each unit's log-likelihood, and a new copy of the table."""
    bound, table, rng, pools = posterior.bound, posterior.table, posterior.rng, posterior.pools
    if not (pools or bound.known.normalised):
        size = int(np.clip(_PER_ROW * len(table), *_POOL))
        pools = posterior.new_pools(rng.permutation(thetas)[:_ANCHORS], size)
    cells, closed_form = table.rows(), bound.description.log_normaliser
    slopes = table.by_unit(np.log(np.where(np.isnan(cells), 1, bound.units.slope(cells))).sum(1))

    def at(draw: tuple[Array, Array]) -> tuple[Array, list[Array]]:
        params, keys = (
            bound.space.constrain(draw[0]),
            jax.random.split(draw[1], len(posterior.pieces)),
        )
        found = jnp.asarray(slopes) - (closed_form(params) if closed_form else 0)
        for integrals, units, owners, sign, _ in posterior.target.terms:
            found = found.at[units].add(sign * integrals.log_masses(params)[owners])
        each = zip_longest(keys, posterior.pieces, posterior.empty, pools)
        return found, [
            _copy(key, params, piece.bound.remainder, *empty, pool)
            for key, piece, empty, pool in each
        ]

    draws = thetas, rng.integers(2**32, size=(len(thetas), 2), dtype=np.uint32)
    batches = np.resize(np.arange(len(thetas)), (_BATCHES, -(-len(thetas) // _BATCHES)))
    program = stage(partial(jax.lax.map, at), take(draws, batches[0]))
    runs = Devices().side_by_side(
        [partial(program.run, take(draws, one)) for one in batches], "rows"
    )
    likelihood, replicates = (
        np.empty((len(thetas), len(slopes))),
        np.empty((len(thetas), *cells.shape)),
    )
    for own in counted(batches, "rows"):
        likelihood[own], copies = next(runs)
        some = replicates[own]
        for piece, one in zip(posterior.pieces, copies, strict=True):
            piece.scatter(some, piece.bound.units.decode(one), 1)
        replicates[own] = some
    return likelihood, replicates


def _copy(
    key: Array, params: Params, model: BoundModel, empty: Row, owners: np.ndarray, pool: Pool | None
) -> Array:
    """A draw for each of the `owners`, with new latents.

    Proper distributions give their own. All else is picked from particles by their weights.
    """
    keys, points = (
        jax.random.split(key, len(owners) + 1),
        (take(empty, owners), *np.zeros((2, len(owners), 0))),
    )
    if pool:
        ends = jax.nn.softmax(pool.terms(params)).cumsum(1) + np.arange(len(empty.x))[:, None]
        chosen = jnp.searchsorted(ends.ravel(), owners + jax.random.uniform(keys[0], owners.shape))
        points = take(jax.tree.map(jnp.asarray, pool.points), (owners, chosen % ends.shape[1]))
    return jax.vmap(model.draw, (0, None, 0, 0, 0))(keys[1:], params, *points)[0]
