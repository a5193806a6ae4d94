"""How the entries of a vector interact in a traced function, from its operations alone.

Each number that the function computes is constant, linear in the entries, a sum of functions of
one entry each, or none of these. The rules err only towards the last.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from sm_latent._jax import Graph, Operation
from sm_latent._types import Shape


class Form(IntEnum):
    CONSTANT = 0
    LINEAR = 1
    ADDITIVE = 2
    COUPLED = 3


class Structure(NamedTuple):
    """The form of a function, and that of its irrational terms where all numbers are finite.

    Rational terms may cancel, as in -‖x - Wh‖² + ‖Wh‖². Those that do so at random points do so
    everywhere (Schwartz 1980), which is not true of a max, or of an exp that underflows.
    """

    form: Form
    irrational: Form


_FAR = np.iinfo(np.int32).max  # A place beyond all entries.
SUMS = {"add", "add_any", "copy", "neg", "sub"}
_ELEMENTWISE = SUMS | {
    "abs", "acos", "acosh", "and", "asin", "asinh", "atan", "atan2", "atanh", "bessel_i0e",
    "bessel_i1e", "cbrt", "ceil", "clamp", "convert_element_type",
    "cos", "cosh", "digamma", "div", "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge",
    "gt", "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "max",
    "min", "mul", "ne", "not", "or", "pow", "rem", "round", "rsqrt", "select_n", "sign", "sin",
    "sinh", "sqrt", "square", "stop_gradient", "tan", "tanh", "xor",
}  # fmt: skip

# Operations that only rearrange, as NumPy functions of a list of arrays, a shape and the settings.
MOVES: dict[str, Callable] = {
    "broadcast_in_dim": lambda a, shape, s: [_spread(a[0], s["broadcast_dimensions"], shape)],
    "concatenate": lambda a, _, s: [np.concatenate(a, s["dimension"])],
    "reshape": lambda a, shape, s: [
        a[0].transpose(s["dimensions"] or range(a[0].ndim)).reshape(shape)
    ],
    "rev": lambda a, _, s: [np.flip(a[0], s["dimensions"])],
    "slice": lambda a, _, s: [a[0][_slices(s)]],
    "split": lambda a, _, s: np.split(a[0], np.cumsum(s["sizes"])[:-1], s["axis"]),
    "squeeze": lambda a, shape, _: [a[0].reshape(shape)],
    "stack": lambda a, _, s: [np.stack(a, s["axis"])],
    "transpose": lambda a, _, s: [a[0].transpose(s["permutation"])],
    "unstack": lambda a, _, s: list(np.moveaxis(a[0], s["axis"], 0)),
}
# Linear in the inputs that are floats, given those that are indices.
LINEAR = {"cumsum", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "scatter-add", "tile"}
# These keep the terms of a sum as they are.
_REGROUPING = {*SUMS, *MOVES, "reduce_sum"}
_RATIONAL = _REGROUPING | {
    "cumsum", "div", "dot_general", "integer_pow", "mul", "pad", "square", "tile",
}  # fmt: skip


class _Cells(NamedTuple):
    """For each number of an array, its form, and the span of the entries that it involves.

    That span is v[first:stop], with first = `_FAR` - `back`. So all three are 0 for a constant,
    and combining numbers takes the greatest of each.
    """

    form: np.ndarray
    back: np.ndarray
    stop: np.ndarray

    @classmethod
    def constant(cls, shape: Shape) -> "_Cells":
        return cls(*[np.broadcast_to(np.int32(0), shape)] * 3)

    def map(self, move: Callable) -> "_Cells":
        return _Cells(*map(move, self))

    def plus(self, other: "_Cells") -> "_Cells":
        return _Cells(*map(np.maximum, self, other))

    def times(self, other: "_Cells") -> "_Cells":
        return self.plus(other).curved(where=(self.form > 0) & (other.form > 0))

    def sum(self, axes: Shape | int | None = None) -> "_Cells":
        return self.map(lambda part: part.max(axes, initial=0))

    def curved(self, where: np.ndarray | bool = True) -> "_Cells":
        """After any function of each number."""
        form = np.where(_FAR - self.back == self.stop - 1, Form.ADDITIVE, Form.COUPLED)
        return self._replace(form=np.where(where & (self.form > 0), form, self.form))


class _Known(NamedTuple):
    cells: _Cells | None = None  # None if no number involves an entry.
    rational: bool = True  # Whether it is a rational function of all the arguments.
    irrational: int = Form.CONSTANT
    fixed: bool = True  # Whether it depends on no argument at all.
    guard: bool = False  # Whether it is a test that some numbers are finite.

    @property
    def ends(self) -> np.ndarray:
        """A line with the first entry that each number involves, and one with the `stop`."""
        _, back, stop = self.cells or _Cells.constant((0,))
        return np.reshape([_FAR - back, stop], (2, -1))


def structure(function: Callable, v: np.ndarray, entries: np.ndarray, *args: object) -> Structure:
    """The structure of the number `function(v, *args)` in the `entries` of v that a mask marks."""
    found = _analyse(function, v, np.where(entries, np.arange(len(v)), -1), *args)
    return Structure(_form(found.cells), Form(found.irrational))


def is_additive(function: Callable, v: np.ndarray, labels: np.ndarray, *args: object) -> bool:
    """Whether each term of the number `function(v, *args)` involves entries of one label only."""
    return _form(_analyse(function, v, labels, *args).cells) < Form.COUPLED


def spans(function: Callable, v: np.ndarray, *args: object) -> dict[str, list[slice]]:
    """For each number in the dict `function(v, *args)` that involves v, a slice of all it does."""
    found = _analyse(function, v, np.arange(len(v)), *args)
    return {name: [slice(*ends) for ends in one.ends.T if ends[1]] for name, one in found.items()}


def involved(function: Callable, v: np.ndarray, labels: np.ndarray, *args: object) -> np.ndarray:
    """The least label in each number of the vector `function(v, *args)`, and one past the greatest.

    The second is 0 for a number that involves none, as not all of them may.
    """
    return _analyse(function, v, labels, *args).ends


def _analyse(function: Callable, v: np.ndarray, labels: np.ndarray, *args: object) -> Any:
    """The results of `function`, with what is `_Known` of each array in its place.

    Entries with one label count as one entry, and those labelled -1 as constants.
    """
    graph, tree = Graph.trace(function, v, *args)
    cells = _Cells(np.ones_like(labels), _FAR - labels, labels + 1)
    cells = cells.map(lambda part: np.where(labels < 0, 0, part).astype(np.int32))
    others = [_Known(fixed=False)] * len(jax.tree.leaves(args))
    return tree.unflatten(_propagate(graph, [_Known(cells, fixed=False), *others]))


def _propagate(graph: Graph, inputs: list[_Known]) -> list[_Known]:
    return graph.propagate(inputs, _through, lambda _: _Known())


def _through(operation: Operation, inputs: list[_Known]) -> list[_Known]:
    """What is known of an operation's results, from what is known of its inputs."""
    name, count = operation.name, len(operation.outputs)
    guard = name == "is_finite" or (name == "broadcast_in_dim" and inputs[0].guard)
    if all(one.fixed for one in inputs):
        return [_Known(guard=guard)] * count
    if operation.is_call and name != "custom_jvp_call":
        return _propagate(operation.bodies[0], inputs)
    ends = *operation.inputs, *operation.outputs
    if name == "convert_element_type" and all(one.dtype.kind == "f" for one in ends):
        name = "copy"
    rational = name in _RATIONAL and all(one.rational for one in inputs)
    if all(one.cells is None for one in inputs):
        return [_Known(None, rational, fixed=False, guard=guard)] * count

    # A sum keeps its rational terms apart from the others, and so does a rational multiple of it.
    free = [one for one in inputs if one.cells is None]
    scaled = name in ("div", "mul") and len(free) == 1 and free[0].rational
    apart = name in _REGROUPING
    apart |= scaled and (name == "mul" or inputs[1].cells is None)
    kept = max(one.irrational for one in inputs)
    if name == "select_n" and inputs[0].guard:  # As in Bernoulli's density, for infinite logits.
        apart, kept = True, _form(inputs[2].cells)
    return [
        _Known(
            cells if _form(cells) else None,
            rational,
            kept if rational or apart else _form(cells),
            False,
        )
        for cells in _cells(operation, inputs)
    ]


