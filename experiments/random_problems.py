"""Is `converged=True` true? Textbook models on random tables, each against SciPy's minimum.

The problems are those of `tests.textbook`. They are fitted in float32, at default settings.
"""

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from tests import textbook

from ._output import new_figure, save

PROBLEMS = 308  # 28 of each family.
_LEAST = 1e-3  # Shorter distances are drawn here.


def main() -> None:
    trials = [textbook.attempt(number) for number in tqdm(range(PROBLEMS))]
    table = pd.DataFrame(trials).assign(wrong=[trial.wrong for trial in trials])
    families = table.groupby("family", sort=False)

    figure = new_figure(8, 4.5)
    ax = figure.subplots()
    for line, (_, own) in enumerate(families):
        heights = line + np.linspace(-0.25, 0.25, len(own))
        ax.scatter(own["distance"].clip(_LEAST), heights, s=10, color="C0")
    ax.axvline(textbook.WRONG, color="C3")
    ax.annotate("wrong past this line ", (textbook.WRONG, 0), color="C3", ha="right")
    labels = [f"{name} ({own['converged'].sum()} of {len(own)})" for name, own in families]
    ax.set_yticks(range(len(labels)), labels)
    ax.set(xscale="log", ylim=(len(labels) - 0.5, -0.5))
    ax.set(xlabel="standard errors from the exact minimum", title="The fits that converged")

    failed = table.loc[~table["converged"] | table["wrong"]]
    numbers = {
        "problems": PROBLEMS,
        "converged": int(table["converged"].sum()),
        "wrong": int(table["wrong"].sum()),
        "largest_distance": families["distance"].max().to_dict(),
        "failures": failed[["family", "scale", "offset", "findings"]].to_dict("index"),
    }
    save("random_problems", figure, numbers)


if __name__ == "__main__":
    main()
