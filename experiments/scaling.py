"""Time and peak memory of a default fit against rows, columns and latents.

Each size runs in a process of its own, on a memory-mapped file drawn from a rectified Gaussian.
The time is that of a whole cold fit, less the compiler's share, which is reported beside it.
A fit that passes `LIMIT` is cut short, and drawn hollow.
"""

import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tests import closed_forms as exact

from ._output import new_figure, save
from .benchmark.measures import score_error
from .benchmark.worker import peak_bytes

LIMIT = 300  # Seconds.
# Each size is (rows, columns, latents).
SWEEPS = {
    "rows": [(10**power, 2, 2) for power in (3, 4, 5, 6)],
    "columns": [(5000, columns, 5) for columns in (10, 20, 60, 200)],
    "latents": [(5000, 64, latents) for latents in (2, 5, 16, 50)],
}


def truth(columns: int, latents: int) -> dict:
    if columns == latents == 2:
        return exact.CASES["a"]
    W = np.random.default_rng(0).normal(size=(columns, latents)) / np.sqrt(latents)
    return {"W": W, "Sigma": np.eye(latents), "sigma": 0.3}


def measure(path: Path, latents: int) -> dict:
    import jax

    import sm_latent as sml

    warnings.simplefilter("ignore", sml.FitWarning)
    x, compiling = np.load(path, mmap_mode="r"), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: (
            "/compile/" in event and compiling.append((time.perf_counter(), seconds))
        )
    )

    def watch(*_: object) -> None:
        if time.perf_counter() - start > LIMIT:
            raise KeyboardInterrupt

    start = time.perf_counter()
    family = sml.families.RectifiedGaussian(latents, mean=False, noise="shared")
    fit = sml.fit(family, x, progress=False, callback=watch)
    total = time.perf_counter() - start
    ticks = start + np.arange(0, total, 0.005)  # Compilations overlap, so their union is measured.
    busy = (
        0.005
        * np.any([(end - seconds <= ticks) & (ticks < end) for end, seconds in compiling], 0).sum()
    )
    return {
        "seconds": total - busy,
        "compiling_seconds": busy,
        "peak_gib": peak_bytes() / 2**30,
        "cut_short": total > LIMIT,
        "steps": len(fit.history),
        "converged": fit.converged,
        "params": fit.params,
    }


def run(rows: int, columns: int, latents: int) -> dict:
    model = truth(columns, latents)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        np.save(path := Path(folder, "rows.npy"), exact.rectified_simulate(model, rows, 0))
        result = pool.submit(measure, path, latents).result()
    params = result.pop("params")
    result["score_error"] = score_error(model)(params)
    if columns == 2:
        result["total_variation_to_truth"] = exact.rectified_total_variation(params, model)
    print(
        f"{rows:,} rows, {columns} columns, {latents} latents: {result['seconds']:.1f} s",
        flush=True,
    )
    return {"rows": rows, "columns": columns, "latents": latents, **result}


def main() -> None:
    results = {name: [run(*size) for size in sizes] for name, sizes in SWEEPS.items()}
    figure = new_figure(11, 5.5)
    for (times, memory), (name, runs) in zip(
        figure.subplots(2, 3, sharex="col").T, results.items(), strict=True
    ):
        sizes = [one[name] for one in runs]
        fixed = ", ".join(f"{runs[0][other]:,} {other}" for other in SWEEPS if other != name)
        times.loglog(sizes, [one["seconds"] for one in runs], "-o", label="fitting")
        for one in (one for one in runs if one["cut_short"]):
            times.plot(one[name], one["seconds"], "oC0", markerfacecolor="white")
        times.loglog(sizes, [one["compiling_seconds"] for one in runs], ":s", label="compiling")
        times.set(title=fixed, ylabel="seconds", ylim=(0.3, 500))
        times.legend(loc="lower right")
        memory.plot(sizes, [one["peak_gib"] for one in runs], "-o")
        memory.set(xlabel=name, ylabel="peak memory, GiB", ylim=(0, 1.25))
        memory.set_xticks(sizes, [f"{size:,}" for size in sizes])
        memory.set_xticks([], minor=True)
    *_, small, large = (one["seconds"] + one["compiling_seconds"] for one in results["rows"])
    save("scaling", figure, {"whole_time_of_1e6_over_1e5_rows": large / small, **results})


if __name__ == "__main__":
    main()
