"""The chains of a batch of rows, which are kept from one visit to the next.

A visit has three parts. The frames are refitted, and the chains keep their whitened positions.
A warm-up follows, as long as their staleness calls for, in which the engine is tuned. Then come
the draws, from fixed transitions that leave each row's posterior invariant.
"""

from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import compiled, inlined
from sm_latent._numbers import as_float, numbered_keys, random_key
from sm_latent.data import Row
from sm_latent.model import Joint, Params
from sm_latent.posterior.bend import choose_bend
from sm_latent.posterior.engines import Engine
from sm_latent.posterior.frame import Frame, usable
from sm_latent.posterior.moves import move
from sm_latent.posterior.refinement import refine, unit_frame

WARM_UP = 16  # For chains that serve once. A bias that is left does not fall with their number.
_TUNING_VISITS = 3
_FALLING = 6  # Transitions in which new chains fall from their dispersed starts.
_STALENESS = 0.1, 100.0  # What a warm-up may leave in the worst row, and that of new chains.
_AUTOCORRELATION = 0.3, 0.9  # The range in which the measured one is believed.
_THINNED = 0.35  # The autocorrelation that is left between two draws.
_REFINEMENTS = 8, 30  # Of the frames: in a row that bring no more of them to fit, and in all.
_FITS = 0.5  # The misfit below which a frame needs no more refinement.
_WIDEST = 2  # A deviation of ε beyond this shows modes outside the frames, where moving adds noise.
_FAR = 10  # No ε counts as further, so that one stranded chain does not decide that.
_BEND_ROWS = 8  # The bend is shared, so a few rows can choose it.

_Tree = TypeVar("_Tree")


class Tuning(NamedTuple):
    """What all rows share. Each entry is a number or an array that may be averaged."""

    step_size: Any
    autocorrelation: Any  # Of ε, across one transition.
    bend: Any
    typical: Frame  # Where a new row's frame starts.
    spread: Any  # The mean of ε², which is 1 if the frames hold the whole posterior.
    untried: Any  # 1 until the first visit, then 0.


class RowState(NamedTuple):
    """What is kept of each row."""

    frame: Frame
    epsilon: Any  # (chains, latents)
    log_density: Any  # (chains,): at ε, when the chains were last moved.
    pace: Any  # A factor on the step size, which is below 1 for a row that rejects often.
    fits: Any  # Whether the frame came to fit.
    used: Any  # False until the first visit.


class Chains(NamedTuple):
    rows: RowState
    tuning: Tuning


class Draws(NamedTuple):
    """A row's draws, and whether its frame is good enough to move with θ and x."""

    frame: Frame
    epsilon: Any  # (chains, draws, latents)
    trusted: Any


class Health(NamedTuple):
    """For each row, chain and draw: the chance of acceptance, and whether it diverged."""

    acceptance: Any
    diverging: Any


def new_chains(joint: Joint, engine: Engine, rows: int) -> Chains:
    """Chains that have never been visited, as NumPy arrays."""
    frame, size = unit_frame(joint), joint.size
    one = frame, np.zeros((engine.chains, size)), np.zeros(engine.chains), 1.0
    each = jax.tree.map(lambda leaf: np.repeat(leaf[None], rows, 0), as_float(one))
    step_size = 0.6 * min(1, 2 * size**-0.25)  # Leapfrog's error grows with the fourth root.
    tuning = Tuning(step_size, _AUTOCORRELATION[0], np.ones(size), frame, 1.0, 1.0)
    return Chains(RowState(*each, *np.zeros((2, rows), bool)), as_float(tuning))


