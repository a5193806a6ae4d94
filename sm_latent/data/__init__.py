"""Checked input: tables, and the units in which a model sees them."""

from sm_latent.data.covariates import Covariates
from sm_latent.data.dependence import RowDependence
from sm_latent.data.reading import dependence_like, parse_table, read_covariates, read_table
from sm_latent.data.row import Row
from sm_latent.data.table import Layout, Table
from sm_latent.data.units import Units

__all__ = [
    "Covariates",
    "Layout",
    "Row",
    "RowDependence",
    "Table",
    "Units",
    "dependence_like",
    "parse_table",
    "read_covariates",
    "read_table",
]
