"""Recognising a model of the whole table that was passed as if it were of one row."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model.control_flow import Site
from sm_latent.frontends.numpyro_model.run import Function
from sm_latent.frontends.numpyro_model.survey import TRACING_ERRORS, first_run

_NO_PLATE = "of all rows"
_SUBSET = 1000  # A sample of this many rows or more may be only a part of its table.


def of_whole_table(model: Function, count: int) -> Function:
    """`model`, with the plate of its rows if it is not meant for one of them.

    One with no `param` can only be Bayesian, and so it is read as NumPyro reads it, on the whole
    table. If its rows are in no plate, it is given one that holds no site.
    """
    if plate := _row_plate(model, count):
        return replace(model, plate=plate)
    with suppress(*TRACING_ERRORS):
        if first_run(model)[0].params:
            return model

    def call(x: Array, *rest: object) -> object:
        numpyro.plate(_NO_PLATE, len(x))
        return model.call(x, *rest)

    whole = replace(model, call=call, plate=_NO_PLATE)
    try:
        run = first_run(replace(whole, plate=None, call=lambda x, c, _: call(x[None], c[None])))[0]
    except (*TRACING_ERRORS, RuntimeError):  # NumPyro's `scan` raises that for a wrong shape.
        return model
    if run.params or not run.latents:
        return model
    plates = (name for name, size in _table_plates(model, count) if size in (None, count))
    return next((replace(model, plate=name) for name in plates), whole)


def _row_plate(model: Function, count: int) -> str | None:
    """The plate of the rows, if the model cannot be meant for one of a table's `count` rows.

    That is so if it fails on one row, or if a plate that is as long as the table repeats the row.
    """
    try:
        run = first_run(model)[0]
    except ModelError:
        raise
    except TRACING_ERRORS:
        sizes = dict(_table_plates(model, count))  # One that follows the rows comes first.
        return min(sizes, key=lambda name: sizes[name] or 0, default=None)

    suspects, lone = set(), np.prod(model.shape) == 1
    for name, site in run.observed.items():
        repeats = _repeats(site)
        for frame in site["cond_indep_stack"]:
            if frame.dim - site["fn"].event_dim in repeats or (lone and frame.size == 1):
                suspects.add(frame.name)
        if not site["cond_indep_stack"] and any(_is_table(n, count) for n in repeats.values()):
            raise ModelError(
                f"Site {name!r} has an entry for each row of the table, and the model is given one "
                "row at a time, so it uses an array from outside. Put that array in the table, and "
                "name its columns in `given=`."
            )
    for name, size in _table_plates(model, count) if suspects else ():
        if name in suspects and (size is None or size == count or _is_table(size, count)):
            return name
        if name in suspects and not _has_own_entries(model, name):
            raise ModelError(
                f"Plate {name!r} counts one row {size} times. If it is the plate of the rows, use "
                f"Model.from_numpyro(model, plate={name!r}). Otherwise write it with `.expand`."
            )
    return None


def _is_table(length: int, count: int) -> bool:
    """Whether an axis is as long as the table, which a few rows could be by chance."""
    return length == count > 10 or length > count >= _SUBSET


def _repeats(site: Site) -> dict[int, int]:
    """The length of each axis, counted from the end, along which an observed value is repeated."""
    whole, own = site["fn"].shape()[::-1], jnp.shape(site["value"])[::-1]
    return {-1 - i: n for i, n in enumerate(whole) if n > 1 and own[i : i + 1] in ((), (1,))}


def _table_plates(model: Function, count: int) -> Iterator[tuple[str, int | None]]:
    """The plates that could hold the table. The size is None if it follows the rows."""
    few, more = (_plate_sizes(model, rows) for rows in (1, 3))
    for name, size in few.items():
        if size == 1 and more.get(name) == 3:
            yield name, None
        elif size >= max(count, 2) and size not in model.shape:
            yield name, size


def _plate_sizes(model: Function, rows: int) -> dict[str, int]:
    table = replace(
        model,
        call=lambda x, c, _: model.call(jnp.stack([x] * rows), jnp.stack([c] * rows)),
    )
    try:
        run = first_run(table)[0]
    except TRACING_ERRORS:
        return {}
    frames = (frame for site in run.sites.values() for frame in site["cond_indep_stack"])
    return {frame.name: frame.size for frame in frames}


def _has_own_entries(model: Function, plate: str) -> bool:
    """Whether the plate's entries are other things than rows, such as a product's experts."""
    try:
        first_run(replace(model, plate=plate), with_terms=True)
    except TRACING_ERRORS:
        return True
    return False
