"""Plain data as JSON and named arrays, and back. Decoding builds only the types listed here."""

import datetime
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

Arrays = dict[str, np.ndarray]

# For each tag: the type, how to write it as text, and how to read that.
_TEXTS: dict[str, tuple[Any, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "timestamp": (datetime.datetime, lambda value: value.isoformat(), pd.Timestamp),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (datetime.timedelta, lambda value: str(pd.Timedelta(value)), pd.Timedelta),
    "float": (float, repr, float),  # For NaN and infinities, which JSON lacks.
}


def encode(value: Any, arrays: Arrays, name: str = "") -> Any:
    """`value` as JSON. Its arrays are added to `arrays`, under names that follow their keys."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {"$key": encode(jax.random.key_data(value), arrays, name)}
    if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf":
        return {"$array": _add(np.asarray(value), arrays, name)}
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return {"$scalar": [value.dtype.name, encode(value.item(), arrays)]}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float) and np.isfinite(value):
        return value
    if isinstance(value, Mapping | pd.Series):
        parts = [[key, encode(one, arrays, f"{name}.{key}")] for key, one in value.items()]
        if all(isinstance(key, str) and not key.startswith("$") for key, _ in parts):
            return dict(parts)
        return {"$dict": [[encode(key, arrays), one] for key, one in parts]}
    if isinstance(value, list | tuple):
        items = [encode(one, arrays, name) for one in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, pd.Period):
        return {"$period": [str(value), value.freqstr]}
    if isinstance(value, pd.Interval):
        return {"$interval": encode([value.left, value.right, value.closed], arrays)}
    for tag, (kind, write, _) in _TEXTS.items():
        if isinstance(value, kind):
            return {f"${tag}": write(value)}
    raise TypeError(f"{type(value).__name__} is not plain data")


def decode(node: Any, arrays: Arrays) -> Any:
    if isinstance(node, list):
        return [decode(one, arrays) for one in node]
    if not isinstance(node, dict):
        return node
    match [(key, decode(one, arrays)) for key, one in node.items()]:
        case [("$array", {"variable": name, "dtype": dtype, "shape": shape})]:
            return (arrays[name] if name else np.zeros(0)).astype(dtype).reshape(shape)
        case [("$scalar", [dtype, value])]:
            return np.dtype(dtype).type(value)
        case [("$key", data)]:
            return jax.random.wrap_key_data(data)
        case [("$dict", pairs)]:
            return dict(pairs)
        case [("$tuple", items)]:
            return tuple(items)
        case [("$period", parts)]:
            return pd.Period(*parts)
        case [("$interval", parts)]:
            return pd.Interval(*parts)
        case [(tag, text)] if tag.startswith("$"):
            return _TEXTS[tag[1:]][2](text)
        case pairs:
            return dict(pairs)


def storable_label(label: Any) -> Any:
    """A label as it is or, if it is of some other class, as its text."""
    try:
        encode(label, {})
    except TypeError:
        return str(label)
    return label


def _add(array: np.ndarray, arrays: Arrays, name: str) -> dict[str, Any]:
    """netCDF has no Booleans, no empty dimensions and few characters for names."""
    variable = None
    if array.size:
        variable = stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:100] or "array"
        while variable in arrays:
            variable = f"{stem}_{len(arrays)}" if variable == stem else f"{variable}_"
        widened = {"bool": np.int8, "float16": np.float32}.get(array.dtype.name, array.dtype)
        arrays[variable] = np.asarray(array, widened)
    return {"variable": variable, "dtype": array.dtype.name, "shape": list(array.shape)}
