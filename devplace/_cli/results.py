"""The results of `devplace bench` as a table, as JSON or CSV, and as a plot."""

import csv
import io
import json
import math
import pathlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from devplace._cli import machine
from devplace._cli.measure import VARIANTS, Result
from devplace._core.survey import Trait
from devplace._format.plans import COLOURS
from devplace._report import display

VERSION = 1
_SHORT = {"accelerator": "accel", "pure_callback": "pure_cb", "compute_on": "comp_on"}


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _milliseconds(seconds: float) -> str:
    ms = 1e3 * seconds
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.1f}" if ms >= 10 else f"{ms:.2f}"


def _verdict(result: Result) -> str:
    winner, timings = result.winner or "-", result.timings
    if winner not in timings:
        return "=".join(_SHORT.get(name, name) for name in winner.split(": ")[-1].split(", "))
    rivals = [t.median for name, t in timings.items() if name not in (winner, "cpu")]
    lead = f" {min(rivals) / timings[winner].median:.1f}x" if rivals else ""
    return _SHORT.get(winner, winner) + lead


def as_table(results: Sequence[Result]) -> str:
    notes: dict[str, str] = {}
    sections = defaultdict(list)
    for result in results:
        case, timings = result.case, result.timings
        cells = [
            _milliseconds(timings[name].median)
            if name in timings
            else notes.setdefault(result.failures[name], f"[{len(notes) + 1}]")
            for name in VARIANTS
        ]
        spread = f"{max(t.spread for t in timings.values()):.0%}" if timings else ""
        sections[case.mode, case.dtype].append(
            [case.operation, shape_text(case.shape), *cells, spread, _verdict(result)]
        )
    header = ["", "shape", *(_SHORT.get(name, name) for name in VARIANTS), "+/-", "winner"]
    parts = [machine.summary()]
    for (mode, dtype), rows in sections.items():
        title = f"{mode.capitalize()}, {dtype}, median milliseconds"
        parts.append(f"{title}\n{display.table(header, rows, range(2, 8))}")
    parts.append(
        display.paragraph(
            "accel and cpu run wholly there. placed (devplace), pure_cb (pure_callback) and comp_on"
            " (compute_on) start and end on the accelerator, transfers included. The winner is the"
            " fastest but for cpu, with its lead over the next; = is a tie. +/- is the row's widest"
            " spread."
        )
    )
    parts += [
        "\n".join(display.paragraph(f"{mark} {reason}") for reason, mark in notes.items())
    ] * bool(notes)
    parts += [display.paragraph(display.STAND_IN)] * display.is_stand_in()
    return "\n\n".join(parts)


def _records(results: Sequence[Result]) -> list[dict[str, Any]]:
    records = []
    for result in results:
        for variant in VARIANTS:
            case, timing = result.case, result.timings.get(variant)
            records.append(
                {
                    "operation": case.operation,
                    "shape": shape_text(case.shape),
                    "dtype": case.dtype,
                    "mode": case.mode,
                    "variant": variant,
                    "median_seconds": timing and timing.median,
                    "spread": timing and timing.spread,
                    "first_call_seconds": timing and timing.first,
                    "samples": timing and len(timing.samples),
                    "failure": result.failures.get(variant),
                    "winner": result.winner,
                }
            )
    return records


def as_json(results: Sequence[Result]) -> str:
    return (
        json.dumps(
            {"version": VERSION, "machine": machine.facts(), "results": _records(results)}, indent=1
        )
        + "\n"
    )


def as_csv(results: Sequence[Result]) -> str:
    about = machine.facts() | {"version": VERSION}
    rows, out = [record | about for record in _records(results)], io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def write(path: pathlib.Path, text: str) -> None:
    """Replace a file in one step, so that an interruption leaves the old one whole."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def figure(results: Sequence[Result]) -> Any:
    """For each operation, the gain from placing it at each shape. The crossover is at 1."""
    from matplotlib import ticker

    panels: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        panels[result.case.operation].append(result)
    series = list(dict.fromkeys((r.case.mode, r.case.dtype) for r in results))
    columns = min(len(panels), 5)
    rows = math.ceil(len(panels) / columns)
    picture = display.new_figure(max(2.3 * columns, 7), 1.2 + 2.5 * rows)
    grid = picture.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    extent, lines = 4.0, {}
    for axes, (operation, found) in zip(grid, panels.items(), strict=False):
        shapes = sorted({r.case.shape for r in found}, key=lambda shape: shape[::-1])
        for colour, key in zip(COLOURS, series, strict=False):
            points = sorted(
                (
                    shapes.index(r.case.shape),
                    r.timings["accelerator"].median / r.timings["placed"].median,
                )
                for r in found
                if (r.case.mode, r.case.dtype) == key
                and {"accelerator", "placed"} <= r.timings.keys()
            )
            if points:
                (lines[", ".join(key)],) = axes.plot(*zip(*points, strict=True), "o-", color=colour)
                extent = max(extent, *(1.5 * max(gain, 1 / gain) for _, gain in points))
        if not axes.lines:
            placed = any(Trait.PLACED in r.timings for r in found)
            axes.text(
                0.5,
                0.75,
                "runs only\nwhen placed" if placed else "does not run",
                ha="center",
                va="center",
                transform=axes.transAxes,
            )
        axes.set_xticks(
            range(len(shapes)), map(shape_text, shapes), rotation=30, ha="right", size=8
        )
        axes.set(title=operation, xlim=(-0.5, len(shapes) - 0.5))
    for axes in grid:
        axes.set_yscale("log", base=2)
        axes.set(ylim=(1 / extent, extent), visible=bool(axes.get_title()))
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
        axes.axhspan(1, extent, color=COLOURS[2], alpha=0.1, linewidth=0)
        axes.axhline(1, color="black", linewidth=0.8)
    picture.supylabel("speed-up from placing")
    picture.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    about = (
        "STAND-IN accelerator: overhead only, nothing about a GPU"
        if display.is_stand_in()
        else machine.facts()["accelerator"]
    )
    picture.suptitle(f"In the green, the CPU wins, transfers included\n{about}")
    return picture
