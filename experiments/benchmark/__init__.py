"""Error against wall time, for this library and its rivals: `python -m experiments.benchmark`.

Timed processes import this package, so it imports nothing itself.
"""
