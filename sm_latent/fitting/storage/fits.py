"""What a file holds of a fit. The parameters in the user's form are the truth in it."""

import os
from dataclasses import astuple
from itertools import starmap
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from sm_latent._linear import root_of
from sm_latent.data import Layout, RowDependence, Table
from sm_latent.data.covariates import Argument, Covariate, Covariates
from sm_latent.data.text import TextColumn
from sm_latent.errors import DataError, Finding, ModelError
from sm_latent.fitting.record import Record
from sm_latent.fitting.storage import container, settings
from sm_latent.fitting.storage.codec import storable_label
from sm_latent.fitting.storage.signature import mismatch, sign
from sm_latent.frontends import BoundModel, bind
from sm_latent.inference.sandwich import Sandwich
from sm_latent.model import Params
from sm_latent.solvers import Penalty

_PLAIN_FIELDS = "converged", "method", "seed", "rows", "empty_rows", "averaged", "restarts"
_LATER_FIELDS = "given", "arguments", "ignored", "header", "dependence", "text"  # Not in version 1.


class Saved(NamedTuple):
    bound: BoundModel
    record: Record
    params: Params
    sandwich: Sandwich | None = None
    errors: dict[str, Any] | None = None  # Those of the entries, as version 1 kept them.


def write_fit(path: str | os.PathLike[str], saved: Saved, **sections: Any) -> None:
    """Write the fit, and any further `sections` beside it."""
    bound, record, params, sandwich, errors = saved
    content = {
        "params": _named_leaves(params),
        "data": _table_content(bound.sample),
        "held_out": None if record.held_out is None else _table_content(record.held_out),
        "transform": bound.transform,
        "model": sign(bound, _own_form(bound, params, record.theta)),
        "objective": settings.describe_objective(record.objective),
        "engine": settings.describe_engine(record.engine),
        "record": {name: getattr(record, name) for name in _PLAIN_FIELDS},
        "findings": [list(finding) for finding in record.findings],
        "history": {
            name: column.tolist() if name == "stage" else column.to_numpy()
            for name, column in record.history.items()
        },
        "free": {
            "theta": record.theta,
            "at_edge": record.at_edge,
            "l1": record.penalty.weights,
            "curvature": record.curvature_to_store(),
            "names_at_edge": sorted(set(bound.space.owners[record.at_edge])),
            "names_with_l1": sorted(set(bound.space.owners[record.penalty.weights > 0])),
        },
        "uncertainty": errors,
        "sandwich": sandwich and sandwich._asdict(),
    }
    container.write(path, content | sections)


def read_fit(path: str | os.PathLike[str], model: Any) -> Saved:
    content = container.read(path)
    try:
        bound = bind(model, _table(content["data"]), content["transform"])
        params = _params(bound, content["params"])
        free = _free(bound, params, content["free"])
        if why := mismatch(bound, _own_form(bound, params, free["theta"]), content["model"]):
            raise ModelError(f"{why}.")
    except (ModelError, DataError) as error:
        family = content["model"]["family"]
        raise ModelError(
            f"The model does not match the fit in {path}: {error} Pass the model that was "
            f"fitted{f', {family}' if family else ''}."
        ) from error

    history = pd.DataFrame(content["history"])
    record = Record(
        **{name: content["record"][name] for name in _PLAIN_FIELDS},
        theta=free["theta"],
        at_edge=free["at_edge"],
        penalty=Penalty(None, free["l1"]),
        stored_curvature=free["curvature"],
        findings=[Finding(*pair) for pair in content["findings"]],
        history=history.set_axis(pd.RangeIndex(1, len(history) + 1, name="step")),
        objective=settings.restore_objective(content["objective"], bound),
        engine=settings.restore_engine(content["engine"]),
        held_out=content["held_out"] and _table(content["held_out"]),
    )
    sandwich = None
    if content.get("sandwich") and free is content["free"]:  # It is in the coordinates of that θ.
        saved = content["sandwich"]
        if "covariance" in saved:  # Version 2 holds the matrices, and not their roots.
            saved["root"], saved["noise_root"] = (
                root_of(saved.pop(name)).T for name in ("covariance", "noise")
            )
        sandwich = Sandwich(**saved)
        sandwich = sandwich._replace(findings=tuple(starmap(Finding, sandwich.findings)))
    return Saved(bound, record, params, sandwich, content["uncertainty"])


