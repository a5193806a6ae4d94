"""A fitted density and its training rows, in ArviZ's own container."""

from typing import Any

import numpy as np

from sm_latent.data import Table
from sm_latent.errors import require_count, warn
from sm_latent.density import Density
from sm_latent.density.latents import draw_latents, require_memory, to_arviz

_ROWS, _NUMBERS = 2000, 1 << 24  # The defaults: at most so many rows, and numbers in the draws.
_MODEL_DRAWS = 10_000


def inference_data(density: Density, rows: int | None, draws: int, seed: int) -> Any:
    import arviz
    import xarray

    require_count("draws", draws)
    bound, layout = density._bound, density._bound.layout
    each = sum(latent.size for latent in bound.description.latents.values())
    if rows is None:
        rows = int(np.clip(_NUMBERS // (4 * (draws * (each + 2) + layout.width)), 1, _ROWS))
    require_count("rows", rows)
    table = bound.sample
    if len(table) > rows:
        table = table.take(np.sort(np.random.default_rng(0).choice(len(table), rows, False)))
    copies = int(np.clip(_MODEL_DRAWS // len(table), 4, 50))
    require_memory(16 * copies * len(table) * layout.width, "The draws", "Ask for fewer `rows`.")

    groups = {}
    if each:
        found = draw_latents(density._given(table, seed), int(draws))
        if found.doubtful.any():
            warn(
                f"The chains disagree or diverge in {found.doubtful.sum()} of {len(table)} rows, "
                f"such as {table.row_labels[found.doubtful][:3].tolist()}. See `diagnose()`."
            )
        latents = to_arviz(found, table.row_labels)
        for name in ("posterior", "sample_stats"):
            group = latents[name]
            groups[name] = group.to_dataset() if isinstance(group, xarray.DataTree) else group

    labels = table.row_labels
    plain = labels.is_unique and labels.nlevels == 1
    coords = {"row": labels.to_numpy() if plain else np.arange(len(table)), "column": layout.names}
    replicas = density._replicate(table, copies, seed).told().draws[None]
    groups["observed_data"] = xarray.Dataset({"x": (("row", "column"), table.rows())}, coords)
    groups["posterior_predictive"] = xarray.Dataset(
        {"x": (("chain", "draw", "row", "column"), replicas)},
        coords | {"chain": [0], "draw": np.arange(copies)},
    )
    if layout.given:
        groups["constant_data"] = xarray.Dataset(_covariates(table), {"row": coords["row"]})
    tree = xarray.DataTree.from_dict(groups)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def _covariates(table: Table) -> dict[str, Any]:
    """One variable for each, with levels as text."""
    variables: dict[str, Any] = {}
    for one, values in zip(table.layout.given.columns, table.covariates().T, strict=True):
        name = str(one.key).replace("/", ".") if table.layout.labels else f"x[{one.key}]"
        while name == "row" or name in variables:
            name += "_"
        if one.levels:
            values = np.array([str(level) for level in one.levels])[values.astype(int)]
        variables[name] = "row", values
    return variables
