"""The picture of `devplace bench`: for each operation and shape, the gain from placing it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from devplace._cli import machine
from devplace._cli.measure import Result, gain
from devplace._cli.results import shape_text
from devplace._format.plans import COLOURS
from devplace._report import display

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Series = tuple[str, str]
"""A mode and a dtype."""


def figure(results: Sequence[Result]) -> "Figure":
    """A panel for each operation. Its shapes are in the order in which they were asked for."""
    panels: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        panels[result.case.operation].append(result)
    series = list(dict.fromkeys((r.case.mode, r.case.dtype) for r in results))
    columns = min(len(panels), 5)
    rows = math.ceil(len(panels) / columns)
    picture = display.new_figure(max(2.4 * columns, 7.5), 1.4 + 2.6 * rows)
    grid = picture.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    gains = [one.median for result in results if (one := gain(result.timings))]
    extent = max([2.0, *gains, *(1 / x for x in gains)]) * 1.6
    for axes, found in zip(grid, panels.values(), strict=False):
        _frame(axes, extent)
        _panel(axes, found, series)
    for axes in grid[len(panels) :]:
        axes.set_visible(False)
    picture.supylabel("speed-up from placing")
    _legend(picture, series)
    about = (
        "STAND-IN accelerator: overhead only, nothing about a GPU"
        if display.is_stand_in()
        else machine.facts()["accelerator"]
    )
    picture.suptitle(f"In the green, the CPU wins, transfers included\n{about}")
    return picture


def _frame(axes: "Axes", extent: float) -> None:
    leading = (1, 2, 5) if extent < 30 else (1,)
    ticks = [n * 10.0**power for power in range(-6, 7) for n in leading]
    ticks = [tick for tick in ticks if 1 / extent <= tick <= extent]
    axes.set(yscale="log", ylim=(1 / extent, extent))
    axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axhspan(1, extent, color=COLOURS[2], alpha=0.1, linewidth=0)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.text(
        0.99, 1.02, "1x", transform=axes.get_yaxis_transform(), ha="right", va="bottom", size=8
    )


def _panel(axes: "Axes", results: Sequence[Result], series: Sequence[Series]) -> None:
    shapes = list(dict.fromkeys(r.case.shape for r in results))
    for result in results:
        which = series.index((result.case.mode, result.case.dtype))
        x = shapes.index(result.case.shape) + 0.2 * (which - (len(series) - 1) / 2)
        colour, found = COLOURS[which], gain(result.timings)
        if found is None:
            note = "only when placed" if "placed" in result.timings else "does not run"
            axes.text(x, 1.1, note, rotation=90, ha="center", va="bottom", size=7, color=colour)
            continue
        bar = [[found.median - found.low], [min(found.high, 1e9) - found.median]]
        face = colour if found.is_settled else "white"
        axes.errorbar(x, found.median, bar, fmt="o", color=colour, mfc=face, ms=5, capsize=3)
    axes.set_xticks(range(len(shapes)), map(shape_text, shapes), rotation=30, ha="right", size=8)
    axes.set(title=results[0].case.operation, xlim=(-0.5, len(shapes) - 0.3))


def _legend(picture: "Figure", series: Sequence[Series]) -> None:
    from matplotlib.lines import Line2D

    keys = [
        Line2D([], [], marker="o", ls="", color=colour, label=", ".join(key))
        for key, colour in zip(series, COLOURS, strict=False)
    ]
    keys += [
        Line2D([], [], marker="o", ls="", color="black", mfc="white", label="too noisy to call"),
        Line2D([], [], marker="|", ms=12, ls="", color="black", label="confidence interval"),
    ]
    picture.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
