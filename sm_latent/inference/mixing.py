"""R-hat, effective sample size and divergences of the chains of each row."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from sm_latent.density import Density
from sm_latent.density.latents import draw_blocks
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.posterior.agreement import R_HAT, TOLERATED, disagree

DRAWS = 192  # Of each chain. Chains that mix then have an R-hat far below the limit.
_ROWS = 4, 256  # The fewest and the most that are checked,
_ENTRIES = 8192  # and between those, the most rows × sampled quantities.
_OUTLYING = 64  # One row in so many is chosen for being far from the others.


def row_mixing(density: Density, seed: int = 0) -> pd.DataFrame | None:
    """A table of some training rows, worst first, or None if nothing is sampled.

    A row's R-hat and ESS are the worst over its continuous latents and missing cells.
    """
    bound = density._bound
    if bound.grouped:
        found = [row_mixing(own, seed) for own, _ in density._pieces(bound.sample)]
        tables = [one for one in found if one is not None]
        return pd.concat(tables).sort_values("r_hat", ascending=False) if tables else None
    filled = np.isnan(bound.rows(bound.sample).x).any(0) & ~bound.columns.discrete
    if not (size := bound.joint().size + filled.sum()):
        return None
    table = bound.sample.take(_chosen(bound, np.clip(_ENTRIES // size, *_ROWS)))
    given, holes = density._given(table, seed), np.isnan(table.rows()) & filled
    if not (bound.joint().size or holes.any()):
        return None
    # For each batch of rows, its blocks. Their axes are (row, chain, draw, quantity), and the
    # first quantity says whether the transition diverged.
    batches: dict[tuple[int, ...], list[np.ndarray]] = {}
    for block in draw_blocks(given, DRAWS):
        latents = [block.latents[name] for name in bound.flattened.continuous]
        parts = block.diverging, *latents, block.x[..., holes.any(0)]
        flat = np.concatenate([part.reshape(*block.diverging.shape, -1) for part in parts], 3)
        batches.setdefault(tuple(block.places), []).append(flat)
    draws = np.concatenate([np.concatenate(blocks, 2) for blocks in batches.values()])
    draws = draws[np.argsort(np.concatenate(list(batches)))]
    r_hat, ess = r_hat_and_ess(np.moveaxis(draws[..., 1:], 0, 2))
    # An entry that no chain ever changes is known, unless that is true of a row's every latent.
    frozen = np.isnan(r_hat).all(1) & (holes.any(1) | bool(latents))
    columns = {
        "r_hat": np.where(frozen, np.inf, np.fmax.reduce(r_hat, axis=1)),
        "ess": np.where(frozen, 0, np.fmin.reduce(ess, axis=1)),
        "divergences": draws[..., 0].mean((1, 2)),
    }
    return pd.DataFrame(columns, table.row_labels).dropna().sort_values("r_hat", ascending=False)


def _chosen(bound: BoundModel, count: int) -> np.ndarray:
    """Rows at random, with the most outlying ones, whose posteriors tend to be the hardest."""
    x = bound.units.encode(bound.sample.rows())
    distance = np.nansum(((x - bound.columns.centre) / bound.columns.spread) ** 2, axis=1)
    priority = np.random.default_rng(0).random(len(x))
    if not bound.flattened.continuous:  # Then only rows with holes have chains.
        priority += np.isnan(x).any(1)
    priority[np.argsort(-distance)[: count // _OUTLYING]] += 1
    return np.sort(np.argsort(-priority)[:count])


def r_hat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat and bulk ESS (Vehtari et al. 2021), NaN for a constant.

    The first two axes of `draws` are chains and an even number of draws. These are ArviZ's
    statistics, by way of NumPyro's functions, which take all quantities in one array operation.
    """
    pooled = np.concatenate(draws)
    count = len(pooled)

    def halves(values: np.ndarray) -> np.ndarray:
        """The normal scores of pooled draws, with each half of a chain as a chain of its own."""
        scores = ndtri((scipy.stats.rankdata(values, axis=0) - 0.5) / count)
        return scores.reshape(2 * len(draws), -1, *values.shape[1:])

    bulk, folded = halves(pooled), halves(np.abs(pooled - np.median(pooled, axis=0)))
    with np.errstate(divide="ignore", invalid="ignore"):
        # Draws that alternate have a time near zero, or by chance below it.
        time = np.maximum(count / effective_sample_size(bulk), 1 / np.log10(count))
        return np.fmax(gelman_rubin(bulk), gelman_rubin(folded)), count / time


def mixing_findings(table: pd.DataFrame) -> Iterator[Finding]:
    """From each row's R-hat and share of divergences, worst first."""
    if (slow := disagree(table.r_hat)).mean() > TOLERATED:
        yield Finding(
            "stuck chains",
            f"The chains are stuck or mix badly (R-hat above {R_HAT}) in "
            f"{slow.sum()} of {len(table)} rows, such as {table.index[slow][:3].tolist()}, so the "
            "estimate may be biased. Break the latents' symmetries, write separate modes as a "
            "discrete latent, or try NUTS().",
        )
    if (share := table.divergences.mean()) > TOLERATED:
        yield Finding(
            "divergences",
            f"{share:.0%} of the chains' transitions diverge, most in the rows "
            f"{table.divergences.nlargest(3).index.tolist()}, so they may miss part of the "
            "posterior. Give each latent its true support, and write funnels in non-centred form.",
        )
