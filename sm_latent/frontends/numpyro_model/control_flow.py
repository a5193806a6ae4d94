"""NumPyro's `scan` and `cond`, whose bodies are hidden from the handlers around them.

The body is traced three times. One step, outside any loop, declares its parameters. A pass with
stand-ins for the latents finds their shapes and supports. The last pass has their true values, and
NumPyro hands its sites to the outer handlers as usual. Unused work is dropped before compiling.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions.constraints import Constraint
from numpyro.primitives import _PYRO_STACK, Messenger, apply_stack

from sm_latent.errors import ModelError
from sm_latent.frontends.numpyro_model import supports

if TYPE_CHECKING:
    from sm_latent.frontends.numpyro_model.run import Run

Site = dict[str, Any]


class _Body(Messenger):
    """Stands directly around one call of a body, and gives it parameters and latents."""

    def __init__(
        self, host: "Run", outer: list[Messenger], values: dict[str, Array], looping: bool
    ):
        super().__init__()
        self.host, self.outer, self.values, self.looping = host, outer, values, looping
        self.supports: dict[str, Constraint] = {}
        self.latents: dict[str, Array] = {}
        self.plates: dict[str, list[tuple[str, int]]] = {}

    def process_message(self, site: Site) -> None:
        kind = site["type"]
        if site.get("_control_flow_done"):
            if kind == "param" or (kind == "sample" and not site["is_observed"]):
                raise ModelError(
                    f"Site {site['name']!r} lies in a `scan` or `cond` inside another. Declare it "
                    "in the outer one, or write the inner one with a Python loop or `jnp.where`."
                )
        elif kind == "param":
            self._ask_outside(site)
        elif kind == "plate":
            self.host.resize(site, self.scoped(site["name"], kind))
        elif kind == "prng_key" and site["kwargs"]["rng_key"] is None:
            self.host.drew_key, site["value"] = True, self.host.key
        elif kind == "control_flow":
            site["kwargs"]["rng_key"] = jax.random.key(0)  # For a latent to get as far as refusal.
        elif kind == "sample":
            site["fn"] = fn = supports.without_infinite_cuts(site["fn"])
            if site["value"] is None:
                name, shape = self.scoped(site["name"]), fn.shape(site["kwargs"]["sample_shape"])
                stand_in = supports.feasible(supports.exact_support(fn), shape, 0.0)
                site["value"] = self.latents[name] = self.values.get(name, stand_in)
            else:
                site["value"] = supports.as_observed(supports.exact_support(fn), site["value"])

    def postprocess_message(self, site: Site) -> None:
        if site["type"] != "sample":
            return
        name, fn = self.scoped(site["name"]), site["fn"]
        shape = np.broadcast_shapes(jnp.shape(site["value"]), fn.shape())
        self.supports[name] = supports.spread(supports.exact_support(fn), shape)
        self.plates[name] = [
            (self.scoped(frame.name, "plate"), frame.dim - fn.event_dim)
            for frame in site["cond_indep_stack"]
        ]
        if self.latents.get(name) is not site["value"]:  # `condition` or `substitute` has set it.
            self.latents.pop(name, None)

    def scoped(self, name: str, kind: str = "sample") -> str:
        """The name that a site will have once it has left the body."""
        site = {"name": name, "type": kind}
        for handler in reversed(self.outer):
            if isinstance(handler, handlers.scope):
                handler.process_message(site)
        return site["name"]

    def _ask_outside(self, site: Site) -> None:
        inner, _PYRO_STACK[:] = _PYRO_STACK[:], self.outer
        try:
            site["value"] = apply_stack(site | {"_in_loop": self.looping})["value"]
        finally:
            _PYRO_STACK[:] = inner
        site["stop"] = True


def run_control_flow(host: "Run", site: Site) -> Any:
    """What the site's own function returns, with the host's parameters and latents in the body."""
    outer, plates = _PYRO_STACK[:], {}

    def traced(body: Callable, values: dict[str, Array], *args: object) -> tuple:
        seen = _Body(host, outer, values, looping=True)
        with seen:
            result = body(*args)
        plates.update(seen.plates)
        return result, (seen.supports, seen.latents)

    def declare(body: Callable, *args: object) -> None:
        with handlers.block(), _Body(host, outer, {}, looping=False):
            body(*args)

    kinds = {"scan_wrapper": _scan, "cond_wrapper": _cond}
    if (kind := kinds.get(site["fn"].__name__)) is None:
        raise ModelError(
            f"The control flow {site['fn'].__name__} is unknown. Use `scan` or `cond`."
        )
    execute = kind(site, declare, traced)
    result, (found, latents) = execute({})
    if latents:
        host.assumed |= {name: found[name] for name in latents}
        values = {
            name: host.latent(name, latents[name].shape, found[name], plates[name])
            for name in plates
            if name in latents
        }
        result, (found, _) = execute(values)
    host.supports |= found
    return result


def _scan(site: Site, declare: Callable, traced: Callable) -> Callable:
    body, start, xs, length, reverse = site["args"]
    declare(body, jax.tree.map(jnp.asarray, start), jax.tree.map(lambda x: jnp.asarray(x)[0], xs))

    def step(carry: object, inputs: tuple) -> tuple:
        (carry, y), seen = traced(body, inputs[1], carry, inputs[0])
        return carry, (y, seen)

    def execute(values: dict[str, Array]) -> tuple:
        arguments = step, start, (xs, values), length, reverse
        carry, (trace, (ys, seen)) = site["fn"](*arguments, **site["kwargs"])
        return (carry, (trace, ys)), seen

    return execute


def _cond(site: Site, declare: Callable, traced: Callable) -> Callable:
    predicate, *branches, operand = site["args"]
    for branch in branches:
        declare(branch, operand)

    def execute(values: dict[str, Array]) -> tuple:
        wrapped = [lambda operand, f=branch: traced(f, values, operand) for branch in branches]
        try:
            (value, seen), trace = site["fn"](predicate, *wrapped, operand, **site["kwargs"])
        except TypeError as error:
            raise ModelError(
                "The branches of `cond` must have the same sites, with distributions of the same "
                f"class and shape. Otherwise choose with `jnp.where`. JAX said: {error}"
            ) from error
        return (value, trace), seen

    return execute
