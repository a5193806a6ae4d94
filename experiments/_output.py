"""Where experiments put their figures and numbers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

FIGURES = Path(__file__).resolve().parents[1] / "figures"


def new_figure(width: float, height: float) -> Figure:
    """A figure that needs no display. The size is in inches."""
    return Figure((width, height), layout="constrained")


def save(
    name: str,
    figure: Figure | None,
    numbers: Mapping[str, Any] | None = None,
    folder: Path = FIGURES,
) -> None:
    """Write any NAME.png and, with `numbers`, NAME.json, which is also printed."""
    folder.mkdir(exist_ok=True)
    if figure is not None:
        figure.savefig(folder / f"{name}.png", dpi=130)
    if numbers is not None:
        print(write_json(folder / f"{name}.json", numbers))


def write_json(path: Path, numbers: Mapping[str, Any]) -> str:
    """Write `numbers` to five digits, and return the text."""
    text = json.dumps(_plain(numbers), indent=2, ensure_ascii=False, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")
    return text


def _plain(value: Any) -> Any:
    """Python's own containers and numbers, to five digits, with None for what is not finite."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if np.isfinite(value) else None
    return value
