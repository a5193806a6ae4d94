"""Covariates that index an array. JAX clamps an index that is out of range, and says nothing."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jax import Array

from sm_latent._analysis import dependence
from sm_latent._jax import Program, indexes_out_of_bounds, stage
from sm_latent.data import Table
from sm_latent.errors import DataError
from sm_latent.frontends.tracing import any_point
from sm_latent.model.latents import Flattened

_BATCH = 4096
_INDEXING = (
    "dynamic_slice",
    "dynamic_update_slice",
    "gather",
    "scatter",
    "scatter-add",
    "scatter-max",
    "scatter-min",
    "scatter-mul",
)


@dataclass(frozen=True)
class IndexCheck:
    """Refuses covariates that are not whole where the model needs it, or lie beyond an array."""

    model: Flattened
    x: np.ndarray  # Any row.

    def check(self, table: Table) -> None:
        given = self.model.description.covariates
        integer = np.zeros(len(given), bool)
        for argument in given.arguments:
            integer[np.array(argument.places)] |= argument.integer
        for start, c in table.covariate_chunks():
            complaint = "but the model needs a whole number there."
            table.refuse(start, c, integer & (c % 1 != 0), complaint, covariate=True)
            if self._out_of_range and (bad := self._faults(c)).any():
                raise self._explain(table, start + int(bad.argmax()), c[bad.argmax()])

    def _faults(self, c: np.ndarray) -> np.ndarray:
        """Which rows index too far. They are padded, so that one compiled shape serves all."""
        assert self._out_of_range
        batches = np.resize(c, (-(-len(c) // _BATCH), _BATCH, c.shape[1]))
        return np.concatenate(list(map(self._out_of_range.run_small, batches)))[: len(c)]

    def _explain(self, table: Table, position: int, c: np.ndarray) -> DataError:
        given = table.layout.given
        mended = ~self._faults(c * (1 - np.eye(len(c))))  # By setting one covariate to zero.
        written = given.decode(c[None])
        blamed = ", ".join(
            f"{key!r} = {written[key].tolist()[0]!r}".removesuffix(".0")
            for key, guilty in zip(given.keys, mended, strict=False)
            if guilty or not mended.any()
        )
        return DataError(
            f"In row {table.row_labels[position]}, the covariate {blamed} indexes beyond the end "
            "of an array in the model. Codes count from 0, and the array needs an entry for each "
            'level. To turn other numbers into codes, use `.astype("category")`.'
        )

    @cached_property
    def _out_of_range(self) -> Program | None:
        """Marks the faulty rows of a batch. None if no index depends on the covariates."""
        c, params, _, *latents = any_point(self.model, len(self.x))
        point = params, self.x, *latents
        log_joint = stage(lambda c, *point: self.model.given(c)(*point), c, *point)

        def fails(c: Array) -> Array:
            return indexes_out_of_bounds(log_joint, c, *point)

        if log_joint.graph.uses(*_INDEXING) and dependence(fails, c, on=(0,)):
            return stage(jax.vmap(fails), np.zeros((_BATCH, len(c))))
        return None
