"""Is `converged=True` true? Random problems at default settings, each against its own minimum.

The problems are those of `tests.textbook` and `tests.regressions`.
"""

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from tests import regressions, textbook

from ._output import new_figure, save

PROBLEMS = {textbook: 308, regressions: regressions.PROBLEMS}  # 28 of each textbook family.
_LEAST = 1e-4  # Shorter distances are drawn here.


def report(trials: list) -> None:
    table = pd.DataFrame([trial._asdict() | {"wrong": trial.wrong} for trial in trials])
    table["distance"] = table["distance"].where(table["converged"])
    families = table.groupby("family", sort=False)

    figure = new_figure(8, 6)
    ax = figure.subplots()
    for line, (_, own) in enumerate(families):
        heights = line + np.linspace(-0.25, 0.25, len(own))
        ax.scatter(own["distance"].clip(_LEAST), heights, s=10, color="C0")
    ax.axvline(textbook.WRONG, color="C3")
    ax.annotate("wrong past this line ", (textbook.WRONG, 0), color="C3", ha="right")
    labels = [f"{name} ({own['converged'].sum()} of {len(own)})" for name, own in families]
    ax.set_yticks(range(len(labels)), labels)
    ax.set(xscale="log", ylim=(len(labels) - 0.5, -0.5), title="The fits that converged")
    ax.set(xlabel="standard errors from the exact minimum (or less, at the far left)")

    failed = table.loc[~table["converged"] | table["wrong"]]
    numbers = {
        "problems": len(table),
        "converged": int(table["converged"].sum()),
        "wrong": int(table["wrong"].sum()),
        "largest_distance": families["distance"].max().to_dict(),
        "most_steps": families["steps"].max().to_dict(),
        "failures": failed[["family", "findings"]].to_dict("index"),
    }
    save("random_problems", figure, numbers)


def main() -> None:
    problems = [(kind, number) for kind, count in PROBLEMS.items() for number in range(count)]
    report([kind.attempt(number) for kind, number in tqdm(problems)])


if __name__ == "__main__":
    main()