def _cells(operation: Operation, inputs: list[_Known]) -> list[_Cells]:
    """The rule of each operation. One that has none couples all that its inputs involve."""
    name, settings, shape = operation.name, operation.settings, operation.outputs[0].shape
    given = _all_cells(inputs, operation.inputs)
    if name in MOVES:
        moved = (MOVES[name](arrays, shape, settings) for arrays in zip(*given, strict=True))
        return [_Cells(*parts) for parts in zip(*moved, strict=True)]
    if name == "custom_jvp_call":
        if _is_xlogy(operation):
            return [given[0].times(given[1].curved())]
        results = _all_cells(_propagate(operation.bodies[0], inputs), operation.outputs)
        # A custom derivative need not be the true one, so it cannot stand for a linear function.
        return [
            one._replace(form=np.where(one.form == Form.LINEAR, Form.ADDITIVE, one.form))
            for one in results
        ]
    if name == "scan" and operation.settings["length"]:
        return _step_by_step(operation, given)
    if name == "reduce_sum":
        return [given[0].sum(settings["axes"])]
    if name == "dot_general":
        return [_dot(given[0], given[1], settings["dimension_numbers"])]
    to_float = operation.outputs[0].dtype.kind == "f"
    if name == "mul":
        return [given[0].times(given[1])]
    if name == "div" and to_float:
        return [given[0].times(given[1].curved())]
    if name in _ELEMENTWISE:
        # A cast from an integer changes nothing, as that is already not linear.
        linear = name in SUMS or (name == "convert_element_type" and to_float)
        where = given[0].form > 0 if name == "select_n" else not linear
        return [functools.reduce(_Cells.plus, given).curved(where)]
    if name == "gather" and inputs[0].cells is None:  # Each result looks up one row of indices.
        offsets = settings["dimension_numbers"].offset_dims
        axes = [axis for axis in range(len(shape)) if axis not in offsets]
        return [given[1].sum(-1).curved().map(lambda part: _spread(part, axes, shape))]
    whole = functools.reduce(_Cells.plus, (one.sum() for one in given))
    pairs = zip(inputs, operation.inputs, strict=True)
    if name not in LINEAR or any(one.cells and kind.dtype.kind != "f" for one, kind in pairs):
        whole = whole.curved()
    return [whole.plus(_Cells.constant(kind.shape)) for kind in operation.outputs]


