"""One analysis against its reference."""

import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

import sm_latent as sml

from . import continuous, discrete, latent

ANALYSES = {
    one.__name__: one for one in (*continuous.ANALYSES, *discrete.ANALYSES, *latent.ANALYSES)
}
# The largest distance of an estimate, in standard errors, and the largest relative gap of an error.
DISTANCE, GAP = 0.25, 0.1


def outcomes(build: Callable) -> Iterator[tuple[str, dict]]:
    """Those of the model as it is written, and then without its normaliser."""
    analysis = build()
    answer = analysis.reference()
    values, errors = np.hstack([np.stack(one) for one in answer.values()])
    for form, model in {"normalised": analysis.model, "bare": analysis.bare}.items():
        if model is None:
            continue
        begun = time.process_time()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", sml.FitWarning)
            fit = sml.fit(model, analysis.table, progress=False, **analysis.options)
            found = fit.params, fit.standard_errors
        ours, our_errors = (np.hstack([one[name].ravel() for name in answer]) for one in found)
        distance, gap = np.abs([(ours - values) / errors, our_errors / errors - 1]).max(1)
        yield (
            form,
            {
                "right": bool(fit.converged and distance < DISTANCE and gap < GAP),
                "distance": distance,
                "gap": gap,
                "steps": len(fit.history),
                "cpu_seconds": time.process_time() - begun,
                "warnings": [str(one.message) for one in seen if one.category is sml.FitWarning],
            },
        )
