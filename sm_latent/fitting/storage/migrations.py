"""What turns the content of an older file into that of the newest version.

Nothing else in the package knows that there are versions, apart from the standard errors of
version 1, which have no newer form and stay under their own key.
"""

from typing import Any

import numpy as np

from sm_latent._linear import root_of


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """`content`, after it has been changed in place."""
    # Version 1 has independent rows of continuous columns, no covariates and no sandwich.
    for table in filter(None, (content["data"], content["held_out"])):
        table.setdefault("dependence", dict.fromkeys(("keys", "lags", "column")))
        for key in ("given", "arguments", "ignored", "header", "text"):
            table.setdefault(key, ())
        # Version 2 has no groups and no weights.
        table.setdefault("groups", None)
        column = table["dependence"].get("column")
        plain = {"columns": {} if column is None else {"clusters": column}, "weights": 1.0}
        table["dependence"] = plain | table["dependence"]
    content.setdefault("whole", None)
    content.setdefault("prior", None)
    model = content["model"]
    model.setdefault("log_prior", np.nan)
    model.setdefault("covariates", model["rows"][:, :0])
    model.setdefault("kinds", np.zeros_like(model["support"][0]) - [[0], [1]])
    sandwich = content.setdefault("sandwich", None)

    content["record"].setdefault("reason", "")
    for key in ("lone", "lone_tolerance") if sandwich else ():
        sandwich.setdefault(key, np.zeros((0, 0)))
    # Version 2 holds the covariances, and not their roots.
    if sandwich and "covariance" in sandwich:
        sandwich["root"] = root_of(sandwich["covariance"]).T
        sandwich["noise_root"] = root_of(sandwich["noise"]).T
    return content
