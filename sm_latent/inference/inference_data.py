"""A fitted density and its training rows, in ArviZ's own container."""

from dataclasses import replace
from typing import Any

import numpy as np

from sm_latent.data import RowDependence, Table
from sm_latent.density import Density
from sm_latent.density.latents import container, require_memory, row_coordinates
from sm_latent.errors import require_count
from sm_latent.inference._shared import covariate_names
from sm_latent.inference.total_variation import COPIES

_ROWS, _NUMBERS = 2000, 2**24  # The defaults: at most so many rows, and numbers in the draws.
_CHAINS = 4  # Of each row, unless the fit used more.
_PREDICTED_ROWS = 10_000  # About so many are drawn from the model, in whole copies of the table.
_BYTES = 16  # For each number that is drawn, with its copy in the user's units.


def inference_data(density: Density, rows: int | None, draws: int, seed: int) -> Any:
    import xarray

    require_count("draws", draws)
    bound, layout = density._bound, density._bound.layout
    each = sum(latent.size for latent in bound.description.latents.values())
    if rows is None:
        rows = int(np.clip(_NUMBERS // (_CHAINS * (draws * (each + 2) + layout.width)), 1, _ROWS))
    require_count("rows", rows)
    table = bound.sample if bound.grouped else replace(bound.sample, dependence=RowDependence())
    table = table.subset(rows)
    copies = int(np.clip(_PREDICTED_ROWS // len(table), *COPIES))
    require_memory(_BYTES * copies * table.rows().size, "The draws", "Ask for fewer `rows`.")

    groups = {}
    if each:
        latents = density._posterior(table, int(draws), seed)
        groups = {name: latents[name] for name in ("posterior", "sample_stats")}

    coords = {"row": row_coordinates(table.row_labels), "column": layout.names}
    replicas = density._replicate(table, copies, seed).told().draws[None]
    groups["observed_data"] = xarray.Dataset({"x": (("row", "column"), table.rows())}, coords)
    groups["posterior_predictive"] = xarray.Dataset(
        {"x": (("chain", "draw", "row", "column"), replicas)},
        coords | {"chain": [0], "draw": np.arange(copies)},
    )
    if layout.given:
        groups["constant_data"] = xarray.Dataset(_covariates(table), {"row": coords["row"]})
    return container(groups)


def _covariates(table: Table) -> dict[str, Any]:
    """One variable for each, with levels as text."""
    variables, c = {}, table.covariates()
    for place, name in enumerate(covariate_names(table.layout)):
        name = name.replace("/", ".")  # ArviZ takes a slash for a group.
        while name == "row" or name in variables:
            name += "_"
        values = c[:, place]
        if levels := table.layout.given.columns[place].levels:
            values = np.array(list(map(str, levels)))[values.astype(int)]
        variables[name] = "row", values
    return variables