def _named_leaves(params: Params) -> dict[str, np.ndarray]:
    """Each array under its path, such as `net.layers.0`."""
    named: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(params):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        while name in named:
            name += "'"
        named[name] = np.asarray(leaf, np.float64)
    return named


def _params(bound: BoundModel, saved: dict[str, np.ndarray]) -> Params:
    """The saved arrays, in the containers that the model uses."""
    like = bound.export(bound.description.params)
    ours = _named_leaves(like)
    if set(ours) != set(saved):
        raise ModelError(f"its parameters are {list(ours)}, and the saved ones {list(saved)}.")
    for name, value in ours.items():
        if value.shape != saved[name].shape:
            shapes = f"the shape {value.shape}, and the saved one {saved[name].shape}"
            raise ModelError(f"its parameter {name!r} has {shapes}.")
    params = jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in ours])
    return {name: params[name] for name in like}


def _own_form(bound: BoundModel, params: Params, theta: np.ndarray) -> Params:
    try:
        return bound.restore(params)
    except ModelError:  # An estimate that was rounded onto its edge has no inverse.
        return bound.space.params(theta)


def _free(bound: BoundModel, params: Params, saved: dict[str, Any]) -> dict[str, Any]:
    """The saved θ and what goes with it or, if θ now means something else, the nearest thing."""
    owners = bound.space.owners
    if len(saved["theta"]) == len(owners):
        with np.errstate(all="ignore"):
            implied = bound.export(bound.space.params(saved["theta"]))
        pairs = zip(jax.tree.leaves(implied), jax.tree.leaves(params), strict=True)
        if all(np.allclose(a, b, 1e-5, 1e-7 * np.abs(b).max(initial=0)) for a, b in pairs):
            return saved
    smooth = saved["curvature"] is not None and saved["curvature"].any()
    sparse = np.isin(owners, saved["names_with_l1"])
    return {
        "theta": bound.space.free(bound.restore(params)),
        "at_edge": np.isin(owners, saved["names_at_edge"]),
        "l1": sparse * saved["l1"].max(),
        "curvature": np.full((1, 1), np.nan) if smooth else None,
    }


def _table_content(table: Table) -> dict[str, Any]:
    index, layout = table.row_labels, table.layout
    numeric = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iuf"
    return {
        "values": table.rows(),
        "row_shape": layout.shape,
        "columns": _storable(layout.labels),
        "index": index.to_numpy() if numeric else list(map(storable_label, index)),
        "index_names": list(map(storable_label, index.names)),
        "incomplete": table.incomplete,
        "covariates": table.covariates(),
        "given": _storable(tuple(map(astuple, layout.given.columns))),
        "arguments": tuple(map(astuple, layout.given.arguments)),
        "ignored": _storable(layout.ignored),
        "header": _storable(layout.header),
        "text": _storable(tuple((one.key, one.levels) for one in layout.text)),
        "dependence": vars(table.dependence) | {"column": _storable(table.dependence.column)},
    }


def _storable(labels: Any) -> Any:
    return tuple(map(_storable, labels)) if isinstance(labels, tuple) else storable_label(labels)


def _table(saved: dict[str, Any]) -> Table:
    labels, names = saved["index"], saved["index_names"]
    if len(names) > 1:
        index = pd.MultiIndex.from_tuples(labels, names=names)
    else:
        index = pd.Index(labels, name=names[0], tupleize_cols=False)
    saved = dict.fromkeys(_LATER_FIELDS, ()) | saved
    given = Covariates(
        tuple(starmap(Covariate, saved["given"])), tuple(starmap(Argument, saved["arguments"]))
    )
    parts = saved["ignored"], saved["header"], tuple(starmap(TextColumn, saved["text"]))
    layout = Layout(saved["row_shape"], saved["columns"], given, *parts)
    c = saved["covariates"] if given else None
    dependence = RowDependence(**dict(saved["dependence"]))
    return Table(saved["values"], layout, index, None, saved["incomplete"], c, dependence)
