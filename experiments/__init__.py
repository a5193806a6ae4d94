"""Experiments on the public API. Run each from the repository root with `python -m`."""
