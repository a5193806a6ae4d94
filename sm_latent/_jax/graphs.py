"""Traced functions, wrapped so that an analysis needs to know nothing of jaxprs."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax.core import Atom
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from sm_latent._jax.settings import own_settings

_T = TypeVar("_T")
_CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True, eq=False)
class Operation:
    """One step of a traced function."""

    eqn: JaxprEqn

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def settings(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(map(_shape, self.eqn.invars))

    @property
    def outputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(map(_shape, self.eqn.outvars))

    @property
    def bodies(self) -> list["Graph"]:
        """The functions that it calls, loops over or chooses among."""
        return [Graph.of(one) for one in jax.tree.leaves(self.settings) if hasattr(one, "eqns")]

    @property
    def loop_counts(self) -> tuple[int, int]:
        """How many inputs of a `scan` are fixed, and how many carried. The rest are sliced."""

        def unsliced(outer: list, inner: list) -> int:
            return sum(a.shape == b.shape for a, b in zip(outer, inner, strict=True))

        carried = unsliced(self.outputs, self.bodies[0].shapes)
        return unsliced(self.inputs, self.bodies[0].inputs) - carried, carried

    @property
    def is_call(self) -> bool:
        """Whether it only passes its inputs to its one body, and returns the results."""
        return self.name in _CALLS


@dataclass(frozen=True)
class Graph:
    """The operations of a traced function, for analysis."""

    jaxpr: Jaxpr
    constants: Sequence

    @classmethod
    def of(cls, traced: Any) -> "Graph":
        return cls(getattr(traced, "jaxpr", traced), getattr(traced, "consts", ()))

    @classmethod
    def trace(cls, function: Callable, *args: object) -> tuple["Graph", Any]:
        """The graph of `function` at the shapes of `args`, and the tree of its results."""
        from sm_latent._jax.rewriting import trace_afresh  # That works on graphs itself.

        traced, results = trace_afresh(function, *args)
        return cls.of(traced), results

    @property
    def name(self) -> str:
        return self.jaxpr.debug_info.func_name

    @property
    def is_from_jax(self) -> bool:
        return _JAX_FOLDER in self.jaxpr.debug_info.func_src_info

    @property
    def is_ours(self) -> bool:
        return _OWN_FOLDER in (self.jaxpr.debug_info.func_src_info or "")

    @property
    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(map(_shape, self.jaxpr.invars))

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Those of the results."""
        return list(map(_shape, self.jaxpr.outvars))

    def __call__(self, *inputs: object) -> list:
        with own_settings(), jax.disable_jit(False):  # A derivative's rule may hold a loop.
            return jax.core.eval_jaxpr(self.jaxpr, self.constants, *inputs)

    def opened(self) -> "Graph":
        """The same function, with the operations of each inner `jit` in its place."""

        def rule(operation: Operation, given: list) -> list:
            if operation.name == "jit":
                return operation.bodies[0].propagate(given, rule)
            return apply(self.jaxpr, operation.eqn, given)

        with jax.disable_jit(False):
            graph, _ = self.trace(lambda a: self.propagate(a, rule), self.inputs)
        return graph

    def cut(self, operations: Sequence[Operation]) -> tuple["Graph", "Graph"]:
        """A graph that gives the results of `operations`, and one that takes them first instead."""
        jaxpr, removed = self.jaxpr, {id(one.eqn) for one in operations}
        values = [var for one in operations for var in one.eqn.outvars]
        kept = [eqn for eqn in jaxpr.eqns if id(eqn) not in removed]
        jaxpr = jaxpr.replace(debug_info=jaxpr.debug_info.with_unknown_names())
        before, after = (
            Graph(dce_jaxpr(part, [True] * len(part.outvars), instantiate=True)[0], self.constants)
            for part in (
                jaxpr.replace(outvars=values),
                jaxpr.replace(invars=[*values, *jaxpr.invars], eqns=kept),
            )
        )
        return before, after

    def needs(self, place: int) -> bool:
        """Whether any operation reads the input at `place`."""
        wanted = self.jaxpr.invars[place]
        return any(var is wanted for eqn in self.jaxpr.eqns for var in eqn.invars)

    def uses(self, *names: str) -> bool:
        """Whether it has an operation of any of these names, at any depth."""
        return any(eqn.primitive.name in names for one in self.nested() for eqn in one.eqns)

    def nested(self) -> Iterator[Jaxpr]:
        yield self.jaxpr
        for eqn in self.jaxpr.eqns:
            for body in Operation(eqn).bodies:
                yield from body.nested()

    def propagate(
        self,
        inputs: Sequence[_T],
        rule: Callable[[Operation, list[_T]], Sequence[_T]],
        constant: Callable = lambda value: value,
    ) -> list[_T]:
        """What is known of the results, from what is known of the inputs and of each constant.

        By default, what is known of a constant is its value.
        """
        jaxpr = self.jaxpr
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known.update(zip(jaxpr.constvars, map(constant, self.constants), strict=True))

        def read(var: Atom) -> _T:
            return constant(var.val) if isinstance(var, core.Literal) else known[var]

        for eqn in jaxpr.eqns:
            results = rule(Operation(eqn), [read(var) for var in eqn.invars])
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]


def apply(jaxpr: Jaxpr, eqn: JaxprEqn, inputs: Sequence) -> list:
    """One equation of `jaxpr`, on other inputs."""
    given, results = ([core.Var(var.aval) for var in side] for side in (eqn.invars, eqn.outvars))
    equation = eqn.replace(invars=[*given], outvars=results)
    names = jaxpr.debug_info.with_unknown_names()
    alone = core.Jaxpr([], given, results, [equation], eqn.effects, names)
    return jax.core.eval_jaxpr(alone, [], *inputs)


def _shape(var: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype)
