"""The methods under test, one module each, imported only inside the timed process.

Each module has `fit(task, data, seed, record) -> params`. On its way it calls `record(params)`
with the answer that it would give if it were stopped there.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Params = dict[str, Any]
Record = Callable[[Params], None]


class Unconverged(dict[str, Any]):
    """The parameters of a fit that says that it did not converge."""


class Task(NamedTuple):
    """All that a method is told of a problem, apart from the data."""

    name: str
    family: Literal["rectified", "rbm"]
    latents: int


class Method(NamedTuple):
    """How a method is shown and run.

    `needs` are the optional packages that it imports, and `warm` says whether it fits twice.
    With `one_process`, only the first seed has a cold fit, and every seed's warm fit follows that.
    """

    label: str
    colour: str
    needs: tuple[str, ...] = ()
    warm: bool = True
    one_process: bool = False


METHODS = {
    "ours": Method("sm_latent", "#0072B2"),
    "likelihood": Method("sm_latent, Likelihood()", "#56B4E9", one_process=True),
    "jax_pcd": Method("persistent CD, JAX", "#009E73"),
    "ebmkit_cd": Method("CD, ebmkit", "#D55E00", needs=("ebm", "torch")),
    "ebmkit_sm": Method("score matching, ebmkit", "#CC79A7", needs=("ebm", "torch"), warm=False),
    "stock": Method("stock NumPyro", "#555555", warm=False),
}