def _all_cells(known: list[_Known], kinds: list[jax.ShapeDtypeStruct]) -> list[_Cells]:
    """Those of each array, even if it is constant."""
    return [
        one.cells or _Cells.constant(kind.shape) for one, kind in zip(known, kinds, strict=True)
    ]


def _step_by_step(scan: Operation, given: list[_Cells]) -> list[_Cells]:
    """A loop, followed through each of its steps."""
    (fixed, carried), body = scan.loop_counts, scan.bodies[0]
    carry, steps = given[fixed:][:carried], []
    direction = -1 if scan.settings["reverse"] else 1
    for step in range(scan.settings["length"])[::direction]:
        sliced = [one.map(operator.itemgetter(step)) for one in given[fixed + carried :]]
        inputs = [*given[:fixed], *carry, *sliced]
        found = _propagate(body, [_Known(c if _form(c) else None, fixed=False) for c in inputs])
        results = _all_cells(found, body.shapes)
        carry = results[:carried]
        steps.append(results[carried:])
    stacks = zip(*steps[::direction], strict=True)
    return carry + [_Cells(*map(np.stack, zip(*stack, strict=True))) for stack in stacks]


def _dot(left: _Cells, right: _Cells, numbers: tuple) -> _Cells:
    """As a sum of products, whose axes are those of the batch, the left, the right and the sum."""

    def arranged(cells: _Cells, side: int) -> _Cells:
        summed, batch = (list(pair[side]) for pair in numbers)
        own = [axis for axis in range(cells.form.ndim) if axis not in summed + batch]
        other = (right, left)[side].form.ndim - len(summed + batch)
        start = len(batch) + len(own) * (1 - side)
        return cells.map(
            lambda part: np.expand_dims(
                part.transpose(batch + own + summed), tuple(range(start, start + other))
            )
        )

    axes = tuple(range(-len(numbers[0][0]), 0))
    first, second = arranged(left, 0), arranged(right, 1)
    if _form(left) and _form(right):
        return first.times(second).sum(axes)
    return first.sum(axes).plus(second.sum(axes))


def _is_xlogy(operation: Operation) -> bool:
    """x log y, which Bernoulli's density has. JAX writes it with a test of x, yet it is linear."""
    body = operation.bodies[0]
    return body.name in ("xlog1py", "xlogy") and len(operation.inputs) == 2 and body.is_from_jax


def _slices(settings: dict) -> tuple:
    strides = settings["strides"] or itertools.repeat(1)
    return tuple(map(slice, settings["start_indices"], settings["limit_indices"], strides))


def _spread(array: np.ndarray, axes: Sequence[int], shape: Shape) -> np.ndarray:
    """`array` broadcast to `shape`, in which its own axes are `axes`."""
    new = tuple(axis for axis in range(len(shape)) if axis not in axes)
    return np.broadcast_to(np.expand_dims(array.transpose(np.argsort(axes)), new), shape)


def _form(cells: _Cells | None) -> Form:
    return Form(0 if cells is None else cells.form.max(initial=0))
