"""One transition of one chain, in its row's whitened coordinates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import normals, numbered_keys
from sm_latent.geometry import wrap
from sm_latent.model import Joint
from sm_latent.posterior.engines import Engine
from sm_latent.posterior.frame import Frame

_JUMP_SCALE = 1.5  # Of the Cauchy proposal. Half of its draws are over twice the frame's width.


def move(
    joint: Joint,
    engine: Engine,
    log_density: Callable[[Array], Array],
    frame: Frame,
    step_size: Array,
    key: Array,
    epsilon: Array,
    current: Array,
    pace: Array,
    falling: Array,
) -> tuple[Array, Array, Array, Array]:
    """An independent Metropolis jump, then the engine's transition. Both keep `log_density`.

    A `falling` chain makes no jump, so that it finds the mode below its own start. The results
    are the new ε, its log density, the engine's acceptance, and whether it diverged.
    """
    noise = normals(key, joint.size + 4)
    pacing, coin = noise[0], noise[2:4]

    # The jump's proposal is a multivariate Cauchy. It carries chains between nearby modes. Its
    # tails are heavier than a posterior's, so a chain that is stranded far out accepts at once.
    pair = jnp.stack([epsilon, _JUMP_SCALE * noise[4:] / noise[1]])
    log_proposal = -(joint.size + 1) / 2 * jnp.log1p((pair**2).sum(1) / _JUMP_SCALE**2)
    old, new = jnp.stack([current, log_density(pair[1])]) - log_proposal
    # Half the sum of two squared normals is exponential, as is minus the log of a uniform.
    accepted = jnp.isfinite(new) & ~(old - new > (coin**2).sum() / 2) & jnp.logical_not(falling)
    angles = np.array(joint.periodic)
    if angles.any():  # The proposal lives on one turn of each angle.
        accepted &= (jnp.abs(frame.stretch(pair)) * angles <= np.pi).all()
    epsilon = jnp.where(accepted, pair[1], epsilon)

    # A varying pace breaks periodic orbits, and an occasional slow one gets into narrow places.
    pace *= jnp.exp(0.1 * pacing + 2 * jnp.minimum(pacing + 1, 0))
    second = numbered_keys(jax.random.key_data(key), (), np.uint32(1 << 31))
    moved = engine.transition(second, lambda e: log_density(pace * e), epsilon / pace, step_size)
    epsilon = pace * moved.position
    if angles.any():
        offset = frame.stretch(epsilon)
        epsilon = frame.shrink(jnp.where(angles, wrap(offset), offset))
    return epsilon, log_density(epsilon), jnp.nan_to_num(moved.acceptance), moved.diverging
