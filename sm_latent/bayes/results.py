"""Draws of θ as ArviZ's users expect them, with each row's likelihood and its replicates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Program, evaluate, stage
from sm_latent._progress import counted
from sm_latent.bayes.chains import Draws
from sm_latent.bayes.frames import CLOSELY, Framed
from sm_latent.bayes.particles import Pool
from sm_latent.bayes.posterior import Posterior
from sm_latent.bayes.supply import Empty
from sm_latent.bayes.target import Term
from sm_latent.density.latents import MEMORY_LIMIT, container, row_coordinates
from sm_latent.errors import warn
from sm_latent.estimating.devices import Devices
from sm_latent.frontends import BoundModel
from sm_latent.integrals.integrand import take
from sm_latent.integrals.rule import MOST_AXES
from sm_latent.model import Params
from sm_latent.model.parameters import axis_labels, named_leaves

# Replicates come from particles at so many θ, with so many for each row, up to a limit.
_ANCHORS, _PER_ROW, _MOST = 4, 32, 1 << 17
_BATCHES = 20  # Of draws, which run two at a time.
# The error of a row's log-likelihood by a rule, and by sampling, which then costs `az.loo` a nat in
# 400 rows. It is measured at so many draws, and with up to so many levels for one latent and more.
_ROUGH, _TRIED, _LEVELS = (0.01, 0.05), 64, (7, 3)


def posterior_data(posterior: Posterior, found: Draws, labels: Mapping[str, Any]) -> Any:
    """For a table so large that all would not fit in memory, its rows get only every kth draw."""
    from xarray import DataArray, Dataset

    bound, table, (chains, draws, _) = posterior.bound, posterior.table, found.theta.shape
    axes: dict[str, Any] = {"chain": range(chains), "draw": range(draws)}
    shown = jax.vmap(jax.vmap(lambda one: bound.description.export(bound.space.constrain(one))))
    params, variables = evaluate(shown, found.theta), {}
    for key in bound.description.params:
        for name, values in named_leaves({key: params[key]}).items():
            label = name.replace("/", ".") + "_" * (name in axes)  # To ArviZ, / makes a group.
            places = axis_labels(name, values.shape[2:], labels.get(name))
            own = axes | {f"{label}_dim_{i}": one for i, one in enumerate(places)}
            variables[label] = DataArray(values, own, list(own))
    statistics = {name: DataArray(one, axes, list(axes)) for name, one in found.statistics.items()}
    groups = {"posterior": Dataset(variables), "sample_stats": Dataset(statistics)}

    stride = 1 + 16 * chains * draws * len(table) * (1 + table.layout.width) // MEMORY_LIMIT
    thetas = np.vstack(found.theta[:, ::stride])
    tried = thetas[posterior.rng.integers(len(thetas), size=_TRIED)]
    terms, resolved = zip(
        *(_resolved(one, bound.space.constrain, tried) for one in posterior.target.terms),
        strict=True,
    )
    likelihood, replicates = _of_rows(posterior, terms, thetas)
    axes["draw"], units = axes["draw"][::stride], {"row": row_coordinates(table.row_labels)}
    cells = units | ({"column": table.layout.names} if table.layout.width > 1 else {})
    if table.groups:
        order = np.argsort(table.groups.codes)
        likelihood, units = (
            likelihood[:, order],
            {"group": row_coordinates(table.group_labels[order])},
        )
    for name, values, own in [
        ("observed_data", table.rows(), cells),
        ("posterior_predictive", replicates, axes | cells),
        ("log_likelihood", likelihood, axes | units),
    ]:
        groups[name] = Dataset({"x": (list(own), values.reshape([*map(len, own.values())]))}, own)
    if not all(resolved):
        del groups["log_likelihood"]
        warn(
            "There is no `log_likelihood`, as the latents are too hard to integrate out at each "
            "draw. The posterior holds. To choose a model, use `compare` on held-out rows."
        )
    return container(groups)


def _of_rows(
    posterior: Posterior, terms: Sequence[Term], thetas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """At each θ, in the user's units: each unit's log-likelihood, and a new copy of the table."""
    bound, table, rng, supply = posterior.bound, posterior.table, posterior.rng, posterior.supply
    if not (supply.terms or bound.known.normalised):
        supply.sketch(rng.permutation(thetas)[:_ANCHORS], min(_PER_ROW * len(table), _MOST))
    pools = [one.integrals for one in supply.terms]
    cells, closed_form = table.rows(), bound.description.log_normaliser
    slopes = table.by_unit(np.log(np.where(np.isnan(cells), 1, bound.units.slope(cells))).sum(1))

    def at(draw: tuple[Array, Array]) -> tuple[Array, list[Array]]:
        params = bound.space.constrain(draw[0])
        found = jnp.asarray(slopes) - (closed_form(params) if closed_form else 0)
        for integrals, units, owners, sign, _ in terms:
            found = found.at[units].add(sign * integrals.log_masses(params)[owners])
        keys = jax.random.split(draw[1], len(posterior.pieces))
        return found, [
            _copy(key, params, piece.bound.remainder, empty, pool)
            for key, piece, empty, pool in zip_longest(
                keys, posterior.pieces, posterior.empty, pools
            )
        ]

    draws = thetas, rng.integers(2**32, size=(len(thetas), 2), dtype=np.uint32)
    batches = np.resize(np.arange(len(thetas)), (_BATCHES, -(-len(thetas) // _BATCHES)))
    program = stage(partial(jax.lax.map, at), take(draws, batches[0]))
    runs = Devices().side_by_side([partial(program.run, take(draws, one)) for one in batches], "")
    found = [next(runs) for _ in counted(batches, "replicates")]
    likelihood, copies = jax.tree.map(lambda *each: np.vstack(each)[: len(thetas)], *found)
    replicates = np.empty((len(thetas), *cells.shape))
    for piece, own in zip(posterior.pieces, copies, strict=True):
        piece.scatter(replicates, piece.bound.units.decode(own), 1)
    return likelihood, replicates


def _copy(
    key: Array,
    params: Params,
    model: BoundModel,
    distinct: Empty,
    pool: Pool | None,
) -> Array:
    """A draw with new latents for each unit, whose empty row is among the `distinct` ones.

    Proper distributions give their own. All else is picked from particles by their weights.
    """
    empty, owners = distinct
    keys = jax.random.split(key, len(owners) + 1)
    points: tuple = take(empty, owners), *np.zeros((2, len(owners), 0))
    if pool:
        ends = jax.nn.softmax(pool.terms(params)).cumsum(1) + np.arange(len(empty.x))[:, None]
        chosen = jnp.searchsorted(ends.ravel(), owners + jax.random.uniform(keys[0], owners.shape))
        points = take(jax.tree.map(jnp.asarray, pool.points), (owners, chosen % ends.shape[1]))
    return jax.vmap(model.draw, (0, None, 0, 0, 0))(keys[1:], params, *points)[0]


def _resolved(term: Term, constrain: Program, thetas: np.ndarray) -> tuple[Term, bool]:
    """With nodes for sampled latents that the next finer ones agree with, if there are any such."""

    def values(framed: Framed) -> np.ndarray:
        return evaluate(partial(jax.lax.map, lambda one: framed.log_masses(constrain(one))), thetas)

    if not (framed := term.integrals).sampled:
        return term, True
    found = values(framed)
    for level in range(1, _LEVELS[framed.integrand.size > 1] + 1):
        before, found = found, values(finer := replace(framed, steps=CLOSELY, level=level))
        if np.sqrt(np.mean((found - before) ** 2)) < _ROUGH[framed.integrand.size > MOST_AXES]:
            return term._replace(integrals=framed), True
        framed = finer
    return term, False
