"""Every use of an unstable JAX interface: the compiler's options, and traced programs."""

from sm_latent._jax.experimental import indexes_out_of_bounds, process_allgather
from sm_latent._jax.graphs import Graph, Operation
from sm_latent._jax.programs import Program, by_code, compiled, evaluate, in_batches, stage
from sm_latent._jax.rewriting import one_matrix_at_a_time
from sm_latent._jax.settings import inlined, own_settings

__all__ = [
    "Graph",
    "Operation",
    "Program",
    "by_code",
    "compiled",
    "evaluate",
    "in_batches",
    "indexes_out_of_bounds",
    "inlined",
    "one_matrix_at_a_time",
    "own_settings",
    "process_allgather",
    "stage",
]
