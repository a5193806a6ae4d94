"""Colours, axes, and labels that appear as they were typed."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes

BLUE, GREEN, ORANGE = "#0072B2", "#009E73", "#D55E00"  # Distinct to colour-blind readers too.


def axes(ax: Axes | None) -> Axes:
    """`ax`, or the axes of a new figure."""
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    return ax


def verbatim(labels: Iterable[Any]) -> dict[str, Any]:
    """Text options under which `$` is not mathematics, and installed fonts supply rare letters."""
    families = list(matplotlib.rcParams["font.family"])
    lacking = {ord(letter) for label in labels for letter in str(label) if letter.isprintable()}
    lacking -= _letters(font_manager.findfont(font_manager.FontProperties()))
    for font in font_manager.fontManager.ttflist:
        if not lacking:
            break
        if "Last Resort" not in font.name and lacking & _letters(font.fname):
            families.append(font.name)
            lacking -= _letters(font.fname)
    return {"parse_math": False, "usetex": False, "fontfamily": families}


@cache
def _letters(path: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(path).get_charmap())
    except (OSError, RuntimeError):  # Matplotlib's list of fonts may be out of date.
        return frozenset()
