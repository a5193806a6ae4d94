"""Whether an integral is infinite, as its modes and a look far along some rays show."""

import numpy as np

from sm_latent.integrals.integrand import ANGLE, CATEGORY, COUNT, SPARE, Integrands
from sm_latent.integrals.mixture import Mixture

_FAR = 1e15  # A mode beyond this has run off: squares would soon overflow in float32.
_RIDGE = 1e6  # A mode this many times longer than it is wide is spreading without limit.
_RADII = np.geomspace(30, 1e6, 8)  # At which to look, in widths of the mode.
_RAYS = 4, 128  # For each pair of coordinates, and at most.
_DECAY = 0.05  # Between two radii, the log of the mass in a shell must fall by this.
_RELEVANT = 20  # A shell this many nats below the peak is ignored, and one as far above is growth.


def is_infinite(rng: np.random.Generator, rows: Integrands, mode: Mixture) -> np.ndarray:
    """For each row, from its first component."""
    mean, root, size = mode.means[:, :1], mode.roots[:, 0], mode.size
    lengths, steepness = np.linalg.norm(root, axis=2), np.linalg.norm(mode.inverses[:, 0], axis=1)
    peak = rows.values(mean)
    escaped = ~(np.abs(mean[:, 0]) + lengths < _FAR) | (lengths * steepness > _RIDGE)
    # Rays go along axes, pairs and larger sets, to find one rising interaction among falling ones.
    count = min(_RAYS[0] * size**2, _RAYS[1])
    sizes = np.resize([1, 2, size, 1 + size // 4], (count // 2, 1))
    moved = rng.random((count // 2, size)).argsort(1) < sizes
    white = rng.normal(size=moved.shape) * moved
    white /= np.linalg.norm(white, axis=1, keepdims=True)
    # Along all coordinates at once a ray follows the mode's own axes, and so any ridge.
    rays = np.where((sizes == size), white @ root.mT, white / steepness[:, None])
    rays = np.where(rows.kinds == COUNT, np.abs(rays), rays)
    rays = np.hstack([rays, -rays]) * ~np.isin(
        rows.kinds, [ANGLE, CATEGORY, SPARE]
    )  # These are bounded.
    points = mean[:, None] + rays[:, :, None] * _RADII[:, None]
    heights = rows.values(points.reshape(len(rows), -1, size)) - peak
    heights = heights.reshape(points.shape[:3])
    shells = heights + (rays != 0).sum(2, keepdims=True) * np.log(_RADII)
    # Overflow hides the far end of some rays, so each is judged by its last two values.
    last = np.isfinite(shells).cumprod(2).sum(2, keepdims=True) - 1
    near, far = (np.take_along_axis(shells, (last - back).clip(0), 2) for back in (1, 0))
    level = (last > 0) & (far > near - _DECAY) & (near > -_RELEVANT)
    rising = np.take_along_axis(heights, last.clip(0), 2) > _RELEVANT
    heavy = ((level | rising)[..., 0] & rays.any(2)).any(1) & np.isfinite(peak[:, 0])
    return escaped.any(1) | (peak[:, 0] > _FAR) | heavy
