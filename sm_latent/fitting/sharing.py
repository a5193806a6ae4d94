"""Reading a table so that each process touches only its own rows."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sm_latent._types import Data
from sm_latent.data import Layout, Table, parse_table
from sm_latent.errors import DataError, ModelError
from sm_latent.estimating.devices import Devices


def own_rows(
    data: Data, like: Layout | None, missing: bool, devices: Devices, **reading: Any
) -> Table:
    """This process's checked rows: all that it was given, or a block if all were given the same."""
    with together(devices):
        table = parse_table(data, like, text=True, **reading)
    if devices.processes > 1:
        layout, groups = table.layout, table.groups
        texts = repr((layout.names, layout.given, layout.text)), str(len(table))
        columns, lengths = map(set, np.transpose(devices.gather(np.array(texts))))
        if len(columns) > 1:
            raise DataError(
                "The processes' tables must have the same columns, in the same order, and their "
                "covariates the same categories."
            )
        # Shards can agree in any number of rows, so all are compared, with their clusters.
        if len(lengths) == 1 and len(set(map(str, devices.gather(np.array(_digest(table)))))) == 1:
            places = np.arange(len(groups.sizes if groups else table))
            own = np.array_split(places, devices.processes)[devices.index]
            table = table.take(groups.rows(own) if groups else own)
        elif groups and np.bincount(devices.join(groups.codes)).max() > 1:
            raise DataError("All the rows of a group must be given to the same process.")
    with together(devices):
        table = table.checked(missing)
    return replace(table, incomplete=bool(devices.total(int(table.incomplete))))


def _digest(table: Table) -> str:
    return (
        table.digest()
        + hashlib.sha256(np.asarray(table.dependence.keys, float).tobytes()).hexdigest()
    )


def common_sample(table: Table, devices: Devices) -> Table:
    """`Table.sample` of all the processes' rows, the same in each."""
    if devices.processes == 1:
        return table.sample()
    share = table.total / devices.total(table.total)
    table = table.expanded(math.ceil(share * table.sample_size))
    dependence, lengths = table.dependence, [int(n) for n in devices.gather(np.array(len(table)))]
    if dependence.keys is not None:
        dependence = dependence.joined(devices.gather(dependence.keys))
    if dependence.weighted:
        dependence = replace(dependence, weights=devices.join(np.asarray(dependence.weights)))
    chosen = dependence.subset(sum(lengths), table.sample_size)
    places = chosen - sum(lengths[: devices.index])
    own = table.take(places[(places >= 0) & (places < len(table))])
    x, c = devices.join(own.rows()), devices.join(own.covariates())
    index = pd.RangeIndex(len(x))
    return replace(
        own, values=x, given=c, index=index, kept=None, dependence=dependence.take(chosen)
    )


@contextmanager
def together(devices: Devices) -> Iterator[None]:
    """Raise a `DataError` in all processes if one meets a refusal, so that none is left waiting."""
    try:
        yield
    except (DataError, ModelError, OSError) as error:
        devices.gather(np.array(str(error)))
        raise
    for index, message in enumerate(devices.gather(np.array(""))):
        if str(message):
            raise DataError(f"In process {index}: {message}")
