"""Plain data as JSON and named arrays, and back. Decoding builds only the types listed here."""

import datetime
import re
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

Arrays = dict[str, np.ndarray]

# For each tag: the type, how to write it as plainer data, and how to read that. The first type
# that fits is taken, so NumPy's floats come before Python's, and times before dates.
_TAGS: dict[str, tuple[type | UnionType, Callable, Callable]] = {
    "$scalar": (
        np.bool_ | np.integer | np.floating,
        lambda value: [value.dtype.name, value.item()],
        lambda parts: np.dtype(parts[0]).type(parts[1]),
    ),
    "$float": (float, float.__repr__, float),  # For NaN and infinities, which JSON lacks.
    "$tuple": (tuple, list, tuple),
    "$bytes": (bytes, bytes.hex, bytes.fromhex),
    "$timestamp": (datetime.datetime, lambda value: value.isoformat(), pd.Timestamp),
    "$date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "$timedelta": (datetime.timedelta, lambda value: str(pd.Timedelta(value)), pd.Timedelta),
    "$period": (
        pd.Period,
        lambda value: [str(value), value.freqstr],
        lambda parts: pd.Period(*parts),
    ),
    "$interval": (
        pd.Interval,
        lambda value: [value.left, value.right, value.closed],
        lambda parts: pd.Interval(*parts),
    ),
    # Arrays of real numbers never get this far, and `key_data` refuses all others but keys.
    "$key": (jax.Array, jax.random.key_data, jax.random.wrap_key_data),
}


def encode(value: object, arrays: Arrays, name: str = "") -> Any:
    """`value` as JSON. Its arrays are added to `arrays`, under names that follow their keys."""
    if isinstance(value, int | str | None) or (type(value) is float and np.isfinite(value)):
        return value
    if isinstance(value, np.ndarray | jax.Array) and _is_real(value.dtype):
        return {"$array": _add(np.asarray(value), arrays, name)}
    if isinstance(value, list):
        return [encode(one, arrays, name) for one in value]
    if isinstance(value, Mapping | pd.Series):
        parts = [[key, encode(one, arrays, f"{name}.{key}")] for key, one in value.items()]
        if all(isinstance(key, str) and not key.startswith("$") for key, _ in parts):
            return dict(parts)
        return {"$dict": [[encode(key, arrays), one] for key, one in parts]}
    for tag, (kind, write, _) in _TAGS.items():
        if isinstance(value, kind):
            return {tag: encode(write(value), arrays, name)}
    raise TypeError(f"{type(value).__name__} is not plain data")


def decode(node: dict[str, Any], arrays: Arrays) -> object:
    """One object of JSON whose parts are decoded already, as `json.loads` hands it to its hook."""
    match list(node.items()):
        case [("$array", {"variable": name, "dtype": dtype, "shape": shape})]:
            return (arrays[name] if name else np.zeros(0)).astype(dtype).reshape(shape)
        case [("$dict", pairs)]:
            return dict(pairs)
        case [(tag, parts)] if tag in _TAGS:
            return _TAGS[tag][2](parts)
    return node


def is_plain(value: object) -> bool:
    """Whether a file can hold it."""
    try:
        encode(value, {})
    except TypeError:
        return False
    return True


def _is_real(dtype: np.dtype) -> bool:
    """NumPy's own `kind` does not count bfloat16 and its like as floats."""
    return any(jnp.issubdtype(dtype, kind) for kind in (np.bool_, np.integer, jnp.floating))


def _add(array: np.ndarray, arrays: Arrays, name: str) -> dict[str, Any]:
    """netCDF has no Booleans, no empty dimensions and few characters for names."""
    variable = None
    if array.size:
        variable = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:100] or "array"
        while variable in arrays:
            variable += f"_{len(arrays)}"
        narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4
        widened = np.float32 if narrow else np.int8 if array.dtype == bool else None
        arrays[variable] = np.asarray(array, widened)
    return {"variable": variable, "dtype": array.dtype.name, "shape": list(array.shape)}
