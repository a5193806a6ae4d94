"""What must be the same for a checkpoint to be resumed."""

import hashlib
from dataclasses import fields
from typing import Any

import jax
import numpy as np
from jax import Array

from sm_latent._jax import stage
from sm_latent._numbers import as_float, float_type, random_key
from sm_latent.data import Table
from sm_latent.estimating import Evaluator
from sm_latent.estimating.problem import make_probes
from sm_latent.fitting.run import Run
from sm_latent.fitting.searches.first_order import FirstOrder, optax_update
from sm_latent.fitting.storage.settings import stable_repr
from sm_latent.model.parameters import flatten, unflatten

Identity = dict[str, list[Any]]


def identify(run: Run, restarts: int) -> Identity:
    """Texts and numbers for each thing that sets the path of a run that has not yet begun.

    Code is known by what it computes, and data by a hash of every row.
    """
    search, start = run.search, run.state.theta
    evaluator, bound = search.evaluator, search.evaluator.bound
    nearby = start + np.random.default_rng(0).normal(0, 0.3, len(start))
    rows = bound.encode(
        np.resize(bound.sample.rows(slice(64)), (evaluator.size, bound.layout.width))
    )
    probes = make_probes(evaluator.problem.probes, random_key(0), rows)
    layout = [type(run.state).__name__, *(one.name for one in fields(run.state))]
    return {
        "data": [_hash_table(evaluator.table), stable_repr(bound.layout)],
        "held-out data": [run.held_out and _hash_table(run.held_out.table)],
        "precision": [float_type().name],
        "`transform`": [repr(bound.transform)],
        "`seed`": [int(evaluator.seed)],
        "`objective`": [
            stable_repr(evaluator.objective),
            *(np.asarray(leaf)[:64] for leaf in jax.tree.leaves(probes)),
        ],
        "`posterior`": [stable_repr(evaluator.engine)],
        "`penalty`": [np.array(search.penalty.smooth(nearby)[0]), search.penalty.weights],
        "`optimizer`": [search.name, isinstance(search, FirstOrder) and _hash_optimizer(search)],
        "`restarts`": [int(restarts)],
        "start (`init`)": [start, flatten(bound.space.params(nearby))],
        "`devices`": [evaluator.devices.local, evaluator.devices.processes],
        "release of sm_latent": [*layout, evaluator.size, *sampler_fields(evaluator)],
    }


def difference(now: Identity, then: Identity) -> str | None:
    """The name of the first thing that differs."""

    def same(first: Any, second: Any) -> bool:
        if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
            return type(first) is type(second) and first == second
        scale = np.abs(np.nan_to_num(second)).max(initial=0)
        return first.shape == second.shape and np.allclose(first, second, 1e-5, 1e-7 * scale, True)

    for name, parts in now.items():
        saved = then.get(name, [])
        if len(parts) != len(saved) or not all(map(same, parts, saved)):
            return name
    return None


def sampler_fields(evaluator: Evaluator) -> list[str]:
    """The fields of the sampler that change as it runs."""
    sampler = evaluator.sampler
    return [one.name for one in fields(sampler) if not one.init] if sampler else []


def _hash_table(table: Table) -> str:
    digest = hashlib.sha256()
    for _, rows in table.chunks():
        digest.update(np.where(np.isnan(rows), np.nan, rows).tobytes())
    return digest.hexdigest()


def _hash_optimizer(search: FirstOrder) -> str:
    """A hash of the traced update, which holds every rate and the whole of any schedule."""

    def update(theta: Array) -> Any:
        state = search.optimizer.init(unflatten(theta, search.space.free_shapes))
        arguments = theta, theta, state, theta.sum(), lambda theta: theta @ theta
        return optax_update(search.optimizer, search.space, *arguments)

    program = stage(update, as_float(np.zeros(len(search.space.owners))))
    digest = hashlib.sha256(stable_repr(program.code.fingerprint).encode())
    for constant in program.constants:
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()
