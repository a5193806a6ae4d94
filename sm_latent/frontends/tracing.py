"""Tracing a model for the first time, which settles the types in which it gets a row."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._analysis import dependence
from sm_latent._numbers import as_float
from sm_latent.data import Layout, Table
from sm_latent.data.frames import abridged
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends.model import Model
from sm_latent.frontends.numpyro_model.survey import TRACING_ERRORS
from sm_latent.model import Params
from sm_latent.model.latents import Flattened


class MismatchError(ModelError, DataError):
    """The model fails on a row of the data. Either of the two may be at fault."""


def flatten_model(model: Model, rows: np.ndarray, sample: Table) -> Flattened:
    """Trace the model. One column may reach it as a scalar or a vector, whichever it expects."""
    c = sample.covariates()
    layout = replace(sample.layout, given=sample.layout.given.with_examples(c))
    try:
        return _with_indices(model, rows, c, layout)
    except TRACING_ERRORS as error:
        if layout.width == 1:
            with suppress(*TRACING_ERRORS):
                return _with_indices(
                    model, rows, c, replace(layout, shape=() if layout.shape else (1,))
                )
        if isinstance(error, ModelError | DataError):
            raise
        raise _explain(error, layout) from error


def _with_indices(model: Model, rows: np.ndarray, c: np.ndarray, layout: Layout) -> Flattened:
    """A covariate of whole numbers reaches the model as an integer only if it must, as an index.

    The powers of an integer would overflow unseen. So floats are tried first. If they fail, all
    whole covariates become integers, and then each goes back to a float if the model allows it.
    """

    def trace(integers: list[bool]) -> Flattened:
        return _trace(model, rows, replace(layout, given=layout.given.with_integers(integers)))

    coded = [argument.integer for argument in layout.given.arguments]
    integers = layout.given.within((c % 1 == 0).all(axis=0))
    if integers != coded:
        with suppress(*TRACING_ERRORS):
            return trace(coded)
    found = trace(integers)
    for i in np.flatnonzero(np.not_equal(integers, coded)):
        with suppress(*TRACING_ERRORS):
            fewer = [*integers[:i], False, *integers[i + 1 :]]
            found, integers = trace(fewer), fewer
    return found


def _trace(model: Model, rows: np.ndarray, layout: Layout) -> Flattened:
    flattened = Flattened(model._describe(rows, layout))
    if layout.given and not flattened.description.covariates:
        raise ModelError(
            f"{model} has no place for covariates. Leave out `given=`, or write the model as a "
            "function that takes them."
        )
    try:
        return _using_x(flattened, rows[0])
    except (TypeError, IndexError):  # A binary latent may be an index too.
        if not flattened.discrete:
            raise
        return _using_x(replace(flattened, binary_type=int), rows[0])


def site_terms(model: Flattened) -> Callable[..., dict[str, Array]]:
    """Each site's term of the log joint, as a function of (x, u, h, c, params)."""

    def terms(x: Array, u: Array, h: Array, c: Array, params: Params) -> dict[str, Array]:
        return model.given(c).trace(params, x, u, jnp.ones_like(u), h)[0]

    return terms


def any_point(model: Flattened, x: np.ndarray) -> tuple:
    """Arguments at which to trace `site_terms`, with the row x."""
    description = model.description
    return as_float((x, *model.blank, np.zeros(len(description.covariates)), description.params))


def _using_x(model: Flattened, x: np.ndarray) -> Flattened:
    levels = dependence(site_terms(model), *any_point(model, x), on=(0,))
    if not any(levels.values()):
        raise ModelError(
            f"The model never uses x: its sites are {list(levels)}. Pass `obs=x` to a sample site, "
            "or use x in a `numpyro.factor`. With a dict for `given`, x is the first argument "
            "that the dict does not name."
        )
    return model


def _explain(error: Exception, layout: Layout) -> Exception:
    """What to tell the user of an error that JAX or the model's own code raised."""
    said = f"{type(error).__name__}: {error}"
    if isinstance(error, jax.errors.UnexpectedTracerError):
        return ModelError(
            "A value escaped from a JAX loop or transformation in the model. A loop with sites in "
            "it needs `numpyro.contrib.control_flow.scan`, and `vmap` must give way to a plate. "
            + said
        )
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return ModelError(
            "The model cannot be traced by JAX, as it passes a row or a parameter to NumPy. Use "
            "`jax.numpy`, and wrap an array in `jnp.asarray` before indexing it. Give a plate of "
            f"groups its size as a number, and not by `np.unique`. {said}"
        )
    return MismatchError(
        f"The model cannot be traced by JAX on one row of shape {layout.shape}, with "
        f"{len(layout.given)} covariates. {said}\nThe usual causes are these.\n"
        f"- x does not have the width that the model expects. It holds {abridged(layout.names)}. "
        "Name a covariate in `given=`, and other columns in `clusters=` or `weights=`.\n"
        "- It indexes with a float. x is of floats, and so is a vector of covariates unless all "
        "its entries are whole. Use `.astype(int)`.\n"
        "- It is written for the whole table. Put its rows in a `numpyro.plate`.\n"
        "- A shape or an `if` in it depends on the data's values. Use `jnp.where`, and give a "
        "plate of groups its size as a number."
    )
