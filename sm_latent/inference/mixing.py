"""R-hat, effective sample size and divergences of the chains of each row."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from sm_latent.errors import Finding
from sm_latent.posterior.agreement import R_HAT, TOLERATED, disagree
from sm_latent.density import Density
from sm_latent.density.latents import draw_blocks

DRAWS = 192
_ROWS, _ENTRIES = 256, 8192  # The most rows, and the most rows × sampled quantities.


def row_mixing(density: Density, seed: int = 0) -> pd.DataFrame | None:
    """A table of some training rows, worst first, or None if nothing is sampled.

    A row's R-hat and ESS are the worst over its continuous latents and missing cells.
    """
    bound = density._bound
    if not (size := bound.joint_for(bound.sample).size):
        return None
    table = bound.sample.take(_chosen(density, int(np.clip(_ENTRIES // size, 4, _ROWS))))
    given, holes = density._given(table, seed), np.isnan(table.rows()) & ~bound.columns.discrete
    if not given.joint.size:
        return None
    batches: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    for block in draw_blocks(given, DRAWS):
        parts = [block.latents[name] for name in bound.flattened.continuous]
        parts += [block.x[..., holes.any(0)]]
        flat = [part.reshape(*part.shape[:3], int(np.prod(part.shape[3:]))) for part in parts]
        pair = np.concatenate(flat, axis=3), block.diverging
        batches.setdefault(block.places.start, []).append(pair)
    draws, diverging = (
        np.concatenate([np.concatenate([p[i] for p in one], axis=2) for one in batches.values()])
        for i in (0, 1)
    )
    r_hat, ess = r_hat_and_ess(np.moveaxis(draws, 3, 1))
    # An entry that no chain ever changes is known, unless that is true of a row's every latent.
    frozen = np.isnan(r_hat).all(1) & (holes.any(1) | bool(bound.flattened.continuous))
    columns = {
        "r_hat": np.where(frozen, np.inf, np.fmax.reduce(r_hat, axis=1)),
        "ess": np.where(frozen, 0, np.fmin.reduce(ess, axis=1)),
        "divergences": diverging.mean((1, 2)),
    }
    return pd.DataFrame(columns, table.row_labels).dropna().sort_values("r_hat", ascending=False)


def _chosen(density: Density, count: int) -> np.ndarray:
    """Rows at random, with the most outlying ones, whose posteriors tend to be the hardest."""
    bound = density._bound
    x = bound.units.encode(bound.sample.rows())
    distance = np.nansum(((x - bound.columns.centre) / bound.columns.spread) ** 2, axis=1)
    priority = np.random.default_rng(0).random(len(x))
    if not bound.flattened.continuous:
        priority += np.isnan(x).any(1)
    priority[np.argsort(-distance)[: count // 64]] += 1
    return np.sort(np.argsort(-priority)[:count])


def r_hat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat and bulk ESS (Vehtari et al. 2021), NaN for a constant.

    The last two axes of `draws` are chains and draws.
    """
    from scipy.stats import rankdata

    *shape, chains, length = draws.shape
    total, length = draws[..., : length // 2 * 2].reshape(*shape, -1), length // 2

    def normal_scores(values: np.ndarray) -> np.ndarray:
        scores = ndtri((rankdata(values, axis=-1) - 0.375) / (values.shape[-1] + 0.25))
        return scores.reshape(*shape, 2 * chains, length)

    def variances(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scores.var(-1, ddof=1).mean(-1), scores.var(-1).mean(-1) + scores.mean(-1).var(
            -1, ddof=1
        )

    bulk = normal_scores(total)
    folded = normal_scores(np.abs(total - np.median(total, axis=-1, keepdims=True)))
    (within, pooled), (folded_within, folded_pooled) = variances(bulk), variances(folded)
    power = np.abs(np.fft.rfft(bulk - bulk.mean(-1, keepdims=True), 2 * length)) ** 2
    covariance = np.fft.irfft(power.mean(-2))[..., : length // 2 * 2] / length
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.sqrt(np.fmax(pooled / within, folded_pooled / folded_within))
        correlation = 1 - (within[..., None] - covariance) / pooled[..., None]
    correlation[..., 0] = 1
    # Geyer's rule: sums of neighbouring lags, for as long as they are positive and falling.
    pairs = np.minimum.accumulate(correlation[..., ::2] + correlation[..., 1::2], axis=-1)
    time = np.maximum(2 * pairs.clip(0).sum(-1) - 1, 1 / np.log10(total.shape[-1]))
    varies = np.where(np.ptp(total, axis=-1) > 0, 1, np.nan)
    return r_hat * varies, total.shape[-1] / time * varies


def mixing_findings(table: pd.DataFrame) -> list[Finding]:
    findings = []
    if (slow := disagree(table.r_hat)).mean() > TOLERATED:
        message = (
            f"The chains mix badly (R-hat above {R_HAT}) in "
            f"{slow.sum()} of {len(table)} rows, such as {table.index[slow][:3].tolist()}, so the "
            "estimate may be biased. Break the latents' symmetries, write separate modes as a "
            "discrete latent, or try NUTS()."
        )
        findings.append(Finding("stuck chains", message))
    if (share := table.divergences.mean()) > TOLERATED:
        message = (
            f"{share:.0%} of the chains' transitions diverge, most in the rows "
            f"{table.divergences.nlargest(3).index.tolist()}, so they may miss part of the "
            "posterior. Give each latent its true support, and write funnels in non-centred form."
        )
        findings.append(Finding("divergences", message))
    return findings
