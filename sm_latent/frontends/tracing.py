"""Finding the shapes and the types in which a model expects a row."""

import itertools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from sm_latent._analysis import dependence
from sm_latent.data import Layout, Table
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends.model import Model
from sm_latent.frontends.numpyro_model.whole_table import TRACING_ERRORS
from sm_latent.geometry import Support
from sm_latent.model.latents import Flattened, is_half_line

_INDEXED = "integer or boolean type"  # JAX's words.
_FLOAT_INDEX = (
    "The model cannot be traced by JAX, as it indexes with a float. x is of floats unless all its "
    "columns have a discrete support: declare that, or use `.astype(int)` on a discrete column."
)


def flatten_model(model: Model, rows: np.ndarray, sample: Table) -> Flattened:
    """Trace the model. One column may reach it as a scalar or a vector, whichever it expects.

    A covariate of whole numbers reaches it as an integer only if it must, as an index must. The
    powers of an integer would overflow unseen. So it is with x, if all its columns are discrete.
    """
    layout, given = sample.layout, sample.layout.given.with_examples(sample.covariates())
    shapes = [layout.shape]
    if layout.width == 1:
        shapes.append((1,) if layout.shape == () else ())
    coded = tuple(one.integer for one in given.arguments)
    whole = tuple(given.within((sample.covariates() % 1 == 0).all(axis=0)))
    errors: list[Exception] = []

    def attempt(shape: tuple[int, ...], integers: Any, whole: bool) -> Flattened | None:
        own = replace(layout, shape=shape, given=given.with_integers(integers), whole=whole)
        try:
            return _trace(model, rows, own)
        except TRACING_ERRORS as error:
            errors.append(error)
            return None

    types = [False] if (rows % 1 > 0).any() else [False, True]
    for as_int, shape, chosen in itertools.product(types, shapes, dict.fromkeys([coded, whole])):
        if found := attempt(shape, chosen, as_int):
            integers = list(chosen)
            for i in np.flatnonzero(np.not_equal(chosen, coded)):
                if fewer := attempt(shape, [*integers[:i], False, *integers[i + 1 :]], as_int):
                    found, integers[i] = fewer, False
            return found
    # The first attempt in which nothing lacked an integer.
    error = errors[int(coded != whole)]
    if types[-1] and _INDEXED in str(error):
        error = errors[len(errors) // 2 + int(coded != whole)]
    raise _explain(error, layout) from error.__cause__ or error


def _trace(model: Model, rows: np.ndarray, layout: Layout) -> Flattened:
    description = model._describe(rows, layout)
    if layout.given and not description.covariates:
        raise ModelError(
            f"{model} has no place for covariates. Leave out `given=`, or write the model as a "
            "function that takes them."
        )
    if layout.whole:
        support = Support.parse(description.support, layout)
        if not all(support.geometry(column).discrete for column in range(layout.width)):
            raise ModelError(_FLOAT_INDEX)
    flattened = Flattened(description)
    try:
        return _checked(flattened, layout)
    except (TypeError, IndexError):  # Such as a float used as an index.
        if not flattened.discrete:
            raise
        return _checked(replace(flattened, binary_type=int), layout)


def _checked(model: Flattened, layout: Layout) -> Flattened:
    u = np.ones(len(model.where(is_half_line)))
    h = np.zeros(sum(latent.size for latent in model.discrete.values()))
    c = np.zeros(len(layout.given))
    args = c, model.description.params, np.zeros(layout.width), u, u, h
    levels = dependence(lambda c, *args: model.given(c).trace(*args)[0], *args, on=(2,))
    if not any(levels.values()):
        raise ModelError(
            f"The model never uses x: its sites are {list(levels)}. Pass `obs=x` to a sample site, "
            "or use x in a `numpyro.factor`. With a dict for `given`, x is the first argument "
            "that the dict does not name."
        )
    return model


def _explain(error: Exception, layout: Layout) -> Exception:
    if isinstance(error, ModelError | DataError):
        return type(error)(*error.args)
    said = f"{type(error).__name__}: {error}"
    if not layout.given and _INDEXED in said:
        return ModelError(f"{_FLOAT_INDEX} {said}")
    if _INDEXED in said:
        return ModelError(
            "The model indexes with a float. A vector of covariates is of floats unless all its "
            'entries are whole: pass the index by itself, as in given={"group": "Group", ...}, or '
            f"use `.astype(int)`. {said}"
        )
    if isinstance(error, jax.errors.UnexpectedTracerError):
        return ModelError(
            "A value escaped from a JAX loop or transformation in the model. A loop with sites in "
            "it needs `numpyro.contrib.control_flow.scan`, and `vmap` must give way to a plate. "
            + said
        )
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return ModelError(
            "The model cannot be traced by JAX, as it passes a row or a parameter to NumPy. Use "
            f"`jax.numpy`, and wrap an array in `jnp.asarray` before indexing it. {said}"
        )
    if any(word in said for word in ("shapes", "reshape", "dimension", "to unpack")):
        beside = f", beside {len(layout.given)} covariates" if layout.given else ""
        return DataError(
            f"The model does not fit rows of shape {layout.shape}. Check that the data have the "
            f"width that it expects ({layout.width} columns were given{beside}). JAX said: {error}"
        )
    return ModelError(
        f"The model cannot be traced by JAX on one row. {said}\nIf it is written for the whole "
        "table, put its rows in a `numpyro.plate`. No shape in it may depend on the data's values."
    )
