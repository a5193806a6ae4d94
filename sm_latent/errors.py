"""What the library raises. Each message names the site, column or row, and says what to do."""

import os
import sys
import warnings
from typing import NamedTuple


class ModelError(ValueError):
    """The model, its parameters or a setting cannot be used as given."""


class DataError(ValueError):
    """The data cannot be used as given."""


class FitWarning(UserWarning):
    """A result was returned, and there is a reason to doubt it."""


class Finding(NamedTuple):
    """Something wrong, under a short name. The message says where, and what to do."""

    name: str
    message: str


def warn(message: str) -> None:
    """Issue a `FitWarning` that points at the caller's line, not at ours."""
    package, frame, level = os.path.dirname(__file__), sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a setting that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ModelError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
