"""The chains of a whole table, and the way that a batch's are taken out and put back."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sm_latent._numbers import Numbers
from sm_latent.estimating.problem import Problem
from sm_latent.posterior.chains import Chains, new_chains

BUDGET = 256 << 20  # Bytes. Rows past it get new chains at each measurement.
Update = Sequence[tuple[Numbers, Chains]]  # Slots, and the chains that are to go in them.


def new_store(problem: Problem, rows: int, budget: float | None = None) -> Chains | None:
    """Chains for each probe of as many rows as fit, and one set that always stays new."""
    if not problem.sampled:
        return None
    one = new_chains(problem.joint, problem.engine, 1).rows
    fitting = (budget or BUDGET) / sum(leaf.nbytes for leaf in jax.tree.leaves(one))
    count = int(min(rows * problem.probes_per_row, fitting))
    return new_chains(problem.joint, problem.engine, count + 1)


def slots(problem: Problem, places: Numbers) -> Any:
    """The slots of the rows at `places`."""
    return (places[:, None] * problem.probes_per_row + np.arange(problem.probes_per_row)).ravel()


def take(store: Chains, slots: Numbers) -> Chains:
    slots = slots.clip(max=len(store.rows.used) - 1)
    return Chains(jax.tree.map(lambda leaf: leaf[slots], store.rows), store.tuning)


def put(store: Chains, slots: Numbers, chains: Chains) -> Chains:
    """The store with the first of `chains` in `slots`.

    A store in host memory is too large to copy at each step. It is written in place, like a
    buffer that is donated to JAX, and must not be used again.
    """

    def write(stored: Numbers, new: Numbers) -> Any:
        if isinstance(stored, jax.Array):
            return stored.at[slots].set(new)
        kept = np.flatnonzero(slots < len(stored) - 1)
        stored[slots[kept]] = new[kept]
        return stored

    return Chains(jax.tree.map(write, store.rows, chains.rows), chains.tuning)


def commit(store: Chains | None, update: Update) -> Chains | None:
    """The store, which is given up, after a measurement. The batches' tunings are pooled."""
    if store is None or not update:
        return store
    for own, moved in update:
        store = put(store, own, moved)
    tunings = [moved.tuning for _, moved in update]
    return store._replace(tuning=jax.tree.map(lambda *one: sum(one) / len(one), *tunings))
