"""Run the examples of docs/priors.md, and keep the two pictures that they draw."""

from matplotlib import pyplot

from experiments._output import save
from experiments.study import renew

PICTURES = {"ties": (6.5, 4), "loo": (6.5, 2.6)}


def main() -> None:
    renew("docs/priors.md")
    for (name, size), number in zip(PICTURES.items(), pyplot.get_fignums(), strict=True):
        (figure := pyplot.figure(number)).set(size_inches=size, layout_engine="constrained")
        save(name, figure)


if __name__ == "__main__":
    main()
