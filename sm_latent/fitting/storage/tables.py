"""What a file holds of a table: its rows, their labels and what its columns are."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from sm_latent.data import Layout, RowDependence, Table
from sm_latent.data.covariates import Argument, Covariate, Covariates
from sm_latent.data.text import TextColumn
from sm_latent.fitting.storage.codec import is_plain


def describe_table(table: Table) -> dict[str, Any]:
    index, layout, dependence = table.row_labels, table.layout, table.dependence
    numeric = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iuf"
    return {
        "values": table.rows(),
        "row_shape": layout.shape,
        "columns": _plain(layout.labels),
        "index": index.to_numpy() if numeric else list(map(_plain, index)),
        "index_names": list(map(_plain, index.names)),
        "incomplete": table.incomplete,
        "covariates": table.covariates(),
        "given": tuple(_plain((one.key, one.levels, one.unseen)) for one in layout.given.columns),
        "arguments": tuple((one.name, one.places, one.integer) for one in layout.given.arguments),
        "groups": layout.given.groups,
        "ignored": _plain(layout.ignored),
        "header": _plain(layout.header),
        "text": tuple(_plain((one.key, one.levels)) for one in layout.text),
        "dependence": {
            "keys": dependence.keys,
            "lags": dependence.lags,
            "columns": {name: _plain(one) for name, one in dependence.columns.items()},
            "weights": dependence.weights,
        },
    }


def restore_table(saved: dict[str, Any]) -> Table:
    labels, names, dependence = saved["index"], saved["index_names"], saved["dependence"]
    if len(names) > 1:
        index = pd.MultiIndex.from_tuples(labels, names=names)
    else:
        index = pd.Index(labels, name=names[0], tupleize_cols=False)
    given = Covariates(
        columns=tuple(Covariate(key=a, levels=b, unseen=c) for a, b, c in saved["given"]),
        arguments=tuple(Argument(name=a, places=b, integer=c) for a, b, c in saved["arguments"]),
        groups=saved["groups"],
    )
    layout = Layout(
        shape=saved["row_shape"],
        labels=saved["columns"],
        given=given,
        ignored=saved["ignored"],
        header=saved["header"],
        text=tuple(TextColumn(key=key, levels=levels) for key, levels in saved["text"]),
    )
    return Table(
        values=saved["values"],
        layout=layout,
        index=index,
        incomplete=saved["incomplete"],
        given=saved["covariates"] if given else None,
        dependence=RowDependence(
            keys=dependence["keys"],
            lags=dependence["lags"],
            columns=dependence["columns"],
            weights=dependence["weights"],
        ),
    )


def _plain(label: Hashable) -> Hashable:
    """A label, or a tuple of them, with text in place of each that a file cannot hold."""
    if isinstance(label, tuple):
        return tuple(map(_plain, label))
    return label if is_plain(label) else str(label)
