"""What must be the same for a checkpoint to be resumed."""

import hashlib
from typing import Any

import jax
import numpy as np
from jax import Array

from sm_latent._jax import evaluate, stage
from sm_latent._numbers import as_float, float_type, numbered_keys, random_key
from sm_latent.estimating import Stats
from sm_latent.fitting.loop import Progress
from sm_latent.fitting.plan import Plan
from sm_latent.fitting.storage.settings import stable_repr
from sm_latent.model.parameters import flatten
from sm_latent.solvers.first_order import Descent, FirstOrder

Identity = dict[str, list[Any]]
_LAYOUT = 5  # Raise it when the fields of `Progress`, or their meaning, change.


def identify(plan: Plan, first: Progress) -> Identity:
    """Texts and numbers for each thing that sets the path of a run that has not yet begun.

    Code is known by what it computes, and data by a hash of every row.
    """
    run, objective, seed = plan.run(first.stage), plan.setup.objective, plan.given.seed
    sweep, solver, start = run.sweep, run.solver, first.state.theta
    bound, problem, penalty = sweep.bound, sweep.problem, solver.task.penalty
    nearby = start + np.random.default_rng(0).normal(0, 0.3, len(start))

    def probes(x: Array) -> Any:
        return jax.vmap(problem.probes)(numbered_keys(random_key(0), (len(x),), 0), x)

    return {
        "release of sm_latent": [_LAYOUT],
        "data": [sweep.table.digest(), stable_repr(bound.layout)],
        "held-out data": [plan.held_out and plan.held_out.digest()],
        "precision": [float_type().name],
        "`transform`": [repr(bound.transform)],
        "`seed`": [int(seed)],
        "`objective`": [
            stable_repr(objective),
            *jax.tree.leaves(evaluate(probes, bound.rows(bound.sample, slice(64)).x)),
        ],
        "`posterior`": [stable_repr(problem.engine)],
        "`penalty`": [np.array(penalty.smooth(nearby)[0]), penalty.weights],
        "`optimizer`": [
            solver.name,
            isinstance(solver, FirstOrder) and _hash_optimizer(solver.descent, start),
        ],
        "`restarts`": [int(plan.restarts)],
        "start (`init`)": [start, flatten(bound.space.params(nearby))],
        "`devices`": [sweep.devices.local, sweep.devices.processes, sweep.size],
    }


def difference(now: Identity, then: Identity) -> str | None:
    """The name of the first thing that differs."""

    def same(first: object, second: object) -> bool:
        if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
            return type(first) is type(second) and first == second
        scale = np.abs(np.nan_to_num(second)).max(initial=0)
        return first.shape == second.shape and np.allclose(first, second, 1e-5, 1e-7 * scale, True)

    for name, parts in now.items():
        saved = then.get(name, [])
        if len(parts) != len(saved) or not all(map(same, parts, saved)):
            return name
    return None


def _hash_optimizer(descent: Descent, theta: np.ndarray) -> str:
    """A hash of the traced update, which holds every rate and the whole of any schedule."""

    def update(theta: Array) -> Any:
        stats = Stats(theta.sum(), theta, objective=lambda theta: theta @ theta)
        search = descent.step(descent.init(theta), stats)
        return search.theta, search.memory

    program = stage(update, as_float(theta))
    digest = hashlib.sha256(stable_repr(program.code.fingerprint).encode())
    for constant in program.constants:
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()
