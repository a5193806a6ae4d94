"""The posterior of the parameters: what it is, NUTS on it, and the result for ArviZ."""
