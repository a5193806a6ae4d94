"""Reading a table so that each process touches only its own rows."""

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
        marks = table.rows(np.linspace(0, len(table) - 1, 16).astype(int))
        levels = repr((table.layout.given, table.layout.text))
        (length, first, names), *others = devices.gather(
            (len(table), marks, np.array([*table.layout.names, levels]))
        )
        if any(not np.array_equal(names, other[2]) for other in others):
            raise DataError(
                "The processes' tables must have the same columns, in the same order, and their "
                "covariates the same categories."
            )
        if all(
            length == n and np.array_equal(first, rows, equal_nan=True) for n, rows, _ in others
        ):
            ends = np.linspace(0, len(table), devices.processes + 1).astype(int)
            table = table.take(np.arange(*ends[devices.index : devices.index + 2]))
    with together(devices):
        table = table.checked(missing)
    return replace(table, incomplete=bool(devices.total(int(table.incomplete))))


def common_sample(table: Table, devices: Devices) -> Table:
    """`Table.sample` of all the processes' rows, the same in each."""
    if devices.processes == 1:
        return table.sample()
    dependence, lengths = table.dependence, [int(n) for n in devices.gather(np.array(len(table)))]
    if dependence.keys is not None:
        dependence = dependence.joined(devices.gather(dependence.keys))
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
