"""Questions about a traced function that its operations answer, whatever the numbers are."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import jax
from jax.extend import core


class Dependence(IntEnum):
    """How a result depends on an input. `KINKED` means that it may be, not that it is."""

    NONE = 0
    SMOOTH = 1
    KINKED = 2


_KINKS = {
    "abs", "argmax", "argmin", "ceil", "clamp", "cummax", "cummin", "floor", "ge", "gt", "le", "lt",
    "max", "min", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "rem",
    "round", "sign", "sort", "top_k",
}  # fmt: skip
# Smooth functions that use the operations above for numerical safety.
_SMOOTH = {
    "_logsumexp_impl", "_softmax", "log_ndtr", "log_sigmoid", "log_softmax", "logaddexp",
    "logsumexp", "softmax", "softplus", "xlog1py", "xlogy",
}  # fmt: skip


def dependence(function: Callable[..., Any], *args: Any, on: Sequence[int]) -> Any:
    """The `Dependence` of each result of `function` on the arguments at the positions `on`."""
    traced, results = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    levels = [
        Dependence(position in on)
        for position, arg in enumerate(args)
        for _ in jax.tree.leaves(arg)
    ]
    return jax.tree.unflatten(jax.tree.structure(results), _propagate(traced.jaxpr, levels))


def _propagate(jaxpr: Any, inputs: list[Dependence]) -> list[Dependence]:
    levels = dict(zip(jaxpr.invars, inputs, strict=True))

    def level(var: Any) -> Dependence:
        return (
            Dependence.NONE if isinstance(var, core.Literal) else levels.get(var, Dependence.NONE)
        )

    for eqn in jaxpr.eqns:
        results = _through(eqn, [level(var) for var in eqn.invars])
        levels.update(zip(eqn.outvars, results, strict=True))
    return [level(var) for var in jaxpr.outvars]


def _through(eqn: Any, inputs: list[Dependence]) -> list[Dependence]:
    name, worst = eqn.primitive.name, max(inputs, default=Dependence.NONE)
    inner = list(core.jaxprs_in_params(eqn.params))
    if not worst or (name == "integer_pow" and eqn.params["y"] == 0):
        worst = Dependence.NONE
    elif name in _KINKS or (name == "convert_element_type" and _truncates(eqn)):
        worst = Dependence.KINKED
    elif inner and _function_name(eqn, inner[0]) not in _SMOOTH:
        if name in ("jit", "pjit"):
            return _propagate(inner[0], inputs)
        for body in inner:  # A loop, a branch or a custom derivative: assume that all is linked.
            worst = max(worst, *_propagate(body, [worst] * len(body.invars)))
    return [worst] * len(eqn.outvars)


def _truncates(eqn: Any) -> bool:
    return eqn.invars[0].aval.dtype.kind == "f" and eqn.params["new_dtype"].kind in "iu"


def _function_name(eqn: Any, body: Any) -> str:
    return eqn.params.get("name") or body.debug_info.func_name
