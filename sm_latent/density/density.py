"""`Density`: checked input and the user's units, around the algorithms of this package."""

from dataclasses import replace
from typing import Any

import numpy as np

from sm_latent.data import read_table
from sm_latent.data.units import transform_names
from sm_latent.errors import ModelError
from sm_latent.frontends import BoundModel, bind
from sm_latent.model import Params
from sm_latent.posterior import Engine


class Density:
    """A model at given parameters."""

    def __init__(self, model: Any, params: Params, *, like: Any, transform: Any = None) -> None:
        sample = read_table(like, missing=True).sample()
        logged = np.array(
            ["log" in str(name) for name in transform_names(transform, sample.layout)]
        )
        sample = replace(
            sample, values=np.where(logged & (sample.values <= 0), np.nan, sample.values)
        )
        bound = bind(model, sample, transform)
        own = bound.restore({} if params is None else params)
        if absent := [name for name in own if name not in (params or {})]:
            raise ModelError(f"`params` lacks {absent}. A density needs all of {list(own)}.")
        bound.space.free(own)
        self._set(bound, own)

    def _set(self, bound: BoundModel, params: Params, engine: Engine | None = None) -> None:
        """Become the density of `bound` at `params`, which are in the model's own form."""
        self._bound, self._params, self._engine = bound, params, engine
        self.params = bound.export(params)
