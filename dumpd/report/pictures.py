"""Draws the PNG files that `--viz-bundle-details` and `--visualize-per-token` ask for."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from dumpd.comparator.explain.elements import DECADES
from dumpd.comparator.model.figures import Elements, Figures
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import printable

_MAX_LABELS = 80
_ZERO = 1e-12


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InvalidValueError("Pictures need matplotlib. Run: pip install matplotlib, or use --html.") from None
    return Figure((width, height), layout="constrained")


def draw_tensors(figures: Figures, folder: Path) -> int:
    """Returns how many files it wrote.

    Each file's name starts with a number, since tensors' names may not differ once cleaned.
    """
    drawn = [each for each in figures.elements if each.thumbnails]
    for number, tensor in enumerate(drawn):
        hint = re.sub(r"[^A-Za-z0-9_.-]+", "_", tensor.name)[-100:]
        _tensor_figure(tensor).savefig(folder / f"{number:03}-step{tensor.step}-{hint}.png")
    return len(drawn)


def draw_tokens(figures: Figures, path: Path) -> None:
    grid = np.full((max(1, len(figures.errors)), max(1, len(figures.tokens))), np.nan)
    for row, cells in enumerate(figures.errors.values()):
        grid[row, list(cells)] = np.log10(np.clip(list(cells.values()), _ZERO, 1 / _ZERO))
    # As in the report: from the least error above zero, to 1 at least.
    shown = grid[grid > np.log10(_ZERO)]
    scale = {"vmin": np.floor(shown.min(initial=-2)), "vmax": np.ceil(shown.max(initial=0))}
    figure = new_figure(min(24, 5 + grid.shape[1] / 6), min(24, 2.5 + grid.shape[0] / 6))
    axes = figure.subplots()
    figure.colorbar(axes.imshow(grid, aspect="auto", cmap="YlOrRd", **scale), label="log10 of the relative L2 error")
    axes.set_title("Error by layer and token" if figures.tokens else "No compared tensor runs over tokens")
    tokens = [
        token.text or ("no token" if token.position is None else f"#{token.position}") for token in figures.tokens
    ]
    for axis, labels, angle in ((axes.xaxis, tokens, 90), (axes.yaxis, list(figures.errors), 0)):
        places = range(0, len(labels), len(labels) // _MAX_LABELS + 1)
        axis.set_ticks(places, [printable(labels[at])[:40] for at in places], parse_math=False, rotation=angle, size=8)
    figure.savefig(path, format="png")


def _tensor_figure(tensor: Elements) -> Any:
    figure = new_figure(14, 3.6)
    *maps, histogram = figure.subplots(1, 4)
    outcome = "failed" if tensor.has_failed else "passed"
    figure.suptitle(f"{printable(tensor.name)[:150]}, step {tensor.step}: {outcome}", parse_math=False)
    grids = [np.clip(each, -1e30, 1e30) for each in tensor.thumbnails]
    reach = max(np.abs(grids[0]).max(), np.abs(grids[1]).max()) or 1
    for axes, title, grid in zip(maps, ("baseline", "target", "absolute difference"), grids, strict=True):
        scale = {"cmap": "YlOrRd", "vmin": 0} if axes is maps[2] else {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
        figure.colorbar(axes.imshow(grid, aspect="auto", interpolation="nearest", **scale))
        axes.set(title=title, xticks=[], yticks=[])
    histogram.bar(["0", *(f"1e{power}" for power in DECADES), "more"], tensor.histogram)
    histogram.set_title("elements by relative error")
    histogram.tick_params("x", rotation=90)
    return figure