def warmed(joint: Joint, engine: Engine, params: Params, rows: Row, key: np.ndarray) -> Chains:
    """New chains for these rows, after a few visits that each refine the frames and the tuning."""
    chains, settings = new_chains(joint, engine, len(rows.x)), (np.True_, np.int32(WARM_UP // 2))
    for number in range(_TUNING_VISITS):
        chains = visit(joint, engine, params, rows, chains, random_key(*key, number), *settings)[0]
    return chains


class _Walk(NamedTuple):
    epsilon: Array
    log_density: Array
    pace: Array  # (rows, chains)
    step_size: Array
    correlation: Array  # Summed over the transitions since the chains stopped falling.
    kept: tuple  # The draws of ε so far, and the parts of their `Health`.


@partial(compiled, static="engine")
def visit(
    joint: Joint,
    engine: Engine,
    params: Params,
    rows: Row,
    chains: Chains,
    key: Array,
    changed: Array,
    warm_up: Array,
) -> tuple[Chains, Draws, Health]:
    """`engine.draws` draws of each chain, which go with the `bend` of the chains returned.

    `changed` says whether `params` or `rows` differ from those of the last visit, and `warm_up`
    is the least number of transitions to discard.
    """

    old, tuning = chains
    new = ~old.used
    frame, bend, fits = _fit_frames(joint, params, rows, chains, changed)

    def dispersed() -> Array:
        """Starts for the new rows' chains, spread more widely than a typical posterior."""
        noise = jax.random.uniform(numbered_keys(key, (), 0), old.epsilon.shape, bend.dtype, -2, 2)
        starts = tuning.typical.mean + jnp.maximum(tuning.typical.widths, 1) * noise
        return _pick(
            new, jax.vmap(type(frame).shrink)(frame, starts - frame.mean[:, None]), old.epsilon
        )

    epsilon = jax.lax.cond(new.any(), dispersed, lambda: old.epsilon)

    def whitened(row: Row, frame: Frame, epsilon: Array) -> Array:
        return usable(joint.given(row.c)(params, row.x, frame.position(epsilon), bend))

    log_density = jax.vmap(jax.vmap(whitened, (None, None, 0)))(rows, frame, epsilon)
    # How many transitions are discarded, and how many lie between two draws.
    decay = -jnp.log(tuning.autocorrelation.clip(*_AUTOCORRELATION))
    lag = jnp.log(_staleness(old, log_density).max() / _STALENESS[0]) / decay
    falling = _FALLING * new.any()
    discarded = falling + jnp.maximum(jnp.ceil(lag.clip(0)).astype(int), warm_up)
    thinning = jnp.ceil(-np.log(_THINNED) / decay).astype(int)
    total = discarded + thinning * engine.draws
    # With few chains the mean acceptance is noisy, so the step size follows it slowly.
    responsive = min(1, log_density.size / 200)

    def transition(index: Array, walk: _Walk) -> _Walk:
        falls = new[:, None] & jnp.broadcast_to(index < falling, walk.pace.shape)

        def one(row: Row, frame: Frame, *chain: Array) -> tuple[Array, ...]:
            return move(joint, engine, partial(whitened, row, frame), frame, walk.step_size, *chain)

        keys = numbered_keys(key, walk.pace.shape, index + 1)
        epsilon, log_density, acceptance, diverging = jax.vmap(
            jax.vmap(one, (None, None, 0, 0, 0, 0, 0))
        )(rows, frame, keys, walk.epsilon, walk.log_density, walk.pace, falls)

        # A falling chain slows down by itself when it is rejected. Later a row's chains share
        # one pace, which slows if they accept less than half as often as is wanted.
        own = walk.pace * jnp.where(acceptance < 0.1, 0.2, 2)
        surplus = acceptance.mean(1, keepdims=True) - engine.target_acceptance / 2
        pace = jnp.where(falls, own, walk.pace * jnp.exp(surplus * (index < discarded)))
        pace = jnp.where(falls & (index == falling - 1), 1, pace.clip(1e-6, 1))
        rate = responsive * ((index >= falling) & (index < discarded))
        step_size = walk.step_size * jnp.exp(rate * (acceptance.mean() - engine.target_acceptance))

        # Each transition overwrites the draw in its slot, so the last of them is kept.
        slot = jnp.maximum(index - discarded, 0) // thinning
        kept = jax.tree.map(
            lambda kept, now: jax.lax.dynamic_update_index_in_dim(kept, now, slot, 2),
            walk.kept,
            (epsilon, acceptance, diverging),
        )
        correlation = walk.correlation + (index >= falling) * _correlation(walk.epsilon, epsilon)
        return _Walk(epsilon, log_density, pace, step_size.clip(1e-4, 2), correlation, kept)

    shape = (*log_density.shape, engine.draws)
    kept = jnp.zeros((*shape, joint.size)), jnp.zeros(shape), jnp.zeros(shape, bool)
    pace = jnp.broadcast_to(old.pace[:, None], log_density.shape)
    walk = _Walk(epsilon, log_density, pace, tuning.step_size, 0 * bend, kept)
    walk = jax.lax.fori_loop(0, total, transition, walk)

    drawn, *health = walk.kept
    surplus = health[0].mean() - engine.target_acceptance
    after = Tuning(
        # Between visits it follows the draws' acceptance too, or it would wait for a warm-up.
        step_size=(walk.step_size * jnp.exp(responsive * surplus)).clip(1e-4, 2),
        autocorrelation=(tuning.autocorrelation + walk.correlation.max() / (total - falling)) / 2,
        bend=bend,
        typical=jax.tree.map(lambda leaf: leaf.mean(0), _pick(fits, frame, tuning.typical)),
        spread=(tuning.spread + jnp.minimum(drawn**2, _FAR**2).mean()) / 2,
        untried=0 * tuning.untried,
    )
    state = RowState(frame, walk.epsilon, walk.log_density, walk.pace[:, 0], fits, new | True)
    trusted = fits & ((after.spread < _WIDEST**2) | joint.separable)
    return Chains(state, after), Draws(frame, drawn, trusted), Health(*health)


def _staleness(old: RowState, log_density: Array) -> Array:
    """How far each row's chains are from their posterior, now that θ, x or the frame has changed.

    It is the deviation of their log importance weights, from the whitened posterior that they
    were drawn from to the present one. Each transition shrinks it by the autocorrelation.
    """
    deviation = (log_density - old.log_density).std(1)
    return jnp.where(old.used & (deviation < _STALENESS[1]), deviation, _STALENESS[1])


class _Refining(NamedTuple):
    steps: Array | int
    idle: Array | int  # Steps since another frame came to fit.
    frame: Frame
    bend: Array
    misfit: Array


def _fit_frames(
    joint: Joint, params: Params, rows: Row, chains: Chains, changed: Array
) -> tuple[Frame, Array, Array]:
    """The refined frames, their bend, and which of them fit."""
    old, tuning = chains

    def unfinished(state: _Refining) -> Array:
        unfit = (state.misfit > _FITS).mean()
        hopeful = (state.idle < _REFINEMENTS[0]) | (unfit > 0.1)
        return changed & (unfit > 0) & hopeful & (state.steps < _REFINEMENTS[1])

    @inlined
    def improve(state: _Refining) -> _Refining:
        count, idle, frame, bend, misfit = state
        done = misfit <= _FITS

        def wanted_bend(row: Row, mean: Array) -> Array:
            log_density = partial(joint.given(row.c), params, row.x)
            return choose_bend(np.array(joint.bent), log_density, mean, bend)

        def refined(row: Row, frame: Frame) -> tuple[Frame, Array]:
            damping = jnp.where(count % 3 == 2, 0.5, 1)  # Full steps alone can cycle.
            return refine(
                joint, lambda u: joint.given(row.c)(params, row.x, u, bend), frame, damping
            )

        if any(joint.bent):
            wanted = jax.vmap(wanted_bend)(
                *jax.tree.map(lambda a: a[:_BEND_ROWS], (rows, frame.mean))
            )
            change = jnp.nan_to_num(jnp.log(wanted / bend)).clip(-2, 2).mean(0)
            # At first the bend moves with the frames. Later it follows slowly, and only if it is
            # off by a fifth, as each change makes the chains stale.
            early = (count > 0) & (count < _REFINEMENTS[0])
            rate = jnp.where(tuning.untried > 0, early, 0.3 * (count == 0))
            change = rate * jnp.sign(change) * jnp.maximum(jnp.abs(change) - 0.2, 0)
            bend, done = bend * jnp.exp(change), done & ~change.any()
        new = jax.vmap(refined)(rows, frame)
        frame, misfit = _pick(done, (frame, misfit), new)
        gained = (misfit <= _FITS).sum() > (state.misfit <= _FITS).sum()
        return _Refining(count + 1, ~gained * (idle + 1), frame, bend, misfit)

    frame = _pick(old.used, old.frame, tuning.typical)
    start = _Refining(0, 0, frame, tuning.bend, jnp.full_like(old.pace, jnp.inf))
    *_, frame, bend, misfit = jax.lax.while_loop(unfinished, improve, start)
    return frame, bend, jnp.where(changed, misfit < 2 * _FITS, old.fits)


def _pick(rows: Array, marked: _Tree, others: _Tree) -> _Tree:
    """`marked` in those `rows`, and `others` in the rest. These may lack the axis of rows."""

    def pick(marked: Array, others: Array) -> Array:
        return jnp.where(rows.reshape(-1, *[1] * (marked.ndim - 1)), marked, others)

    return jax.tree.map(pick, marked, others)


def _correlation(before: Array, after: Array) -> Array:
    """Each latent's correlation between two sets of positions, across a row's chains."""
    before, after = (a - a.mean(1, keepdims=True) for a in (before, after))
    norms = jnp.sqrt((before**2).sum(1) * (after**2).sum(1))
    return jnp.nan_to_num((before * after).sum(1) / norms).mean(0)
