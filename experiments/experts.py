"""An overcomplete product of Student-t experts on 8×8 patches of scikit-image's photographs.

It is fitted twice from the same random start: by `fit` at default settings, with its Gamma latents,
and by SciPy's L-BFGS on the exact objective, with those integrated out by hand. That objective
scores both on held-out patches. The model is that of Welling, Hinton and Osindero (2003).

The half of the patches with least contrast is left out, as those would dominate the objective.
Weight decay keeps the filters from sharpening until the density has no normaliser.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from matplotlib.axes import Axes
from scipy.optimize import minimize
from skimage import color, data, util

import sm_latent as sml

from ._output import new_figure, save

PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "coffee", "grass", "gravel", "rocket")
SIDE, EXPERTS, ROWS, HELD_OUT = 8, 96, 30_000, 10_000
DECAY = 0.05


def patches(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Training patches from the left three quarters of each photograph, and test patches."""
    halves: tuple[list, list] = [], []
    for name in PHOTOGRAPHS:
        image = util.img_as_float(getattr(data, name)())
        image = color.rgb2gray(image) if image.ndim == 3 else image
        # Noise of one grey level undoes the rounding, whose ties have no density.
        image = image + rng.uniform(-0.5, 0.5, image.shape) / 255
        for found, part in zip(halves, np.hsplit(image, [3 * image.shape[1] // 4]), strict=True):
            windows = np.lib.stride_tricks.sliding_window_view(part, (SIDE, SIDE))
            found.append(windows[tuple(rng.integers(n, size=count) for n in windows.shape[:2])])
    return tuple(rng.permutation(np.concatenate(found)) for found in halves)


def whitened(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both sets under the symmetric whitening of `train`, which keeps a patch's layout."""
    mean = train.mean(axis=0)
    variances, axes = np.linalg.eigh(np.cov(train.reshape(len(train), -1).T))
    whitening = axes / np.sqrt(variances) @ axes.T
    return tuple(
        ((x - mean).reshape(len(x), -1) @ whitening).reshape(x.shape) for x in (train, test)
    )


def with_contrast(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The patches that are longer, once whitened, than the median training patch."""
    lengths = [np.linalg.norm(x, axis=(1, 2)) for x in whitened(train, test)]
    return train[lengths[0] > np.median(lengths[0])], test[lengths[1] > np.median(lengths[0])]


def weight_decay(params: dict) -> jnp.ndarray:
    return DECAY * (params["W"] ** 2).sum()


def objective(params: dict, x: np.ndarray) -> jnp.ndarray:
    """The exact J of the integrated model, Π (1 + ½y²)^-alpha."""
    W, alpha = params["W"], params["alpha"]
    y = (x.reshape(len(x), -1) - params["mean"]) @ W
    score = -(alpha * y / (1 + y**2 / 2)) @ W.T
    curvature = -(alpha * (1 - y**2 / 2) / (1 + y**2 / 2) ** 2) @ (W**2).sum(axis=0)
    return ((score**2).sum(axis=1) / 2 + curvature).mean()


def with_latents(start: dict, train: np.ndarray) -> tuple[dict, int, bool]:
    """The parameters, the steps taken, and whether the search converged."""
    model = sml.families.ProductOfExperts(EXPERTS)
    fit = sml.fit(model, train, init=start, penalty=weight_decay, progress=False)
    return fit.params, len(fit.history), fit.converged


def by_hand(start: dict, train: np.ndarray) -> tuple[dict, int, bool]:
    first, unravel = ravel_pytree(start | {"alpha": np.log(start["alpha"])})

    def params(theta: np.ndarray) -> dict:
        free = unravel(jnp.asarray(theta, first.dtype))
        return free | {"alpha": jnp.exp(free["alpha"])}

    @jax.jit
    @jax.value_and_grad
    def loss(theta: np.ndarray, x: np.ndarray) -> jnp.ndarray:
        return objective(params(theta), x) + weight_decay(params(theta))

    def in_double(theta: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(part, float) for part in loss(theta, train)]

    end = minimize(in_double, np.asarray(first, float), jac=True, method="L-BFGS-B")
    return jax.device_get(params(end.x)), end.nit, end.success


def orientation(W: np.ndarray) -> np.ndarray:
    """For each filter, 1 if all its power lies along one direction, and 0 if it favours none."""
    power = np.abs(np.fft.fft2(W.T.reshape(-1, SIDE, SIDE), (33, 33))) ** 2
    frequency = np.fft.fftfreq(33)[:, None] + 1j * np.fft.fftfreq(33)
    power *= (np.abs(frequency) > 0) & (np.abs(frequency) < 0.5)
    return np.abs((power * np.exp(2j * np.angle(frequency))).sum((1, 2))) / power.sum((1, 2))


def show(ax: Axes, title: str, W: np.ndarray, across: int = 12) -> None:
    filters = (W / np.abs(W).max(axis=0)).T.reshape(-1, across, SIDE, SIDE)
    filters = np.pad(filters, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    ax.imshow(np.hstack(np.hstack(filters)), cmap="gray", vmin=-1, vmax=1)
    ax.set_title(title)
    ax.set_axis_off()


def main() -> None:
    rng = np.random.default_rng(0)
    train, test = with_contrast(*patches(2 * ROWS // len(PHOTOGRAPHS) + 1, rng))
    train, test = whitened(train[:ROWS], test[:HELD_OUT])
    frame = np.linalg.qr(rng.normal(size=(EXPERTS, SIDE**2)))[0].T
    start = {"W": frame, "alpha": np.full(EXPERTS, 1.5), "mean": np.zeros(SIDE**2)}
    methods = {"Default fit, with the latents": with_latents, "Latents integrated by hand": by_hand}

    figure, fits = new_figure(13, 4.7), {}
    for ax, (name, method) in zip(figure.subplots(1, 2), methods.items(), strict=True):
        began = time.perf_counter()
        params, steps, converged = method(start, train)
        fits[name] = {
            "seconds": time.perf_counter() - began,
            "steps": steps,
            "converged": converged,
            "held_out_objective": objective(params, test),
            "median_orientation": np.median(orientation(params["W"])),
        }
        show(ax, f"{name}: held-out J = {fits[name]['held_out_objective']:.1f}", params["W"])
    sampled, exact = (one["held_out_objective"] for one in fits.values())
    numbers = {
        "experts": EXPERTS,
        "rows": ROWS,
        "start": {
            "held_out_objective": objective(start, test),
            "median_orientation": np.median(orientation(frame)),
        },
        "fits": fits,
        "relative_gap": (sampled - exact) / abs(exact),
    }
    save("experts", figure, numbers)


if __name__ == "__main__":
    main()
