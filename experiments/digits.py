"""A denoising autoencoder on 8×8 handwritten digits, used as a density (Vincent 2011).

The data are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak 1998), scaled to
[0, 1]. Pixels that are blank in all training digits have no density, and are left out.
"""

import time

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import sm_latent as sml

from ._output import new_figure, save

HIDDEN, SIGMA, HELD_OUT, SHOWN = 96, 0.3, 400, 16


def corruptions(images: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Ways to spoil 8×8 digits, from the blatant to some that leave every stroke plausible."""
    others, flipped = rng.permutation(images), rng.random(images.shape) < 0.05
    return {
        "noise of 0.1": images + 0.1 * rng.normal(size=images.shape),
        "5% of pixels inverted": np.where(flipped, 1 - images, images),
        "upside down": images[:, ::-1],
        "halves of two digits": np.concatenate([images[:, :4], others[:, 4:]], axis=1),
        "blend of two digits": (images + others) / 2,
    }


def show(ax: Axes, title: str, rows: np.ndarray, used: np.ndarray, *, signed: bool = False) -> None:
    """A strip of pictures, from rows that hold the `used` pixels."""
    pictures = np.zeros((len(rows), 8, 8))
    pictures[:, used] = rows / np.abs(rows).max(axis=1, keepdims=True) if signed else rows
    strip = np.hstack(np.pad(pictures, ((0, 0), (0, 0), (0, 1)), constant_values=np.nan))
    ax.imshow(strip, cmap="RdBu_r" if signed else "gray", vmin=-1 if signed else 0, vmax=1)
    ax.set_title(title, loc="left", fontsize=10)
    ax.set_axis_off()


def main() -> None:
    rng = np.random.default_rng(0)
    images = rng.permutation(load_digits().images / 16)
    used = images[HELD_OUT:].std(axis=0) > 0
    train, test = images[HELD_OUT:, used], images[:HELD_OUT, used]

    autoencoder = sml.families.DenoisingAutoencoder(HIDDEN, sigma=SIGMA)
    began = time.perf_counter()
    fit = sml.fit(autoencoder, train, progress=False)
    seconds = time.perf_counter() - began

    # The Gaussian models the same smoothed density, which also keeps its covariance regular.
    mean, covariance = train.mean(axis=0), np.cov(train.T) + SIGMA**2 * np.eye(used.sum())
    detectors = {
        "energy": lambda x: autoencoder.energy(fit, x),
        "reconstruction error": lambda x: ((autoencoder.reconstruct(fit, x) - x) ** 2).sum(axis=1),
        "Gaussian": lambda x: -multivariate_normal.logpdf(x, mean, covariance),
    }
    spoiled, is_spoiled = corruptions(images[:HELD_OUT], rng), np.repeat([0, 1], HELD_OUT)
    auc = {
        name: {
            kind: roc_auc_score(is_spoiled, detect(np.vstack([test, bad[:, used]])))
            for kind, bad in spoiled.items()
        }
        for name, detect in detectors.items()
    }
    noisy = rng.normal(test, SIGMA)
    denoised = autoencoder.reconstruct(fit, noisy)
    linear = noisy - SIGMA**2 * np.linalg.solve(covariance, (noisy - mean).T).T
    estimates = {"noisy": noisy, "autoencoder": denoised, "Gaussian": linear}
    samples = fit.sample(SHOWN)
    activity = autoencoder.encode(fit, train).std(axis=0) * np.linalg.norm(fit.params["W"], axis=1)
    strongest = np.argsort(-fit.params["alpha"] * activity)[:SHOWN]

    figure = new_figure(14, 5.6)
    left, right = figure.subfigures(1, 2, width_ratios=(3, 2))
    strips = {
        f"The {SHOWN} strongest of {HIDDEN} filters": fit.params["W"][strongest],
        "Held-out digits": test,
        f"With noise of {SIGMA}": noisy,
        "Denoised": denoised,
        "HMC samples of the smoothed density": samples,
        "The same samples, denoised": autoencoder.reconstruct(fit, samples),
    }
    for i, (ax, (title, rows)) in enumerate(
        zip(left.subplots(len(strips)), strips.items(), strict=True)
    ):
        show(ax, title, rows[:SHOWN], used, signed=i == 0)
    ax, places = right.subplots(), np.arange(len(spoiled))
    for i, (name, areas) in enumerate(auc.items()):
        ax.barh(places + 0.27 * (i - 1), list(areas.values()), 0.25, label=name)
    ax.axvline(0.5, color="black", linewidth=0.8, linestyle="dashed")
    ax.set_yticks(places, list(spoiled))
    ax.set(xlim=(0, 1), xlabel="AUC, held-out against corrupted digits")
    ax.invert_yaxis()
    right.legend(loc="outside upper center", ncols=3, frameon=False)
    numbers = {
        "hidden": HIDDEN,
        "sigma": SIGMA,
        "seconds": seconds,
        "converged": fit.converged,
        "root_mean_square_error": {
            name: np.sqrt(((x - test) ** 2).mean()) for name, x in estimates.items()
        },
        "auc": auc,
    }
    save("digits", figure, numbers)


if __name__ == "__main__":
    main()
