"""Questions about a traced function that its operations answer, whatever the numbers are."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import truncated

from sm_latent._jax import Graph, Operation
from sm_latent._numbers import change


class Dependence(IntEnum):
    """How a result depends on an input. The last two mean that it may, not that it does."""

    NONE = 0
    SMOOTH = 1
    KINKED = 2
    JUMPING = 3


def _each(names: str, rule: Callable) -> dict[str, Callable]:
    return dict.fromkeys(names.split(), rule)


# The operations that are smooth only piece by piece, and what tells their pieces apart.
_PIECES: dict[str, Callable] = {
    **_each("abs atan2 bitcast_convert_type sign", lambda a, *_, **__: a < 0),
    **_each("ge gt le le_to lt lt_to max min", lambda a, b, **_: a < b),
    **_each("ceil floor", lambda a, **_: jnp.floor(a)),
    **_each("argmax reduce_max", lambda a, axes, **_: a == a.max(axes, keepdims=True)),
    **_each("argmin reduce_min", lambda a, axes, **_: a == a.min(axes, keepdims=True)),
    **_each(
        "cummax cummin reduce_window_max reduce_window_min sort top_k",
        lambda a, *_, **__: a.ravel().argsort(),
    ),
    "clamp": lambda low, a, high, **_: (low < a) & (a < high),
    "convert_element_type": lambda a, **_: jnp.trunc(a),
    "rem": lambda a, b, **_: jnp.trunc(a / b),
    "round": lambda a, **_: jnp.round(a),
}
_CONTINUOUS = {
    "abs", "clamp", "cummax", "cummin", "max", "min", "reduce_max", "reduce_min",
    "reduce_window_max", "reduce_window_min", "sort",
}  # fmt: skip
# These have a kink where their argument touches the end of their domain, and turns back.
_ROOTS = {"acos", "asin", "cbrt", "pow", "sqrt"}
# These leave a zero as a zero.
_KEEP_ZEROS = {
    "broadcast_in_dim", "concatenate", "convert_element_type", "div", "dot_general", "gather",
    "mul", "reduce_sum", "reshape", "slice", "squeeze", "transpose",
}  # fmt: skip
# Smooth functions of JAX, and of NumPyro's truncations, that work in pieces for numerical safety.
_SMOOTH = {
    "_ndtr", "_softmax", "betaln", "log_ndtr", "log_sigmoid", "log_softmax", "logaddexp",
    "logsumexp", "ndtr", "softmax", "softplus", "xlog1py", "xlogy",
}  # fmt: skip
_SMOOTH_TRUNCATIONS = {
    "_log_diff_tail_probs",
    "_tail_prob_at_high",
    "_tail_prob_at_low",
    "log_prob",
}


class _Known(NamedTuple):
    level: Dependence
    touches: bool = False  # Whether it may touch an end of a root's domain, as a square does.


def dependence(function: Callable, *args: object, on: Sequence[int]) -> Any:
    """The `Dependence` of each result of `function` on the arguments at the positions `on`."""
    graph, results = Graph.trace(function, *args)
    inputs = [
        _Known(Dependence(position in on))
        for position, arg in enumerate(args)
        for _ in jax.tree.leaves(arg)
    ]
    return jax.tree.unflatten(results, [one.level for one in _propagate(graph, inputs)])


def along_line(graph: Graph, t: Array, line: object) -> tuple[Array, Array, Array]:
    """The values and derivatives of a graph of (t, line) in t, and a label of its smooth piece.

    Between two points on one piece, the label is the same. At a kink or a jump it changes.
    """

    def observe(operation: Operation, given: list) -> list[Array] | None:
        """Numbers whose values name a piece, or the signs of whose derivatives do."""
        if operation.name in _ROOTS:  # Its kink is where its argument turns back.
            return [change(given[0])]
        if _is_piecewise(operation):
            return [_PIECES[operation.name](*map(jnp.asarray, given), **operation.settings)]
        return [] if _is_known_smooth(operation) else None

    def watched(t: Array) -> tuple[Array, Array]:
        (values,), seen = graph.watch(jax.tree.leaves((t, line)), observe)
        return values, jnp.concatenate([jnp.zeros(1), *map(jnp.ravel, seen)])

    (values, pieces), (derivatives, rates) = jax.jvp(watched, (t,), (jnp.ones_like(t),))
    flat = jnp.nan_to_num(pieces) + (rates > 0)
    label = flat @ np.random.default_rng(0).uniform(1, 2, flat.shape)
    return values, derivatives, label


def _propagate(graph: Graph, inputs: list[_Known]) -> list[_Known]:
    return graph.propagate(inputs, _through, lambda _: _Known(Dependence.NONE))


def _through(operation: Operation, inputs: list[_Known]) -> list[_Known]:
    name, count = operation.name, len(operation.outputs)
    level = max((one.level for one in inputs), default=Dependence.NONE)
    if not level or (name == "integer_pow" and operation.settings["y"] == 0):
        return [_Known(Dependence.NONE)] * count
    if _is_piecewise(operation):
        continuous = name in _CONTINUOUS and count == 1  # Sorting by another key is not.
        level = max(level, Dependence.KINKED if continuous else Dependence.JUMPING)
    elif name in _ROOTS and inputs[0].touches:
        level = max(level, Dependence.KINKED)
    elif (name in ("eq", "ne") and level > Dependence.SMOOTH) or (
        name == "div" and inputs[1].level > Dependence.SMOOTH
    ):
        level = Dependence.JUMPING  # As in the derivatives of max(a, b) and of √v².
    elif operation.bodies and not _is_known_smooth(operation):
        if name == "jit":
            return _propagate(operation.bodies[0], inputs)
        for body in operation.bodies:  # A loop, a branch or a custom derivative: all may be linked.
            linked = [_Known(level, any(one.touches for one in inputs))] * len(body.inputs)
            level = max([level, *(one.level for one in _propagate(body, linked))])
    return [_Known(level, _touches(operation, inputs))] * count


def _touches(operation: Operation, inputs: list[_Known]) -> bool:
    name = operation.name
    if name in ("cos", "integer_pow", "pow", "sin", "square"):
        return True
    if name in ("dot_general", "mul") and all(one.level for one in inputs):
        return True
    if name == "add":  # With a constant added, a square is clear of zero.
        return all(one.touches for one in inputs)
    return name in _KEEP_ZEROS and any(one.touches for one in inputs)


def _is_piecewise(operation: Operation) -> bool:
    if operation.name not in _PIECES or operation.inputs[0].dtype.kind != "f":
        return False
    if operation.name == "convert_element_type" and operation.outputs[0].dtype.kind not in "iu":
        return False
    return not _is_known_smooth(operation)


def _is_known_smooth(operation: Operation) -> bool:
    """Whether it is, or is a part of, a smooth function of a library."""
    if operation.is_call and operation.bodies[0].name in _SMOOTH:
        return True
    for file, function in operation.callers:
        if file != "jax":
            return file == truncated.__file__ and function in _SMOOTH_TRUNCATIONS
        if function in _SMOOTH:
            return True
    return False
