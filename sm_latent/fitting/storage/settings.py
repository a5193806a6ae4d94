"""Objectives and engines as plain data. One that holds code is kept as a description."""

import re
from dataclasses import dataclass
from typing import Any, NoReturn

from sm_latent.errors import ModelError
from sm_latent.fitting.storage.codec import is_plain
from sm_latent.frontends import BoundModel
from sm_latent.objectives import (
    Denoising,
    Implicit,
    Likelihood,
    Objective,
    ParzenExplicit,
    ParzenImplicit,
    Sliced,
)
from sm_latent.posterior import HMC, NUTS, Engine, Enumerate, Orthant, Quadrature

# For each name in a file: the class, and the public arguments that are saved as its settings.
_ENGINE = "chains", "draws", "frame"
_CLASSES: dict[str, tuple[type, tuple[str, ...]]] = {
    "Implicit": (Implicit, ("regularization", "scale", "margin", "cap")),
    "Likelihood": (Likelihood, ()),
    "Sliced": (Sliced, ("projections", "scale")),
    "Denoising": (Denoising, ("sigma", "levels", "scale")),
    "ParzenExplicit": (ParzenExplicit, ("sigma",)),
    "ParzenImplicit": (ParzenImplicit, ("sigma",)),
    "HMC": (HMC, (*_ENGINE, "steps")),
    "NUTS": (NUTS, (*_ENGINE, "max_tree_depth")),
    "Enumerate": (Enumerate, (*_ENGINE, "steps")),
    "Orthant": (Orthant, (*_ENGINE, "steps")),
    "Quadrature": (Quadrature, (*_ENGINE, "steps")),
}


@dataclass(frozen=True)
class _Unsaved(Objective):
    """What a loaded fit knows of an objective that held code."""

    text: str
    scale: object
    _noisy: bool = False
    _needs_curvature: bool = True

    def __repr__(self) -> str:
        return self.text

    def _probes(self, *_: object) -> NoReturn:
        raise ModelError(
            f"This needs the fit's objective, {self.text}, which holds code and was not saved. "
            "Fit again with `init=fit.params`, and call `summary()` before `save`."
        )

    @property
    def _loss(self) -> NoReturn:
        self._probes()


def stable_repr(value: object) -> str:
    """The `repr`, without the addresses that differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def describe_objective(objective: Objective) -> dict[str, Any]:
    return {
        **_describe(objective),
        "scale": getattr(objective, "scale", None),
        "noisy": objective._noisy,
        "needs_curvature": objective._needs_curvature,
    }


def restore_objective(saved: dict[str, Any], bound: BoundModel) -> Objective:
    if saved["class"]:
        return _CLASSES[saved["class"]][0](**saved["settings"])
    default = bound.model._objective
    if default is not None and stable_repr(default) == saved["text"]:
        return default
    return _Unsaved(saved["text"], saved["scale"], saved["noisy"], saved["needs_curvature"])


def describe_engine(engine: Engine) -> dict[str, Any]:
    return _describe(engine, _ENGINE)


def restore_engine(saved: dict[str, Any]) -> Engine:
    """A user's own engine gives way to HMC, which draws from the same posterior."""
    return _CLASSES[saved["class"] or "HMC"][0](**saved["settings"])


def _describe(value: Objective | Engine, common: tuple[str, ...] = ()) -> dict[str, Any]:
    """Of a user's own class, or one with code among its settings, only the `common` ones stay."""

    def described(name: str | None, arguments: tuple[str, ...]) -> dict[str, Any]:
        settings = {one: getattr(value, one) for one in arguments}
        return {"class": name, "settings": settings, "text": stable_repr(value)}

    for name, (kind, arguments) in _CLASSES.items():
        if type(value) is kind and is_plain(whole := described(name, arguments)):
            return whole
    return described(None, common)
