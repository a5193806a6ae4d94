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
from sm_latent.model.latents import Flattened, is_half_line

_BATCH = 4096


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
            table.refuse_covariate(start, c, integer & (c % 1 != 0), complaint)
            for first in range(0, len(c), _BATCH) if self._out_of_range else ():
                block = c[first : first + _BATCH]
                if (bad := self._faults(block)).any():
                    raise self._explain(table, start + first + int(bad.argmax()), block[bad][0])

    def _faults(self, c: np.ndarray) -> np.ndarray:
        assert self._out_of_range
        return self._out_of_range.run_small(np.resize(c, (_BATCH, c.shape[1])))[: len(c)]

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
        description = self.model.description
        u = np.ones(len(self.model.where(is_half_line)))
        h = np.zeros(sum(latent.size for latent in self.model.discrete.values()))
        point = description.params, self.x, u, u, h
        c = np.zeros((_BATCH, len(description.covariates)))
        log_joint = stage(lambda c, *point: self.model.given(c)(*point), c[0], *point)

        def fails(c: Array) -> Array:
            return indexes_out_of_bounds(log_joint, c, *point)

        return stage(jax.vmap(fails), c) if dependence(fails, c[0], on=(0,)) else None
