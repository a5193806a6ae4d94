"""Objectives and engines as plain data. One that holds code is kept as a description."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from sm_latent.errors import ModelError
from sm_latent.fitting.storage.codec import encode
from sm_latent.frontends import BoundModel
from sm_latent.objectives import (
    Context,
    Denoising,
    Implicit,
    Likelihood,
    Objective,
    ParzenExplicit,
    ParzenImplicit,
    Sliced,
)
from sm_latent.posterior import HMC, NUTS, Engine, Enumerate

_OBJECTIVES = {
    kind.__name__: kind
    for kind in (Implicit, Likelihood, Sliced, Denoising, ParzenExplicit, ParzenImplicit)
}
_ENGINES = {kind.__name__: kind for kind in (HMC, NUTS, Enumerate)}


@dataclass(frozen=True)
class _Unsaved(Objective):
    """What a loaded fit knows of an objective that held code."""

    text: str
    scale: Any
    _noisy: bool = False
    _needs_curvature: bool = True

    def __repr__(self) -> str:
        return self.text

    def _refuse(self) -> NoReturn:
        raise ModelError(
            f"This needs the fit's objective, {self.text}, which holds code and was not saved. "
            "Fit again with `init=fit.params`, and call `summary()` before `save`."
        )

    def _probes(self, context: Context) -> Callable[..., Any]:
        self._refuse()

    @property
    def _loss(self) -> Callable[..., Any]:
        self._refuse()


def stable_repr(value: Any) -> str:
    """The `repr`, without the addresses that differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def describe_objective(objective: Objective) -> dict[str, Any]:
    return {
        **_describe(objective, _OBJECTIVES),
        "scale": getattr(objective, "scale", None),
        "noisy": objective._noisy,
        "needs_curvature": objective._needs_curvature,
    }


def restore_objective(saved: dict[str, Any], bound: BoundModel) -> Objective:
    if saved["class"]:
        return _OBJECTIVES[saved["class"]](**saved["settings"])
    default = bound.model._objective
    if default is not None and stable_repr(default) == saved["text"]:
        return default
    return _Unsaved(saved["text"], saved["scale"], saved["noisy"], saved["needs_curvature"])


def describe_engine(engine: Engine) -> dict[str, Any]:
    described = _describe(engine, _ENGINES)
    if not described["class"]:
        described["settings"] = {one.name: getattr(engine, one.name) for one in fields(Engine)}
    return described


def restore_engine(saved: dict[str, Any]) -> Engine:
    """A user's own engine gives way to HMC, which draws from the same posterior."""
    return _ENGINES[saved["class"] or "HMC"](**saved["settings"])


def _describe(value: Any, known: dict[str, Any]) -> dict[str, Any]:
    name, text = type(value).__name__, stable_repr(value)
    if known.get(name) is type(value):
        settings = {one.name: getattr(value, one.name) for one in fields(value)}
        try:
            encode(settings, {})
            return {"class": name, "settings": settings, "text": text}
        except TypeError:
            pass
    return {"class": None, "settings": {}, "text": text}
