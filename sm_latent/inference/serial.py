"""Whether rows that were taken as independent are correlated in the table's order."""

import numpy as np
import scipy
from scipy.special import ndtri

from sm_latent.errors import Finding
from sm_latent.inference._shared import FALSE_ALARMS, standardised, thinned

WATCHED = 256  # Entries of the gradient, spread evenly over all of them.
_LAGS = 1, 4, 16, 64  # Short ones see a quick series, and long ones weak likeness in large groups.
_WINDOWS = 5  # Lags are tried if the rows hold so many stretches of their length.
_MATERIAL = 1.25  # Variances understated by less than this leave 95% intervals above 92%.


def serial_findings(gradients: np.ndarray) -> list[Finding]:
    """From rows × entries, by how much Newey and West's variance exceeds the plain one.

    The excess is a sum of each row's product with those before it. For independent rows that is a
    martingale, so its own squares give its error, however heavy the tails.
    """
    terms = thinned(gradients.T, WATCHED).T
    terms = standardised(terms[:, np.isfinite(terms).all(0) & (terms != terms[0]).any(0)])
    tried = [lags for lags in _LAGS if _WINDOWS * (lags + 1) <= len(terms)]
    if not (terms.size and tried):  # Every entry may be at its edge, or the same in all rows.
        return []
    least = -ndtri(FALSE_ALARMS / len(tried) / terms.shape[1])
    found, worst = np.zeros(terms.shape[1], bool), np.zeros(1)
    for lags in tried:
        bartlett = np.append(0, np.arange(lags, 0, -1) / (lags + 1))
        pairs = terms * scipy.signal.lfilter(bartlett, 1, terms, 0)
        ratios = 1 + 2 * pairs.mean(0)
        found |= (pairs.sum(0) > least * np.linalg.norm(pairs, axis=0)) & (ratios > _MATERIAL)
        worst = np.maximum(worst, ratios)
    if not found.any():
        return []
    message = (
        "Neighbouring rows have correlated gradients, so they do not look independent, and "
        f"standard errors may be {np.sqrt(worst[found].max()):.1f} times too small. "
        'For a time series, fit with lags="auto". For groups such as subjects or days, use '
        "`clusters=`. If independent rows were merely sorted, shuffle them."
    )
    return [Finding("dependent rows", message)]
