"""Redraw the study in docs/analysis.md, and renew what it and the README show as printed.

The code lives in the pages. This script runs their Python blocks, writes the output of each into
the text block that follows it, and draws the pictures from the study's variables. Read the pages'
sentences again if the numbers move. Run `python -m experiments.study`.
"""

import contextlib
import io
import re
import tempfile
import time
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments._output import FIGURES, new_figure, save
from sm_latent import plots

EXAMPLE = re.compile(r"^(```python\n(.*?)^```\n)(\n```text\n.*?^```\n)?", re.DOTALL | re.MULTILINE)
COMPASS = (range(0, 361, 90), [*"NESWN"])
BLUE, ORANGE, GREY = "tab:blue", "tab:orange", "0.4"


def renew(name: str) -> dict[str, Any]:
    """Run a page, replace the outputs that it shows, and return its variables."""
    page, namespace, start = FIGURES.parent / name, {}, time.process_time()

    def run(example: re.Match) -> str:
        block, code, shown = example.groups()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, name, "exec"), namespace)
        lines = "".join(line.rstrip() + "\n" for line in printed.getvalue().splitlines())
        return f"{block}\n```text\n{lines}```\n" if shown else block

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        text = EXAMPLE.sub(run, page.read_text("utf-8"))
    page.write_text(text, "utf-8")
    print(f"{name} ran in {time.process_time() - start:.0f} s of CPU.")
    return namespace


def draw_data(hours: pd.DataFrame) -> Figure:
    figure = new_figure(8.6, 4.4)
    panels = figure.subplots(1, 2, sharey=True)
    periods = {"Night, midnight to 7 am": (0, 7), "Afternoon, noon to 7 pm": (12, 19)}
    for axes, (title, period) in zip(panels, periods.items(), strict=True):
        rows = hours[hours.hour.between(*period)]
        inland = np.degrees(rows.inland) + np.random.default_rng(1).uniform(-5, 5, len(rows))
        axes.plot([0, 360], [0, 360], color="0.75", linewidth=1)
        axes.scatter(inland % 360, np.degrees(rows.direction), 7, BLUE, alpha=0.5, linewidths=0)
        axes.set(title=title, xlabel="Wind at Newark is from", xlim=(0, 360), ylim=(0, 360))
        axes.set_xticks(*COMPASS)
        axes.set_yticks(*COMPASS)
    panels[0].set_ylabel("Wind at Kennedy is from")
    return figure


def mean_density(fit: Any, rows: pd.DataFrame, degrees: np.ndarray) -> np.ndarray:
    """The density for each degree of direction, averaged over the covariates of the rows."""
    grid = rows.drop(columns="direction").merge(
        pd.DataFrame({"direction": np.radians(degrees)}), how="cross"
    )
    return np.radians(np.exp(fit.log_prob(grid)).reshape(len(rows), -1).mean(0))


def draw_check(fits: dict[str, Any], test: pd.DataFrame) -> Figure:
    figure = new_figure(10, 5.8)
    panels = figure.subplots(2, 3, sharex=True, sharey=True)
    degrees, inland = np.arange(0, 361, 3), np.degrees(test.inland).round()
    periods = {"Night": (0, 7), "Afternoon": (12, 19)}
    sectors = {"E to S": (90, 170), "S to W": (180, 260), "W to N": (270, 360)}
    styles = [(BLUE, "-"), (ORANGE, "--"), (GREY, ":")]
    for row, (period, times) in zip(panels, periods.items(), strict=True):
        for axes, (sector, angles) in zip(row, sectors.items(), strict=True):
            rows = test[test.hour.between(*times) & inland.between(*angles)]
            seen, bins = np.degrees(rows.direction), np.arange(5, 366, 10)
            seen = np.where(seen < bins[0], seen + 360, seen)
            axes.hist(seen, bins, density=True, color="0.82", label="held-out hours")
            for (name, fit), (colour, line) in zip(fits.items(), styles, strict=True):
                axes.plot(degrees, mean_density(fit, rows, degrees), line, color=colour, label=name)
            axes.set_title(f"{period}, Newark {sector} ({len(rows)} hours)", fontsize=10)
            axes.set_xticks(*COMPASS)
    figure.supxlabel("Wind at Kennedy is from", fontsize=10)
    figure.supylabel("Density, for each degree", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def draw_latent(
    test: pd.DataFrame, chance: np.ndarray, warmer: pd.Series, afternoon: pd.Series
) -> Figure:
    figure = new_figure(10, 3.6)
    left, right = figure.subplots(1, 2)
    share = pd.Series(chance, test.index).groupby(test.hour).mean()
    left.bar(share.index, share, color=BLUE)
    left.set(title="When the breeze blows", xlabel="Hour of the day", xticks=range(0, 24, 3))
    left.set_ylabel("Mean posterior chance of a breeze")
    bins = np.arange(-20.5, 8, 2) / 1.8  # The readings are close to whole degrees Fahrenheit.
    groups = {"breeze": (chance > 0.5, BLUE), "no breeze": (chance <= 0.5, GREY)}
    for name, (chosen, colour) in groups.items():
        right.hist(warmer[afternoon & chosen], bins, color=colour, alpha=0.55, label=name)
    right.set(title="Temperature, which the model never saw", ylabel="Afternoon hours")
    right.set_xlabel("Kennedy's temperature minus Newark's, °C")
    right.legend(frameon=False, loc="upper left")
    return figure


def main() -> None:
    readme, figure = renew("README.md"), new_figure(4.6, 3.8)
    ax = plots.contours(readme["poster_fit"], readme["x"], ax=figure.subplots())
    ax.set(xlabel="x₁", ylabel="x₂")
    save("poster", figure)
    study = renew("docs/analysis.md")
    test = study["test"]
    save("study_data", draw_data(study["hours"]))
    save("study_check", draw_check(study["fits"], test))
    save("study_latent", draw_latent(test, study["chance"], study["warmer"], study["afternoon"]))


if __name__ == "__main__":
    main()
