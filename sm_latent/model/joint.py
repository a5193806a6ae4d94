"""The log joint as every algorithm sees it: one traced function of flat vectors."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._jax import Program, stage
from sm_latent._numbers import Numbers, as_float, change, static
from sm_latent.errors import ModelError
from sm_latent.geometry import Columns
from sm_latent.geometry.support import is_circular
from sm_latent.model.description import Params
from sm_latent.model.discrete import DiscreteSum, Trials
from sm_latent.model.gaps import GapSum
from sm_latent.model.latents import Flattened, is_half_line, row_covariates
from sm_latent.model.sparsity import Band, find_band, find_links
from sm_latent.model.split import Mixed, Split, diagonal_hessian, split_of

_MANY = 48  # With more latents, a row's frame is diagonal or banded if the posterior allows it,
_TOO_MANY = 96  # and with more still it is diagonal if not.
_FEW_COLUMNS = 4  # Up to here, a pass for each column costs less than a split.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joint:
    """ℓ(params, x, u, bend), whose integral over u is p̃(x) for any positive `bend`.

    u holds the unconstrained continuous latents; discrete ones are already summed out. In a joint
    for incomplete rows, u ends with one more entry for each column, which stands for that column
    wherever x is NaN. The integral is then the density of the observed entries, so a row of NaN
    gives the normaliser, and its posterior is the model itself. A model with covariates is called
    as `joint.given(c)(params, x, u, bend)`.

    Discrete holes are summed out instead, up to the number of `states` that it was built for, and
    those that the model has peeled need nothing.
    """

    program: Program
    bent: tuple[bool, ...] = static()  # The entries of u that `bend` affects.
    periodic: tuple[bool, ...] = static()  # Those that are angles, integrated over one turn.
    smooth: bool = static()  # Whether ℓ has no kinks in u.
    steady: bool = static()  # Whether ℓ and ∂θℓ are at least continuous there.
    separable: bool = static()  # Whether the entries of u are many, and independent given x.
    cost: int = static()  # Roughly how many numbers one evaluation computes.
    covariate_count: int = static(default=0)
    covariates: Numbers | None = None
    flow: Program | None = None  # `Columns.step`, if some columns lie on a surface.
    on_fields: bool = static(default=False)
    band: Band | None = static(default=None)  # If the entries of u are many, and form a chain.
    stride: int = static(default=0)  # If x is many rows of this width, which do not interact.

    def along_fields(self) -> "Joint":
        """The same values, whose derivatives in x follow the support's fields and not the axes."""
        return replace(self, on_fields=True)

    def given(self, c: Numbers | None) -> "Joint":
        """The joint of a row with the covariates c."""
        return replace(self, covariates=c if self.covariate_count else None)

    def __call__(self, params: Params, x: Array, u: Array, bend: Array) -> Array:
        c = row_covariates(self.covariates, self.covariate_count)
        if self.flow and self.on_fields:  # x itself, but a change of it is a move along the fields.
            x = self.flow(jax.lax.stop_gradient(x), change(x))
        return self.program(params, x, u, bend, c)

    @property
    def split(self) -> Split | None:
        """ℓ as a sum of terms in one mixture of the columns each, if it is one and that pays."""
        if self.flow or self.stride or not isinstance(self.program, Program):  # A sum over nodes.
            return None
        narrow = self.program.graph.inputs[-4].size <= _FEW_COLUMNS
        return None if narrow else split_of(self.program)

    @property
    def paired(self) -> int | None:
        """`Split.paired`, if the latents are so many that it pays to use it."""
        return self.split.paired if self.separable and self.split else None

    def mixed(self, params: Params, x: Array, u: Array, bend: Array) -> Mixed:
        """The row under the `split`. If the latents are `paired`, it is the same for all u."""
        assert self.split
        c = row_covariates(self.covariates, self.covariate_count)
        return Mixed(self.split, self.program.inputs(params, x, u, bend, c))

    def curvature(
        self, params: Params, x: Array, u: Array, bend: Array, directions: Array | None = None
    ) -> Array:
        """The second derivatives of ℓ in x, along the axes or the given directions."""
        if directions is None and self.stride:  # One pass serves a column of all the rows.
            combs = np.tile(np.eye(self.stride), len(x) // self.stride)
            times = jax.linearize(jax.grad(lambda x: self(params, x, u, bend)), x)[1]
            return (jax.vmap(times)(combs) * combs).sum(0)
        if directions is None and self.split:
            mixed = self.mixed(params, x, u, bend)
            return mixed.curvature(diagonal_hessian(lambda y: mixed.log_joint(y, u, bend), mixed.y))

        def along(v: Array) -> Array:
            def rate(x: Array) -> Array:
                return jax.jvp(lambda x: self(params, x, u, bend), (x,), (v,))[1]

            return jax.jvp(rate, (x,), (v,))[1]

        return jax.vmap(along)(jnp.eye(len(x)) if directions is None else directions)

    @property
    def size(self) -> int:
        """The length of u."""
        return len(self.bent)

    @property
    def full_frame(self) -> bool:
        """Whether a row's frame is a matrix, not a diagonal or a band."""
        return self.size <= _TOO_MANY and not (self.separable or self.band)


def build_joint(
    model: Flattened,
    discrete: DiscreteSum,
    columns: Columns,
    gaps: GapSum,
    filled: np.ndarray,
    trials: Trials,
    regularity: Callable[[bool], tuple[bool, bool]],
) -> Joint:
    """`filled` marks the continuous columns whose holes are to be taken from u, if any are.

    `regularity` gives `smooth` and `steady`, from whether there are such columns.
    """
    incomplete = bool(filled.any())
    bent, periodic = model.where(is_half_line), model.where(is_circular)
    params, x, u, h = as_float(
        (model.description.params, columns.centre, np.ones(len(bent)), discrete.states[0])
    )
    c = np.zeros(len(model.description.covariates))

    def at_state(params: Params, x: Array, u: Array, bend: Array, h: Array, c: Array) -> Array:
        return model.given(c)(params, x, u, bend, h)

    unsummed = stage(at_state, params, x, u, u, h, c)
    _require_derivatives(unsummed, params, x, u, u, h, c)

    def log_joint(params: Params, x: Array, u: Array, bend: Array, c: Array) -> Array:
        """ℓ with the continuous holes filled from the end of u, and all that is discrete summed."""
        if incomplete:
            x, log_volume = fill(columns, filled, x, u[-len(x) :])
            u, bend = u[: -len(x)], bend[: -len(x)]
        if columns.discrete.any():  # A derivative there means nothing, and may not be finite.
            held = jax.lax.stop_gradient(x)
            x = held if columns.discrete.all() else jnp.where(columns.discrete, held, x)
        value = gaps.log_sum(
            lambda x: discrete.log_sum(lambda h: unsummed(params, x, u, bend, h, c)), x
        )
        return value + log_volume if incomplete else value

    smooth, steady = regularity(incomplete)
    if incomplete:
        bent = np.append(bent, np.zeros(len(x), bool))
        periodic = np.append(periodic, columns.coordinates == "periodic")
        u = np.ones(len(bent))
    program = stage(log_joint, params, x, u, u, c)

    def step(x: Array, t: Array) -> Array:
        absent = jnp.isnan(x)
        moved = columns.step(jnp.where(absent, columns.centre, x), jnp.where(absent, 0, t))
        return jnp.where(absent, x, moved)

    flow = stage(step, x, x) if columns.together.any() else None

    links = find_links(program, trials, incomplete) if len(u) > _MANY else None
    separable = bool(links and links.separable and not incomplete)
    return Joint(
        program,
        tuple(bent.tolist()),
        tuple(periodic.tolist()),
        smooth=bool(smooth and not periodic.any()),
        steady=steady,
        separable=separable,
        cost=program.cost,
        covariate_count=len(c),
        flow=flow,
        band=find_band(links) if links and not (separable or periodic.any() or flow) else None,
    )


def _require_derivatives(program: Program, *point: Params | Numbers) -> None:
    """Refuse code that cannot be differentiated both ways in the parameters, x and u."""
    if program.has_reverse_only_rule:
        raise ModelError(
            "The model uses `jax.custom_vjp`, perhaps within a library such as `odeint`. Score "
            "matching needs forward derivatives too: give the rule with `jax.custom_jvp` instead."
        )
    if program.has_while_loop:  # It does no harm if no derivative passes through it.
        try:
            stage(jax.grad(program, (0, 1, 2)), *point)
        except ValueError as error:
            raise ModelError(
                "The model has a `while_loop`, or a `fori_loop` whose bounds are not fixed, which "
                "JAX cannot differentiate. Use `scan` with a fixed number of steps."
            ) from error


def fill(columns: Columns, filled: np.ndarray, x: Array, u: Array) -> tuple[Array, Array]:
    """x with its NaN in the `filled` columns taken from u, and the log-density that u adds to ℓ.

    The entries of u that are not needed get a normalised density of their own, so that one
    compiled function serves every pattern of holes.
    """
    absent = jnp.isnan(x) & filled
    # A sphere's map has no derivative at 0, where spare entries may be held.
    values, log_jacobian = columns.from_free(
        jnp.where(absent, u, 1) if columns.together.any() else u
    )
    added = jnp.where(absent, log_jacobian, columns.spare_log_density(u))
    return jnp.where(absent, values, x), added.sum()
