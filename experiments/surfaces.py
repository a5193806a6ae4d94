"""The gallery's compositions and directions, each fitted to 2,000 simulated rows."""

import sm_latent as sml
from models import compositions, directions
from sm_latent import plots

from ._output import new_figure, save


def main() -> None:
    figure = new_figure(10, 4.5)
    panels = zip((compositions, directions), (plots.ternary, plots.sphere), strict=True)
    for ax, (gallery, draw) in zip(figure.subplots(1, 2), panels, strict=True):
        rows = gallery.simulate(2000)
        draw(sml.fit(gallery.model, rows, progress=False), rows, ax=ax)
    save("surfaces", figure)


if __name__ == "__main__":
    main()
