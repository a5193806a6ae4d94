"""What must be the same for a checkpoint to be resumed."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import evaluate, stage
from sm_latent._numbers import as_float, float_type, numbered_keys, precision, random_key
from sm_latent.data import Row, Table
from sm_latent.estimating import Stats
from sm_latent.fitting.plan import Plan
from sm_latent.fitting.storage.settings import stable_repr
from sm_latent.fitting.storage.signature import sign
from sm_latent.frontends import BoundModel
from sm_latent.model import Params
from sm_latent.model.parameters import flatten
from sm_latent.solvers.first_order import FirstOrder

# For each thing that may differ, in the words of a refusal: a text, or numbers that stand for it.
Identity = dict[str, str | np.ndarray]
_FOLD = 1024
_LAYOUT = 9  # Raise it when the fields of `Progress`, or their meaning, change.


def identify(plan: Plan, bound: BoundModel) -> Identity:
    """All that sets the course of a fit. `bound` is in float64, whatever the plan's precision.

    Code is known by what it computes, and data by a hash of every row.
    """
    run, start = plan.run(plan.first.stage), plan.first.theta
    # Terms of the model may vanish at the start.
    nearby = start + np.random.default_rng(0).normal(0, 0.3, len(start))
    with precision():
        params = bound.space.params(nearby)
        signature, values = sign(bound, params), _folded_values(bound, plan.table, params)

    def probes(rows: Row) -> object:
        keys = numbered_keys(random_key(0), (len(rows.x),), 0)
        return jax.vmap(run.sweep.general.probes)(keys, rows)

    return {
        "another release of sm_latent (pass `init=load(…).params`)": str(_LAYOUT),
        "other data": plan.table.digest() + stable_repr(bound.layout),
        "other held-out data": plan.held_out.digest() if plan.held_out else "",
        "another `dtype`": float_type().name,
        "another `transform`": repr(bound.transform),
        "another `seed`": str(plan.seed),
        "another model or start (`init`)": flatten([start, params, values]),
        "other supports in the model": flatten([signature["support"], signature["latent_support"]]),
        "another `objective`": stable_repr(plan.objective) + str(plan.choice.provisional),
        "other code in the `objective`": flatten(
            evaluate(probes, plan.bound.rows(bound.sample, slice(64)))
        ),
        "another `posterior`": stable_repr(plan.engine),
        "another `penalty` or `prior`": flatten(
            [plan.penalty.smooth(nearby)[0], plan.penalty.weights]
        ),
        "another `optimizer`": _hash_update(run.solver, start)
        if isinstance(run.solver, FirstOrder)
        else run.solver.name,
        "other `restarts`": str(plan.restarts),
        "other `devices`": str([plan.devices.local, plan.devices.processes, run.sweep.size]),
    }


def difference(now: Identity, then: Identity) -> str | None:
    """The first thing that differs. Numbers may differ by rounding, as on another machine."""
    for name, value in now.items():
        saved = then.get(name, "")
        if isinstance(value, str):
            if value != saved:
                return name
        elif value.shape != np.shape(saved) or not np.allclose(value, saved, 1e-5, 1e-10, True):
            return name
    return None


def _folded_values(bound: BoundModel, table: Table, params: Params) -> np.ndarray:
    """The log joint of every row at random latents, summed over those `_FOLD` places apart."""
    rng, total = np.random.default_rng(0), np.zeros(_FOLD)
    u, h = (
        rng.normal(size=(_FOLD, len(bound.flattened.blank[0]))),
        bound.discrete.any_states(rng, _FOLD),
    )

    def at(params: Params, x: Array, c: Array, u: Array, h: Array) -> Array:
        return bound.flattened.given(c)(params, bound.padded(x), u, jnp.ones_like(u), h)

    program = stage(
        jax.vmap(at, (None, 0, 0, 0, 0)), params, *bound.rows(table, np.zeros(_FOLD, int)), u, h
    )
    for start in range(0, len(table), _FOLD):
        rows = bound.rows(table, np.arange(start, start + _FOLD) % len(table))
        total += np.arcsinh(np.nan_to_num(program.run_small(params, *rows, u, h)))
    return total


def _hash_update(solver: FirstOrder, theta: np.ndarray) -> str:
    """A hash of the traced update, which holds every rate and the whole of any schedule."""

    def update(theta: Array) -> object:
        stats = Stats(theta.sum(), theta, objective=lambda theta: theta @ theta)
        return solver.descent.update(stats, solver.descent.init(theta), theta)

    program = stage(update, as_float(theta))
    digest = hashlib.sha256(stable_repr(program.code.fingerprint).encode())
    for constant in program.constants:
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()
