"""Run the examples of docs/groups.md, and draw the children's effects that the page shows."""

from experiments._output import new_figure, save
from experiments.study import renew
from sm_latent import plots


def main() -> None:
    figure = new_figure(6, 7)
    plots.effects(renew("docs/groups.md")["fit"], "u", ax=figure.subplots())
    save("effects", figure)


if __name__ == "__main__":
    main()
