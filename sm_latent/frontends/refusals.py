"""Refusals of a bound model, and of values it cannot take. `BoundModel` has them as methods."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import dependence, picked_by
from sm_latent._jax import evaluate, in_batches, indexes_out_of_bounds, stage
from sm_latent._numbers import as_float
from sm_latent.data import Row, Table
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends.tracing import any_point, site_terms
from sm_latent.model import Description, Params
from sm_latent.model.description import Sites
from sm_latent.model.interactions import spans

if TYPE_CHECKING:
    from sm_latent.frontends.binding import BoundModel

_BATCH = 4096  # Rows whose indices are checked at a time.
_INDEXING = (
    "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add", "scatter-max",
    "scatter-min", "scatter-mul",
)  # fmt: skip


def check(bound: "BoundModel", table: Table) -> Table:
    """The table, unless a row lies outside the support or the model cannot take its covariates."""

    def complaint(row: np.ndarray, column: int) -> str:
        low, high = bound.ends[:, column]
        return (
            bound.columns.complaint(row, column)
            or f"outside the support [{low:g}, {high:g}]. Correct one or the other."
        )

    if bound.layout.given:
        _check_covariates(bound, table)
    if bound.description.shared:
        _check_groups(bound, table)
    if (bound.units.logged | ~bound.columns.support.real).any():
        bound.units.check(table)
        table.refuse(lambda x: bound.columns.outside(as_float(bound.units.encode(x))), complaint)
    return table


def check_meaning(bound: "BoundModel") -> None:
    """Refuse to fit a model whose answer would not be the one that its author means."""
    description = bound.description
    description.check_meaning()

    def log_joint(c: Array, z: Params) -> dict[str, Array]:
        params, x = jax.tree.map(jnp.asarray, (description.params, bound.columns.centre))
        return description.terms(params, x, lambda name, _: z[name], c)

    if bound.layout.given and any(one.size > 1 for one in description.latents.values()):
        *point, c, params = any_point(bound.flattened, bound.columns.centre)
        values = stage(
            lambda x, u, h, c: bound.flattened.given(c).trace(params, x, u, u, h)[1], *point, c
        )
        for name in sorted(picked_by(log_joint, c, values.shapes).difference(description.shared)):
            raise ModelError(
                f"A covariate indexes the latent {name!r}, as if rows shared it, but each row has "
                "latents of its own. For a random effect, the latent must be in a `numpyro.plate`, "
                "and that covariate's column must be `groups=`. Only one column can be, so for "
                "crossed or nested groups make the other effects parameters, which may have priors."
            )
    for name in description.atomic:
        if name in description.latents or any(bound.transform) or not bound.known.normalised:
            raise ModelError(
                f"Site {name!r} is censored or has a hurdle, so it gives some rows a chance and "
                "not a density, and no normaliser can be found. It must observe a column as it is, "
                "with no `transform=` or other `support=`, in a model made of NumPyro's proper "
                "distributions with no factor."
            )


def require_shared_latents(description: Description) -> None:
    if description.latents and not description.latents.keys() & description.shared:
        raise ModelError(
            f"None of the latents {list(description.latents)} belongs to a group. In a NumPyro "
            "model, put one in a plate and index it by the group's code, as in `u[subject]`. If "
            "the groups share no latents, use `clusters=`."
        )


def _check_groups(bound: "BoundModel", table: Table) -> None:
    """Refuse covariates by which the rows of a group would disagree on its own sites."""
    params, x, c, u = as_float(jax.tree.map(lambda leaf: leaf[0], bound.trials()))
    h = as_float(bound.discrete.states[0])
    terms = stage(site_terms(bound.flattened), x, u, h, c, params)

    def own(c: Array) -> Array:
        return sum(map(terms(x, u, h, c, params).get, bound.description.shared))

    if dependence(own, c, on=(0,)):
        table.require_constant(
            in_batches(own, _BATCH, c.shape)(table.covariates()),
            f"A covariate in the group's own sites {list(bound.description.shared)}",
            "To let it vary, multiply the latent by it in the row's site.",
        )


def require_no_atoms(bound: "BoundModel", purpose: str, *, hurdles: bool = True) -> None:
    """Refuse what needs a density in x. Unless it cannot take `hurdles`, only censoring matters."""
    description = bound.description
    for name in description.atomic if hurdles else description.censored:
        raise ModelError(
            f"{purpose} cannot be had, as site {name!r} is censored or has a hurdle, and so gives "
            "some rows a chance and not a density. Judge the model by `log_prob` on held-out rows."
        )


def observed_spans(bound: "BoundModel", terms: Sites | None) -> dict[str, list[slice]]:
    """For each number that these sites give, the columns in it. The latents' own do not count."""
    if terms is None:
        return {}
    model = replace(bound.flattened, description=replace(bound.description, terms=terms))
    found = spans(site_terms(model), *any_point(model, bound.columns.centre))
    return {name: found[name] for name in found if name not in bound.description.latents}


