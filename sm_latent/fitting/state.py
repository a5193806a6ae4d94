"""All that changes in a fit, and the one step that changes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sm_latent._numbers import next_key
from sm_latent.estimating import Info, Request, Stats
from sm_latent.solvers import Search

# From a request, what is carried and a key: the means, a way to get what is carried on, the report.
Measure = Callable[[Request, Any, Any], tuple[Stats, Callable[[], Any], Info]]


class FitState(NamedTuple):
    """The solver's state, what the measurements carry, such as chains, and a random key."""

    search: Search
    carried: Any
    key: Any

    @property
    def theta(self) -> Any:
        """The estimate so far, as one unconstrained vector."""
        return self.search.theta


def step(
    advance: Callable[[Search, Stats], Search], measure: Measure, state: FitState
) -> tuple[FitState, Info]:
    """Measure what the solver asks for, and let it `advance`.

    The chains of a step that is not taken are dropped with it. `fit` measures a table on the host,
    and `Stepper` a batch on the device.
    """
    stats, commit, info = measure(state.search.request, state.carried, state.key)
    search = advance(state.search, stats)
    return FitState(
        search, commit() if search.accepted else state.carried, next_key(state.key)
    ), info
