"""Questions about a traced function that its operations answer, whatever the numbers are."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax

from sm_latent._jax import Graph, Operation


class Dependence(IntEnum):
    """How a result is known to depend on an input."""

    NONE = 0
    POLYNOMIAL = 1  # Through sums, products and low powers,
    SMOOTH = 2  # operations that are smooth everywhere, though they may be as steep as e¹⁰⁰⁰ˣ,
    POLES = 3  # or those that are smooth wherever they are finite.
    UNKNOWN = 4  # Only a measurement can say more.


# Whatever is in none of these sets may hide a kink or a jump, as √(x²) and tanh(10⁵x) do.
_POLYNOMIAL = set(
    """add add_any broadcast_in_dim complex concatenate conj conv_general_dilated copy cumprod
    cumsum dot_general dynamic_slice dynamic_update_slice fft gather imag mul neg pad real
    reduce_prod reduce_sum reshape rev scatter-add select_n slice split square squeeze stack
    stop_gradient sub tile transpose unstack""".split()  # noqa: SIM905
)
_LOOKUPS = "dynamic_slice", "gather"
_LOW_POWER = 4  # That of a double well. Much higher ones make walls.
_SMOOTH = {"cos", "cosh", "exp", "expm1", "sin", "sinh"}
_POLES = {"cholesky", "digamma", "lgamma", "log", "log1p", "triangular_solve"}


def dependence(function: Callable, *args: object, on: Sequence[int]) -> Any:
    """The `Dependence` of each result of `function` on the arguments at the positions `on`."""
    graph, results = Graph.trace(function, *args)
    inputs = [
        Dependence(position in on)
        for position, arg in enumerate(args)
        for _ in jax.tree.leaves(arg)
    ]
    return jax.tree.unflatten(results, _propagate(graph, inputs))


def _propagate(graph: Graph, inputs: list[Dependence]) -> list[Dependence]:
    return graph.propagate(inputs, _through, lambda _: Dependence.NONE)


def _through(operation: Operation, inputs: list[Dependence]) -> list[Dependence]:
    level, count = max(inputs, default=Dependence.NONE), len(operation.outputs)
    if not level or (operation.name == "integer_pow" and operation.settings["y"] == 0):
        return [Dependence.NONE] * count
    if operation.name == "jit":
        body = operation.bodies[0]
        nodes = body.is_ours and body.name == "_placed"  # Those of a `Normalized`.
        return [Dependence.POLYNOMIAL] * count if nodes else _propagate(body, inputs)
    if (
        operation.name in _LOOKUPS
        and operation.inputs[0].shape == operation.settings["slice_sizes"]
    ):
        return inputs[:1]  # It takes the whole array, whatever the index.
    return [max(level, _own_level(operation, inputs))] * count


def _own_level(operation: Operation, inputs: list[Dependence]) -> Dependence:
    """What an operation adds to the level of its inputs."""
    name, bodies = operation.name, operation.bodies
    if name == "div":
        return Dependence.POLES if inputs[1] else Dependence.POLYNOMIAL
    if name == "integer_pow":
        if (power := operation.settings["y"]) < 0:
            return Dependence.POLES
        return Dependence.POLYNOMIAL if power <= _LOW_POWER else Dependence.SMOOTH
    if name == "convert_element_type" and operation.outputs[0].dtype.kind in "fc":
        return Dependence.POLYNOMIAL
    if (
        name == "custom_jvp_call" and bodies[0].is_ours and bodies[0].name == "softplus"
    ):  # The map onto a half-line.
        return Dependence.SMOOTH
    if operation.is_call or name in ("cond", "scan"):  # Any input may reach any result.
        found = (_propagate(one, [Dependence.POLYNOMIAL] * len(one.inputs)) for one in bodies)
        return max(max(one, default=Dependence.NONE) for one in found)
    if name in _POLYNOMIAL | _SMOOTH:
        return Dependence.SMOOTH if name in _SMOOTH else Dependence.POLYNOMIAL
    return Dependence.POLES if name in _POLES else Dependence.UNKNOWN


class _Sources(NamedTuple):
    """The arrays that a value comes from, and those of them whose entries an index has picked."""

    names: frozenset = frozenset()
    picked: frozenset = frozenset()


def picked_by(function: Callable, index: object, arrays: dict[str, Any]) -> set[str]:
    """Those `arrays` of `function(index, arrays)` of which the index picks entries.

    That is so if it looks up a value that comes from one, along an axis of that array's length.
    """

    def through(operation: Operation, inputs: list[_Sources]) -> list[_Sources]:
        if operation.name == "jit":
            return operation.bodies[0].propagate(inputs, through, lambda _: _Sources())
        names, picked = (frozenset().union(*part) for part in zip(_Sources(), *inputs, strict=True))
        if operation.name in _LOOKUPS and any(None in one.names for one in inputs[1:]):
            sizes = zip(operation.inputs[0].shape, operation.settings["slice_sizes"], strict=True)
            lengths = {whole for whole, part in sizes if part < whole}
            picked |= {one for one in inputs[0].names - {None} if lengths & {*arrays[one].shape}}
        return [_Sources(names, picked)] * len(operation.outputs)

    given = [_Sources(frozenset([name])) for name in (None, *sorted(arrays))]
    found = Graph.trace(function, index, arrays)[0].propagate(given, through, lambda _: _Sources())
    return set().union(*(one.picked for one in found))
