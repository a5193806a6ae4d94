"""What a file holds of a fit. The parameters in the user's form are the truth in it.

Every key and every order in a file is written out, here or in `tables`, `settings` and
`signature`. None is taken from a class, so the classes are free to change.
"""

from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
import pandas as pd

from sm_latent.errors import DataError, Finding, ModelError
from sm_latent.estimating import Products
from sm_latent.fitting.record import Record
from sm_latent.fitting.storage import container, settings
from sm_latent.fitting.storage.container import FilePath
from sm_latent.fitting.storage.migrations import upgrade
from sm_latent.fitting.storage.priors import describe_priors, restore_priors
from sm_latent.fitting.storage.signature import mismatch, sign
from sm_latent.fitting.storage.tables import describe_table, restore_table
from sm_latent.frontends import BoundModel, ModelLike, bind
from sm_latent.frontends.priors import Laws
from sm_latent.inference.sandwich import Sandwich
from sm_latent.model import Params
from sm_latent.model.parameters import named_leaves

_STORED_CURVATURE = 500  # The most parameters for which a file holds the penalty's Hessian.

# On the left is a key in the file, which never changes. On the right is the field that it stands
# for. To rename a field, change the right side alone.
_RECORD = {
    "converged": "converged",
    "method": "method",
    "reason": "reason",
    "seed": "seed",
    "rows": "rows",
    "empty_rows": "empty_rows",
    "averaged": "averaged",
    "restarts": "restarts",
}
_SANDWICH = {
    "theta": "theta",
    "free": "free",
    "root": "root",
    "step": "step",
    "noise_root": "noise_root",
    "error": "error",
    "flat": "flat",
    "flat_tolerance": "flat_tolerance",
    "uncurved": "uncurved",
    "uncurved_tolerance": "uncurved_tolerance",
    "lone": "lone",
    "lone_tolerance": "lone_tolerance",
    "df": "df",
    "lags": "lags",
    "visits": "visits",
    "debiased": "debiased",
}


class Saved(NamedTuple):
    bound: BoundModel
    record: Record
    params: Params
    sandwich: Sandwich | None = None
    errors: dict[str, Any] | None = None  # Those of the entries, as version 1 kept them.


def write_fit(path: FilePath, saved: Saved, **sections: object) -> None:
    """Write the fit, and any further `sections` beside it."""
    bound, record, params, sandwich, errors = saved
    content = {
        "params": named_leaves(params),
        "data": describe_table(bound.sample),
        "held_out": None if record.held_out is None else describe_table(record.held_out),
        # A posterior needs all rows, and so do predictions for a known group.
        "whole": record.whole
        and bool(bound.grouped or bound.prior)
        and describe_table(record.fitted_rows(bound)),
        "transform": bound.transform,
        "prior": bound.prior and describe_priors(bound.prior.given),
        "model": sign(bound, bound.space.params(record.theta)),
        "objective": settings.describe_objective(record.objective),
        "engine": settings.describe_engine(record.engine),
        "record": {key: getattr(record, field) for key, field in _RECORD.items()},
        "findings": [[one.name, one.message] for one in record.findings],
        "history": {
            name: column.tolist() if name == "stage" else column.to_numpy()
            for name, column in record.history.items()
        },
        "free": {
            "theta": record.theta,
            "at_edge": record.at_edge,
            "l1": record.l1,
            "curvature": _hessian(record),
            "names_at_edge": sorted(set(bound.space.owners[record.at_edge])),
            "names_with_l1": sorted(set(bound.space.owners[record.l1 > 0])),
        },
        "uncertainty": errors,
        "sandwich": sandwich
        and {
            **{key: getattr(sandwich, field) for key, field in _SANDWICH.items()},
            "findings": tuple((one.name, one.message) for one in sandwich.findings),
        },
    }
    container.write(path, content | sections)


def read_fit(path: FilePath, model: ModelLike, prior: Laws | None) -> Saved:
    content = upgrade(container.read(path))
    prior = restore_priors(content["prior"], prior)
    try:
        bound = bind(model, restore_table(content["data"]), content["transform"], prior)
        params = _params(bound, content["params"])
        free = _free(bound, params, content["free"])
        if why := mismatch(bound, bound.space.params(free["theta"]), content["model"]):
            raise ModelError(f"{why}.")
    except (ModelError, DataError) as error:
        family = content["model"]["family"]
        raise ModelError(
            f"The model does not match the fit in {path}: {error} Pass the model that was "
            f"fitted{f', {family}' if family else ''}."
        ) from error

    history = pd.DataFrame(content["history"])
    whole = restore_table(content["whole"]) if content["whole"] else None
    record = Record(
        **{field: content["record"][key] for key, field in _RECORD.items()},
        theta=free["theta"],
        at_edge=free["at_edge"],
        l1=free["l1"],
        curvature=_products(free["curvature"]),
        findings=_findings(content["findings"]),
        history=history.set_axis(pd.RangeIndex(1, len(history) + 1, name="step")),
        objective=settings.restore_objective(content["objective"], bound),
        engine=settings.restore_engine(content["engine"]),
        held_out=content["held_out"] and restore_table(content["held_out"]),
        whole=(whole, whole.digest()) if whole else None,
    )
    sandwich, saved = None, content["sandwich"]
    if saved and free is content["free"]:  # It is in the coordinates of that θ.
        fields = {field: saved[key] for key, field in _SANDWICH.items()}
        sandwich = Sandwich(**fields, findings=tuple(_findings(saved["findings"])))
    return Saved(bound, record, params, sandwich, content["uncertainty"])


def _hessian(record: Record) -> np.ndarray | None:
    """A penalty is code, so a file has only its Hessian, or one NaN where that is too large."""
    if record.curvature is None:
        return None
    if record.curvature is _unsaved or len(record.theta) > _STORED_CURVATURE:
        return np.full((1, 1), np.nan)
    return np.array([record.curvature(axis) for axis in np.eye(len(record.theta))])


def _products(hessian: np.ndarray | None) -> Products | None:
    if hessian is None:
        return None
    return _unsaved if np.isnan(hessian).any() else hessian.dot


def _unsaved(_: np.ndarray) -> NoReturn:
    raise ModelError(
        "Standard errors need this fit's penalty, which is code and was not saved. "
        "Fit again with `init=fit.params`, and call `summary()` before `save`."
    )


def _findings(pairs: list) -> list[Finding]:
    return [Finding(name=name, message=message) for name, message in pairs]


def _params(bound: BoundModel, saved: dict[str, np.ndarray]) -> Params:
    """The saved arrays, in the containers that the model uses."""
    like = bound.export(bound.description.params)
    ours = named_leaves(like)
    if set(ours) != set(saved):
        raise ModelError(f"its parameters are {list(ours)}, and the saved ones {list(saved)}.")
    for name, value in ours.items():
        if value.shape != saved[name].shape:
            shapes = f"the shape {value.shape}, and the saved one {saved[name].shape}"
            raise ModelError(f"its parameter {name!r} has {shapes}.")
    params = jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in ours])
    return {name: params[name] for name in like}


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
