"""The chains of a batch of rows: one visit refits their frames, moves them and tunes the engine."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import inlined
from sm_latent._numbers import as_float, numbered_keys
from sm_latent.geometry import wrap
from sm_latent.model import Joint, Params
from sm_latent.posterior.engines import Engine
from sm_latent.posterior.frame import Frame, choose_bend, refine, unit_frame, usable

_MAX_REFINEMENTS = 30
_LONG_VISIT = 20  # Transitions.
_SETTLING = 6  # Transitions in which new chains fall from their dispersed starts.
_JUMP_SCALES = np.array([1.0, 3.0, 12.0])
_BEND_ROWS = 8


class Chains(NamedTuple):
    """What is kept of a row between visits. `fresh` marks chains that have never moved."""

    frame: Frame
    epsilon: Array  # (chains, latents)
    fresh: Array


class Tuning(NamedTuple):
    """What all rows share."""

    step_size: Array
    bend: Array
    excess: Array  # The mean of ε², which is 1 if the frames fit.
    typical: Frame  # Where a new row's frame starts.
    untried: Array  # 1 until the first visit, then 0.


class Draws(NamedTuple):
    """A row's draws, and whether its frame is good enough to move with θ and x."""

    frame: Frame
    epsilon: Array  # (chains, draws, latents)
    trusted: Any


class Health(NamedTuple):
    """How a row's chains did in one visit. `memory` is their correlation across it."""

    acceptance: Array  # (chains,)
    diverging: Array  # (chains,): the share of transitions.
    between: Array  # (latents,): the variance between the chains' means,
    within: Array  # and that within a chain.
    memory: Array


def new_chains(joint: Joint, engine: Engine, rows: int, key: np.ndarray) -> Chains:
    """Chains at dispersed starts, as NumPy arrays."""
    frames = jax.tree.map(lambda leaf: np.repeat(leaf[None], rows, 0), as_float(unit_frame(joint)))
    starts = np.random.default_rng(key).uniform(-2, 2, (rows, engine.chains, joint.size))
    return Chains(frames, as_float(starts), np.ones(rows, bool))  # type: ignore[arg-type]


def new_tuning(joint: Joint) -> Tuning:
    step_size, typical = 0.6 * min(1, 2 * joint.size**-0.25), unit_frame(joint)
    return as_float(Tuning(step_size, np.ones(joint.size), 1.0, typical, 1.0))  # type: ignore[arg-type]


class _Walk(NamedTuple):
    epsilon: Array
    pace: Array
    step_size: Array
    kept: Array
    sums: tuple[Array, Array, Array, Array]


