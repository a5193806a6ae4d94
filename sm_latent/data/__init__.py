"""Checked input: tables, and the units in which a model sees them."""

from sm_latent.data.row import Row
from sm_latent.data.table import Layout, Table, read_table
from sm_latent.data.units import Units

__all__ = ["Layout", "Row", "Table", "Units", "read_table"]
