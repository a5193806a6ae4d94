"""Each group's latent, with its interval."""

import numpy as np
from matplotlib.axes import Axes

from sm_latent._numbers import precision
from sm_latent.density import Density
from sm_latent.errors import ModelError
from sm_latent.plots._style import BLUE, VERBATIM, axes, name_axes

_GROUPS, _LABELLED = 500, 60  # The most that are shown, and the most whose labels can be read.
_BARS = {0.95: 1, 0.5: 3}  # The probability within each, and its thickness.
_DRAWS = 500


@precision()
def effects(
    fit: Density, latent: str, *, entry: int = 0, seed: int = 0, ax: Axes | None = None
) -> Axes:
    """The posterior mean of each fitted group's latent, in order, with 50% and 95% intervals.

    They take the parameters as known. Of over 500 groups, a random choice is shown.

    Args:
        fit: A `Fit` or a `Density` with `groups=`.
        latent: The name of a latent that belongs to the groups.
        entry: Its place in that latent, if each group has several.
        seed: Fixes the random draws.
        ax: The axes to draw on. By default, those of a new figure.
    """
    own = fit._bound.description if isinstance(fit, Density) else None
    sizes = (
        {name: one.size for name, one in own.latents.items() if name in own.shared} if own else {}
    )
    if entry not in range(sizes.get(latent, 0)):
        raise ModelError(
            f"There is no entry {entry} of {latent!r}. The groups' latents have the sizes {sizes}."
        )
    sample = fit._bound.sample
    assert sample.groups
    chosen = np.random.default_rng(seed).permutation(len(sample.groups.sizes))[:_GROUPS]
    found = fit._posterior(sample.take(sample.groups.rows(chosen)), _DRAWS, seed)["posterior"]
    draws = found[latent.replace("/", ".")].values
    draws = draws.reshape(-1, len(chosen), sizes[latent])[..., entry]
    ax, order, places = axes(ax), np.argsort(draws.mean(0)), np.arange(len(chosen))
    for mass, width in _BARS.items():
        low, high = np.quantile(draws[:, order], [0.5 - mass / 2, 0.5 + mass / 2], axis=0)
        ax.hlines(places, low, high, BLUE, linewidth=width, label=f"{mass:.0%} interval")
    ax.plot(draws.mean(0)[order], places, "k.", label="mean")
    shown = slice(None if len(chosen) <= _LABELLED else 0)
    ax.set_yticks(
        places[shown], map(str, found["group"].values[order][shown]), size="x-small", **VERBATIM
    )
    name_axes(ax, latent + f"[{entry}]" * (sizes[latent] > 1), str(sample.group_labels.name))
    ax.legend(frameon=False, loc="upper left")
    return ax