def require_integrable(bound: "BoundModel", holes: np.ndarray) -> None:
    """Refuse to integrate over a cell of a censored or a hurdle site, unless it is peeled."""
    names = bound.description.atomic if (holes & bound.unpeeled).any() else ()
    found = observed_spans(bound, bound.description.observed) if names else {}
    for name in names:
        if any((holes & bound.unpeeled)[:, span].any() for span in found.get(name, ())):
            raise ModelError(
                f"Site {name!r} is censored or has a hurdle, so it has no density to integrate. A "
                "row may lack its value only if no other site depends on that. Drop such rows, and "
                'leave out method="annealing".'
            )


@contextmanager
def differentiating() -> Iterator[None]:
    """Around a trace of the model's derivatives, which JAX may have no rule for."""
    try:
        yield
    except ModelError:
        raise
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ModelError(
            "The model uses a function that JAX cannot differentiate twice. If that is part of a "
            "normaliser, leave it out and write the rest as a `numpyro.factor`. Otherwise give it "
            f"a rule with `jax.custom_jvp`. JAX said: {error}"
        ) from error


def _check_covariates(bound: "BoundModel", table: Table) -> None:
    """Refuse those that are not whole where the model needs it, or that lie beyond an array."""
    given, marks = bound.description.covariates, bound.index_faults
    integer = np.zeros(len(given), bool)
    for argument in given.arguments:
        integer[np.array(argument.places)] |= argument.integer
    complaint = "but the model needs a whole number there."
    table.refuse(lambda c: integer & (c % 1 != 0), complaint, covariates=True)
    if not marks:
        return
    for start, c in table.chunks(covariates=True):
        for row in np.flatnonzero(marks(c)):
            # The covariate to blame is one that mends the row if it is set to zero.
            mends = ~marks(c[row] * (1 - np.eye(len(given))))
            blamed = ", ".join(
                f"{one.key!r} = {one.decode(value).tolist()[0]!r}".removesuffix(".0")
                for one, value, guilty in zip(
                    table.layout.given.columns, c[row, :, None], mends, strict=True
                )
                if guilty or not mends.any()
            )
            raise DataError(
                f"In row {table.row_labels[start + row]}, the covariate {blamed} indexes beyond "
                "the end of an array in the model. Codes count from 0, and the array needs an "
                'entry for each level. To turn other numbers into codes, use `.astype("category")`.'
            )


def index_faults(bound: "BoundModel") -> Callable[[np.ndarray], np.ndarray] | None:
    """What marks the rows of covariates that index beyond an array, or None if none can.

    JAX clamps an index that is out of range, and says nothing.
    """
    *_, c, params = point = any_point(bound.flattened, bound.columns.centre)
    terms = stage(site_terms(bound.flattened), *point)

    def fails(c: Array) -> Array:
        return indexes_out_of_bounds(terms, *point[:3], c, params)

    if terms.graph.uses(*_INDEXING) and dependence(fails, c, on=(0,)):
        return in_batches(fails, _BATCH, c.shape)
    return None


def require_density_at_zeros(
    bound: "BoundModel", table: Table, margin: np.ndarray | None = None
) -> None:
    """Refuse shares of exactly 0 at which ℓ is not finite, unless a `margin` hides them."""
    _require_density(
        bound,
        table,
        bound.columns.together & (margin is None or np.isnan(margin)),
        "and the model has no finite density where that share is zero, as with log x or a "
        "Dirichlet. Use a model that is finite there, such as one of log(x + 0.001). Or fit with "
        "Implicit(margin=...), which uses the rows whose shares all exceed the margin, and leave "
        "the rows with zeros out of likelihoods.",
    )


def require_density_on_edges(bound: "BoundModel", table: Table) -> None:
    """Refuse values on a boundary at which ℓ is not finite, as a likelihood must."""
    _require_density(
        bound,
        table,
        bound.columns.support.linear,
        "on the boundary, where the model has no finite density, so the likelihood has no maximum. "
        "If it is a true zero, use a hurdle distribution. If it was rounded, use "
        "objective=Implicit(), which gives that cell no weight.",
    )


def _require_density(
    bound: "BoundModel", table: Table, columns: np.ndarray, complaint: str
) -> None:
    """In each block of rows, the first that lies on the boundary of each of the `columns` is tried.

    It is at fault if, at some random parameters and latents, ℓ is finite beside it but not on it.
    """
    support = bound.columns.support

    def on_edge(rows: np.ndarray) -> np.ndarray:
        x = bound.encode(rows)
        return columns & ((x <= as_float(support.lower)) | (x >= as_float(support.upper)))

    for start, rows in table.chunks() if support.bounded[columns].any() else ():
        edge = on_edge(rows)
        if len(chosen := start + np.unique(edge.argmax(0)[edge.any(0)])):
            params, *_, u = bound.trials()
            each = jax.vmap(partial(_is_lost, bound), (None, None, 0))
            lost = evaluate(jax.vmap(each, (0, 0, None)), params, u, bound.rows(table, chosen))
            table.take(chosen[lost.any(0)]).refuse(on_edge, complaint)


def _is_lost(bound: "BoundModel", params: Params, u: Array, row: Row) -> Array:
    """Whether ℓ is finite just inside the support, but not at the row itself."""
    x, joint = bound.padded(row.x), bound.joint().given(row.c)
    on, beside = (joint(params, one, u, jnp.ones_like(u)) for one in (x, bound.columns.interior(x)))
    return jnp.isfinite(beside) & ~jnp.isfinite(on)
