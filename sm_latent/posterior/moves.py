"""One transition of one chain, in its row's whitened coordinates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import inlined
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
    second = numbered_keys(jax.random.key_data(key), (), np.uint32(1 << 31))
    noise = normals(key, joint.size + 4)
    jumped = _jump(joint, log_density, frame, epsilon, current, noise[1:])
    epsilon = jnp.where(falling, epsilon, jumped)
    # A varying pace breaks periodic orbits, and an occasional slow one gets into narrow places.
    pace *= jnp.exp(0.1 * noise[0] + 2 * jnp.minimum(noise[0] + 1, 0))
    moved = engine.transition(second, lambda e: log_density(pace * e), epsilon / pace, step_size)
    epsilon = pace * moved.position
    if any(joint.periodic):
        offset = frame.stretch(epsilon)
        offset = jnp.where(np.array(joint.periodic), wrap(offset), offset)
        epsilon = frame.shrink(offset[None])[0]
    return epsilon, log_density(epsilon), jnp.nan_to_num(moved.acceptance), moved.diverging


@inlined
def _jump(
    joint: Joint,
    log_density: Callable[[Array], Array],
    frame: Frame,
    epsilon: Array,
    current: Array,
    noise: Array,
) -> Array:
    """A Metropolis step with a multivariate Cauchy proposal, from standard normal `noise`.

    It carries chains between nearby modes. Its tails are heavier than a posterior's, so a chain
    that is stranded far out accepts at once.
    """
    pair = jnp.stack([epsilon, _JUMP_SCALE * noise[3:] / noise[0]])
    log_proposal = -(joint.size + 1) / 2 * jnp.log1p((pair**2).sum(1) / _JUMP_SCALE**2)
    old, new = jnp.stack([current, log_density(pair[1])]) - log_proposal
    # Half the sum of two squared normals is exponential, as is minus the log of a uniform.
    accepted = jnp.isfinite(new) & ~(old - new > (noise[1:3] ** 2).sum() / 2)
    if any(joint.periodic):  # The proposal lives on one turn of each angle.
        accepted &= (jnp.abs(frame.stretch(pair)) * np.array(joint.periodic) <= np.pi).all()
    return jnp.where(accepted, pair[1], epsilon)
