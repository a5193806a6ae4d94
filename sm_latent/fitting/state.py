"""All that changes in a fit, and the one step that changes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sm_latent._numbers import next_key
from sm_latent.estimating import Info, Request, Stats, commit
from sm_latent.estimating.sweep import Update
from sm_latent.posterior.chains import Chains
from sm_latent.solvers import Search

Measure = Callable[[Request, Chains | None, Any], tuple[Stats, Update, Info]]


class FitState(NamedTuple):
    """The solver's state, the chains (None if nothing is sampled) and a random key."""

    search: Search
    chains: Any
    key: Any

    @property
    def theta(self) -> Any:
        """The estimate so far, as one unconstrained vector."""
        return self.search.theta


def step(
    advance: Callable[[Search, Stats], Search],
    measure: Measure,
    state: FitState,
    commit: Callable[[Any, Any], Any] = commit,
) -> tuple[FitState, Info]:
    """Measure what the solver asks for, and let it `advance`.

    The chains of a step that is not taken are dropped with it. `fit` measures a table on the host,
    and `Stepper` a batch on the device.
    """
    stats, update, info = measure(state.search.request, state.chains, state.key)
    search = advance(state.search, stats)
    chains = commit(state.chains, update) if search.accepted else state.chains
    return FitState(search, chains, next_key(state.key)), info
