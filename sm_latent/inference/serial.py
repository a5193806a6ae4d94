"""Whether rows that were taken as independent are correlated in the table's order."""

import numpy as np
import scipy
from scipy.special import ndtri

from sm_latent.errors import Finding

WATCHED = 256  # Entries of the gradient, spread evenly over all of them.
_LAGS = 1, 4, 16, 64  # Short ones see a quick series, and long ones weak likeness in large groups.
_FALSE_ALARMS = 1e-3
_MATERIAL = 1.25  # Variances understated by less than this leave 95% intervals above 92%.


def serial_findings(gradients: np.ndarray) -> list[Finding]:
    """From rows × entries, by how much Newey and West's variance exceeds the plain one.

    The excess is a sum of each row's product with those before it. For independent rows that is a
    martingale, so its own squares give its error, however heavy the tails.
    """
    rows, terms = len(gradients), gradients[:, :: -(-gradients.shape[1] // WATCHED) or 1]
    terms = terms[:, np.isfinite(terms).all(0) & (terms != terms[0]).any(0)].astype(float)
    if not terms.size:  # Every entry is at its edge, or the same in all rows.
        return []
    terms = (terms - terms.mean(0)) / terms.std(0)
    tried = [lags for lags in _LAGS if 5 * (lags + 1) <= rows]
    least, ratios = -ndtri(_FALSE_ALARMS / max(len(tried) * terms.shape[1], 1)), []
    found = np.zeros(terms.shape[1], bool)
    for lags in tried:
        pairs = terms * scipy.signal.lfilter(
            np.append(0, np.arange(lags, 0, -1) / (lags + 1)), 1, terms, 0
        )
        ratios.append(1 + 2 * pairs.mean(0))
        found |= (pairs.sum(0) > least * np.linalg.norm(pairs, axis=0)) & (ratios[-1] > _MATERIAL)
    if not found.any():
        return []
    message = (
        "Neighbouring rows have correlated gradients, so they do not look independent, and "
        f"standard errors may be {np.sqrt(np.array(ratios)[:, found].max()):.1f} times too small. "
        'For a time series, fit with lags="auto". For groups such as subjects or days, use '
        "`clusters=`. If independent rows were merely sorted, shuffle them."
    )
    return [Finding("dependent rows", message)]
