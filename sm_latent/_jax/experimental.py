"""What is used of `jax.experimental`. Each part is imported when it is first needed."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from sm_latent._jax.graphs import Graph
from sm_latent._jax.rewriting import computed_by, rewritten

_T = TypeVar("_T")


def indexes_out_of_bounds(function: Callable, *args: object) -> jax.Array:
    """Whether `function(*args)` reads beyond the end of an array, which JAX does silently."""
    from jax.experimental import checkify

    def skipped(eqn: JaxprEqn) -> JaxprEqn:
        """`checkify` fails on some loops of unknown length, so they keep their first state."""
        loop = eqn.primitive.name == "while"
        return computed_by(lambda given: given[-len(eqn.outvars) :], eqn) if loop else eqn

    traced = jax.make_jaxpr(lambda: function(*args))()
    graph = Graph.of(rewritten(traced, lambda graph: graph.uses("while"), skipped))
    error, _ = checkify.checkify(lambda: graph(), checkify.index_checks)()
    # The error is a pytree, in which each kind of fault has one flag beside some integers.
    return jnp.array([leaf for leaf in jax.tree.leaves(error) if leaf.dtype == bool], bool).any()


def process_allgather(tree: _T) -> _T:
    """Each process's `tree`, stacked along a new first axis."""
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree)