def visit(
    joint: Joint,
    engine: Engine,
    params: Params,
    x: Array,
    chains: Chains,
    tuning: Tuning,
    key: Array,
    extra: Array,
) -> tuple[Chains, Tuning, Draws, Health]:
    """Bring the chains up to date with (params, x), and draw after `extra` more transitions.

    The draws go with the `bend` of the tuning that is returned.
    """

    def log_density(x: Array, u: Array, bend: Array) -> Array:
        return joint(params, x, u, bend)

    frame, bend, misfit = _fit_frames(joint, log_density, x, chains, tuning, extra)
    settled = misfit < 1
    dispersed = tuning.typical.mean + jnp.maximum(tuning.typical.widths, 1) * chains.epsilon
    stayed = jax.vmap(Frame.position)(chains.frame, chains.epsilon)
    stayed = _pick(chains.fresh, dispersed, stayed)
    # Chains ride a good frame, which keeps them current. They stay put under any other, unless
    # it has left them far behind. Then they ride it, and the batch takes time to settle.
    can_ride = ~chains.fresh & (joint.full_frame or joint.separable)
    far = jnp.abs(frame.mean - chains.frame.mean) > 2 * jax.vmap(lambda one: one.widths)(frame)
    behind = can_ride & ~settled & far.any(1)
    rides = (can_ride & settled) | behind
    epsilon = _pick(rides, chains.epsilon, jax.vmap(Frame.whiten)(frame, stayed))

    settling = _SETTLING * (chains.fresh | behind).any()
    total = settling + extra + engine.draws
    measured = jnp.maximum((total - settling) // 2, engine.draws)

    def move(index: Array, walk: _Walk) -> _Walk:
        falling = jnp.broadcast_to((chains.fresh & (index < settling))[:, None], walk.pace.shape)
        one = partial(move_chain, joint, engine, partial(log_density, bend=bend), walk.step_size)
        keys = numbered_keys(key, walk.pace.shape, index)
        epsilon, pace, acceptance, diverging = jax.vmap(jax.vmap(one, (None, None, 0, 0, 0, 0)))(
            x, frame, keys, walk.epsilon, walk.pace, falling
        )
        surplus = (index >= settling) * (acceptance.mean() - engine.target_acceptance)
        step_size = (walk.step_size * jnp.exp(min(1, acceptance.size / 200) * surplus)).clip(
            1e-4, 2
        )
        kept = jnp.concatenate([walk.kept[:, :, 1:], epsilon[:, :, None]], axis=2)
        counts = (index >= total - measured) / measured
        terms = acceptance, diverging, epsilon, epsilon**2
        sums = jax.tree.map(lambda a, b: a + counts * b, walk.sums, terms)
        return _Walk(epsilon, pace, step_size, kept, sums)

    zeros, ones = jnp.zeros_like(epsilon), jnp.ones(epsilon.shape[:2], x.dtype)
    kept = jnp.repeat(zeros[:, :, None], engine.draws, axis=2)
    walk = _Walk(epsilon, ones, tuning.step_size, kept, (0 * ones, 0 * ones, zeros, zeros))
    walk = jax.lax.fori_loop(0, total, move, walk)

    acceptance, diverging, first, second = walk.sums
    within = (second - first**2).mean(1) * measured / jnp.maximum(measured - 1, 1)
    between = first.var(1, ddof=1) - within / measured
    excess = (tuning.excess + jnp.minimum(second, 100).mean()) / 2
    typical = jax.tree.map(lambda *a: _pick(settled, *a).mean(0), frame, tuning.typical)
    return (
        Chains(frame, walk.epsilon, jnp.zeros_like(chains.fresh)),
        Tuning(walk.step_size, bend, excess, typical, 0 * tuning.untried),
        Draws(frame, walk.kept, settled & ((excess < 4) | joint.separable)),
        Health(acceptance, diverging, between, within, _correlation(epsilon, walk.epsilon)),
    )


def _fit_frames(
    joint: Joint,
    log_density: Callable[..., Array],
    x: Array,
    chains: Chains,
    tuning: Tuning,
    extra: Array,
) -> tuple[Frame, Array, Array]:
    """Refine the frames until nearly all fit. At the first visit, the bend moves with them.

    One poor frame can outweigh the noise of all the rest, so a long visit waits for the last.
    """

    def unfinished(state: tuple[Array, Frame, Array, Array]) -> Array:
        count, _, _, misfit = state
        patience = jnp.where(count < 8, 0 if joint.separable else 0.01, 0.1)
        patience *= extra <= _LONG_VISIT
        return (count < jnp.where(chains.fresh.any(), _MAX_REFINEMENTS, 10)) & (
            (misfit > 0.5).mean() > patience
        )

    @inlined
    def improve(state: tuple[Array, Frame, Array, Array]) -> tuple[Array, Frame, Array, Array]:
        count, frame, bend, _ = state
        if any(joint.bent):
            few = slice(_BEND_ROWS)
            wanted = jax.vmap(
                lambda x, mean: choose_bend(joint, partial(log_density, x), mean, bend)
            )(x[few], frame.mean[few])
            change = jnp.nan_to_num(jnp.log(wanted / bend)).clip(-2, 2).mean(0)
            rate = jnp.where(tuning.untried, (count > 0) * (count < 8), 0.3 * (count == 0))
            bend *= jnp.exp(rate * jnp.sign(change) * jnp.maximum(jnp.abs(change) - 0.2, 0))
        damping = jnp.where(count % 3 == 2, 0.5, 1)  # Full steps alone can cycle.
        frame, misfit = jax.vmap(
            lambda x, frame: refine(joint, lambda u: log_density(x, u, bend), frame, damping)
        )(x, frame)
        return count + 1, frame, bend, misfit

    frame = jax.tree.map(partial(_pick, chains.fresh), tuning.typical, chains.frame)
    start = jnp.array(0), frame, tuning.bend, jnp.full(len(x), jnp.inf, x.dtype)
    return jax.lax.while_loop(unfinished, improve, start)[1:]


def move_chain(
    joint: Joint,
    engine: Engine,
    log_density: Callable[[Array, Array], Array],
    step_size: Array,
    x: Array,
    frame: Frame,
    key: Array,
    epsilon: Array,
    pace: Array,
    falling: Array,
) -> tuple[Array, Array, Array, Array]:
    """An independent jump, then one of the engine's transitions, at a random pace.

    A falling chain makes no jump, so that it finds the mode below its own start, and it slows
    down when rejected.
    """

    def whitened(epsilon: Array) -> Array:
        return usable(log_density(x, frame.position(epsilon)))

    second = numbered_keys(jax.random.key_data(key), (), np.uint32(1 << 31))
    noise = jax.random.normal(key, (joint.size + 4,), x.dtype)
    epsilon = jnp.where(falling, epsilon, _jump(joint, whitened, frame, epsilon, noise[1:]))
    # A varying pace breaks periodic orbits, and an occasional slow one gets into narrow places.
    pace = jnp.where(falling, pace, jnp.where(noise[0] < -1.5, 0.3, 1 + 0.1 * noise[0]))
    moved = engine.transition(second, lambda e: whitened(pace * e), epsilon / pace, step_size)
    epsilon = pace * moved.position
    if any(joint.periodic):
        offset = frame.stretch(epsilon)
        offset = jnp.where(np.array(joint.periodic), wrap(offset), offset)
        epsilon = frame.whiten((frame.mean + offset)[None])[0]
    acceptance = jnp.nan_to_num(moved.acceptance)
    pace = jnp.minimum(pace * jnp.where(acceptance < 0.1, 0.2, 2), 1)
    return epsilon, pace, acceptance, moved.diverging


@inlined
def _jump(
    joint: Joint, log_density: Callable[[Array], Array], frame: Frame, epsilon: Array, noise: Array
) -> Array:
    """A Metropolis step whose proposal is a mixture of centred normals, mostly wide ones.

    It carries chains between nearby modes. One that is stranded so far below the proposal that a
    stationary chain would never be there always jumps.
    """
    scale = _JUMP_SCALES.astype(noise.dtype) @ (
        np.arange(3) == (noise[0] > np.array([-0.43, 0.43])).sum()
    )
    pair = jnp.stack([epsilon, scale * noise[3:]])
    radii = (pair**2).sum(1, keepdims=True)
    proposal = jax.nn.logsumexp(
        -radii / (2 * _JUMP_SCALES**2) - joint.size * np.log(_JUMP_SCALES), 1
    )
    heights = jax.vmap(log_density)(pair)
    old, new = heights - proposal
    stranded = heights[1] - heights[0] > 30 + 5 * joint.size
    accepted = jnp.isfinite(new) & (stranded | ~(old - new > (noise[1:3] ** 2).sum() / 2))
    if any(joint.periodic):
        accepted &= (jnp.abs(frame.stretch(pair)) * np.array(joint.periodic) <= np.pi).all()
    return jnp.where(accepted, pair[1], epsilon)


def _pick(rows: Array, marked: Array, others: Array) -> Array:
    """`marked` in those `rows`, and `others` in the rest. One of the two may serve for all rows."""
    return jnp.where(rows.reshape(-1, *[1] * (max(marked.ndim, others.ndim) - 1)), marked, others)


def _correlation(before: Array, after: Array) -> Array:
    """Each row's correlation across its chains, between two sets of positions."""
    before, after = (a - a.mean(1, keepdims=True) for a in (before, after))
    norms = jnp.sqrt((before**2).sum(1) * (after**2).sum(1))
    return jnp.nan_to_num((before * after).sum(1) / norms).mean(1)
