"""A line that says how far long work has come. Quick work shows nothing.

A public call opens the line with `showing` or `long_work`. Loops at any depth below it pass their
items through `counted`, which does nothing when no line is open.
"""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from tqdm.auto import tqdm

from sm_latent._numbers import precision

_PATIENCE, _INTERVAL = 3.0, 0.2  # Seconds before the line appears, and between its changes.

Item = TypeVar("Item")
Call = TypeVar("Call", bound=Callable[..., Any])


class _Line(NamedTuple):
    bar: tqdm
    parts: dict[object, str]  # The title, and the place of each running loop.


_open: ContextVar[_Line | None] = ContextVar("progress", default=None)


@contextmanager
def showing(title: str, shown: bool) -> Iterator[None]:
    """Open the line, unless an outer call has. It is erased at the end."""
    if _open.get():
        yield
        return
    with tqdm(
        bar_format="{desc} [{elapsed}]",
        disable=not shown,
        delay=_PATIENCE,
        mininterval=_INTERVAL,
        miniters=0,
        leave=False,
    ) as bar:
        token = _open.set(_Line(bar, {None: title}))
        try:
            yield
        finally:
            _open.reset(token)


def long_work(method: Call) -> Call:
    """A method of a `Density` that opens the line under its own name, and computes in float64."""

    @wraps(method)
    def shown(density: Any, *args: object, **options: object) -> object:
        with showing(method.__name__, density._progress), precision():
            return method(density, *args, **options)

    return cast(Call, shown)


def counted(items: Collection[Item], noun: str, *, at_most: bool = False) -> Generator[Item]:
    """The items, shown as in "batch 2/7". A loop that may end early shows no total."""
    if not (line := _open.get()):
        yield from items
        return
    own, total = object(), "" if at_most else f"/{len(items)}"
    try:
        for place, item in enumerate(items, 1):
            if len(items) > 1:
                line.parts[own] = f"{noun} {place}{total}"
            line.bar.set_description_str(", ".join(line.parts.values()), refresh=False)
            line.bar.update(0)
            yield item
    finally:
        line.parts.pop(own, None)
