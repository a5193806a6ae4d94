"""The integral of p̃ over whatever a row lacks. That of an empty row is the normaliser."""

from sm_latent.integrals.integrand import Integrand, Integrands, Nodes, Shape, in_batches, shapes
from sm_latent.integrals.integrator import Integral, Status, integrate
from sm_latent.integrals.views import completed, masses

__all__ = [
    "Integral",
    "Integrand",
    "Integrands",
    "Nodes",
    "Shape",
    "Status",
    "completed",
    "in_batches",
    "integrate",
    "masses",
    "shapes",
]
