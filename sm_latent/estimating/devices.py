"""Where batches run: over this process's devices, and summed over all processes."""

import io
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sm_latent._jax import process_allgather
from sm_latent._numbers import float_type, precision
from sm_latent.errors import ModelError

_Tree = TypeVar("_Tree")


class Devices:
    """The default is one device in one process, which shares nothing out.

    This process has so many `local` devices, and is the one at `index` among the `processes`.
    """

    def __init__(self, given: int | Sequence | Mesh | None = None) -> None:
        chosen = [] if given is None else _resolve(given)
        own = [device for device in chosen if device.process_index == jax.process_index()]
        self.local = len(own) or 1
        self.processes = len({device.process_index for device in chosen}) or 1
        self.index = jax.process_index() if self.processes > 1 else 0
        self.sharding = NamedSharding(Mesh(own, "rows"), PartitionSpec("rows")) if own else None
        self._compiled: set[Hashable] = set()
        if chosen and (not own or self.processes not in (1, jax.process_count())):
            raise ModelError(
                "`devices` must hold devices of this process alone, or of every process."
            )

    def as_default(self) -> AbstractContextManager:
        """Work that is not shared out then runs on the first of them, and not on another kind."""
        return jax.default_device(self.sharding.mesh.devices[0]) if self.sharding else nullcontext()

    def place(self, tree: _Tree) -> _Tree:
        """Arrays with their first axis shared out among this process's devices."""
        return tree if self.sharding is None else jax.device_put(tree, self.sharding)

    def side_by_side(self, tasks: list[Callable], kind: Hashable) -> Iterator:
        """The tasks' results in order, two at a time, as one is too small to share between cores.

        The first task of a `kind` runs alone, since it compiles the code for the rest. So does
        every task on several devices, whose work must stay in order.
        """
        alone = len(tasks) if self.sharding or len(tasks) == 1 else kind not in self._compiled
        dtype, device = float_type(), jax.config.jax_default_device  # type: ignore[attr-defined]

        def run(task: Callable) -> object:
            """A thread has settings of its own, so it is given this one's."""
            with precision(dtype), jax.default_device(device), np.errstate(all="ignore"):
                return task()

        yield from map(run, tasks[:alone])
        self._compiled.add(kind)
        with ThreadPoolExecutor(2) as threads:
            running = []
            for task in tasks[alone:]:
                running.append(threads.submit(run, task))
                if len(running) > 2:  # Results that wait would fill the memory.
                    yield running.pop(0).result()
            yield from (future.result() for future in running)

    def total(self, tree: object) -> Any:
        """The sum of a pytree of arrays over the processes."""
        return jax.tree.map(lambda *parts: sum(parts), *self.gather(tree))

    def join(self, rows: np.ndarray) -> np.ndarray:
        """The rows of all processes, one after another."""
        return np.concatenate(self.gather(rows))

    def interleave(self, rows: np.ndarray) -> np.ndarray:
        """The processes' first rows in turn, so that more rows only lengthen the result."""
        parts = self.gather(rows)
        common = min(map(len, parts))
        return np.stack([part[:common] for part in parts], axis=1).reshape(-1, *rows.shape[1:])

    def gather(self, tree: _Tree) -> list[_Tree]:
        """Each process's copy of a pytree of arrays. Their lengths may differ.

        This is the one operation between processes. The arrays travel as bytes, which keeps their
        precision and their shapes.
        """
        if self.processes == 1:
            return [tree]
        buffer = io.BytesIO()
        jax.tree.map(lambda leaf: np.save(buffer, leaf, allow_pickle=False), tree)
        message = np.frombuffer(buffer.getvalue(), np.uint8)
        try:
            longest = int(process_allgather(np.int32(len(message))).max())
            # Few distinct lengths make for few compilations.
            received = process_allgather(np.resize(message, 1 << max(longest.bit_length(), 12)))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise ConnectionError(
                "Another process of this fit was lost. Start them all again: with `checkpoint=`, "
                "the fit goes on from its last saved step."
            ) from error

        def read(stream: io.BytesIO) -> _Tree:
            return jax.tree.map(lambda _: np.load(stream), tree)

        return [read(io.BytesIO(row.tobytes())) for row in received]


def _resolve(given: int | Sequence | Mesh) -> Sequence:
    if isinstance(given, Mesh):
        return list(given.devices.flat)
    if isinstance(given, int) and 1 <= given <= jax.device_count():
        return jax.devices()[:given]
    if isinstance(given, list | tuple) and set(map(type, given)) == {jax.Device}:
        return given
    raise ModelError(
        f"`devices` must be a list of JAX devices, a Mesh, or a count of at most "
        f"{jax.device_count()}, not {given!r}."
    )
