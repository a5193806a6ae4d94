"""Where batches run: over this process's devices, and summed over all processes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sm_latent.errors import ModelError


class Devices:
    """The default is one device in one process, for which every method does nothing."""

    def __init__(self, given: int | Sequence[Any] | Mesh | None = None) -> None:
        chosen = _resolve(given)
        owners = sorted({device.process_index for device in chosen})
        own = [device for device in chosen if device.process_index == jax.process_index()]
        self.local, self.processes, self.index = max(len(own), 1), max(len(owners), 1), 0
        self.sharding = NamedSharding(Mesh(own, "rows"), PartitionSpec("rows")) if own else None
        self._compiled: set[Hashable] = set()
        if chosen and (not own or self.processes not in (1, jax.process_count())):
            raise ModelError(
                "`devices` must hold devices of this process alone, or of every process."
            )
        if self.processes > 1:
            self.index = jax.process_index()

    def round_up(self, size: int, groups: int) -> int:
        """A batch size at which each device gets whole groups."""
        return -(-size // (groups * self.local)) * groups * self.local

    def place(self, tree: Any) -> Any:
        """Arrays with their first axis shared out among this process's devices."""
        return tree if self.sharding is None else jax.device_put(tree, self.sharding)

    def submit(self, executor: Executor, task: Callable[[], Any]) -> Future:
        """`task` in another thread, at this one's precision. Devices' work must stay in order."""
        double = jax.dtypes.canonicalize_dtype(float) == np.float64

        def run() -> Any:
            with jax.enable_x64(double), np.errstate(all="ignore"):
                return task()

        future = executor.submit(run)
        if self.sharding is not None:
            future.result()
        return future

    def side_by_side(self, tasks: Sequence[Callable[[], Any]], kind: Hashable) -> Iterator[Any]:
        """The tasks' results in order, two at a time. The first of a `kind` compiles, alone."""
        alone = kind not in self._compiled or len(tasks) == 1
        yield from (task() for task in tasks[:alone])
        self._compiled.add(kind)
        with ThreadPoolExecutor(2) as threads:
            running: list[Future] = []
            for task in tasks[alone:]:
                running.append(self.submit(threads, task))
                if len(running) > 2:
                    yield running.pop(0).result()
            yield from (future.result() for future in running)

    def total(self, tree: Any) -> Any:
        """The sum of a pytree of arrays over the processes."""
        if self.processes == 1:
            return tree
        return jax.tree.map(lambda *parts: sum(parts), *self.gather(tree))

    def join(self, rows: np.ndarray) -> np.ndarray:
        """The rows of all processes, one after another."""
        return rows if self.processes == 1 else np.concatenate(self.gather(rows))

    def interleave(self, rows: np.ndarray) -> np.ndarray:
        """The processes' first rows in turn, so that more rows only lengthen the result."""
        parts = self.gather(rows)
        common = min(map(len, parts))
        return np.stack([part[:common] for part in parts], axis=1).reshape(-1, *rows.shape[1:])

    def gather(self, tree: Any) -> list[Any]:
        """Each process's copy of a pytree of arrays. Their lengths may differ."""
        if self.processes == 1:
            return [tree]
        from sm_latent.estimating.cluster import exchange

        leaves, structure = jax.tree.flatten(tree)
        return [jax.tree.unflatten(structure, one) for one in exchange(leaves)]


def _resolve(given: int | Sequence[Any] | Mesh | None) -> list[Any]:
    if given is None:
        return []
    if isinstance(given, Mesh):
        return list(given.devices.flat)
    if isinstance(given, int) and 1 <= given <= jax.device_count():
        return jax.devices()[:given]
    if (
        isinstance(given, list | tuple)
        and given
        and all(isinstance(one, jax.Device) for one in given)
    ):
        return list(given)
    raise ModelError(
        f"`devices` must be a list of JAX devices, a Mesh, or a count of at most "
        f"{jax.device_count()}, not {given!r}."
    )
