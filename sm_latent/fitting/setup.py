"""The one set-up under `fit`, `Stepper` and `value_and_grad`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sm_latent._types import Data, Given, Transform
from sm_latent.data import Table, dependence_like
from sm_latent.errors import ModelError
from sm_latent.estimating import Sweep, choose_engine, choose_objective
from sm_latent.estimating.devices import Devices
from sm_latent.fitting.sharing import common_sample, own_rows, together
from sm_latent.frontends import BoundModel, ModelLike, bind
from sm_latent.frontends.priors import Laws
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine


@dataclass(frozen=True)
class Setup:
    """A model bound to this process's checked rows, with choices for the arguments left out."""

    bound: BoundModel
    table: Table
    objective: Objective
    engine: Engine
    devices: Devices
    rows: int  # That the tables of all processes stand for,
    empty_rows: int  # and those that are left out of them.
    held_out: Table | None

    def sweep_at(self, theta: np.ndarray, seed: int = 0) -> Sweep:
        """For a gradient of the objective alone, by the most exact method that serves at θ."""
        if self.bound.prior:
            raise ModelError(
                "Only `fit` takes priors. Declare the parameters with `numpyro.param`."
            )
        return Sweep.at(theta, self.bound, self.table, self.objective, self.engine, seed)


def set_up(
    model: ModelLike,
    data: Data,
    objective: Objective | None,
    posterior: Engine | None,
    missing: str,
    given: Given,
    held_out: Data | None = None,
    devices: Devices | None = None,
    transform: Transform = None,
    prior: Laws | None = None,
    learning: bool = True,
    **design: Any,
) -> Setup:
    """The arguments are those of `fit`. For `learning`, the table must hold something to learn."""
    if missing not in ("error", "marginalize"):
        raise ModelError(f'`missing` must be "error" or "marginalize", not {missing!r}.')
    devices, holes, unseen = devices or Devices(), missing == "marginalize", None
    whole = own_rows(data, None, holes, devices, given=given, **design)

    def bound_to(table: Table) -> BoundModel:
        return bind(model, common_sample(table, devices), transform, prior)

    table = whole.for_fitting(devices.gather, lambda: bound_to(whole).prior) if learning else whole
    bound = bound_to(table)
    bound.check_meaning()
    bound.sample.dependence.require_two_blocks()
    with together(devices):
        bound.check(table)
    objective = choose_objective(bound, objective)
    engine = choose_engine(bound, posterior, objective, table.incomplete)
    if held_out is not None:
        unseen = own_rows(
            held_out, bound.layout, holes, devices, **dependence_like(held_out, bound.sample)
        )
        unseen = common_sample(unseen, devices)
        bound.check(unseen)
    rows, empty_rows = map(int, devices.total((table.total, whole.total - table.total)))
    return Setup(bound, table, objective, engine, devices, rows, empty_rows, unseen)
